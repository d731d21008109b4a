"""Launches the machine code of one row program."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from rowforge.cpu import driver, jit, repack
from rowforge.cpu.panels import Panels
from rowforge.cpu.products import packing
from rowforge.cpu.schedule import Scheduler
from rowforge.cpu.target import Target
from rowforge.cpu.threads import cores
from rowforge.rows.faults import Fault, out_of_range
from rowforge.rows.ir import Program
from rowforge.runtime.memory import Arena, arenas
from rowforge.torch_compat import allocator

_is_contiguous, _address = Tensor.is_contiguous, Tensor.data_ptr


@dataclass(frozen=True)
class Cpu:
    """An engine, as `runtime.regions` defines one."""

    target: Target
    threads: int | None = None

    @property
    def name(self) -> str:
        return self.target.name

    def pack(self, weight: Tensor, bits: int | None) -> Tensor:
        layout = packing(self.target, weight.shape, weight.dtype, bits)
        if isinstance(layout, Panels):
            return repack.pack(layout, weight, self.threads or torch.get_num_threads())
        return layout.pack(weight)

    def kernel(self, program: Program) -> "NativeKernel":
        return NativeKernel(program, self.target, self.threads)


class NativeKernel:
    def __init__(self, program: Program, target: Target, threads: int | None) -> None:
        self.program, self.target, self.threads = program, target, threads
        self.function = jit.load(program, target)
        memory = driver.Memory.of(program, target)
        self.worker_bytes = memory.worker_bytes
        scheduler = Scheduler(program, target, memory.block)
        self.workers, self.split = lru_cache(1024)(scheduler.workers), lru_cache(1024)(scheduler.split)
        self._brief_rows = scheduler.brief_rows
        self.measured = [buffer.measured for buffer in program.operands if not buffer.fixed]
        self._any_measured = any(self.measured)
        self._outputs = lru_cache(1024)(self._outputs_for)
        words = len(driver.FRAME) + sum(
            driver.words_of(x) for x in (*program.operands, *program.outputs) if not x.fixed
        )
        self.frame = struct.Struct(f"{words}q").pack

    def _outputs_for(self, rows: int) -> list[Callable[[], Tensor]]:
        return [allocator(out.batch_shape(rows), out.dtype) for out in self.program.outputs]

    def bind(self, *fixed: Tensor) -> Any:
        kept = list(map(Tensor.contiguous, fixed))
        return struct.pack(f"{len(kept)}q", *map(Tensor.data_ptr, kept)), kept

    def run(self, bound: Any, rows: int, *varying: Tensor) -> list[Tensor]:
        outputs = [make() for make in self._outputs(rows)]
        if not rows:
            return outputs
        if not all(map(_is_contiguous, varying)):
            varying = tuple(map(Tensor.contiguous, varying))
        if self._any_measured:
            words: list[int] = []
            for tensor, measured in zip(varying, self.measured, strict=True):
                words += (_address(tensor), tensor.numel(), tensor.shape[-1]) if measured else (_address(tensor),)
        else:
            words = [*map(_address, varying)]
        words += map(_address, outputs)
        brief = rows <= self._brief_rows
        workers = 1 if brief else cores.take(self.workers(rows, self.threads or torch.get_num_threads()))
        try:
            block, team = self.split(rows, workers)
            arena = Arena.of(driver.HEADER_BYTES + workers * self.worker_bytes)
            self.function(bound[0], self.frame(arena.address, rows, block, workers, team, *words))
        finally:
            if not brief:
                cores.give_back(workers)
        if arena.words[0]:
            _, step, fault, found, limit = arena.words[: len(driver.FAULT)]
            arenas.append(arena)
            raise out_of_range(self.program.steps[step], Fault(fault), found, limit)
        arenas.append(arena)
        return outputs
