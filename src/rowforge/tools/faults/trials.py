"""Runs a back end on one case after another, in a subprocess with a time limit."""

import math
import multiprocessing
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import torch

from rowforge.core.errors import BadInput
from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.worker import Job, Raised, Worker
from rowforge.tools.process import Crashed, Failed, Remote, TimedOut
from rowforge.tools.run import timed_as
from rowforge.tools.timing import Timing

_STARTING_S = 300
# Once a hang has been seen, a trial may take this many times as long as the slowest that ended, and at least this long.
_PATIENCE, _LEAST_S = 10, 5


@dataclass(frozen=True)
class Failure:
    kind: Literal["wrong", "exception", "crash", "hang"]
    message: str
    batch: int = 0  # The call in which it showed, if that is known.
    node: str = ""  # The value that is wrong.
    excess: float = 0  # Its error, as a multiple of what is allowed.

    @property
    def signature(self) -> tuple[str, str]:
        """What stays as a graph shrinks. Messages quote sizes, numbered names and temporary files, which don't."""
        if self.kind == "exception":
            return self.kind, re.sub(r"\S*/\S+|0x\w+|_?\d+", "", self.message)
        if self.kind == "wrong":  # A NaN or another shape isn't the same as being off by some amount.
            return self.kind, f"{self.node} {math.isinf(self.excess)}"
        return self.kind, self.message.partition(":")[0]


class Trials:
    def __init__(self, backend: Backend, timeout_s: float, folder: Path, progress: Callable[[str], None]) -> None:
        self.backend, self.folder, self.progress = backend, folder, progress
        self.count = 0
        self.compile_s: float | None = None
        self._timeout_s, self._slowest_s, self._hung = timeout_s, 0.0, False
        self._remote: Remote | None = None

    def run(self, case: Case, backend: Backend | None = None) -> list[list[Any]] | Failure:
        """The outputs of each call, or why there are none."""
        self.count += 1
        job, remote = Job.of(case, self.folder / "tensors"), self._started()
        brief = max(_PATIENCE * self._slowest_s, _LEAST_S) if self._hung and self._slowest_s else self._timeout_s
        remote.timeout_s, start = min(brief, self._timeout_s), perf_counter()
        try:
            answer = remote.call("attempt", backend or self.backend, job, case.writes, remote.timeout_s)
        except TimedOut:
            self._hung = True
            return self._ended(Failure("hang", f"no result in {self._timeout_s:g} s (see --timeout)"))
        except Crashed as crash:
            return self._ended(Failure("crash", str(crash)))
        except Failed as failure:
            raise BadInput(f"A trial could not be set up: {failure}") from None
        self._slowest_s = max(self._slowest_s, perf_counter() - start)
        if isinstance(answer, Raised):
            return self._ended(Failure("exception", answer.message, answer.batch))
        self.compile_s = answer
        return torch.load(job.file, mmap=True)

    def time(self, case: Case) -> dict[str, Timing] | Failure:
        """Of what the last trial compiled."""
        name = timed_as(self.backend.name)
        try:
            return self._started().call("time", name, Job.of(case, self.folder / "tensors"), case.device)
        except Failed as failure:
            kind: Any = {TimedOut: "hang", Crashed: "crash"}.get(type(failure), "exception")
            return self._ended(Failure(kind, f"{failure}, while it was being timed"))

    def afresh(self) -> None:
        """The next trial gets a new process and the whole time limit."""
        self._hung = False
        self.close()

    def close(self) -> None:
        if self._remote:
            self._remote.close()
        self._remote = None

    def _ended(self, failure: Failure) -> Failure:
        self.close()  # An exception too can leave a GPU or a compiler unusable.
        return failure

    def _started(self) -> Remote:
        """Compilers warm up slowly, so a process serves until something goes wrong in it."""
        if not self._remote:
            multiprocessing.set_forkserver_preload([f"{__package__}.preload"])
            make = partial(Worker, self.backend.options.threads or torch.get_num_threads())
            self._remote = Remote(make, self.folder / "log", _STARTING_S, "forkserver")
            try:
                self._remote.call("find", self.backend)
            except Failed as failure:
                raise BadInput(
                    f"The back end {self.backend.name!r} can't be loaded ({failure}). "
                    "Pass rowforge, a back end of torch.compile, or module:function."
                ) from None
        return self._remote


@contextmanager
def trying(backend: Backend, timeout_s: float, progress: Callable[[str], None]) -> Iterator[Trials]:
    with tempfile.TemporaryDirectory(prefix="rowforge-trials-") as folder, torch.no_grad():
        trials = Trials(backend, timeout_s, Path(folder), progress)
        try:
            yield trials
        finally:
            trials.close()
