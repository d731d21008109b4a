"""The instructions that add several products of narrow numbers to each 32-bit lane of a sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rowforge.core import ops
from rowforge.cpu.code import F32, I8, I16, I32, Val, vector
from rowforge.cpu.target import Target


@dataclass(frozen=True)
class Dot:
    name: str
    source: Any  # The type of a laid-out value. Integers are never negative.
    weight: Any  # In memory. It is widened to `source` as it is read.
    total: Any
    add: Callable[[Val, Val, Val], Val] | None  # (sums, values, weights), as words. None on AMX.
    spare: int = 0  # Registers that `add` needs for itself.
    run: int = 1  # The words of depth that it adds up before `widen`.
    widen: Callable[[Val], Val] | None = None  # If `add` gives 16-bit sums. That takes a multiplier too.

    @property
    def group(self) -> int:
        """How many values a word holds."""
        return 32 // self.source.width


def _bits(x: Val) -> int:
    return x.width * x.element.width


def _multiply_halves(values: Val, weights: Val) -> Val:
    name = {256: "x86.avx2.pmadd.wd", 512: "x86.avx512.pmaddw.d.512"}[_bits(values)]
    return values.code.intrinsic(name, vector(I32, _bits(values) // 32), values.bits_as(I16), weights.bits_as(I16))


def _add_bytes(sums: Val, values: Val, weights: Val) -> Val:
    """Exact for the weights of `ops.quantized_linear`."""
    name = {256: "x86.avx2.pmadd.ub.sw", 512: "x86.avx512.pmaddubs.w.512"}[_bits(sums)]
    return sums + sums.code.intrinsic(name, sums.ir.type, values.bits_as(I8), weights.bits_as(I8))


def _add_neighbours(halves: Val) -> Val:
    return _multiply_halves(halves, halves.like(1))


def _add_portably(sums: Val, values: Val, weights: Val) -> Val:
    return sums + (values & 0xFF) * (weights << 16 >> 16) + (values >> 16) * (weights >> 16)


def _instruction(name: str) -> Callable[[Val, Val, Val], Val]:
    return lambda sums, *words: sums.code.intrinsic(f"{name}.{_bits(words[0])}", sums.ir.type, sums, *words)


PORTABLE = Dot("portable", I16, I8, I32, _add_portably, spare=5)
WIDENING = Dot("widening", I16, I8, I32, lambda sums, values, weights: sums + _multiply_halves(values, weights), 1)
SATURATING = {
    bits: Dot(f"saturating{bits}x", I8, I8, I32, _add_bytes, 2, run, _add_neighbours) for bits, run in ops.RUNS.items()
}
VNNI = Dot("vnni", I8, I8, I32, _instruction("x86.avx512.vpdpbusd"))
BFLOAT16 = Dot("bfloat16", I16, I16, F32, _instruction("x86.avx512bf16.dpbf16ps"))
TILES_OF_BYTES = Dot("tdpbusd", I8, I8, I32, None)
TILES_OF_BFLOAT16 = Dot("tdpbf16ps", I16, I16, F32, None)


def best_dot(target: Target, weight: torch.dtype, bits: int | None) -> Dot | None:
    """None where the product is computed in float32."""
    choices: dict[str, Dot] = {}
    if weight is torch.bfloat16:
        choices = {"amx-bf16": TILES_OF_BFLOAT16, "avx512bf16": BFLOAT16}
    elif weight is torch.int8:
        plain = SATURATING[bits] if bits else WIDENING
        choices = {"amx-int8": TILES_OF_BYTES, "avx512vnni": VNNI, "avxvnni": VNNI, "avx2": plain}
    found = (dot for feature, dot in choices.items() if feature in target.needs)
    return next(found, PORTABLE if weight is torch.int8 else None)
