import pytest
import torch
from harness import Lambda, on_every_engine
from torch.nn import functional as F

FUNCTIONS = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.erf, torch.sigmoid, torch.rsqrt]
FUNCTIONS += [torch.floor, torch.ceil, torch.trunc, torch.round, torch.relu, F.softplus, F.elu, F.leaky_relu]
FUNCTIONS += [torch.sin, torch.cos, torch.log2, torch.log10, torch.sign]
SPECIAL = [0.0, 1.0, -1.0, 0.5, 2.5, 88.7, 88.8, -87.3, -100.0, -110.0, 1e-42, 3e38, torch.inf, -torch.inf, torch.nan]


def test_functions_are_within_a_few_units_in_the_last_place_everywhere():
    sizes = torch.cat([torch.logspace(-40, 38, 2000), torch.linspace(0, 12, 4000)])
    x = torch.cat([sizes, -sizes, torch.tensor(SPECIAL)]).view(-1, 15)
    model = Lambda(lambda m, x: [function(x) for function in FUNCTIONS])
    for name, fast in on_every_engine(model, (x,)).items():
        assert fast.explain().fallback_ops == []
        for function, result, exact in zip(FUNCTIONS, fast(x), model(x.double()), strict=True):
            label = f"{function.__name__} on {name}"
            torch.testing.assert_close(
                result, exact.float(), rtol=5e-7, atol=1e-38, equal_nan=True, msg=lambda text, at=label: f"{at}: {text}"
            )


@pytest.mark.parametrize(("logarithm", "base", "most"), [(torch.log2, 2, 126), (torch.log10, 10, 37)])
def test_logarithms_are_exact_at_the_powers_of_their_base(logarithm, base, most):
    exponents = torch.arange(-most, most + 1.0).repeat(2, 1)
    x = (base ** exponents.double()).float()
    for fast in on_every_engine(Lambda(lambda m, x: logarithm(x)), (x,)).values():
        assert fast.explain().fallback_ops == [] and torch.equal(fast(x), exponents)


def test_softmax_keeps_its_smallest_terms_and_its_special_values():
    gaps = torch.cat([torch.linspace(0, 110, 500), torch.tensor([1e9, torch.inf, -torch.inf, torch.nan])])
    x = torch.stack([torch.zeros_like(gaps), -gaps], 1)
    for fast in on_every_engine(Lambda(lambda m, x: x.softmax(1)), (x,)).values():
        torch.testing.assert_close(fast(x), x.softmax(1), rtol=1e-5, atol=3e-45, equal_nan=True)


def test_extremes_keep_nan():
    x = torch.tensor([[1, torch.nan, 3], [torch.nan, 5, -torch.inf], [4, 2, torch.inf]])
    model = Lambda(lambda m, x: (x.amax(1), x.amin(1), x.maximum(x[:, :1]), x[:, :1].minimum(x), x.clamp(2, 3)))
    for fast in on_every_engine(model, (x,)).values():
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_arithmetic_is_exact(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([[-7, 7, 0, -1, 6, limits.max, limits.min + 9, 16_777_217, -6]] * 3, dtype=dtype)

    def forward(m, x):
        flags = (x > 0) ^ (x % 2 == 0)
        return x // 3, x % 3, x & 5, ~x, x.abs(), flags, flags + (x < 0), flags.sum(1), x.amin(1), x / 2, x > 6.5

    for fast in on_every_engine(Lambda(forward), (x,)).values():
        assert fast.explain().fallback_ops == []
        torch.testing.assert_close(fast(x), forward(None, x), rtol=0, atol=0)


def test_saturating_functions_reach_one_and_never_pass_it():
    x = torch.cat([torch.linspace(3, 12, 20_000), torch.logspace(1.1, 38, 100)]).view(-1, 10)
    for fast in on_every_engine(Lambda(lambda m, x: torch.stack([x.tanh(), -(-x).erf()], 2)), (x,)).values():
        assert fast(x).max() == 1 and fast(x)[-10:].min() == 1
