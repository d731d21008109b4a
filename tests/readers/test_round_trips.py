"""PyTorch prints a model, pasting damages the text, and what is read back computes what the model does."""

import functools
import os
import subprocess
import sys

import printing
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import rowforge
from rowforge.core.errors import BadInput
from rowforge.models import MODELS


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, 8, mode="sum")
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.GELU(approximate="tanh"))
        self.norm = nn.LayerNorm(8)
        self.top = nn.Linear(12, 1)

    def forward(self, dense, ids, offsets):
        x = self.bottom(dense)
        x += 1
        both = torch.stack([self.norm(x), self.bag(ids, offsets)], 1)
        dots = torch.einsum("bik,bjk->bij", both, both).view(dense.size(0), -1)
        dots = dots.masked_fill(dots > 30, -torch.inf).softmax(-1)
        return self.top(torch.cat([x, dots], 1)).sigmoid(), both[:, 0, 1:3]


def ranker():
    torch.manual_seed(0)
    return Ranker().eval(), (torch.randn(6, 5), torch.randint(50, (21,)), torch.tensor([0, 2, 2, 9, 11, 17]))


PYTHON_FORMS = ["dynamo", "aten", "aten_unquoted", "repro_after_aot", "old_repro", "repro_after_dynamo"]
FORMS = [*PYTHON_FORMS, "exported", "node_list", "torchscript"]


@functools.cache
def sample(form):
    return getattr(printing, form)(*ranker())


@pytest.mark.parametrize("damage", printing.DAMAGE)
@pytest.mark.parametrize("form", FORMS)
def test_damage_changes_nothing(read, form, damage):
    graphs = read(printing.DAMAGE[damage](sample(form).text), **sample(form).options)
    assert len(graphs) == (2 if damage in ("twice", "two ranks") else 1)
    for graph in graphs:
        printing.assert_computes(graph, sample(form))


@pytest.mark.parametrize("form", [form for form in PYTHON_FORMS if form != "aten_unquoted"])
def test_reformatting_changes_nothing(read, form):
    (graph,) = read(printing.PYTHON_DAMAGE["black"](sample(form).text))
    printing.assert_computes(graph, sample(form))


@pytest.mark.parametrize("form", [form for form in FORMS if form != "node_list"])
def test_any_form_is_rebatched_and_runs_on_stand_ins(read, form):
    (graph,) = read(sample(form).text, batch=11)
    model, inputs = graph.as_model()
    assert sorted(tuple(x.shape) for x in inputs) == [(11,), (11, 5), (38,)]
    scores, _ = torch.export.export(model, inputs).module()(*inputs)
    assert scores.shape == (11, 1) and scores.isfinite().all() and scores.std() > 0


@pytest.mark.parametrize(
    ("name", "form"), [("dlrm", "aten"), ("dcn", "dynamo"), ("wukong", "exported"), ("shape_tokenizer", "exported")]
)
def test_the_reference_models(read, name, form):
    config = MODELS[name].PRESETS["small"]
    printed = getattr(printing, form)(MODELS[name].build(config), MODELS[name].example_inputs(config, 3))
    (graph,) = read(printing.DAMAGE["no indentation"](printed.text))
    printing.assert_computes(graph, printed)


@pytest.mark.parametrize("form", ["dynamo", "repro_after_aot"])
def test_a_signature_cut_off_anywhere(read, form):
    printed = sample(form)
    start = printed.text.index("def forward")
    end = printed.text.index("\n", start)
    for cut in range(start + 20, end - 2, 37) if form != "dynamo" else [end - 20, end - 130]:
        (graph,) = read(printed.text[:cut] + printed.text[end:])
        assert [x.shape for x in graph.arguments()] == [x.shape for x in printed.arguments]
        printing.assert_computes(graph, printed)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = functional.mse_loss(self.linear(x), x, reduction="none")
        y = checkpoint(torch.sin, y, use_reentrant=False)
        y[:, 0] = 2
        return torch.cond(x.sum() > 0, lambda a: torch.cond(a.max() > 1, torch.cos, torch.exp, (a,)), torch.neg, (y,))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("form", ["dynamo", "exported"])
def test_nested_graphs(read, form, sign):
    printed = getattr(printing, form)(Nested(), (sign * torch.rand(3, 4),))
    (graph,) = read(printing.DAMAGE["no indentation"](printed.text))
    printing.assert_computes(graph, printed)


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(20, 8), nn.Linear(8, 5)

    def forward(self, ids, labels):
        x = self.table(ids)[:, None]
        x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return (functional.cross_entropy(self.linear(x.mean((1, 2))), labels),)


def test_a_joint_graph_with_attention(read):
    printed = printing.joint(Loss(), (torch.randint(20, (3, 7)), torch.randint(5, (3,))))
    (graph,) = read(printed.text)
    printing.assert_computes(graph, printed)
    assert all(x.isfinite().all() for x in graph.module(*graph.arguments()))


def test_layers_that_a_repro_builds(read):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)).eval()
    x = torch.randn(5, 2, 4, 4)
    text = printing.generate_dynamo_fx_repro_string(torch.fx.symbolic_trace(model), [x], "inductor")
    (graph,) = read(text, weights=model.state_dict())
    printing.assert_computes(graph, printing.printed(model, [x], text))


def test_a_node_list_needs_shapes(read):
    text = str(
        torch.fx.symbolic_trace(lambda x, w: functional.gelu(x @ w, approximate="tanh")[:, :2].sum(dim=-1)).graph
    )
    with pytest.raises(BadInput, match=r"shape of `x`.*--weights.*sizes="):
        read(text)
    (graph,) = read(text, sizes={"x": "f32[3, 4]", "w": (4, 5)})
    x, w = graph.arguments()
    torch.testing.assert_close(graph.module(x, w), functional.gelu(x @ w, approximate="tanh")[:, :2].sum(-1))


def test_symbolic_sizes(read):
    model, inputs = ranker()
    shapes = ({0: torch.export.Dim("b", max=99)}, {0: torch.export.Dim("n")}, {0: torch.export.Dim.DYNAMIC})
    program = torch.export.export(model, inputs, dynamic_shapes=shapes)
    symbols = [str(node.meta["val"].shape[0]) for node in program.graph.find_nodes(op="placeholder")[-3:]]
    with pytest.raises(BadInput, match=rf"pasted.txt:3: `{symbols[0]}` is a symbolic size.*--size {symbols[0]}=64"):
        read(str(program))
    sizes = dict(zip(symbols, (9, 30, 9), strict=True))
    (graph,) = read(str(program), sizes=sizes, weights=model.state_dict())
    with pytest.raises(BadInput, match="exported for sizes"):
        read(str(program), sizes=dict.fromkeys(symbols, 100))
    bound, inputs = graph.as_model()
    assert inputs[1].shape == (30,)
    torch.testing.assert_close(bound(*inputs), model(*inputs))


TRAINING_STEP = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2))
x = torch.randn(6, 4)
torch._dynamo.mark_dynamic(x, 0)
torch.compile(model, backend="aot_eager")(x).sum().backward()
"""


def test_real_logs_and_structured_traces(read, tmp_path):
    logs = {"TORCH_LOGS": "graph_code,aot_joint_graph,aot_graphs", "TORCH_TRACE": str(tmp_path / "trace")}
    run = subprocess.run([sys.executable, "-c", TRAINING_STEP], env=os.environ | logs, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    (trace,) = (tmp_path / "trace").iterdir()
    for graphs in (read(run.stderr, batch=5), rowforge.read(trace, batch=5)):
        assert len(graphs) == 4  # Dynamo's, joint, forward and backward.
        shapes = [graph.module(*graph.arguments())[0].shape for graph in graphs]
        assert shapes == [(5, 2), (5, 2), (5, 2), (8, 4)]
    assert [graph.batch for graph in rowforge.read(trace)] == [6] * 4  # The trace logs what each symbol stood for.


GUARDED = """
[DUMP profiling_graph_executor_impl.cpp:667] graph(%x : Tensor):
[DUMP profiling_graph_executor_impl.cpp:667]   %1 : Float(3, 2), %2 : bool = prim::TypeCheck[types=[Float(3, 2)]](%x)
  %3 : Tensor = prim::If(%2)
    block0():
      %4 : Float(3, 2, strides=[2, 1], requires_grad=0, device=cpu) = prim::TensorExprGroup_0(%1)
      -> (%4)
    block1():
      %5 : Function = prim::Constant[name="fallback_function", fallback=1]()
      %6 : Tensor = prim::CallFunction(%5, %x)
      -> (%6)
  return (%3)
with prim::TensorExprGroup_0 = graph(%x : Float(3, 2, strides=[2, 1], requires_grad=0, device=cpu)):
  %1 : Float(2, strides=[1], requires_grad=0, device=cpu) = prim::Constant[value= 1.5000 -2.0000 [ CPUFloatType{2} ]]()
  %2 : Float(3, 2, strides=[2, 1], requires_grad=0, device=cpu) = aten::mul(%x, %1)
  return (%2)
"""


def test_a_fusion_group_behind_its_guard(read):
    (graph,) = read(GUARDED)
    (x,) = graph.arguments()
    assert x.shape == (3, 2) and torch.equal(graph.module(x), x * torch.tensor([1.5, -2]))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_that_only_calls_its_submodules_says_what_to_print(read):
    with pytest.raises(BadInput, match="inlined_graph"):
        read(str(torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(3, 2)).graph))


def test_a_backward_graph_is_rebatched_along_its_gradients(read):
    signature = 'relu: "f32[4, 4]", t: "f32[4, 4]", tangents_1: "f32[4, 4]"'
    (graph,) = read(printing.written(signature, "return (tangents_1 @ t, tangents_1.t() @ relu)"), batch=7)
    assert [x.shape for x in graph.arguments()] == [(7, 4), (4, 4), (7, 4)]
