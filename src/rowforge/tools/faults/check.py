"""`run` for any back end: the check, the place of a fault, and the times."""

from collections.abc import Callable
from dataclasses import replace

from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.locate import Search
from rowforge.tools.faults.report import Finding
from rowforge.tools.faults.trials import Failure, trying
from rowforge.tools.precision import Task
from rowforge.tools.run import Outcome, run
from rowforge.tools.sources import Source
from rowforge.tools.workload import Workload, checked_part, rotation

_MOST_TIMED = 256  # Sets of inputs, which go to the other process in a file.
_MOST_NOTES = 5


def check(source: Source, backend: Backend, timeout_s: float, progress: Callable[[str], None]) -> Outcome:
    """rowforge runs in this process, and is taken to another only to look for a fault."""
    workload = source.load()
    outcome = Outcome.of(source, workload, backend.options, backend.name)
    if backend.is_ours and (outcome := run(source, workload, backend.options, progress)).passed:
        return outcome
    progress("Looking for the fault" if backend.is_ours else "Compiling")
    case, timed, backend = prepare(workload, backend)
    with trying(backend, timeout_s, progress) as trials:
        search = Search(trials)
        verdict, fault = search.check(case)
        if verdict and not backend.is_ours:
            outcome = replace(outcome, error=verdict.error, eager_error=verdict.eager_error, compile_s=trials.compile_s)
            progress("Timing")
            if isinstance(timings := trials.time(timed), Failure):
                return replace(outcome, reason=timings.message)
            outcome = outcome.timed(timings)
        if fault := fault and search.locate(fault):
            reason = outcome.reason or (verdict.reason if verdict else "") or fault.failure.message
            return replace(outcome, reason=reason, fault=Finding.of(fault))
    if backend.is_ours and not (search.excuses and outcome.compile_s):  # What `compile` refuses hasn't passed.
        return replace(outcome, excuses=search.excuses)
    if search.excuses:  # Against other draws and other sides of ties, the check's own figures mean nothing.
        left = search.latest
        notes = [*outcome.notes, *list(left.notes.values())[:_MOST_NOTES]]
        outcome = replace(outcome, error=left.error, eager_error=left.noise, notes=notes)
    return replace(outcome, passed=not search.blind, reason=search.blind, excuses=search.excuses)


def prepare(workload: Workload, backend: Backend) -> tuple[Case, Case, Backend]:
    """The case to check, the one to time, and the back end at the precision that they leave to it."""
    task, inputs = Task.of(workload, backend.options.precision), rotation(workload.inputs)
    timed = Case.of(task.model, inputs[:_MOST_TIMED], workload.device)
    checked = replace(timed, batches=timed.batches[: len(checked_part(inputs))])
    return checked, timed, replace(backend, options=replace(backend.options, precision=task.precision))
