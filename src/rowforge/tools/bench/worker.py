"""One contender in its own process: built, checked, weighed, then timed turn by turn."""

import gc
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rowforge.core.accuracy import Verdict
from rowforge.core.errors import RowforgeError
from rowforge.tools.bench.cases import Case
from rowforge.tools.bench.jobs import Contender, Job
from rowforge.tools.bench.trial import Facts, Trial
from rowforge.tools.footprint import PeakMemory, keep_freed_memory, resident_bytes
from rowforge.tools.precision import Autocast
from rowforge.tools.timing import Callers, Turn, synchronized
from rowforge.tools.workload import bytes_of
from rowforge.torch_compat import compiled_frames, tree_map, tree_map_only

_CALLS_TO_SETTLE = 3  # Until CUDA graphs have been recorded.
_WARM_UP_S = 0.2
_SLOW_CALL_S = 5.0  # Past this, the calls of the check have warmed it up enough.


@dataclass(frozen=True)
class Memory:
    held_bytes: int  # Kept between calls: copies of weights, code, scratch, and whatever the compiler left.
    call_bytes: int | None  # The peak of one call above that; on the CPU, less its outputs.


class Worker:
    def __init__(
        self, contender: Contender, case: Case, trial: Trial | None, threads: int, folder: Path, cache: Path | None
    ) -> None:
        if cache:
            _use_caches_in(cache)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # For the libraries and compilers that load from here on.
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        gc.freeze()  # Or collections would walk, and so copy, every object of the parent.
        self._contender, self._case, self._threads, self._folder = contender, case, threads, folder
        self._trial, self._callers = trial, Callers(case.callers)

    def load(self) -> Facts | RowforgeError:
        """No fork can use its parent's GPU, so there each contender makes the same trial for itself."""
        try:
            trial = self._trial = self._trial or Trial.of(self._case)
        except RowforgeError as error:
            return error
        torch.cuda.empty_cache()  # The float64 run's memory, for the other contenders.
        self._device, self._rotation = trial.device, trial.rotation
        return trial.facts

    def build(self) -> float:
        """Seconds to the first result."""
        assert self._trial
        task, precision = self._trial.task, self._contender.runs_at(self._case.precision)
        self._narrowed = precision == task.precision == "bf16" and precision not in self._contender.precisions
        model = Autocast(task.model, self._device) if self._narrowed else task.model
        setting = self._device, precision, self._threads, self._case.callers, self._folder
        self._resident = resident_bytes()
        start = perf_counter()
        self._runner = self._contender.build(Job(model, self._rotation[0], task, *setting))
        self._call = synchronized(self._runner.call, self._device)
        self._call(*self._runner.feed(self._rotation[0]))
        return perf_counter() - start

    def check(self) -> Verdict:
        """From every caller at once, as it is timed."""
        assert self._trial
        reference, self._trial = self._trial.reference, None  # The module is freed, unless the contender holds it.

        def answer(*inputs: Any) -> Any:
            result = self._runner.read(self._call(*self._runner.feed(inputs)))
            return tree_map(_widened_like, result, reference.eager[0]) if self._narrowed else result

        return min(self._callers.together(lambda: reference.judge(answer)), key=lambda verdict: verdict.passed)

    def weigh(self) -> Memory:
        return self._weigh_gpu() if self._case.on_gpu else self._weigh_cpu()

    def _weigh_cpu(self) -> Memory:
        held = max(0, resident_bytes() - self._resident)
        inputs = self._runner.feed(self._rotation[0])
        peak = PeakMemory()
        outputs, rise = self._timed_call(inputs), peak.rise()
        return Memory(held, None if rise is None else max(0, rise - bytes_of(self._runner.read(outputs))))

    def _weigh_gpu(self) -> Memory:
        """What PyTorch has reserved, which unlike what it has allocated includes the memory of CUDA graphs."""
        for _ in range(_CALLS_TO_SETTLE):
            self._call(*self._runner.feed(self._rotation[0]))
        # Small inputs lie in the ends of the module's blocks, and would keep them reserved after it has gone.
        self._rotation = tree_map_only(Tensor, Tensor.cpu, self._rotation)
        gc.collect()
        torch.cuda.empty_cache()
        self._rotation = tree_map_only(Tensor, lambda x: x.to(self._device), self._rotation)
        torch.cuda.reset_peak_memory_stats(self._device)
        held = torch.cuda.memory_reserved(self._device)
        self._timed_call(self._runner.feed(self._rotation[0]))
        return Memory(held - bytes_of(self._rotation), torch.cuda.max_memory_reserved(self._device) - held)

    def _timed_call(self, inputs: Any) -> Any:
        start = perf_counter()
        outputs = self._call(*inputs)
        self._call_s = perf_counter() - start
        return outputs

    def warm_up(self) -> None:
        keep_freed_memory()
        # New tensor objects on the same data: counting references to the parent's would copy pages in timed calls.
        self._fed = [self._runner.feed(tree_map_only(Tensor, torch.detach, inputs)) for inputs in self._rotation]
        if self._call_s < _SLOW_CALL_S:
            self._callers.turn(self._call, self._fed, _WARM_UP_S)
        self._frames = compiled_frames()
        gc.freeze()

    def turn(self, seconds: float) -> Turn:
        if self._call_s < seconds:  # Wakes its threads and brings its weights back into cache.
            self._callers.turn(self._call, self._fed, seconds / 10)
        turn = self._callers.turn(self._call, self._fed, seconds)
        if compiled_frames() != self._frames:
            raise RuntimeError("it compiled again while it was being timed")
        return turn


def _widened_like(result: Any, expected: Any) -> Any:
    return result.to(expected.dtype) if isinstance(result, Tensor) and result.dtype is torch.bfloat16 else result


def _use_caches_in(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # Inductor keeps precompiled headers in the temporary folder, whatever its cache is.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["ROWFORGE_CACHE_DIR"] = str(folder / "rowforge")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
