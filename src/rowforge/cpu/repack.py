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
from rowforge.cpu.code import F32, I32, I64, Code, Pointer, Val, share, transposed
from rowforge.cpu.expressions import ELEMENTS
from rowforge.cpu.panels import DEPTH, Panels
from rowforge.cpu.target import Target
from rowforge.cpu.threads import cores
from rowforge.runtime.memory import allocate

_WORTH_A_THREAD = 1 << 14  # Values.
_RUN = 4  # Values that are read at once from each column.


def pack(panels: Panels, weight: Tensor, threads: int) -> Tensor:
    depth, rest = weight.shape[1], panels.columns % panels.width
    padded = panels.columns - rest + panels.vectors(rest) * panels.target.lanes
    packed = allocate((panels.header + depth * padded,), weight.dtype)
    packer = _packer(weight.dtype, panels.target)
    workers = cores.take(min(threads, weight.numel() // _WORTH_A_THREAD + 1))
    try:
        sizes = workers, panels.header, panels.width, padded, *weight.shape, *weight.stride()
        packer(_words([packed.data_ptr(), weight.data_ptr()]), _words(sizes))
    finally:
        cores.give_back(workers)
    return packed


def _words(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


@cache
def _packer(dtype: torch.dtype, target: Target) -> Any:
    return jit.load_module(("pack", dtype), lambda: _emit(ELEMENTS[dtype], target.lanes), target)


def _emit(element: Any, lanes: int) -> Any:
    code = Code(ir.Module(), driver.ENTRY, [[I64], [I64]], exported=True)
    addresses, sizes = code.parameters
    addresses.load_pointer(element).store(code.constant(0, F32))
    driver.run_on_threads(code, _work(code.module, element, lanes), sizes.load())
    code.finish()
    return code.module


def _work(module: Any, element: Any, lanes: int) -> Any:
    """Threads share out the blocks of all panels. The padding repeats the last column."""
    code = Code(module, "work", [[I64], [I64], I64, I64])
    addresses, sizes, worker, workers = code.parameters
    packed, weight = ((addresses + at).load_pointer(element) for at in range(2))
    header, width, padded, columns, depth, across, along = ((sizes + at).load() for at in range(1, 8))
    blocks, zeros = (depth + (DEPTH - 1)) // DEPTH, code.variable(code.constant(0, I32, lanes))

    def put(line: Pointer, values: Val) -> None:
        line.store(values)
        zeros.set(zeros.get() | (values - values).bits_as(I32))  # A NaN, if one isn't finite.

    with code.loop(*share((padded + width - 1) // width * blocks, worker, workers)) as block:
        start, low = block // blocks * width, block % blocks * DEPTH
        extent, high = (padded - start).min(width), (low + DEPTH).min(depth)
        panel, runs = packed + header + start * depth, along.eq(1).select(high // _RUN * _RUN, low)
        with code.loop(0, extent, lanes) as n:
            sources = [weight + (start + n + lane).min(columns - 1) * across for lane in range(lanes)]
            with code.loop(low, runs, _RUN) as k:
                for line, values in enumerate(transposed([(source + k).load(_RUN) for source in sources])):
                    put(panel + (k + line) * extent + n, values)
            with code.loop(runs, high) as k:
                put(panel + k * extent + n, code.join([(source + k * along).load() for source in sources]))
    with code.when((found := zeros.get().fold(operator.or_)).ne(0)):
        packed.store(found.bits_as(F32))
    return code.finish()
