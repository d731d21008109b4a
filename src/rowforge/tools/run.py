"""Compiles a source with rowforge, checks it against PyTorch, and times both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import torch

from rowforge.core.accuracy import Inputs, run_apart
from rowforge.core.errors import BadInput, CheckFailed
from rowforge.tools.precision import Task
from rowforge.tools.sources import Source
from rowforge.tools.timing import Timing, alternate
from rowforge.tools.workload import Workload, checked_part, rotation


@dataclass(frozen=True)
class Options:
    precision: str = "exact"
    threads: int | None = None
    strict: bool = False

    def compile(self, task: Task, inputs: Inputs) -> Any:
        if self.threads:
            torch.set_num_threads(self.threads)  # Eager gets as many.
        return task.compile(inputs, threads=self.threads, strict=self.strict)


@dataclass(frozen=True)
class Outcome:
    """What wasn't measured, because the back end gave no result, is None."""

    source: str
    backend: str
    batch: int | None
    device: str
    threads: int
    precision: str
    notes: list[str]
    ms: dict[str, float | None]
    passed: bool = False
    reason: str = ""
    error: float | None = None
    eager_error: float | None = None
    compile_s: float | None = None
    calls: dict[str, int] = field(default_factory=dict)
    fallback_ops: list[Any] = field(default_factory=list)
    fault: Any = None  # A Finding.
    excuses: list[str] = field(default_factory=list)  # Why a result that differs from eager's is still right.

    @classmethod
    def of(cls, source: Source, workload: Workload, options: Options, backend: str = "rowforge") -> "Outcome":
        setting = workload.batch, str(workload.device), options.threads or torch.get_num_threads()
        untimed: dict[str, float | None] = {timed_as(backend): None, "eager": None}
        return cls(source.name, backend, *setting, options.precision, [*workload.notes], untimed)

    def timed(self, timings: dict[str, Timing]) -> "Outcome":
        calls = {name: timing.calls for name, timing in timings.items()}
        return replace(self, ms={name: timing.ms for name, timing in timings.items()}, calls=calls)


def timed_as(backend: str) -> str:
    """torch.compile has a back end that is called eager."""
    return "backend" if backend == "eager" else backend


@contextmanager
def running_eagerly() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # PyTorch rejects bad operands with errors of every kind.
        raise BadInput(f"Eager PyTorch fails on these inputs, so there is nothing to check: {error}") from error


def run(source: Source, workload: Workload, options: Options, progress: Callable[[str], None]) -> Outcome:
    task, inputs = Task.of(workload, options.precision), rotation(workload.inputs)
    outcome = Outcome.of(source, workload, options)
    progress("Compiling")
    start = perf_counter()
    try:
        fast = options.compile(task, inputs[0])
    except CheckFailed as failure:
        return replace(outcome, reason=str(failure))
    except Exception:
        with running_eagerly():
            run_apart(task.model, inputs[0])
        raise
    compile_s, plan = perf_counter() - start, fast.explain()
    progress("Checking")
    verdict = task.reference(checked_part(inputs)).judge(fast)
    progress("Timing")
    timings = alternate({"rowforge": fast, "eager": task.model}, inputs, workload.device)
    return replace(
        outcome.timed(timings),
        notes=[*outcome.notes, *plan.notes],
        passed=verdict.passed,
        reason=verdict.reason,
        error=verdict.error,
        eager_error=verdict.eager_error,
        compile_s=compile_s,
        fallback_ops=list(plan.fallback_ops),
    )
