"""Runs cases. This process builds the model, and stays on one thread so that it can fork the contenders."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import torch

from rowforge.core.accuracy import Reference
from rowforge.core.errors import Unsupported
from rowforge.tools.bench.cases import Case, Method
from rowforge.tools.bench.contenders import CONTENDERS, PEERS, Job
from rowforge.tools.bench.floor import Floor, count_work, measure_floor
from rowforge.tools.bench.process import Failed, Remote
from rowforge.tools.bench.results import Entry, Result, compare, floor_multiples
from rowforge.tools.bench.worker import Worker
from rowforge.tools.machine import available_bytes, background_cores, usable_cpus
from rowforge.tools.memory import within_memory
from rowforge.tools.sources import Inputs, Workload
from rowforge.tools.timing import Timing, Turn, checked_part, rotation
from rowforge.tools.words import size
from rowforge.torch_compat import import_tracer

Progress = Callable[..., None]  # Takes words, as print does.


def run_cases(cases: Sequence[Case], method: Method, progress: Progress) -> Generator[Result, None, None]:
    """Call this before any multi-threaded PyTorch work: OpenMP hangs in a fork of a process that has used it.

    Nor may rowforge's CPU back end have been imported, since that keeps to one thread after a fork.
    """
    if not hasattr(os, "fork"):
        raise Unsupported("bench forks its contenders, which this system can't do.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Tracing would start CUDA, which doesn't survive a fork either.
    torch.set_num_threads(1)
    import_tracer()  # Once, and in no one's compile time.
    with tempfile.TemporaryDirectory(prefix="rowforge-bench-") as folder:
        for _, group in groupby(enumerate(cases, 1), lambda numbered: numbered[1].source.of_weights):
            workload = None  # Frees the last model before the next is allocated.
            for number, case in group:
                say = partial(progress, f"[{number}/{len(cases)}]")
                if workload is None:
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
    def __init__(self, case: Case, workload: Workload, method: Method, folder: Path, say: Progress) -> None:
        self._case, self._workload, self._method, self._folder, self._say = case, workload, method, folder, say
        self._notes = list(workload.notes)
        self._cores = min(usable_cpus(), case.threads * case.callers)
        say("drawing inputs and computing the reference")
        with within_memory():
            self._rotation: list[Inputs] = rotation(partial(workload.draw, case.source.batch))
            self._reference = Reference(workload.model, checked_part(self._rotation))
            _ = self._reference.exact  # Computed here, once, and not in every fork.

    def run(self) -> Result:
        case = self._case
        with ExitStack() as self._cleanup:
            floor = self._floor()
            seats = [self._seat(name, threads) for name in self._method.contenders for threads in self._threads(name)]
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
            batch=case.source.batch or self._workload.batch,
            threads=case.threads,
            callers=case.callers,
            rotation=len(self._rotation),
            notes=tuple(self._notes),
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
        self._say("measuring the floor")
        work = count_work(self._workload.model, self._rotation[0])
        try:
            with closing(self._fork(partial(SimpleNamespace, measure=measure_floor), self._scratch())) as remote:
                return remote.call("measure", work, self._cores)
        except Failed as failure:
            self._notes.append(f"The floor could not be measured: {failure}")
            return None

    def _seat(self, name: str, threads: int) -> _Seat:
        contender, entry = CONTENDERS[name], Entry(name, threads)
        if absent := [module for module in contender.needs if not find_spec(module)]:
            return _Seat(replace(entry, status="missing", cause=f"{absent[0]} is not installed (see rowforge[bench])"))
        free = available_bytes()
        if free is not None and free < 2 * self._workload.weight_bytes:
            cause = f"only {size(free)} of memory is left to build it in; pass fewer --contenders"
            return _Seat(replace(entry, status="failed", cause=cause))

        self._say(f"building {name}")
        cache = None if self._method.reuse_caches else self._folder / name
        cold = cache is not None and not cache.exists()
        job = Job(self._workload.model, self._rotation[0], threads, self._case.callers, self._scratch())
        remote = self._fork(partial(Worker, contender, job, self._rotation, self._reference, cache), job.folder)
        seat = _Seat(entry, self._cleanup.enter_context(closing(remote)))
        with self._recording_failure(seat):
            compile_s, verdict, memory = remote.call("build"), remote.call("check"), remote.call("weigh")
            remote.call("warm_up")
            seat.entry = replace(entry, compile_s=compile_s, cold=cold, error=verdict.error, memory=memory)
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
