"""Vector maths, since LLVM has no library for it. Results are within a few units in the last place."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy
from numpy.polynomial import Chebyshev, Polynomial

from rowforge.cpu.code import F32, I32, Val

LONG = ("exp", "exp_of_negative", "expm1", "log", "log2", "log10", "log1p", "tanh", "erf", "sin", "cos")

ROUNDER = 1.5 * 2**23  # Adding it leaves a whole number in the lowest bits.
_LIFT = 32  # Added to an exponent and taken off the fraction, so that the product can be subnormal.
_LARGEST_ANGLE = 2.0**12


def _in_parts(number: float, bits: Sequence[int]) -> list[float]:
    """All but the last are short, so that their whole multiples are exact."""
    parts: list[float] = []
    for count in bits:
        parts.append(math.floor((number - sum(parts)) * 2**count) / 2**count)
    return [*parts, number - sum(parts)]


_LN2_HIGH, _LN2_LOW = _in_parts(math.log(2), (12,))
_LOG10_2_HIGH, _LOG10_2_LOW = _in_parts(math.log10(2), (12,))
_HALF_PI = _in_parts(math.pi / 2, (11, 23, 35))


def multiply_add(a: Val, b: Val | float, c: Val | float) -> Val:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def _power_of_two(n: Val) -> Val:
    return ((n + 127) << 23).bits_as(F32)


def _split_exp(x: Val) -> tuple[Val, Val]:
    """n and p such that exp(x) = 2**n * (1 + p)."""
    shifted = multiply_add(x, 1 / math.log(2), ROUNDER)
    n = shifted - ROUNDER
    rest = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(2, 8)])
    return shifted.bits_as(I32) - x.like(ROUNDER).bits_as(I32), multiply_add(series, rest * rest, rest)


def exp(x: Val) -> Val:
    n, p = _split_exp(x.max(-104).min(89))
    half = n >> 1  # In two steps, so that the result can overflow or be subnormal.
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def exp_of_negative(x: Val) -> Val:
    """Half the work of `exp`. It rounds its argument once more, as softmax does in taking the top score off."""
    power = (x * (1 / math.log(2))).max(-127 - _LIFT)
    shifted = power + (ROUNDER + 127 + _LIFT)
    series = [c * 2.0**-_LIFT for c in (1, *_fit(_exp2m1_over_x, 5, -0.5, 0.5))]
    return _polynomial(power - (shifted - (ROUNDER + 127 + _LIFT)), series) * (shifted.bits_as(I32) << 23).bits_as(F32)


def _exp2m1_over_x(x: float) -> float:
    return math.expm1(x * math.log(2)) / x


def expm1(x: Val) -> Val:
    n, p = _split_exp(x.max(-20).min(20))
    scale = _power_of_two(n)
    return (x > 20).select(exp(x), multiply_add(scale, p, scale - 1))


def _split_log(x: Val) -> tuple[Val, Val]:
    """n and r such that x = 2**n * exp(r). Where `x` isn't positive and finite, r is its logarithm in any base."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bits_as(I32)
    n = (bits - x.like(math.sqrt(0.5)).bits_as(I32)) >> 23
    excess = (bits - (n << 23)).bits_as(F32) - 1
    s = excess / (excess + 2)
    # The series starts with 2s, which is excess - s * excess. So written, its largest term is exact.
    series = multiply_add(s, multiply_add(s * s, _polynomial(s * s, [2 / k for k in range(3, 11, 2)]), -excess), excess)
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return subnormal.select(n - 23, n).to(F32), ((x > 0) & (x < math.inf)).select(series, special)


def log(x: Val) -> Val:
    n, r = _split_log(x)
    return multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, r))


def log2(x: Val) -> Val:
    """This and the next are exact at the powers of their base, where the buckets of a count have their edges."""
    n, r = _split_log(x)
    return multiply_add(r, 1 / math.log(2), n)


def log10(x: Val) -> Val:
    n, r = _split_log(x)
    return multiply_add(n, _LOG10_2_HIGH, multiply_add(r, 1 / math.log(10), n * _LOG10_2_LOW))


def log1p(x: Val) -> Val:
    rounded = x + 1
    return (rounded.eq(1) | x.eq(math.inf)).select(x, log(rounded) * (x / (rounded - 1)))


def _wave(x: Val, quarters: int) -> Val:
    """sin(x + quarters * pi / 2). Beyond `_LARGEST_ANGLE` too few bits are left, and the C library takes over."""
    shifted = multiply_add(x, 2 / math.pi, ROUNDER)
    n, rest = shifted - ROUNDER, x
    for part in _HALF_PI:
        rest = multiply_add(n, -part, rest)
    square, quadrant = rest * rest, shifted.bits_as(I32) + quarters
    sine = multiply_add(_polynomial(square, _taylor(3, 11)) * square, rest, rest)
    near = (quadrant & 1).eq(0).select(sine, _polynomial(square, _taylor(0, 12)))
    result = x.code.variable((near.bits_as(I32) ^ (quadrant & 2) << 30).bits_as(F32))
    far = x.intrinsic("fabs") > _LARGEST_ANGLE
    with x.code.when(far.lane_bits().ne(0), likely=False):
        result.set(far.select(x.intrinsic("cos" if quarters else "sin"), result.get()))
    return result.get()


def _taylor(first: int, stop: int) -> list[float]:
    return [(-1) ** (k // 2) / math.factorial(k) for k in range(first, stop, 2)]


sin, cos = partial(_wave, quarters=0), partial(_wave, quarters=1)


@cache
def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    return list(Chebyshev.interpolate(numpy.vectorize(function), degree, (low, high)).convert(kind=Polynomial).coef)


@cache
def _fit_ratio(function: Callable[[float], float], degree: int, top: float) -> tuple[list[float], list[float]]:
    """P and Q such that function(x) = x * P(x * x) / Q(x * x), by least squares on the relative error."""
    x = top * numpy.sin(numpy.linspace(0, math.pi / 2, 257)[1:])
    y, powers = numpy.vectorize(function)(x) / x, numpy.vander((x / top) ** 2, degree + 1, increasing=True)
    terms, weights = numpy.hstack([powers, -y[:, None] * powers[:, 1:]]), 1 / y
    for _ in range(4):  # Each round divides by the last one's Q, which the equations were multiplied by.
        found = numpy.linalg.lstsq(terms * weights[:, None], y * weights, rcond=None)[0]
        above, below = found[: degree + 1], numpy.r_[1, found[degree + 1 :]]
        weights = 1 / (y * (powers @ below))
    scales = top ** (-2.0 * numpy.arange(degree + 1))
    return list(above * scales), list(below * scales)


def _saturating(x: Val, function: Callable[[float], float], degree: int, top: float) -> Val:
    """An odd function that rounds to 1 from `top` on. The fit passes 1 soon after, so the limit is exact."""
    x = x.max(-1.25 * top).min(1.25 * top)
    square = x * x
    above, below = (_polynomial(square, coefficients) for coefficients in _fit_ratio(function, degree, top))
    return (x * above / below).max(-1).min(1)


tanh = partial(_saturating, function=math.tanh, degree=4, top=9)
erf = partial(_saturating, function=math.erf, degree=5, top=4)
