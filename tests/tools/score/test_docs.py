import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(("page", "shape"), [("scoring.md", (2,)), ("sharing.md", (4, 1))])
def test_the_example_runs(page, shape, tmp_path, monkeypatch):
    text, names = (Path(__file__).parents[3] / "docs" / page).read_text(), {}
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert names["scores"].shape == shape and names["scores"].min() < names["scores"].max()
