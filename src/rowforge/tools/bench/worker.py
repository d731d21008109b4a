"""One contender in its own process: built, checked, weighed, then timed turn by turn."""

import gc
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from rowforge.core.accuracy import Reference, Verdict
from rowforge.tools.bench.contenders import Contender, Job
from rowforge.tools.machine import PeakMemory, keep_freed_memory, resident_bytes
from rowforge.tools.sources import Inputs, bytes_of
from rowforge.tools.timing import Callers, Turn
from rowforge.torch_compat import compiled_frames, tree_map_only

_WARM_UP_S = 0.2
_SLOW_CALL_S = 5.0  # Past this, the calls of the check have warmed it up enough.


@dataclass(frozen=True)
class Memory:
    held_bytes: int  # Kept between calls: copies of weights, code, scratch, and whatever the compiler left.
    call_bytes: int | None  # The peak of one call above that, less its outputs.


class Worker:
    def __init__(
        self, contender: Contender, job: Job, rotation: Sequence[Inputs], reference: Reference, cache: Path | None
    ) -> None:
        if cache:
            _use_caches_in(cache)
        os.environ["OMP_NUM_THREADS"] = str(job.threads)  # For the libraries and compilers that load from here on.
        torch.set_num_threads(job.threads)
        torch.set_grad_enabled(False)
        gc.freeze()  # Or collections would walk, and so copy, every object of the parent.
        self._contender, self._job, self._rotation, self._reference = contender, job, rotation, reference
        self._callers = Callers(job.callers)

    def build(self) -> float:
        """Seconds to the first result."""
        self._resident = resident_bytes()
        start = perf_counter()
        self._runner = self._contender.build(self._job)
        self._answer(*self._job.inputs)
        return perf_counter() - start

    def check(self) -> Verdict:
        """From every caller at once, as it is timed."""
        verdicts = self._callers.together(lambda: self._reference.judge(self._answer))
        return min(verdicts, key=lambda verdict: verdict.passed)

    def weigh(self) -> Memory:
        held = max(0, resident_bytes() - self._resident)
        inputs = self._runner.feed(self._job.inputs)
        peak = PeakMemory()
        start = perf_counter()
        outputs = self._runner.call(*inputs)
        self._call_s, rise = perf_counter() - start, peak.rise()
        return Memory(held, None if rise is None else max(0, rise - bytes_of(self._runner.read(outputs))))

    def warm_up(self) -> None:
        keep_freed_memory()
        # New tensor objects on the same data: counting references to the parent's would copy pages in timed calls.
        self._fed = [self._runner.feed(tree_map_only(torch.Tensor, torch.detach, inputs)) for inputs in self._rotation]
        if self._call_s < _SLOW_CALL_S:
            self._callers.turn(self._runner.call, self._fed, _WARM_UP_S)
        self._frames = compiled_frames()
        gc.freeze()

    def turn(self, seconds: float) -> Turn:
        if self._call_s < seconds:  # Wakes its threads and brings its weights back into cache.
            self._callers.turn(self._runner.call, self._fed, seconds / 10)
        turn = self._callers.turn(self._runner.call, self._fed, seconds)
        if compiled_frames() != self._frames:
            raise RuntimeError("it compiled again while it was being timed")
        return turn

    def _answer(self, *inputs: Any) -> Any:
        return self._runner.read(self._runner.call(*self._runner.feed(inputs)))


def _use_caches_in(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # Inductor keeps precompiled headers in the temporary folder, whatever its cache is.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["ROWFORGE_CACHE_DIR"] = str(folder / "rowforge")
