"""Lowers the operators that work on one element at a time."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import fx

from rowforge.core.errors import Unsupported
from rowforge.core.graph import family, is_tensor, value
from rowforge.rows.builder import Value
from rowforge.rows.lowering import BYTES, Lowering, lowers

aten = torch.ops.aten


def sigmoid(x: Value) -> Value:
    return 1 / ((-x).apply("exp") + 1)


def clamp(x: Value, low: Any, high: Any) -> Value:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _power(x: Value, exponent: Any) -> Value:
    small = not isinstance(exponent, Value) and abs(exponent) in (0.5, 1, 2, 3, 4, 5, 6, 7, 8)
    if small and (exponent > 0 or x.dtype.is_floating_point):
        power = x.apply("sqrt") if abs(exponent) == 0.5 else reduce(Value.__mul__, [x] * int(abs(exponent)))
        return 1 / power if exponent < 0 else power
    if not x.dtype.is_floating_point:
        raise Unsupported("there is native code only for small positive powers of integers")
    return x.apply("pow", exponent)


def _softplus(x: Value, beta: float = 1, limit: float = 20) -> Value:
    return x.where(x * beta > limit, (x * beta).apply("exp").apply("log1p") / beta)


def _lerp(x: Value, y: Value, weight: Any) -> Value:
    """From the nearer end, so that it reaches each exactly."""
    weight = x.builder.coerce(weight, x.dtype)
    return (x + weight * (y - x)).where(weight.apply("abs") < 0.5, y + (weight - 1) * (y - x))


def _logit(x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:  # Where the bounds cross, the lower one wins, unlike in `clamp`.
        x = x.builder.coerce(eps, x.dtype).where(x < eps, clamp(x, None, 1 - eps))
    return (x / (-x + 1)).apply("log")


def _without_specials(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(value(x.builder.node).dtype).max  # type: ignore[attr-defined]
    y = x.where(x.apply("ne", math.inf), largest if high is None else high)
    return y.where(x.apply("ne", -math.inf), -largest if low is None else low).where(x.apply("eq", x), nan or 0)


def _whole_division(op: str, x: Value, divisor: Any) -> Value:
    if x.dtype.is_floating_point or isinstance(divisor, Value) or divisor <= 0:
        raise Unsupported("there is native code only for dividing integers by a positive number")
    return x.apply(op, divisor)


def _divide(x: Value, y: Any, rounding: str | None = None) -> Value:
    if rounding == "trunc":
        raise Unsupported("there is no native code for division that rounds toward zero")
    return _whole_division("floor_divide", x, y) if rounding else x / y


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op) if x.dtype.is_floating_point else x


def _scaled(x: Value, y: Any, alpha: float) -> Any:
    return y if alpha == 1 else x.builder.coerce(y, x.dtype) * alpha


def _primitives(*names: str) -> dict[Any, Callable[..., Value]]:
    return {getattr(aten, op): lambda x, *others, op=op: x.apply(op, *others) for op in names}


# The first operand is a Value; all are of the result's dtype.
_FORMULAS: dict[Any, Callable[..., Value]] = {
    **_primitives("neg", "abs", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"),
    aten.add: lambda x, y, alpha: x + _scaled(x, y, alpha),
    aten.sub: lambda x, y, alpha: x - _scaled(x, y, alpha),
    aten.rsub: lambda x, y, alpha: x.builder.coerce(y, x.dtype) - _scaled(x, x, alpha),
    aten.mul: lambda x, y: x * y,
    aten.div: _divide,
    aten.addcmul: lambda x, y, z, scale: x + _scaled(x, y, scale) * z,
    aten.floor_divide: lambda x, y: _whole_division("floor_divide", x, y),
    aten.remainder: lambda x, y: _whole_division("remainder", x, y),
    aten.pow: _power,
    aten.clamp: clamp,
    aten.clamp_min: lambda x, low: clamp(x, low, None),
    aten.clamp_max: lambda x, high: clamp(x, None, high),
    aten.hardtanh: clamp,
    aten.relu: lambda x: clamp(x, 0, None),
    aten.threshold: lambda x, limit, low: x.builder.coerce(low, x.dtype).where(x.apply("le", limit), x),
    aten.nan_to_num: _without_specials,
    aten.sign: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    aten.floor: _rounding("floor"),
    aten.ceil: _rounding("ceil"),
    aten.trunc: _rounding("trunc"),
    aten.round.default: _rounding("round"),
    aten.logical_and: lambda x, y: x.apply("minimum", y),
    aten.logical_or: lambda x, y: x.apply("maximum", y),
    aten.logical_xor: lambda x, y: x.apply("ne", y),
    aten.logical_not: lambda x: x.apply("eq", 0),
}
_OF_FLOATS: dict[Any, Callable[..., Value]] = {
    **_primitives("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos"),
    aten.reciprocal: lambda x: 1 / x,
    aten.rsqrt: lambda x: 1 / x.apply("sqrt"),
    aten.sigmoid: sigmoid,
    aten.silu: lambda x: x / ((-x).apply("exp") + 1),
    aten.gelu: _gelu,
    aten.leaky_relu: lambda x, slope: x.where(x > 0, x * slope),
    aten._prelu_kernel: lambda x, slope: x.where(x > 0, x * slope),
    aten.elu: lambda x, alpha, scale, rate: x.where(x > 0, (x * rate).apply("expm1") * alpha) * scale,
    aten.softplus: _softplus,
    aten.mish: lambda x: x * _softplus(x).apply("tanh"),
    aten.celu: lambda x, alpha: x.where(x > 0, (x / alpha).apply("expm1") * alpha),
    aten.addcdiv: lambda x, y, z, scale: x + _scaled(x, y, scale) / z,
    aten.lerp: _lerp,
    aten.logit: _logit,
    aten.hardsigmoid: lambda x: clamp(x + 3, 0, 6) / 6,
    aten.hardswish: lambda x: x * clamp(x + 3, 0, 6) / 6,
}
_FORMULAS |= _OF_FLOATS


def _arithmetic(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype is torch.bool else dtype


@lowers(*_FORMULAS)
def _formula(row: Lowering, first: Any, *others: Any) -> Value:
    def read(x: Any) -> Value:
        return row.read(x, row.dtype).to(_arithmetic(row.dtype))

    if family(row.node) in _OF_FLOATS:
        row.require_floats()
    if value(row.node).dtype in BYTES:
        raise Unsupported("there is no native code for arithmetic on bytes")
    formula = _FORMULAS.get(row.node.target) or _FORMULAS[family(row.node)]
    return formula(read(first), *(read(x) if is_tensor(x) else x for x in others))


@lowers(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
def _compare(row: Lowering, x: fx.Node, y: Any) -> Value:
    dtype = _arithmetic(torch.result_type(value(x), value(y) if is_tensor(y) else y))
    return row.read(x, dtype).apply(family(row.node).__name__, row.read(y, dtype))


@lowers(aten.isnan)
def _isnan(row: Lowering, x: fx.Node) -> Value:
    number = row.read(x, torch.float32)
    return number.apply("ne", number)


@lowers(aten.isinf)
def _isinf(row: Lowering, x: fx.Node) -> Value:
    return row.read(x, torch.float32).apply("abs").apply("eq", math.inf)


@lowers(aten.bitwise_not)
def _invert(row: Lowering, x: fx.Node) -> Value:
    return row.read(x).apply("bitwise_xor", -1)


@lowers(aten.where.self)
def _where(row: Lowering, condition: fx.Node, x: fx.Node, y: fx.Node) -> Value:
    return row.read(x, row.dtype).where(row.read(condition, torch.bool), row.read(y))


@lowers(aten.masked_fill)
def _masked_fill(row: Lowering, x: fx.Node, mask: fx.Node, fill: Any) -> Value:
    return row.read(fill, value(row.node).dtype).where(row.read(mask, torch.bool), row.read(x))


@lowers(aten._to_copy, aten.clone, aten.expand)
def _same_values(row: Lowering, x: fx.Node, *_: Any) -> Value:
    return row.read(x)


@lowers(aten.full, aten.full_like)
def _full(row: Lowering, _: Any, fill: Any, *options: Any) -> Value:
    return row.read(fill, value(row.node).dtype)


@lowers(aten.zeros_like, aten.ones_like)
def _zeros_or_ones(row: Lowering, *_: Any) -> Value:
    return row.read(int(family(row.node) is aten.ones_like))
