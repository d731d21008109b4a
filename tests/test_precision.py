from itertools import pairwise

import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge
from rowforge.core.errors import BadInput, Unsupported
from rowforge.models import dcn

CONFIG = dcn.Config(table_rows=(500,) * 3, bag_sizes=(3, 1, 9), width=32, bottom=(64,), rank=48, top=(64, 32), batch=64)


def batches(count, rows=256, seed=10):
    return [dcn.example_inputs(CONFIG, rows, seed + index) for index in range(count)]


def precisions(fast):
    layers = (line for line in fast.explain().steps if line.step in ("product", "lookup", "sum of a bag"))
    return [line.detail.split(",")[0] for line in layers]


def noise(fast, model, *inputs):
    with torch.no_grad():
        return float((fast(*inputs) - model(*inputs)).norm() / (model(*inputs) - model(*inputs).mean(0)).norm())


@pytest.fixture(scope="module")
def model():
    return dcn.build(CONFIG)


@pytest.fixture(scope="module")
def int8(model):
    return rowforge.compile(model, batches(1)[0], precision="int8", calibration=iter(batches(4)), strict=True)


@pytest.fixture(scope="module")
def bf16(model):
    return rowforge.compile(model, batches(1)[0], precision="bf16", strict=True)


@pytest.mark.parametrize(("precision", "limit"), [("int8", 0.06), ("bf16", 0.015)])
def test_every_layer_that_gains_is_narrow_and_scores_stay_close(request, model, precision, limit):
    fast = request.getfixturevalue(precision)
    assert precisions(fast).count("fp32") == 1  # The first, with 13 inputs.
    assert precisions(fast).count(precision) >= 10
    assert 0 < noise(fast, model, *batches(1, 999, seed=0)[0]) < limit
    assert fast.check(model, [batches(1, rows)[0] for rows in (0, 1, 7, 300)]).passed


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.3), ("bf16", 0.51)])
def test_a_saved_model_gives_the_same_scores_from_narrow_tables(request, model, precision, share, tmp_path):
    fast, (inputs,) = request.getfixturevalue(precision), batches(1, seed=0)
    fast.save(tmp_path / "narrow.rowforge")
    loaded = rowforge.load(tmp_path / "narrow.rowforge")
    assert torch.equal(loaded(*inputs), fast(*inputs)) and loaded.precision == precision
    assert str(loaded.explain()) == str(fast.explain())
    for held in (fast, loaded):
        tables = sum(x.nbytes for name, x in held._state.weights.items() if name.startswith("bags."))
        assert tables < share * sum(bag.weight.nbytes for bag in model.bags)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_scores_nan_and_leaves_the_other_rows_alone(request, precision, poison):
    fast, ((dense, ids, offsets),) = request.getfixturevalue(precision), batches(1, 9)
    clean = fast(dense, ids, offsets)
    dense[4, 12] = poison
    scores = fast(dense, ids, offsets)
    assert scores[4].isnan() and torch.equal(scores[:4], clean[:4]) and torch.equal(scores[5:], clean[5:])


def test_refresh_calibrates_again(model, tmp_path):
    rowforge.compile(model, batches(1)[0], precision="int8", calibration=batches(2)).save(tmp_path / "a.rowforge")
    fast, other, (inputs,) = rowforge.load(tmp_path / "a.rowforge"), dcn.build(CONFIG, seed=1), batches(1, seed=0)
    before = fast(*inputs)
    with pytest.raises(BadInput, match="needs calibration="):
        fast.refresh(other.state_dict())
    spoilt = other.state_dict() | {"bags.0.weight": other.bags[0].weight.index_fill(0, torch.tensor([499]), 1e4)}
    calm = [(dense, [ids[0] % 499, *ids[1:]], offsets) for dense, ids, offsets in batches(2)]
    with pytest.raises(BadInput, match="Compile the model again"):
        fast.refresh(spoilt, calibration=calm)
    assert torch.equal(fast(*inputs), before)
    fast.refresh(other.state_dict(), calibration=batches(2))
    assert noise(fast, other, *inputs) < 0.07


def test_refresh_in_bf16_needs_no_data(model):
    fast, other = rowforge.compile(model, batches(1)[0], precision="bf16"), dcn.build(CONFIG, seed=1)
    fast.refresh(other.state_dict())
    assert noise(fast, other, *batches(1)[0]) < 0.015


def mlp(*widths):
    layers = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def test_a_sensitive_layer_stays_in_a_higher_precision():
    """The second product sees a small signal on a large offset. Bytes lose it, and so does bfloat16."""
    model = Lambda(lambda m, x: m.c(m.b(m.a(x) + 200) - 200 * m.b.weight.sum(1)), a=mlp(64, 64), b=nn.Linear(64, 64))
    model.c = mlp(64, 32)
    fast = rowforge.compile(model, (torch.randn(8, 64),), precision="int8", calibration=[(torch.randn(300, 64),)])
    assert precisions(fast) == ["int8", "fp32", "int8"] and noise(fast, model, torch.randn(300, 64)) < 0.03
    assert "b.weight product is kept in its own precision" in str(fast.explain())


def test_a_table_with_a_huge_row_stays_in_bfloat16():
    model = Lambda(lambda m, ids: m.a(ids) + m.b(ids), a=nn.Embedding(100, 8), b=nn.Embedding(100, 8))
    model.b.weight.data[99] = 1e4
    ids = torch.arange(99)
    fast = rowforge.compile(model, (ids,), precision="int8", calibration=[(ids,)])
    assert sorted(precisions(fast)) == ["bf16", "int8"] and noise(fast, model, ids) < 0.02


def test_rare_large_values_and_inputs_of_unlike_sizes_do_not_ruin_the_other_scores():
    model, sizes = mlp(64, 64, 16), torch.logspace(-1, 1.5, 64)
    model[0].weight.data /= sizes
    calibration = torch.randn(2000, 64) * sizes
    calibration[::400, 5] *= 1000
    fast = rowforge.compile(model, (calibration[1:9],), precision="int8", calibration=[(calibration,)])
    assert precisions(fast) == ["int8", "int8"] and noise(fast, model, torch.randn(500, 64) * sizes) < 0.04


def test_tables_that_are_not_copied_stay_as_they_are(model):
    fast = rowforge.compile(model, batches(1)[0], precision="bf16", copy_tables=False)
    assert precisions(fast).count("fp32") == 4


def test_a_request_is_still_computed_once():
    model = Lambda(lambda m, user, item: m.top(torch.cat([user, item], 1)), top=mlp(96, 64, 16))
    data = [(torch.randn(1, 64), torch.randn(50, 32)) for _ in range(9)]
    user, item = data[0][0].expand(50, -1), data[0][1]
    fast = rowforge.compile(model, (user, item), shared=[0], precision="int8", calibration=data)
    assert precisions(fast).count("int8") == 3 and noise(fast, model, user, item) < 0.05


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs calibration="),
        (torch.ones(5, 32), "needs calibration="),
        ([], "is empty"),
        ([(torch.ones(0, 32),)], "is empty"),
        ([torch.ones(5, 32)], "tuple of"),
        ([(torch.ones(5, 32),)], "one result on all"),
        ([(torch.ones(5, 31),)], "calibration batch 0"),
        (
            [(torch.eye(32),), (torch.full((5, 32), torch.nan),)],
            "input has a NaN or an infinity in calibration batch 1",
        ),
    ],
)
def test_bad_calibration_data_is_refused(calibration, message):
    with pytest.raises(BadInput, match=message):
        rowforge.compile(mlp(32, 16), (torch.randn(4, 32),), precision="int8", calibration=calibration)


def test_other_precisions_take_no_calibration_data():
    with pytest.raises(BadInput, match="calibration= is for"):
        rowforge.compile(mlp(32, 16), (torch.randn(4, 32),), calibration=[(torch.randn(4, 32),)])
    with pytest.raises(Unsupported, match="no precision 'int4'"):
        rowforge.compile(mlp(32, 16), (torch.randn(4, 32),), precision="int4")


def test_a_graph_from_pt2e_runs_on_integer_products(model):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    x = torch.randn(64, 40)
    program = torch.export.export(mlp(40, 48, 8), (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=True)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = pt2e.prepare_pt2e(program.module(), quantizer)
    observed(x)
    quantized = pt2e.convert_pt2e(observed)
    fast = rowforge.compile(quantized, (x,), strict=True)
    assert precisions(fast) == ["int8", "int8"]
    assert fast.check(quantized, [(torch.randn(rows, 40),) for rows in (2, 300)]).passed
