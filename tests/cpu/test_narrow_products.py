"""Each kind of narrow product against its definition, on every target: for real, or else with emulated instructions."""

import pytest
import torch
from emulation import emulate, one_product

from rowforge.core import ops
from rowforge.cpu.kernel import Cpu
from rowforge.cpu.target import runnable
from rowforge.rewrites.precision import int8_weight

SHAPES = [(1, 5), (67, 47), (1100, 300)]
ROWS = (1, 6, 17, 161)


@pytest.fixture
def products(monkeypatch):
    """Gives, for each target, its name and a function of the rows."""
    engines = [*map(Cpu, runnable()), *(Cpu(target, threads=1) for target in emulate(monkeypatch))]

    def compiled(dtype, weight, bits=None):
        for engine in engines:
            kernel = engine.kernel(one_product(dtype, weight, bits))
            bound = kernel.bind(engine.pack(weight, bits))
            yield engine.name, lambda rows: kernel.run(bound, len(rows), rows)[0]  # noqa: B023

    return compiled


def draw(dtype, *shape):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


@pytest.mark.parametrize(("depth", "columns"), SHAPES)
def test_integer_products_are_exact(products, depth, columns):
    weight, x = draw(torch.int8, columns, depth), draw(torch.int8, max(ROWS), depth)
    expected = (x.long() @ weight.long().T).int()
    for name, product in products(torch.int8, weight):
        assert all(torch.equal(product(x[:rows]), expected[:rows]) for rows in ROWS), name


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_integer_products_are_exact_at_the_extremes_on_the_longest_rows(products, dtype):
    limits = torch.iinfo(dtype)
    weight = torch.tensor([[-128, -128], [127, 127], [-128, 127], [127, -128], [-1, 1]], dtype=torch.int8)
    x = torch.tensor([[limits.min] * 2, [limits.max] * 2, [limits.min, limits.max]] * 5, dtype=dtype)
    weight, x = (pairs.repeat(1, ops.DEEPEST // 2) for pairs in (weight, x))
    expected = x.long() @ weight.long().T
    assert torch.equal(ops.integer_linear(x, weight).long(), expected)
    for name, product in products(dtype, weight):
        assert torch.equal(product(x).long(), expected), name


@pytest.mark.parametrize(("depth", "columns"), SHAPES)
@pytest.mark.parametrize("bits", [8, 7])
def test_rows_are_quantized_each_by_its_own_range(products, depth, columns, bits):
    """Values that lie on the steps, so that rounding them can't go two ways. Some weights are as large as may be."""
    weight = torch.randn(columns, depth)
    weight[:2] = torch.tensor([[1.0], [-1.0]])
    weight, _ = int8_weight(weight, torch.ones(depth), bits)
    most = ops.steps(bits)
    low = torch.randint(-most, 1, (max(ROWS), 1))
    low[:3, 0] = torch.tensor([0, -most, -most // 2])
    steps = low + torch.randint(most + 1, (max(ROWS), depth))
    steps[:4] = low[:4] + most
    steps[:, :1], steps[:, -1:] = low, low + most
    x = steps * 10 ** torch.empty(max(ROWS), 1).uniform_(-20, 20)
    x[5] = 0
    expected = ops.quantized_linear(x, weight, bits)
    size = x.abs().amax(1, keepdim=True) * weight.float().abs().sum(1)
    for name, product in products(torch.float32, weight, bits):
        assert all(((product(x[:rows]) - expected[:rows]).abs() <= 1e-6 * size[:rows]).all() for rows in ROWS), name


def test_a_row_that_is_not_finite_is_nan_once_quantized(products):
    x = torch.randn(40, 100)
    x[1, 0], x[7, 99], x[20, 64], x[39, 63] = torch.nan, torch.inf, -torch.inf, torch.nan
    for name, product in products(torch.float32, torch.zeros(20, 100, dtype=torch.int8), 8):
        assert torch.equal(product(x).isnan(), ~x.isfinite().all(1, keepdim=True).expand(-1, 20)), name


@pytest.mark.parametrize(("depth", "columns"), SHAPES)
def test_bfloat16_products_round_their_inputs_and_sum_in_float32(products, depth, columns):
    weight, x = torch.randn(columns, depth).bfloat16(), torch.randn(max(ROWS), depth)
    x[3, -1], x[100:] = torch.nan, x[100:].relu()
    expected = (x.bfloat16().double() @ weight.double().T).float()
    for name, product in products(torch.float32, weight):
        for rows in ROWS:
            assert torch.allclose(product(x[:rows]), expected[:rows], 0, 2e-4, equal_nan=True), name
