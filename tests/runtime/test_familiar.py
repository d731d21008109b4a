import pytest
import torch
from harness import Lambda

import rowforge
from rowforge.core.errors import BadArgument


def draw(rows):
    return {name: torch.randn(rows, 2) for name in "abcdefgh"}


@pytest.fixture(scope="module")
def model():
    return Lambda(lambda m, x: sum(x[name] for name in "abcdefgh") * (2 if x["a"].shape[0] > 4 else 3))


@pytest.fixture(scope="module")
def fast(model):
    return rowforge.compile(model, (draw(3),))


def test_calls_that_come_again_keep_their_own_paths(model, fast):
    for x in [*map(draw, (3, 7, 3, 7)), draw(3) | {"h": torch.randn(2, 3).T}]:
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    "odd",
    [torch.ones(2, 2), torch.ones(3, 2).half(), torch.ones(3, 2).to_sparse(), torch.ones(3, 2, device="meta"), None],
)
@pytest.mark.parametrize("name", "ah")
def test_a_call_that_is_nearly_familiar_is_refused(fast, name, odd):
    fast(draw(3))
    with pytest.raises(BadArgument):
        fast(draw(3) | {name: odd})
