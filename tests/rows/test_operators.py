"""Corners of ATen's operators, element by element, which a check against an output's largest value would pass over."""

import pytest
import torch
from harness import Lambda, on_every_engine
from torch.nn import functional as F

CORNERS = {
    "alpha": lambda x: (torch.rsub(x, x.flip(1), alpha=2), torch.sub(x, 2, alpha=-2)),
    "crossed bounds": lambda x: (x.clamp(2, 1), x.logit(0.7)),
    "fractional bounds": lambda x: (x.clamp(-0.5, 2.5), x > 2.5),
    "a divisor that wraps": lambda x: (x // 300,),
    "fills are rounded": lambda x: (
        torch.full_like(x, 257, dtype=torch.bfloat16).float(),
        x.bfloat16().masked_fill(x > 1, 257).float(),
    ),
    "choices": lambda x: (torch.where(x > 1, x, x.flip(1)), x.masked_fill(x > 1, 7), x.max(1).indices),
    "bits of a turned copy": lambda x: (x.mT.contiguous().view(torch.int8) + 1,),
    "windows": lambda x: (x.unfold(2, 3, 2).amax(-1), x.unfold(-2, 2, 1).clone()),
    "a variance past float16": lambda x: ((x.half() * 100).std(2),),
    "log-sigmoid's tail": lambda x: ((F.logsigmoid(x.double()) - x) * 1e9,),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.uint8])
def test_corners_match_eager(dtype):
    numbers = torch.tensor([0, 1, -1, 0.5, 2.5, 3, 7, -21, 100, 200])
    x = numbers[torch.randint(len(numbers), (9, 4, 6))]
    x = x if dtype.is_floating_point else x.long().to(dtype)
    model = Lambda(lambda m, x: {name: corner(x) for name, corner in CORNERS.items()})
    for fast in on_every_engine(model, (x,)).values():
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)


@pytest.mark.parametrize("width", [7, 100])
def test_equal_values_have_no_spread_at_all(width):
    x = torch.tensor([0.1, 7.3, 1000.1, -9999.9, 123456.7, -1e9, 1.7e9 + 128])[:, None].repeat(1, width)
    model = Lambda(lambda m, x: (F.layer_norm(x, [width]), x.std(1), x.var(1, correction=0)))
    for fast in on_every_engine(model, (x,)).values():
        assert fast.explain().fallback_ops == [] and not any(result.any() for result in fast(x))


@pytest.mark.parametrize("function", [lambda x: x**-1, F.hardswish, lambda x: x.var(1), lambda x: x.softmax(1)])
def test_integers_are_refused_where_eager_refuses_them(function):
    """`torch.compile` never runs the model eagerly, and tracing lets these through."""
    ids = torch.zeros(7, 4, dtype=torch.int64)
    with pytest.raises(RuntimeError) as eager:
        function(ids)
    with torch.no_grad(), pytest.raises(eager.type) as compiled:
        torch.compile(lambda x: function(x), backend="rowforge")(ids)
    assert str(compiled.value) == str(eager.value)
