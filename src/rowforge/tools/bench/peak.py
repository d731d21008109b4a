"""Measures the machine's peak rates of multiplying and of reading."""

import ctypes
import timeit
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from llvmlite import binding, ir

from rowforge.cpu.code import F32, I64, Code
from rowforge.tools.timing import Callers, synchronized

_LOADS, _SUMS_A_LOAD = 6, 2  # Twelve independent sums fill the pipelines and fit in 16 registers.
_IN_L1, _PAST_CACHES = 2**14, 2**30
_TRIAL_S, _TRIALS = 0.02, 9
_SQUARE, _QUEUED = 8192, 4


class Probe:
    """One loop that sums squares: bound by arithmetic over a small buffer, and by reading over a large one.

    A library's product would understate a CPU's fp32 peak.
    """

    def __init__(self, threads: int) -> None:
        from rowforge.cpu.jit import optimize  # Imported before a fork, the back end would keep to one thread.

        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features()
        self._lanes = 16 if features.get("avx512f") else 8
        target = binding.Target.from_default_triple()
        machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten())
        self._engine = binding.create_mcjit_compiler(optimize(_emit(self._lanes), machine), machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
        self._loop = signature(self._engine.get_function_address("sum_squares"))
        self._threads, self._callers = threads, Callers(threads)

    def flops_per_s(self) -> float:
        return self.bytes_per_s(_IN_L1 * self._threads) / 4 * _SUMS_A_LOAD * 2

    def memory_bytes_per_s(self) -> float:
        return self.bytes_per_s(_PAST_CACHES)

    def bytes_per_s(self, size: int) -> float:
        """The best rate at which the threads, with a share each, read `size` bytes again and again."""
        step_bytes = 4 * self._lanes * _LOADS
        steps = max(_IN_L1, min(size, _PAST_CACHES) // self._threads) // step_bytes
        buffers = [torch.ones(steps * step_bytes // 4) for _ in range(self._threads)]

        def seconds(passes: int) -> float:
            shares = [(buffer, torch.empty(_LOADS * _SUMS_A_LOAD, self._lanes)) for buffer in buffers]

            def read() -> None:
                buffer, sums = shares.pop()
                self._loop(buffer.data_ptr(), steps, passes * steps, sums.data_ptr())

            start = perf_counter()
            self._callers.together(read)
            return perf_counter() - start

        passes = 1
        while seconds(passes) < _TRIAL_S:
            passes *= 2
        return passes * steps * step_bytes * self._threads / min(seconds(passes) for _ in range(_TRIALS))


def _emit(lanes: int) -> ir.Module:
    """sum_squares(buffer, steps in the buffer, steps to take, sums)"""
    code = Code(ir.Module(), "sum_squares", [[F32], I64, I64, [F32]], exported=True)
    buffer, steps, total, out = code.parameters
    # Each starts elsewhere, or LLVM would merge them.
    sums = [code.variable(code.constant(k, F32, lanes)) for k in range(_LOADS * _SUMS_A_LOAD)]
    step = code.variable(0)
    with code.loop(0, total):
        values = [(buffer + step.get() * (_LOADS * lanes) + k * lanes).load(lanes) for k in range(_LOADS)]
        for k, running in enumerate(sums):
            value = values[k // _SUMS_A_LOAD]
            running.set(value.intrinsic("fmuladd", value, running.get()))
        step.set((step.get() + 1).eq(steps).select(0, step.get() + 1))
    for k, running in enumerate(sums):
        (out + k * lanes).store(running.get())
    code.finish()
    return code.module


class GpuProbe:
    """A large product in bfloat16, or in FP8 if that is the precision, and a large copy."""

    def __init__(self, device: str, precision: str) -> None:
        self._device, self._fp8 = torch.device(device), precision == "fp8"

    def flops_per_s(self) -> float:
        dtype = torch.float8_e4m3fn if self._fp8 else torch.bfloat16
        x, one = torch.randn(_SQUARE, _SQUARE, device=self._device).to(dtype), torch.ones((), device=self._device)
        scaled = partial(torch.ops.aten._scaled_mm, x, x.T, one, one, None, None, torch.bfloat16, True)
        return 2 * _SQUARE**3 / self._seconds(scaled if self._fp8 else partial(torch.mm, x, x.T))

    def memory_bytes_per_s(self) -> float:
        return 2 * _PAST_CACHES / self._seconds(torch.randn(_PAST_CACHES // 4, device=self._device).clone)

    def bytes_per_s(self, size: int) -> float:
        """Weights come from memory whatever their size, since a call's other data pushes them out of cache."""
        return self.memory_bytes_per_s()

    def _seconds(self, work: Callable[[], Any]) -> float:
        queued = synchronized(lambda: [work() for _ in range(_QUEUED)], self._device)
        return min(timeit.repeat(queued, number=1, repeat=_TRIALS)) / _QUEUED
