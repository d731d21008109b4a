import torch
from harness import Lambda, assert_matches_eager, floats, kinds
from torch import nn


def test_bags_write_straight_into_the_concatenation():
    model = Lambda(
        lambda m, x, ids: torch.cat([m.dense(x).relu(), m.a(ids), m.b(ids)], 1),
        dense=nn.Linear(3, 9),
        a=nn.EmbeddingBag(10, 17),
        b=nn.EmbeddingBag(10, 8, mode="max"),
    )
    plan = assert_matches_eager(model, lambda rows: (torch.randn(rows, 3), torch.randint(10, (rows, 4))))
    assert plan.fallback_ops == [] and plan.copies == 0 and len(plan.steps) == 3


def test_a_cross_layer_is_an_epilogue():
    model = Lambda(lambda m, x: x * m.up(m.down(x)) + x, down=nn.Linear(50, 8, bias=False), up=nn.Linear(8, 50))
    assert kinds(assert_matches_eager(model, floats([50]))) == ["product", "product"]


def test_an_epilogue_writes_into_a_strided_concatenation():
    model = Lambda(lambda m, x: torch.cat([m.a(x).tanh(), m.b(-x)], -1), a=nn.Linear(4, 9), b=nn.Linear(4, 20))
    assert kinds(assert_matches_eager(model, floats([3, 4]))) == ["product", "product"]


def test_a_chain_of_pointwise_operators_and_views_is_one_step():
    model = Lambda(lambda m, x: (x.mT[:, 1:] * 2).sigmoid().unsqueeze(1) - 1)
    assert kinds(assert_matches_eager(model, floats([3, 21]))) == ["pointwise"]


def test_a_long_chain_stays_small():
    plan = assert_matches_eager(nn.Sequential(*[nn.GELU("tanh"), nn.Softplus()] * 10), floats([9]), (3, 4))
    assert len(plan.steps) <= 20


def test_terms_too_many_for_the_cache_are_summed_as_they_are_made():
    model = Lambda(lambda m, x: (x.unsqueeze(1) * m.kernel).sum(-1), kernel=torch.randn(16, 300, 16))
    assert not assert_matches_eager(model, floats([300, 16]), (1, 19)).fallback_ops


def test_a_row_too_large_for_the_cache_is_left_to_aten():
    plan = assert_matches_eager(nn.Tanh(), floats([70_000]), (1, 2), example=2)
    assert "fit in cache" in plan.fallback_ops[0].reason


def test_fields_that_are_picked_in_pairs_are_read_where_they_lie():
    first, second = torch.triu_indices(6, 6, 1)
    model = Lambda(lambda m, x: (x[:, m.first] * x[:, m.second]).sum(2), first=first, second=second)
    assert "gather" not in kinds(assert_matches_eager(model, floats([6, 19])))
