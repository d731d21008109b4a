"""Each case shows by the plan that an optimization fired, and that the result is right."""

from itertools import combinations

import pytest
import torch
from harness import Lambda, assert_matches_eager, floats, kinds, on_every_engine
from torch import nn
from torch.nn import functional as F

import rowforge
from rowforge.core.errors import OutOfRange


def native(model, draw, batches=(0, 1, 9)):
    plan = assert_matches_eager(model, draw, batches)
    assert plan.fallback_ops == []
    return plan


def products(plan):
    return [line.size for line in plan.steps if line.step == "product"]


def lively(model):
    for name, tensor in model.state_dict().items():
        if "running" in name:
            tensor.uniform_(0.5, 2)
    return model.eval()


def test_experts_with_their_norms_are_one_product():
    experts = nn.ModuleList(nn.Sequential(nn.Linear(9, n, n > 6), nn.BatchNorm1d(n), nn.Tanh()) for n in (6, 7, 8))
    plan = native(lively(Lambda(lambda m, x: torch.cat([e(x) for e in m.experts], 1), experts=experts)), floats([9]))
    assert [line[1:] for line in plan.steps] == [("product", "9 to 21", "fp32, add, tanh")]


def test_merged_weights_follow_a_refresh():
    def build():
        return Lambda(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(4, 6), b=nn.Linear(4, 6))

    fast, other = rowforge.compile(build(), floats([4])(3)), build()
    fast.refresh(other.state_dict())
    assert products(fast.explain()) == ["4 to 12"] and fast.check(other, [floats([4])(9)]).passed


def test_a_loop_over_pairs_of_fields_is_a_step_for_each_field():
    def forward(m, x):
        return torch.cat([f(a) * b for f, (a, b) in zip(m.layers, combinations(x.split(1, 1), 2), strict=True)], 1)

    plan = native(Lambda(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(10))), floats([5, 8]))
    assert products(plan) == ["8 to 32", "8 to 24", "8 to 16", "8 to 8"] and len(plan.steps) == 4


def test_a_target_is_multiplied_once_for_its_whole_history():
    def forward(m, target, history):
        target = target.unsqueeze(1).expand_as(history)
        return m.score(torch.cat([target, history, target - history, target * history], -1).view(-1, 32))

    plan = native(Lambda(forward, score=nn.Linear(32, 9)), floats([8], [7, 8]))
    assert sorted(products(plan)) == ["16 to 9, 7 times", "8 to 9"]


def test_a_transformer_finishes_only_the_token_that_is_used():
    layer = nn.TransformerEncoderLayer(8, 2, 40, activation=nn.LeakyReLU(), batch_first=True)
    model = Lambda(lambda m, x: m.layer(x, src_key_padding_mask=F.pad(x[:, 1:, 0] > 0, (1, 0)))[:, -1], layer=layer)
    assert products(native(model, floats([6, 8]), (1, 9))) == ["8 to 24, 6 times", "8 to 8", "8 to 40", "40 to 8"]


def test_ids_of_a_part_that_is_not_used_are_still_checked():
    model = Lambda(lambda m, ids: m.table(ids).tanh()[:, 0], table=nn.Embedding(5, 3))
    with pytest.raises(OutOfRange):
        rowforge.compile(model, (torch.randint(5, (4, 3)),))(torch.tensor([[0, 1, 5]]))


def test_a_part_of_a_concatenation_is_not_the_input_itself():
    x = torch.randn(4, 3)
    parts = rowforge.compile(Lambda(lambda m, x: torch.cat([x, x * 2], 1).chunk(2, 1)), (x,))(x)
    assert parts[0].data_ptr() != x.data_ptr() and torch.equal(parts[0], x)


@pytest.mark.parametrize(("queries", "keys"), [(5, 7), (150, 301)], ids=["short", "long"])
def test_attention_with_masked_keys(queries, keys):
    def draw(rows):
        mask = torch.rand(rows, 1, 1, keys) > 0.3
        mask[1:2] = False
        return *floats([2, queries, 10], [2, keys, 10], [2, keys, 10])(rows), mask

    plan = assert_matches_eager(Lambda(lambda m, *args: F.scaled_dot_product_attention(*args)), draw, (1, 3), 4)
    assert ("attention" in kinds(plan)) == (queries > 5) and not any("attention" in x.op for x in plan.fallback_ops)


def test_a_long_sequence_runs_a_token_at_a_time():
    model = nn.Sequential(nn.Linear(8, 300), nn.LayerNorm(300), nn.GELU(), nn.Linear(300, 5))
    assert products(native(model, floats([257, 8]), (0, 1, 3))) == ["8 to 300", "300 to 5"]


def test_so_does_a_batch_that_is_fixed_at_one():
    model = Lambda(lambda m, x: m.layer(x.view(1, 257, 8)).tanh(), layer=nn.Linear(8, 300))
    assert products(rowforge.compile(model, floats([257, 8])(1), strict=True).explain()) == ["8 to 300"]


def test_so_does_a_sequence_of_any_length():
    model, shapes = (
        nn.Sequential(nn.Linear(4, 9), nn.Tanh()).eval(),
        ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},),
    )
    fast = rowforge.compile(model, (torch.randn(3, 5, 4),), dynamic_shapes=shapes, strict=True)
    assert fast.check(model, [(torch.randn(a, b, 4),) for a, b in [(1, 1), (2, 0), (2, 7), (30, 20)]]).passed


def test_an_image_model_has_one_path_and_no_norms():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(20), nn.Conv2d(8, 4, 1)
    plan = assert_matches_eager(
        lively(nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 5))), floats([3, 64, 64]), (1, 3)
    )
    assert not any("norm" in x.op for x in plan.fallback_ops) and not plan.notes and products(plan) == ["36 to 5"]


def test_ranks_and_counts_treat_ties_and_nan_as_eager_does():
    x = torch.tensor([[1, 3, 3, -2], [torch.nan, 5, torch.nan, -torch.inf], [0, 0, 0, 0], [2, torch.inf, 1, torch.nan]])

    def forward(m, x):
        tops = x.topk(3).values, x.topk(2, largest=False).values
        return x.argmax(1), *x.min(1), *tops, x.cumsum(1), torch.bucketize(x, m.edges), x.logsumexp(1), x.nan_to_num()

    model = Lambda(forward, edges=torch.tensor([0.0, 1, 3]))
    for fast in on_every_engine(model, (x,)).values():
        assert fast.explain().fallback_ops == []
        torch.testing.assert_close(list(fast(x)), list(model(x)), equal_nan=True)


def test_indexing_that_stays_within_each_row():
    def forward(m, x, last):
        y = x.tanh()
        y[x[..., 0] > 0] = 2
        return y[torch.arange(x.shape[0]), last]

    native(Lambda(forward), lambda rows: (torch.randn(rows, 5, 3), torch.randint(-5, 5, (rows,))))


def test_the_top_of_equals_are_the_ones_that_eager_picks():
    model, x = Lambda(lambda m, x: (x > 0).float().topk(5).indices), torch.randn(9, 40)
    assert torch.equal(rowforge.compile(model, (x,))(x), model(x))


def test_a_scatter_checks_its_positions():
    fast = rowforge.compile(
        Lambda(lambda m, x, at: x.scatter(1, at, 2.0)), (torch.randn(3, 4), torch.ones(3, 1).long())
    )
    with pytest.raises(OutOfRange, match="index 4 is out of range"):
        fast(torch.randn(1, 4), torch.tensor([[4]]))
