import pytest
import torch
from harness import Lambda, assert_matches_eager, floats, kinds, on_every_engine
from torch import nn


def with_equals(extent):
    torch.manual_seed(extent)
    x = torch.randn(12, extent)
    x[1, -1], x[2], x[3, ::3], x[4, extent // 2], x[5] = 9, torch.arange(extent), 8, torch.nan, -torch.inf
    x[6], x[7], x[8], x[9] = x[6].round(), (x[7] * 8).round(), x[8].sign() * 0, x[9].log()
    x[10] = torch.arange(extent) // 3
    return x


def assert_as_aten(function, x, fallbacks=()):
    for fast in on_every_engine(Lambda(lambda m, x: function(x)), (x[:3].clone(),)).values():
        assert [fallback.op for fallback in fast.explain().fallback_ops] == list(fallbacks)
        for rows in (x, x[:1], x[:0]):
            torch.testing.assert_close(fast(rows), function(rows), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("extent", "count"), [(64, 1), (131, 2), (5003, 6), (5003, 77)])
def test_the_best_of_many_are_atens_even_among_equals(extent, count):
    assert_as_aten(lambda x: (*x.topk(count), *x.topk(count, largest=False, sorted=False)), with_equals(extent))


@pytest.mark.parametrize("extent", [1, 2, 7, 300])
def test_stable_sorts_and_sorted_values(extent):
    def ranked(x):
        return *x.sort(stable=True), x.argsort(descending=True, stable=True), x.sort()[0], x.topk(-(-extent // 2))[0]

    assert_as_aten(ranked, with_equals(extent))


def test_ranking_along_an_inner_axis_and_in_bfloat16():
    x = with_equals(390).view(-1, 130, 3)
    assert_as_aten(lambda x: (*x.topk(2, 1), *x.sort(dim=1, stable=True), *(x * 3).bfloat16().topk(2, 1)), x)


def test_indices_stay_with_aten_where_it_has_another_order_for_equals():
    assert_as_aten(lambda x: (x.topk(3)[1], x.argsort()), with_equals(100), ["aten.topk.default", "aten.sort.default"])


def test_the_scores_of_a_large_catalogue_never_leave_the_call():
    def best(m, x):
        return (m.items(x).masked_fill(m.hidden, -torch.inf) / 2).topk(5).values

    model = Lambda(best, items=nn.Linear(8, 70_001), hidden=torch.rand(70_001) < 0.5)
    plan = assert_matches_eager(model, floats([8]), batches=(1, 37))
    assert plan.fallback_ops == [] and kinds(plan).count("ranking") == 1 and len(plan.regions) == 1
