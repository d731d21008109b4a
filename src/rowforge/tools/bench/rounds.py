"""Runs cases. This process builds the model, and stays on one thread and off the GPU so that it can fork contenders."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import torch

from rowforge.core.errors import RowforgeError, Unsupported
from rowforge.runtime.cpus import usable_cpus
from rowforge.tools.bench.cases import Case, Method
from rowforge.tools.bench.contenders import CONTENDERS, PEERS
from rowforge.tools.bench.floor import Floor, measure_floor
from rowforge.tools.bench.results import Entry, Result, compare, floor_multiples
from rowforge.tools.bench.trial import Trial
from rowforge.tools.bench.worker import Worker
from rowforge.tools.footprint import available_bytes
from rowforge.tools.machine import background_cores
from rowforge.tools.memory import within_memory
from rowforge.tools.process import Failed, Remote
from rowforge.tools.timing import Timing, Turn
from rowforge.tools.words import size
from rowforge.tools.workload import Workload
from rowforge.torch_compat import import_tracer

Progress = Callable[..., None]  # Takes words, as print does.


def run_cases(cases: Sequence[Case], method: Method, progress: Progress) -> Generator[Result, None, None]:
    """Call this before any multi-threaded PyTorch work: OpenMP hangs in a fork of a process that has used it.

    Nor may rowforge's CPU back end have been imported, since that keeps to one thread after a fork.
    """
    if not hasattr(os, "fork"):
        raise Unsupported("bench forks its contenders, which this system can't do.")
    # CUDA doesn't survive a fork either. Tracing would start it, as would asking its driver whether there is a GPU.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if cases[0].on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    torch.set_num_threads(1)
    import_tracer()  # Once, and in no one's compile time.
    with tempfile.TemporaryDirectory(prefix="rowforge-bench-") as folder:
        for _, group in groupby(enumerate(cases, 1), lambda numbered: numbered[1].source.of_weights):
            workload = None  # Frees the last model before the next is allocated.
            for number, case in group:
                say = partial(progress, f"[{number}/{len(cases)}]")
                if workload is None and not case.on_gpu:
                    say(f"loading {case.source.name}")
                    with within_memory():
                        workload = case.source.load()
                yield _Contest(case, workload, method, Path(folder), say).run()


@dataclass
class _Seat:
    entry: Entry
    remote: Remote | None = None
    turns: list[Turn] = field(default_factory=list)


def _outclassed(seat: _Seat, seats: list[_Seat]) -> bool:
    """A peer that takes seconds a call, and five times as long as another peer, isn't worth a second turn."""
    best = [min(other.turns[0].latencies) for other in seats if other.turns and other.entry.name in PEERS]
    return bool(seat.turns) and seat.entry.name in PEERS and min(seat.turns[0].latencies) > max(2, 5 * min(best))


class _Contest:
    def __init__(self, case: Case, workload: Workload | None, method: Method, folder: Path, say: Progress) -> None:
        """Without a `workload`, each contender loads its own."""
        self._case, self._workload, self._method, self._folder, self._say = case, workload, method, folder, say
        self._notes: list[str] = []
        self._cores = min(usable_cpus(), case.threads * case.callers)
        say("drawing inputs and computing the reference")
        self._trial = Trial.of(case, workload) if workload else None
        self._facts = self._trial.facts if self._trial else None

    def run(self) -> Result:
        case = self._case
        with ExitStack() as self._cleanup:
            floor = self._floor()
            seats = self._seats()
            floor = floor if self._trial else self._floor()  # Only now is the work known.
            background = background_cores()
            for number in range(self._method.rounds):
                self._say(f"round {number + 1} of {self._method.rounds}")
                first = number % len(seats)  # A different one leads each round.
                for seat in seats[first:] + seats[:first]:
                    with self._recording_failure(seat):
                        if seat.remote and not _outclassed(seat, seats):
                            seat.turns.append(seat.remote.call("turn", self._method.turn_s))
            self._note_crowding(max(background, background_cores()))
        entries = [replace(seat.entry, timing=Timing.of(seat.turns)) if seat.remote else seat.entry for seat in seats]
        return Result(
            source=case.source.name,
            preset=case.source.preset,
            device=str(case.source.device),
            precision=case.precision,
            batch=self._facts.batch if self._facts else case.source.batch,
            threads=case.threads,
            callers=case.callers,
            rotation=self._facts.rotation if self._facts else 0,
            notes=(*(self._facts.notes if self._facts else ()), *self._notes),
            floor=floor,
            contenders=entries,
            comparisons=list(compare(entries)),
            floor_multiples=floor_multiples(entries, floor, case.callers) if floor else {},
        )

    def _threads(self, name: str) -> list[int]:
        """Where the callers' threads outnumber the cores, a peer also runs with each caller's share of them."""
        case = self._case
        share = min(case.threads, max(1, usable_cpus() // case.callers))
        return sorted({case.threads, share}, reverse=True) if name in PEERS and case.callers > 1 else [case.threads]

    def _floor(self) -> Floor | None:
        if not self._facts:
            return None
        self._say("measuring the floor")
        try:
            with closing(self._fork(partial(SimpleNamespace, measure=measure_floor), self._scratch())) as remote:
                return remote.call("measure", self._facts.work, self._case, self._cores)
        except Failed as failure:
            self._notes.append(f"The floor could not be measured: {failure}")
            return None

    def _seats(self) -> list[_Seat]:
        unbuilt = (self._seat(name, threads) for name in self._method.contenders for threads in self._threads(name))
        if not self._method.build_together:
            return [self._prepare(self._build(seat)) for seat in unbuilt]
        seats = list(unbuilt)  # All are forked before there is a second thread.
        builders = ThreadPoolExecutor(len(seats))
        try:
            return list(map(self._prepare, list(builders.map(self._build, seats))))
        finally:
            builders.shutdown(wait=False)  # An interrupt ends the processes that they wait for.

    def _seat(self, name: str, threads: int) -> _Seat:
        contender = CONTENDERS[name]
        entry = Entry(name, threads, contender.runs_at(self._case.precision))
        if absent := [module for module in contender.needs if not find_spec(module)]:
            return _Seat(replace(entry, status="missing", cause=f"{absent[0]} is not installed (see rowforge[bench])"))
        free = available_bytes()
        if self._workload and free is not None and free < 2 * self._workload.weight_bytes:
            cause = f"only {size(free)} of memory is left to build it in; pass fewer --contenders"
            return _Seat(replace(entry, status="failed", cause=cause))

        self._say(f"building {name}")
        cache = None if self._method.reuse_caches else self._folder / name
        cold = cache is not None and not cache.exists() and not self._method.build_together
        scratch = self._scratch()
        remote = self._fork(partial(Worker, contender, self._case, self._trial, threads, scratch, cache), scratch)
        return _Seat(replace(entry, cold=cold), self._cleanup.enter_context(closing(remote)))

    def _build(self, seat: _Seat) -> _Seat:
        with self._recording_failure(seat):
            if seat.remote:
                if isinstance(facts := seat.remote.call("load"), RowforgeError):
                    raise facts
                self._facts, seat.entry = facts, replace(seat.entry, compile_s=seat.remote.call("build"))
        return seat

    def _prepare(self, seat: _Seat) -> _Seat:
        with self._recording_failure(seat):
            if seat.remote:
                verdict, memory = seat.remote.call("check"), seat.remote.call("weigh")
                seat.remote.call("warm_up")
                seat.entry = replace(seat.entry, error=verdict.error, memory=memory)
                if not verdict.passed:
                    seat.entry = replace(seat.entry, status="wrong", cause=verdict.reason)
        return seat

    def _note_crowding(self, background: float) -> None:
        if background + self._cores > (os.cpu_count() or 1) + 0.3:
            self._notes.append(f"Other programs kept {background:.1f} cores busy, so don't trust these times.")
        if self._case.threads > usable_cpus():
            self._notes.append(f"{self._case.threads} threads had only {usable_cpus()} CPUs to run on.")

    def _scratch(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))

    def _fork(self, make: Callable[[], object], scratch: Path) -> Remote:
        return Remote(make, scratch / "log", self._method.timeout_s)

    @contextmanager
    def _recording_failure(self, seat: _Seat) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self._say(f"{seat.entry.name} failed: {failure}")
            if seat.remote:
                seat.remote.close()
            seat.entry, seat.remote = replace(seat.entry, status="failed", cause=str(failure)), None
