"""Triton functions as accurate in float32 as the library's, which take so many instructions that memory sits idle."""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOG2_E = tl.constexpr(1.4426950408889634)
_ROUNDS = tl.constexpr(1.5 * 2**23)  # Adding it leaves the nearest whole number in the lowest bits.
_NEAR = tl.constexpr(8192.0)  # Up to here, multiples of the parts of pi below are exact.


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))  # A division is several instructions.
    return root * root


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the subtraction would lose digits, and Taylor's series needs few terms."""
    square, far = x * x, 1.0 - 2.0 * sigmoid(tl.abs(x) * -2.0)
    series = (((square * (62 / 2835) - 17 / 315) * square + 2 / 15) * square - 1 / 3) * square
    return tl.where(square < 0.09, x + x * series, tl.where(x < 0.0, -far, far))


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """Of each row. Triton's own passes over a NaN."""
    if _INTERPRETED:  # It would call `_larger` for each value.
        return tl.max(x, 1, keep_dims=True) + tl.sum(tl.where(x == x, 0.0, x), 1, keep_dims=True)
    return tl.reduce(x, 1, _larger, keep_dims=True)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """The normal distribution's tail is within 3e-8 of 2 to the power of this polynomial, which falls for ever."""
    a = tl.abs(x)
    power = ((a * -1.44859854e-06 + 2.41113452e-05) * a - 0.000120808473) * a - 0.000276027566
    power = ((((power * a + 0.0072190598) * a - 0.0525850983) * a - 0.459185271) * a - 1.1511071) * a - 1.0
    tail = tl.exp2(power)
    return x * tl.where(x > 0.0, 1.0 - tail, tail)


@triton.jit
def _within_a_turn(x: tl.tensor) -> tl.tensor:
    """For a large `x`, which is a whole number times a power of two. The power picks 64 bits of 1 / 2 pi."""
    bits = x.to(tl.int32, bitcast=True)
    place, zero = (bits >> 23 & 255) - 86, tl.zeros(x.shape, tl.uint64)
    first, second, third = zero + 0x28BE60DB9391054A, zero + 0x7F09D5F47D4D3770, zero + 0x36D8A5664F10E410
    high = tl.where(place < 64, zero, tl.where(place < 128, first, second))
    low = tl.where(place < 64, first, tl.where(place < 128, second, third))
    shift = (place & 63).to(tl.uint64)
    turn = (high << shift | low >> 1 >> (63 - shift)) * (bits & 0x7FFFFF | 0x800000).to(tl.uint64)
    angle = (turn >> 32).to(tl.int32).to(tl.float32) * 1.4629180792671596e-09
    return tl.where(x < 0.0, -angle, angle) + (x - x)  # Infinity gives NaN.


@triton.jit
def near(x: tl.tensor) -> tl.tensor:
    """The library's sine and cosine branch at each value, for a huge one. This branches once for the tile."""
    if tl.max(tl.abs(x)) > _NEAR:
        x = tl.where(tl.abs(x) > _NEAR, _within_a_turn(x), x)
    return x


@triton.jit
def wave(x: tl.tensor, cosine: tl.constexpr) -> tl.tensor:
    """Of an angle that is `near`."""
    shifted = (x * 0.3183098861837907 + 0.5 * cosine) + _ROUNDS
    turns = shifted - _ROUNDS - 0.5 * cosine
    r = x - turns * 3.140625 - turns * 9.67502593994140625e-4 - turns * 1.509957990978376432e-7
    square = r * r
    series = (((square * 2.59811363e-06 - 0.000198057376) * square + 0.00833300516) * square - 0.166666566) * square
    sign = shifted.to(tl.int32, bitcast=True) << 31
    return ((r + r * series).to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@triton.jit
def rough_sigmoid(x: tl.tensor) -> tl.tensor:
    """This and the next are within 2e-3, for what is about to be rounded to FP8."""
    if _INTERPRETED:
        return sigmoid(x)
    return 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)


@triton.jit
def rough_wave(x: tl.tensor, cosine: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:
        return wave(x, cosine)
    code: tl.constexpr = "cos.approx.ftz.f32 $0, $1;" if cosine else "sin.approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(code, "=f,f", [x], tl.float32, True, 1)
