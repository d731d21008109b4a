import pytest
import torch
from harness import Lambda, floats
from torch import nn
from torch.nn import functional as F

import rowforge
from rowforge.core.errors import BadArgument


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: attend(x[:, None]),
        lambda m, x: attend(x.tanh().mT.contiguous()[:, None]),
        lambda m, x: m.lstm(x.tanh())[0],
        lambda m, x: m.norm(x.tanh().mT),
        lambda m, x: torch.view_as_complex(x[:, :2].tanh().mT.contiguous()).abs(),
        lambda m, x: torch.fft.rfft(x).conj().imag * 2,
        lambda m, x: torch.stack([x.tanh(), x.exp()]),
        lambda m, x: x.tanh().mT * 2,
    ],
    ids=["input", "attention", "lstm", "group_norm", "complex", "conjugate", "stack", "transposed"],
)
def test_kernels_and_callers_get_the_layouts_that_eager_gives_them(function):
    model = Lambda(function, lstm=nn.LSTM(8, 5, batch_first=True), norm=nn.GroupNorm(2, 8))
    fast, x = rowforge.compile(model, (torch.randn(5, 6, 8),)), torch.randn(3, 6, 8)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)
    torch.testing.assert_close(fast(x.mT.contiguous().mT), model(x))
    torch.testing.assert_close(torch.compile(model, backend="rowforge")(x), model(x))


def test_results_share_memory_where_eagers_do_and_nowhere_else():
    def forward(m, x):
        doubled = x * 2
        return doubled, doubled[:, :2], x.clone().unbind(1)[0], x.cumsum(1)[:, None], x.cumsum(1)[:, None], x.T

    def sharing(function, x):
        memories = [result.untyped_storage().data_ptr() for result in (x, *function(x))]
        return list(map(memories.index, memories))

    model, (x,) = Lambda(forward), floats([3])(4)
    assert sharing(rowforge.compile(model, (x,)), x) == sharing(model, x)


def test_a_write_to_an_argument_that_overlaps_another():
    model, x = Lambda(lambda m, a, b: a.add_(1) * 0 + b), torch.zeros(4, 3)
    with pytest.raises(BadArgument, match="shares memory"):
        rowforge.compile(model, floats([3], [3])(4))(x, x)
    assert x.eq(0).all() and torch.compile(model, backend="rowforge")(x, x[:]).eq(1).all()


def test_a_later_change_of_the_default_dtype():
    model, inputs = Lambda(lambda m, x, ids: x + ids.sin()), (torch.randn(4, 3), torch.randint(9, (4, 3)))
    fast, expected = rowforge.compile(model, inputs), model(*inputs)
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(fast(*inputs), expected)
    finally:
        torch.set_default_dtype(torch.float32)
