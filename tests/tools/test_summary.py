import dataclasses
import json

from printing import written

import rowforge
from rowforge.tools.summary import summarize


def test_a_graph_far_too_large_to_allocate_is_summarized(tmp_path):
    n = 1_000_000
    pasted = written(f'x: "f32[8, {n}]", w: "f32[{n}, {n}]"', "y = x @ w", "return (y.relu().t(), None)")
    (tmp_path / "pasted.txt").write_text(pasted)
    summary = summarize(rowforge.read(tmp_path / "pasted.txt")[0])
    assert (summary.inputs, summary.outputs) == ({"x": f"f32[8, {n}]"}, [f"f32[{n}, 8]", None])
    assert (summary.weights, summary.weight_bytes, summary.flops) == (n * n, 4 * n * n, 16 * n * n)
    assert summary.memory_bytes == 4 * n * n + 3 * 32 * n
    assert json.loads(json.dumps(dataclasses.asdict(summary)))["operators"] == {"matmul": 1, "relu": 1, "t": 1}
