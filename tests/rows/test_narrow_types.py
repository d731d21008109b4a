"""Models that come in bfloat16, or already quantized."""

import pytest
import torch
from harness import Lambda, assert_matches_eager, floats, kinds, on_every_engine
from torch import nn

from rowforge.core.quantized import dequantize, dequantize_channels, quantize


def details(plan, kind):
    return [line.detail.split(",")[0] for line in plan.steps if line.step == kind]


def ranker():
    def score(m, dense, ids):
        x0 = torch.cat([m.bottom(dense), m.bag(ids), m.table(ids[:, 0])], 1)
        return m.top(m.norm(x0 * m.cross(x0) + x0)).softmax(1)

    parts = {"bottom": nn.Sequential(nn.Linear(13, 24), nn.ReLU()), "bag": nn.EmbeddingBag(50, 17, mode="mean")}
    parts |= {"table": nn.Embedding(50, 9), "cross": nn.Linear(50, 50), "top": nn.Linear(50, 3)}
    return Lambda(score, norm=nn.LayerNorm(50), **parts)


@pytest.mark.parametrize("pack", [True, False])
def test_a_bfloat16_module_runs_natively_on_bfloat16_weights(pack):
    def draw(rows):
        return torch.randn(rows, 13).bfloat16(), torch.randint(50, (rows, 4))

    plan = assert_matches_eager(ranker().bfloat16(), draw, pack=pack)
    assert plan.fallback_ops == [] and details(plan, "product") == ["bf16"] * 2 * pack
    assert details(plan, "lookup") == ["bf16"]


def test_an_autocast_region_runs_natively():
    with torch.autocast("cpu", torch.bfloat16):
        plan = assert_matches_eager(ranker(), lambda rows: (torch.randn(rows, 13), torch.randint(50, (rows, 4))))
    assert plan.fallback_ops == [] and details(plan, "product") == ["bf16"] * 2


def test_casts_comparisons_and_buckets_see_the_values_that_eager_rounds():
    def run(m, x):
        y = x.bfloat16()
        return y.float(), (y * 3.3).long(), (y * 2.2).floor(), y * 1.7 > 0.1, y == 0.1, y

    model = Lambda(run)
    special = [0.1, torch.nan, torch.inf, 3.4e38, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8]
    x = torch.cat([torch.randn(300, 7) * 99, torch.randn(300, 7) / 9, torch.tensor([special])])
    for fast in on_every_engine(model, (x[:9],)).values():
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0, equal_nan=True)
        assert fast.explain().fallback_ops == []


def test_bytes_are_cast_moved_and_compared_but_their_arithmetic_is_left_to_aten():
    def run(m, x):
        signed, unsigned = (x * 99).int().to(torch.int8), (x * 99).int().to(torch.uint8)
        return torch.cat([signed, signed[:, 1:3]], 1), unsigned.float(), unsigned > 200, signed.sum(1), signed * 3

    plan = assert_matches_eager(Lambda(run), floats([21]))
    assert [fallback.op for fallback in plan.fallback_ops] == ["aten.mul.Tensor"]


@pytest.mark.parametrize(("dtype", "zero"), [(torch.int8, 0), (torch.int8, -9), (torch.uint8, 131)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_of_dequantized_values_is_done_in_integers_with_the_graphs_scales(dtype, zero, transposed):
    limits = torch.iinfo(dtype)

    def through_bytes(x):
        return dequantize(quantize(x, 0.02, zero, limits.min, limits.max, dtype), 0.02, zero)

    def run(m, x):
        if transposed:
            y = through_bytes(x) @ dequantize_channels(m.weight.T, m.scales, m.zeros, 1) + m.bias
        else:
            y = nn.functional.linear(through_bytes(x), dequantize_channels(m.weight, m.scales, m.zeros, 0), m.bias)
        return y, nn.functional.linear(through_bytes(y.relu()), dequantize(m.weight.T, 0.01, 0))

    parts = {"weight": torch.randint(-128, 128, (40, 70), dtype=torch.int8), "zeros": torch.randint(-5, 5, (40,))}
    model = Lambda(run, scales=torch.rand(40) / 500, bias=torch.randn(40), **parts)
    plan = assert_matches_eager(model, floats([3, 70]))
    assert plan.fallback_ops == [] and details(plan, "product") == ["int8"] * 2


@pytest.mark.parametrize(("width", "bag"), [(37, 5), (230, 700)])
def test_an_int8_table_is_read_as_bytes_and_scaled_as_it_is_pooled(width, bag):
    table = torch.randint(-128, 128, (90, width), dtype=torch.int8)
    table[:, 0], table[:, 1] = -128, 127
    model = Lambda(lambda m, ids: nn.functional.embedding_bag(ids, m.table.float(), mode="sum") * 0.3, table=table)
    plan = assert_matches_eager(model, lambda rows: (torch.randint(90, (rows, bag)),))
    assert kinds(plan) == ["sum of a bag"] and details(plan, "sum of a bag") == ["int8"]
