import io
import sys

import pytest
import torch
from printing import traced, written

import rowforge
from rowforge.core.errors import BadInput
from rowforge.readers import paste

X = 'x: "f32[4, 3]"'


@pytest.mark.parametrize(
    "line",
    [
        "y = open(PATH, 'w')",
        "y = torch.save(x, PATH)",
        "y = aten.save(x, PATH)",
        "y = torch.from_file(PATH, True, 4)",
        "y = aten.from_file.default(PATH, True, 4)",
        "y = x.numpy().tofile(PATH)",
        "y = __import__('pathlib').Path(PATH).touch()",
        "y = torch.nn.functional.torch.save(x, PATH)",
        "y = torch.ops.load_library(PATH)",
        "y = x.__class__",
        "y = x.apply_(print)",
        "y = (lambda: open(PATH, 'w'))()",
        "y = [open(PATH, 'w') for _ in x]",
        "import pathlib",
        "y = aten.no_such_operator.default(x)",
        "y = [0] * 10000000000",
        "y = 9 ** 9 ** 9 ** 9",
        "y = x.expand(1000000000, 4, 3).unbind()",
        "y = aten.relu.default(z)",
        "y = aten.mm.default(x, x)",
        "y = aten.relu.default(x, **x)",
        "y = " + "(" * 100 + "x" + ")" * 100,
        "y = " + "-" * 100 + "x",
        "y = x" + " + x" * 5000,
    ],
    ids=lambda line: line[:40],
)
def test_what_is_no_tensor_operation_is_refused_with_its_line(read, tmp_path, line):
    target = tmp_path / "written"
    with pytest.raises(BadInput, match=r"pasted.txt:3: "):
        read(written(X, line.replace("PATH", repr(str(target))), "return (x,)"))
    assert not target.exists()


def test_a_preamble_is_skipped_unread(read, tmp_path):
    target = tmp_path / "written"
    preamble = f"open({str(target)!r}, 'w')\ntorch._dynamo.config.load_config(b'\\x80\\x04')\nx = {{<bound method>\n"
    assert len(read(preamble + written(X, "return (x.relu(),)"))) == 1
    assert not target.exists()


@pytest.mark.parametrize(("annotation", "complaint"), [("f32[4, 4]", r"f32\[4, 4\]"), ("i64[4, 3]", r"i64\[4, 3\]")])
def test_a_wrong_annotation_is_reported_with_its_line(read, annotation, complaint):
    with pytest.raises(BadInput, match=rf"pasted.txt:4: .*{complaint}.*f32\[4, 3\]"):
        read(written(X, "y = x + 1", f'z: "{annotation}" = aten.relu.default(y)', "return (z,)"))


@pytest.mark.parametrize(
    ("pasted", "complaint"),
    [
        ("", "no graph was found"),
        ("def forward(self, x):\n    return self.net(x)", "no graph was found"),
        ("kernel = async_compile.triton('k', '''\n@triton.jit\n", "generated kernel code.*post_grad_graphs"),
        ("graph(%x : Float(2)):\n  %1 : Float(2) = onnx::Relu(%x)\n  return (%1)", "ONNX.*export"),
        ("opcode    name  target  args  kwargs\n-----  ----\nplaceholder x x () {}", "print_tabular.*print_readable"),
        ("exported_program = torch.export.load('exported_program.pt2')", "AOTInductor"),
        (written(f"{X}, x", "return (x,)"), "two arguments are called `x`"),  # Found by fuzzing.
        (written(X, "y = x + 1"), "cut off before its `return`"),
        (written(X, "y = torch.ops.mylib.fused.default(x)", "return (y,)"), "no output can be computed.*mylib.fused"),
        ("graph(%x : Float(2)):\n%1 : Tensor = g::A(%x)\nreturn (%1)\nwith g::A = graph(%x : Tensor):\n"
         "%1 : Tensor = g::A(%x)\nreturn (%1)", "calls itself"),
    ],
)  # fmt: skip
def test_what_cannot_be_read_is_named(read, pasted, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(pasted)


def test_a_graph_too_large_for_the_machine_is_read_but_not_allocated(read):
    (graph,) = read(written('x: "f32[1000000000, 100000]"', "return (x.relu(),)"))
    with pytest.raises(BadInput, match=r"needs .* GiB.*--batch"):
        graph.as_model()


def test_tuples_that_double_at_every_line(read):
    with pytest.raises(BadInput, match="at most 100,000 values"):
        read(written(X, "a = ()", *["a = (a, a)"] * 60, "return (x, a)"))


def test_a_wrong_size_is_reported_with_its_line(read):
    with pytest.raises(BadInput, match=r":3: .*Sym\(2\*s0\).*give 12"):
        read(written('x: "f32[s0, 3]"', 'n: "Sym(2*s0)" = aten.sym_numel.default(x)', "return (x * n,)"), batch=4)


def test_a_file_past_the_limit(read, monkeypatch):
    monkeypatch.setattr(paste, "MAX_BYTES", 1 << 20)
    with pytest.raises(BadInput, match="at most 1 MiB"):
        read("x" * (2 << 20))


def test_a_missing_file(tmp_path):
    with pytest.raises(BadInput, match="No such file"):
        rowforge.read(tmp_path / "absent.txt")


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(written(X, "return (-x,)").encode())))
    (graph,) = rowforge.read("-")
    (x,) = graph.arguments()
    assert torch.equal(graph.module(x)[0], -x)


def test_names_that_mean_something_to_python_or_pytorch(read):
    names = ["torch", "training", "device", "forward", "é", "inf", "_buffers", "__class__"]
    signature = ", ".join(f'{name}: "f32[2]"' for name in names)
    (graph,) = read(
        written(signature, f"return ({' + '.join(names)} + self.code + self.é,)"), sizes={"code": [2], "é": [2]}
    )
    assert graph.module(*graph.arguments())[0].shape == graph.as_model()[0](*graph.inputs())[0].shape == (2,)


def test_lost_values_spoil_only_what_depends_on_them(read):
    (graph,) = read(
        written(
            X,
            "kept = x + 1",
            "buffer = x * 2",
            "row = buffer[0]",
            "summed = torch.ops._c10d_functional.all_reduce.default(x, 'sum', '0')",
            "torch.ops.higher_order.triton_kernel_wrapper_mutation(kernel_idx = 0, kwargs = {'out': buffer})",
            "return (kept, summed + 1, row, x[x > 0])",
        )
    )
    (x,) = graph.arguments()
    kept, *lost = graph.module(x)
    assert torch.equal(kept, x + 1) and lost == [None] * 3
    notes = "\n".join(graph.notes)
    assert all(f"Output {index}" in notes for index in (1, 2, 3)) and "all_reduce" in notes


def test_a_constant_of_unknown_shape_loses_only_its_outputs(read):
    (graph,) = read(written(X, "c = self._tensor_constant0", "return (x * 2, x[c].sum(), c)"))
    assert [output is None for output in graph.module(*graph.arguments())] == [False, True, True]
    assert any("Output 1, 2" in note and "_tensor_constant0" in note for note in graph.notes)


def test_a_failing_assertion_of_the_graph(read):
    pasted = written('n: "Sym(s0)", x: "f32[s0]"', "aten._assert_scalar.default(n >= 4, 'too few')", "return (x + n,)")
    assert read(pasted, sizes={"s0": 4})[0].arguments()[0] == 4
    with pytest.raises(BadInput, match=r":3: .*assertion"):
        read(pasted, sizes={"s0": 3})


def test_an_overload_that_was_renamed(read):
    sample = traced(lambda x: x.view(2, 6).sum(1), torch.randn(4, 3))
    (graph,) = read(sample.text.replace("sum.dim_IntList", "sum.SymInt"))
    torch.testing.assert_close(graph.module(*sample.arguments), sample.expected[0])
