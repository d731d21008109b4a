"""Lays a weight out in panels, natively: live weights are packed on every call, and ATen is slow to start."""

import operator
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from rowforge.cpu import driver, jit
from rowforge.cpu.code import F32, I32, I64, Code
from rowforge.cpu.expressions import ELEMENTS
from rowforge.cpu.panels import DEPTH, Panels
from rowforge.cpu.target import PORTABLE
from rowforge.runtime.memory import allocate


def pack(panels: Panels, weight: Tensor) -> Tensor:
    depth, rest = weight.shape[1], panels.columns % panels.width
    padded = panels.columns - rest + panels.vectors(rest) * panels.target.lanes
    packed = allocate((panels.header + depth * padded,), weight.dtype)
    sizes = panels.header, panels.width, padded, *weight.shape, *weight.stride()
    _packer(weight.dtype)(_words([packed.data_ptr(), weight.data_ptr()]), _words(sizes))
    return packed


def _words(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


@cache
def _packer(dtype: torch.dtype) -> Any:
    return jit.load_module(("pack", dtype), lambda: _emit(dtype), PORTABLE)


def _emit(dtype: torch.dtype) -> Any:
    """The padding repeats the last column."""
    code, lanes = Code(ir.Module(), driver.ENTRY, [[I64], [I64]], exported=True), PORTABLE.lanes
    packed, weight = ((code.parameters[0] + at).load_pointer(ELEMENTS[dtype]) for at in range(2))
    header, width, padded, columns, depth, across, along = ((code.parameters[1] + at).load() for at in range(7))
    zeros, first = code.variable(code.constant(0, I32, lanes)), code.variable(0)
    with code.repeat(lambda: first.get() < padded):
        start = first.get()
        extent, panel = (padded - start).min(width), packed + header + start * depth
        with code.loop(0, depth, DEPTH) as block, code.loop(0, extent, lanes) as n:
            sources = [weight + (start + n + lane).min(columns - 1) * across for lane in range(lanes)]
            with code.loop(block, (block + DEPTH).min(depth)) as k:
                values = code.join([(source + k * along).load() for source in sources])
                (panel + k * extent + n).store(values)
                zeros.set(zeros.get() | (values - values).bits_as(I32))  # A NaN, if one isn't finite.
        first.set(start + width)
    packed.store(zeros.get().fold(operator.or_).bits_as(F32))
    code.finish()
    return code.module
