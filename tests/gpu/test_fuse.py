import pytest
import torch
import torch.nn.functional as F


def rows(*shapes):
    return lambda batch: tuple(torch.randn(batch, *shape) for shape in shapes)


def every_formula(w, x, y):
    positive = x.abs() + 1
    waves = x.sin() * y.cos() - x.erf() / positive + (2 - y).sigmoid() + torch.add(x, y, alpha=3) - (-x)
    powers = positive.sqrt() + positive.rsqrt() + positive.log() + positive.reciprocal() + x**2 + x**3 + positive**0.5
    gates = F.silu(x) + F.gelu(y) + F.gelu(x, approximate="tanh") + F.leaky_relu(y, 0.3) + x.relu() + y.exp()
    return waves + powers + gates + x.maximum(y).clamp_min(-0.5) * x.minimum(y).clamp_max(0.5)


def waves(w, x):
    phase = (x[..., :3].unsqueeze(-1) * w[0]).flatten(2)
    return torch.cat([x[..., :3], phase.cos(), phase.sin(), x[..., 3:]], -1)


ONE_KERNEL = {
    "formulas": (every_formula, [], [(13,), (13,)]),
    "residual norm": (lambda w, x, y: F.silu(F.rms_norm(x + y, [288], w[0], 1e-6)), [(288,)], [(288,), (288,)]),
    "wide norm": (lambda w, x, y: F.layer_norm(torch.cat([x, y], 1), [12500]), [], [(12400,), (100,)]),
    "layer norm": (lambda w, x: F.layer_norm(x, [20], w[0], w[1]), [(20,), (20,)], [(3, 20)]),
    "variance": (lambda w, x: x * torch.var_mean(x, -1, correction=0, keepdim=True)[0], [], [(9,)]),
    "norm of a cat": (lambda w, x, y: F.layer_norm(torch.cat([x.flatten(1), y], 1), [26]), [], [(3, 7), (5,)]),
    "cat of middle axes": (lambda w, x, y: F.layer_norm(torch.cat([x[:, 1:], y * 2], 1), [8]), [], [(4, 8), (2, 8)]),
    "reshaped cat": (lambda w, x, y: torch.cat([x, y], 1).view(-1, 4, 3) * w[0], [(4, 1)], [(7,), (5,)]),
    "views": (lambda w, x: x.permute(0, 3, 1, 2)[:, 1::2, -1].flatten(1) + x[:, 0, 0, :1], [], [(2, 3, 5)]),
    "padding": (lambda w, x: F.pad(x * 2, (1, 2, 0, 1), value=3.0), [], [(2, 5)]),
    "quantized": (lambda w, x: ((x * 50).round().clamp(-128, 127).to(torch.int8) * 0.5).clamp(max=9), [], [(7,)]),
    "sum": (lambda w, x: (x * w[0]).sum(-1), [(11,)], [(11,)]),
    "sum of fields": (lambda w, x, y: (x * y).sum(1), [], [(5, 6), (5, 1)]),
    "sum of pairs": (lambda w, x: (x * x).sum(2), [], [(5, 6)]),
    "extremes": (lambda w, x: x.amax((1, 2)) - x.amin((2, 1)), [], [(3, 4)]),
    "softmax": (lambda w, x: x.softmax(1) + x.log_softmax(-2), [], [(7, 1)]),
    "odd softmax": (lambda w, x: (x * 2).softmax(-1), [], [(2, 39, 39)]),
    "gated experts": (lambda w, g, x, y: torch.stack([x, y], 2) @ g.softmax(1)[..., None], [], [(2,), (9,), (9,)]),
    "last layer": (lambda w, x: F.linear(F.prelu(x, w[1]), w[0], w[1]).tanh(), [(1, 40), (1,)], [(40,)]),
    "first layer": (lambda w, x: F.linear(x, w[0], w[1]), [(6, 1), (6,)], [(1,)]),
    "two results": (lambda w, x: (y := F.layer_norm(x, [8]), y.relu()), [], [(8,)]),
    "waves": (waves, [(3, 4)], [(5, 6)]),
}


@pytest.mark.parametrize("case", ONE_KERNEL)
def test_is_one_kernel(gpu, case):
    function, weights, shapes = ONE_KERNEL[case]
    fast = gpu.matches_eager(gpu.model(function, *weights), rows(*shapes))
    assert gpu.steps(fast) == ["rowwise"] and fast.explain().fallback_ops == []


def test_a_norm_over_part_of_a_row_stores_only_its_statistics(gpu):
    model = gpu.model(lambda w, x: F.rms_norm(x.view(-1, 3, 8), [8], eps=1e-6).flatten(1) + x)
    assert gpu.steps(gpu.matches_eager(model, rows((24,)))) == ["rowwise", "rowwise"]


def test_a_norm_of_equal_values_is_zero_and_a_whole_quotient_is_whole(gpu):
    model = gpu.model(lambda w, x, y: (F.layer_norm(x + 1, [100], eps=1e-12), x * y / y))
    fast = gpu.matches_eager(model, lambda n: (torch.randn(n, 100), torch.rand(n, 1) + 1))
    whole = gpu.put(torch.arange(1.0, 400)[:, None])
    assert not fast(whole.expand(-1, 100) * 1000.1, whole)[0].any()
    assert torch.equal(fast(whole.expand(-1, 100), whole)[1], whole.expand(-1, 100))


def test_a_long_chain_is_cut_into_several_kernels(gpu):
    def chain(w, x):
        for _ in range(60):
            x = (x + 1).sigmoid() * 3
        return x + 0

    model = gpu.model(lambda w, x: chain(w, x) + x)
    assert len(gpu.steps(gpu.matches_eager(model, rows((4,)), batches=(5, 3)))) > 1


def test_what_has_no_kernel_is_left_to_aten_and_named(gpu):
    fast = gpu.matches_eager(gpu.model(lambda w, x: torch.where(x > 0, x, x * 2).cumsum(1).relu()), rows((5,)))
    assert [fallback.op for fallback in fast.explain().fallback_ops] == ["aten.gt.Scalar", "aten.cumsum.default"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_infinity_stay_in_their_rows(gpu):
    model = gpu.model(lambda w, x: (F.rms_norm(x, [6], eps=1e-6).relu(), x.clamp_min(0), F.silu(x)))
    fast, x = gpu.matches_eager(model, rows((6,))), gpu.put(torch.randn(4, 6))
    x[1, 2], x[2, 0] = torch.nan, torch.inf
    torch.testing.assert_close(fast(x), model(x.cpu()), equal_nan=True, check_device=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extremes_and_softmax_of_rows_that_are_not_finite(gpu):
    model = gpu.model(lambda w, x: (x.amax(1), x.amin(1), x.softmax(1), torch.ops.aten._safe_softmax(x, 1)))
    fast, x = gpu.matches_eager(model, rows((6,))), gpu.put(torch.randn(6, 6))
    x[0, 2], x[1, 0], x[2, 5], x[3:5] = torch.nan, torch.inf, -torch.inf, -torch.inf
    x[4, 1] = torch.nan
    torch.testing.assert_close(fast(x), model(x.cpu()), equal_nan=True, check_device=False)


def test_a_wide_reduction_is_not_repeated_for_each_row_that_needs_it(gpu):
    model = gpu.model(lambda w, x, y: x.sum(1, keepdim=True)[..., None] * y)
    assert gpu.steps(gpu.matches_eager(model, rows((100,), (100, 2)))) == ["rowwise", "rowwise"]


def test_strided_unaligned_and_empty_inputs(gpu):
    model = gpu.model(lambda w, x: F.layer_norm(x, [8]))
    fast, memory = gpu.matches_eager(model, rows((8,))), gpu.put(torch.randn(81))
    for x in (memory[1:].view(10, 8), memory[:80].view(8, 10).T, memory[:0].view(0, 8)):
        torch.testing.assert_close(fast(x), model(x))


def test_writing_to_a_result_leaves_the_weights_alone(gpu):
    model = gpu.model(lambda w, x: (x * w[0], w[0].expand(x.shape[0], 4), w[0] * 2), (4,))
    fast, x = gpu.matches_eager(model, rows((4,))), gpu.put(torch.randn(3, 4))
    for result in fast(x):
        result[0] = 0
    torch.testing.assert_close(fast(x), model(x))


def test_a_model_that_writes_to_its_argument_runs_in_aten(gpu):
    fast, x = gpu.matches_eager(gpu.model(lambda w, x: x.mul_(2) + 1), rows((4,))), gpu.put(torch.ones(2, 4))
    fast(x)
    assert x.eq(2).all() and fast.explain().fallback_ops


def test_a_float32_island_under_autocast_stays_float32(gpu):
    def model(w, x):
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x, w[0]).sin()

    gpu.matches_eager(gpu.model(model, (4, 4)), rows((4,)), autocast=True)


def test_atens_kernels_and_the_caller_get_eagers_layouts(gpu):
    model = gpu.model(lambda _, x: (torch.nn.functional.group_norm(x, 2), x.tanh().mT * 2))
    fast = gpu.matches_eager(model, lambda rows: (torch.randn(rows, 4, 6),))
    x = gpu.put(torch.randn(3, 4, 6))
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    torch.testing.assert_close(fast(x.mT.contiguous().mT), model(x))


def test_a_number_that_is_a_tensor_on_the_cpu_is_fused_too(gpu):
    model = gpu.model(lambda _, x: (x / torch.sqrt(torch.tensor(x.shape[1]))).softmax(1))
    fast = gpu.matches_eager(model, rows((6,)))
    assert gpu.steps(fast) == ["rowwise"] and fast.explain().fallback_ops == []
