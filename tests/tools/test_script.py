import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from printing import written

import rowforge
from rowforge.tools.script import script

PASTED = written(
    'ids: "i64[4]", table: "f32[9, 3]", w: "f32[3, 3]"',
    "rows = torch.nn.functional.embedding(ids, table) @ w * torch.tensor([1.0, -inf, 3.0]).exp()",
    'shift = getattr(self, \'a\\nraise SystemExit(7)\\n"""\')',
    'shifted: "f32[4, 3]" = rows + shift',
    "return (shifted.view(4, 3, 1).expand(4, 3, 2).reshape(8, 3) + torch.ones(8, 3),)",
)


def written_out(tmp_path):
    (tmp_path / "pasted.txt").write_text(PASTED)
    (graph,) = rowforge.read(tmp_path / "pasted.txt", batch=5)
    return graph, script(graph)


def test_a_script_computes_what_the_graph_does(tmp_path):
    graph, text = written_out(tmp_path)
    names = {"__name__": "script"}
    exec(text, names)
    assert torch.equal(names["Model"]()(*names["arguments"](2))[0], graph.module(*graph.arguments(2))[0])


def test_a_script_needs_pytorch_alone(tmp_path):
    _, text = written_out(tmp_path)
    blocked = "import sys; sys.modules['rowforge'] = None\n"
    run = subprocess.run([sys.executable, "-c", blocked + text], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "torch.float32 [10, 3]\n"), run.stderr


def test_a_script_is_read_back_as_the_same_graph(tmp_path):
    graph, text = written_out(tmp_path)
    (tmp_path / "script.py").write_text(text)
    (back,) = rowforge.read(tmp_path / "script.py")
    assert [(x.name, x.role) for x in back.operands] == [(x.name, x.role) for x in graph.operands]
    assert torch.equal(back.module(*back.arguments(0))[0], graph.module(*graph.arguments(0))[0])


@pytest.mark.parametrize("strides", [(1, 4), (8, 2), (0, 1)])
def test_values_that_are_spelt_out_keep_their_layout(strides, tmp_path):
    (tmp_path / "pasted.txt").write_text(written(f'x: "f32[4, 3]{list(strides)}"', "return (x.sin(),)"))
    (graph,) = rowforge.read(tmp_path / "pasted.txt")
    x = torch.randn(40).index_fill(0, torch.tensor([4]), torch.nan)[4:].as_strided((4, 3), strides)
    (tmp_path / "script.py").write_text(script(replace(graph, operands=[replace(graph.operands[0], printed=x)])))
    torch.testing.assert_close(rowforge.read(tmp_path / "script.py")[0].inputs(0)[0], x, equal_nan=True)
