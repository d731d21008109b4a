"""A graph printed at one batch size, and read at another, computes what its source does there."""

import pytest
import torch
from printing import traced, written
from torch.nn import functional

from rowforge.core.errors import BadInput

W, TABLE = torch.randn(4, 4), torch.randn(9, 4)


def floats(*shape):
    return lambda rows: torch.randn(rows, *shape)


# Printed at a batch of 4, which is also every width.
CASES = {
    "square": (lambda w, x: functional.linear(x, w).relu(), floats(4)),
    "folded": (lambda w, x: (x.reshape(-1, 4) @ w).view(len(x), 4, 4).sum(1), floats(4, 4)),
    "batch inside": (
        lambda w, x: (x.transpose(0, 1).reshape(-1, 4) @ w).view(4, len(x), 4).transpose(0, 1),
        floats(4, 4),
    ),
    "factories": (lambda w, x: torch.cat([x @ w, torch.ones(len(x), 4), torch.arange(len(x))[:, None]], 1), floats(4)),
    "expanded": (lambda w, x: torch.bmm(w.expand(len(x), 4, 4), x) @ w, floats(4, 4)),
    "whole slice": (lambda w, x: torch.ops.aten.slice(x, 0, 0, len(x)) @ w, floats(4)),
    "doubled": (lambda w, x: torch.cat([x, -x]) @ w, floats(4)),
    "bags": (lambda w, ids: functional.embedding_bag(ids, w), lambda rows: torch.randint(4, (rows, 4))),
    "gather": (lambda w, x: (x @ w).gather(1, x.argmax(1, keepdim=True)), floats(4)),
    "convolution": (lambda w, x: functional.conv1d(x, w[:, :, None]).flatten(1), floats(4, 4)),
    "attention": (lambda w, x: functional.scaled_dot_product_attention(x @ w, x, x), floats(4, 4, 4)),
}


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("case", CASES)
def test_rebatching(read, case, rows):
    function, draw = CASES[case]
    (graph,) = read(traced(function, W, draw(4)).text, batch=rows)
    x = draw(rows)
    assert [a.shape for a in graph.arguments()] == [W.shape, x.shape]
    assert [operand.role for operand in graph.operands] == ["weight", "input"]
    torch.testing.assert_close(graph.module(W, x), function(W, x))


def test_a_model_takes_any_batch_once_the_axis_is_found(read):
    function, draw = CASES["folded"]
    model, _ = read(traced(function, W, draw(4)).text, weights={"w_1": W})[0].as_model()
    torch.testing.assert_close(model(x := draw(9)), function(W, x))


def test_offsets_that_include_the_end(read):
    def function(table, ids, offsets):
        return functional.embedding_bag(ids, table, offsets, include_last_offset=True).view(len(offsets) - 1, 2, 2)

    (graph,) = read(traced(function, TABLE, torch.randint(9, (12,)), torch.tensor([0, 3, 6, 9, 12])).text, batch=6)
    table, ids, offsets = graph.arguments()
    assert (len(ids), len(offsets), offsets[0], offsets[-1]) == (18, 7, 0, 18)
    torch.testing.assert_close(graph.module(table, ids, offsets), function(table, ids, offsets))


def test_an_ambiguous_axis_takes_a_flag(read):
    pasted = written('a: "f32[6, 2]", b: "f32[3, 5]"', "return (a.relu(), b.relu())")
    assert read(pasted)[0].batch is None
    with pytest.raises(BadInput, match=r"ambiguous.*--batch-axis"):
        read(pasted, batch=8)
    (graph,) = read(pasted, batch=8, batch_axes={"b": 1})
    assert [x.shape for x in graph.arguments()] == [(6, 2), (3, 8)]


@pytest.mark.parametrize(
    ("shape", "line", "complaint"),
    [
        ("6, 2", "x[:3]", "slice on line 3 fixes its size"),
        ("6, 2", "x.view(4, 3)", "reshape on line 3 fixes its size"),
        ("1, 2", "x + 1", "size 1"),
    ],
)
def test_a_batch_that_cannot_change(read, shape, line, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(written(f'x: "f32[{shape}]"', f"return ({line},)"), batch=8)


def test_a_reduction_over_the_batch_is_noted(read):
    (graph,) = read(written('x: "f32[6, 2]"', "return (x.sum(0) / 6,)"), batch=8)
    assert any("sum on line 3 reduces over the batch" in note for note in graph.notes)
