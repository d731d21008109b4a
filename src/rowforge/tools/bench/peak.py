"""Measures the machine's peak rates of fp32 multiply-adds and of reading. A library's product would understate them."""

import ctypes
from time import perf_counter

import torch
from llvmlite import binding, ir

from rowforge.tools.timing import Callers

_LOADS, _SUMS_A_LOAD = 6, 2  # Twelve independent sums fill the pipelines and fit in 16 registers.
_IN_L1, _PAST_CACHES = 2**14, 2**30
_TRIAL_S, _TRIALS = 0.02, 9


class Probe:
    """One loop that sums squares: bound by arithmetic over a small buffer, and by reading over a large one."""

    def __init__(self, threads: int) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features()
        self._lanes = 16 if features.get("avx512f") else 8
        target = binding.Target.from_default_triple()
        machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten())
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(str(_emit(self._lanes))), machine)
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
    module, index, vector = ir.Module(), ir.IntType(64), ir.VectorType(ir.FloatType(), lanes)
    pointer = vector.as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer, index, index, pointer]), "sum_squares")
    multiply_add = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32")
    buffer, steps, total, out = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(loop)

    code = ir.IRBuilder(loop)
    taken, step = code.phi(index), code.phi(index)
    sums = [code.phi(vector) for _ in range(_LOADS * _SUMS_A_LOAD)]
    first = code.gep(buffer, [code.mul(step, index(_LOADS))])
    values = [code.load(code.gep(first, [index(k)])) for k in range(_LOADS)]
    updated = [code.call(multiply_add, [values[k // _SUMS_A_LOAD]] * 2 + [sums[k]]) for k in range(len(sums))]
    for k, running in enumerate(sums):
        running.add_incoming(vector([float(k)] * lanes), entry)  # Each starts elsewhere, or LLVM would merge them.
        running.add_incoming(updated[k], loop)
    next_taken, next_step = code.add(taken, index(1)), code.add(step, index(1))
    wrapped = code.select(code.icmp_unsigned("==", next_step, steps), index(0), next_step)
    for counter, following in ((taken, next_taken), (step, wrapped)):
        counter.add_incoming(index(0), entry)
        counter.add_incoming(following, loop)
    code.cbranch(code.icmp_unsigned("<", next_taken, total), loop, done)

    code = ir.IRBuilder(done)
    for k, value in enumerate(updated):
        code.store(value, code.gep(out, [index(k)]))
    code.ret_void()
    return module
