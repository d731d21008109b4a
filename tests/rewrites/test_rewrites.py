"""Each case shows that a rewrite fired, by what is left of the graph, and that the result is right."""

import pytest
import torch
from harness import Lambda, assert_matches_eager, captured, floats
from torch import nn

from rowforge.core.graph import derived_from, is_tensor, operator_name, weights
from rowforge.rewrites import simplify


def operators_left(model, draw):
    assert assert_matches_eager(model, draw, (1, 9)).fallback_ops == []
    graph = simplify(captured(model, draw(5)).variants[0].graph)
    constants = derived_from(graph, weights(graph))
    calls = [node for node in graph.nodes if node.op == "call_function" and is_tensor(node) and node not in constants]
    return [operator_name(node).removeprefix("aten.").partition(".")[0] for node in calls]


def ids(rows):
    return (torch.randint(10, (rows, 4)),)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x @ m.w,
        lambda m, x: m.w.T @ x.mT,
        lambda m, x: m.w.T @ x[:, 0].T,
        lambda m, x: torch.einsum("bfk,kn->bfn", x, m.w),
        lambda m, x: torch.addmm(m.w[:1], x[:, 0], m.w),
        lambda m, x: x[:, 0] @ m.w[:, 0],
    ],
)
def test_every_product_with_a_weight_becomes_linear(function):
    left = operators_left(Lambda(function, w=torch.randn(6, 7)), floats([3, 6]))
    assert left.count("linear") == 1 and not {"mm", "bmm", "addmm", "mv"} & set(left)


def test_a_sum_of_embeddings_is_a_bag():
    assert operators_left(Lambda(lambda m, x: m.table(x).sum(1), table=nn.Embedding(10, 5)), ids) == ["bag"]


def test_a_bag_of_a_matrix_needs_no_offsets():
    assert operators_left(nn.EmbeddingBag(10, 5).eval(), ids) == ["bag"]


def test_batch_norm_is_one_multiply_and_add():
    norm = nn.BatchNorm1d(5).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    assert operators_left(norm, floats([5])) == ["mul", "add"]


def test_repeats_and_idle_moves_go():
    def forward(m, x):
        return x.tanh().clone().mT.mT[:].view(-1, 12).view(-1, 3, 4) * x.float().detach().tanh()

    assert operators_left(Lambda(forward), floats([3, 4])) == ["tanh", "mul"]


def test_draws_are_neither_merged_nor_reordered():
    def forward(m, x):
        return torch.rand_like(x.tanh()) - torch.rand_like(x) + torch.rand(4)

    plan = assert_matches_eager(Lambda(forward), floats([4]), (1, 9))
    assert sum("rand" in fallback.op for fallback in plan.fallback_ops) == 3


def test_a_graph_that_reads_by_address_keeps_its_layouts():
    model = Lambda(lambda m, x: (x.mT * 2).as_strided((x.shape[0], 12), (12, 1)))
    plan = assert_matches_eager(model, floats([3, 4]), (2, 9))
    assert plan.steps == [] and "as_strided" in plan.fallback_ops[0].reason
