import pytest
import torch
import torch.nn.functional as F

from rowforge.models import MODELS


def test_products_of_one_input_are_merged_and_aligned(gpu):
    def model(w, x):
        return F.linear(x, w[0], w[1]) * F.linear(x, w[2], w[3]), F.linear(x, w[4], w[5])

    model = gpu.model(model, (5, 13), (5,), (5, 13), (5,), (3, 13), (3,))
    fast = gpu.matches_eager(model, lambda batch: (torch.randn(batch, 13),), autocast=True)
    assert [line.size for line in fast.explain().steps if line.place == "library"] == ["16"]
    assert all(result.is_contiguous() for result in fast(gpu.put(torch.randn(4, 13))))


@pytest.mark.parametrize(
    "spelling",
    [lambda w, x: w @ x, lambda w, x: torch.bmm(w.expand(x.shape[0], -1, -1), x), lambda w, x: (x.mT @ w.T).mT],
)
def test_compressions_of_the_middle_axis_are_one_product(gpu, spelling):
    model = gpu.model(lambda w, x: torch.cat([spelling(w[0], x), spelling(w[1], x).relu()], 1), (3, 75), (4, 75))
    fast = gpu.matches_eager(model, lambda batch: (torch.randn(batch, 75, 16),), autocast=True)
    assert gpu.steps(fast) == ["rowwise", "mix", "rowwise"]


@pytest.mark.parametrize(("rows", "depth", "width"), [(96, 48, 128), (3, 11, 24)])
def test_a_shallow_compression_computes_its_input_as_it_goes(gpu, rows, depth, width):
    def draw(batch):
        return torch.randn(batch, depth, width), torch.randn(3, depth, width), torch.randint(3, (batch,))

    model = gpu.model(lambda w, x, user, owner: w[0] @ (x + user[owner]).exp(), (rows, depth))
    assert gpu.steps(gpu.matches_eager(model, draw, batches=(1, 4), autocast=True)) == ["checked", "mix"]


@pytest.mark.parametrize(("rank", "users", "ads", "width"), [(3, 70, 5, 16), (17, 64, 64, 24), (16, 759, 523, 128)])
def test_v_x_xt_reads_user_columns_through_the_map(gpu, rank, users, ads, width):
    if users > 500 and gpu.device.type == "cpu":
        pytest.skip("too slow for the interpreter, which has no pipeline to get wrong")

    def chain(w, v, user, ad, owner):
        x = torch.cat([user[owner], ad], 1)
        return (v * 0.1) @ x @ x.mT

    def draw(batch):
        v, ad = torch.randn(batch, rank, users + ads), torch.randn(batch, ads, width)
        return v, torch.randn(3, users, width), ad, torch.randint(-3, 3, (batch,))

    fast = gpu.matches_eager(gpu.model(chain), draw, batches=(1, 4), autocast=True)
    assert gpu.steps(fast) == ["checked", "rowwise", "rowwise", "gram"]


@pytest.mark.parametrize("name", MODELS)
def test_reference_models(gpu, name):
    family = MODELS[name]
    config = family.PRESETS["small"]
    model = family.build(config).to(gpu.device)
    seeds = iter(range(100))
    fast = gpu.matches_eager(
        model, lambda batch: family.example_inputs(config, 2 * batch, next(seeds)), batches=(1, 5), autocast=True
    )
    assert name != "wukong" or fast.explain().fallback_ops == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("extreme", [torch.argmin, torch.argmax])
def test_the_nearest_code_is_found_without_the_distances(gpu, extreme):
    model = gpu.model(lambda w, x: extreme(F.linear(x, w[0], w[1]), -1), (150, 9), (150,))
    for weight in model.weights:
        weight.data = (weight.data * 12).round()  # Whole numbers give exact ties.
    fast = gpu.matches_eager(model, lambda batch: (torch.randn(batch, 3, 9),))
    assert gpu.steps(fast) == ["nearest"]
    x = gpu.put(torch.randn(30, 3, 9).round())
    x[4, 1, 2], x[5, 0, 3], x[6, 2, 0] = torch.nan, torch.inf, -torch.inf
    assert torch.equal(fast(x), model(x))


def test_gelu_is_an_epilogue_in_bfloat16_only(gpu):
    for dtype, steps in ((torch.bfloat16, ["aten._addmm_activation.default"]), (torch.float32, None)):
        model = gpu.model(lambda w, x: F.gelu(F.linear(x, w[0], w[1])), (16, 8), (16,)).to(dtype)
        fast = gpu.matches_eager(model, lambda batch, dtype=dtype: (torch.randn(batch, 3, 8, dtype=dtype),))
        assert gpu.steps(fast) == (steps or ["aten.linear.default", "rowwise"])
