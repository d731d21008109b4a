"""Finds the first operator at which a back end goes wrong."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from rowforge.core.accuracy import BOUNDS, Reference, Verdict
from rowforge.core.graph import is_tensor, outputs, value
from rowforge.readers.nodes import maker
from rowforge.tools.faults import unsteady
from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.inspection import Inspection, inspect
from rowforge.tools.faults.trials import Failure, Trials
from rowforge.tools.footprint import available_bytes
from rowforge.tools.run import running_eagerly
from rowforge.tools.words import count

_MOST_WATCHED = 2**30  # Bytes. The references hold several copies, two of them in float64.
_WIDEST_MARGIN = 8


@dataclass(frozen=True)
class Fault:
    case: Case
    failure: Failure
    operator: str


@dataclass
class Search:
    trials: Trials
    steady: dict[str, str] = field(default_factory=dict)  # The values that are taken from the back end, and why.
    differs: bool = False  # Whether the accuracy check failed.
    blind: str = ""  # Why the check would show nothing even of eager itself, if so.
    best: Fault | None = None  # The smallest failing case so far.
    latest: Inspection = field(default_factory=Inspection)

    @property
    def excuses(self) -> list[str]:
        """For a failed check in which no fault was found."""
        return (sorted(set(self.steady.values())) or ["rounding"]) if self.differs and not self.blind else []

    def check(self, case: Case) -> tuple[Verdict | None, Fault | None]:
        """The accuracy check's verdict, unless the back end gave no result, and any real failure, not yet located."""
        with running_eagerly():
            reference = Reference(case.call, [tuple(x.values()) for x in case.batches], self._precision)
        case = replace(case, batches=[dict(zip(case.batches[0], x, strict=True)) for x in reference.batches])
        # With random numbers the check is likely to fail, and watching these from the start saves a compile.
        drawn = list(filter(unsteady.is_drawn, case.graph.nodes))
        chosen = list(filter(unsteady.is_choice, case.graph.nodes)) if drawn else []
        watched = self._watched(case, (node.name for node in drawn + chosen))
        results = self.trials.run(case.returning(watched))
        if isinstance(results, Failure):
            self.best = Fault(case, results, case.operators[-1])
            return None, self.best
        replay = iter(results)
        verdict = reference.judge(lambda *_: next(replay)[: -len(watched) or None])
        if verdict.passed:
            return verdict, None
        self.differs, self.blind = True, reference.judge(case.call).reason
        wrong = self._inspect(case, watched, results).wrong
        self.best = _fault(case, wrong[0]) if wrong else None
        return verdict, self.best

    def locate(self, fault: Fault) -> Fault | None:
        """None if a closer look shows near-ties and nothing else."""
        case, known = fault.case, len(self.steady)
        if fault.failure.kind != "wrong":
            return self._bisect(fault, 0, len(case.operators))
        if found := self._survey(case):
            return found
        while True:
            if len(self.steady) > known:
                self.trials.progress("Going on from the back end's side of each near-tie")
                if not (failures := self.attempt(case)):
                    return None
                fault = _fault(case, failures[0]) if failures[0].kind == "wrong" else fault
            # Returning a value stops a compiler from fusing it away, which can hide the fault.
            known, found = len(self.steady), self._bisect(fault, 0, len(case.operators))
            if len(self.steady) == known:
                return found

    def attempt(self, case: Case, extra: Iterable[str] = (), backend: Backend | None = None) -> list[Failure]:
        watched = self._watched(case, extra)
        results = self.trials.run(case.returning(watched), backend)
        return [results] if isinstance(results, Failure) else self._inspect(case, watched, results).wrong

    def repeats(self, case: Case, failure: Failure, backend: Backend | None = None) -> Failure | None:
        """The same failure, if `case` has it too."""
        if failure.kind != "wrong":
            results = self.trials.run(case, backend)
            return results if isinstance(results, Failure) and results.signature == failure.signature else None
        found = self.attempt(case, [failure.node], backend)
        return next((x for x in found if x.signature == failure.signature and x.excess >= _margin(failure)), None)

    @property
    def _precision(self) -> str:
        return self.trials.backend.options.precision

    def _survey(self, case: Case) -> Fault | None:
        """Has the back end return every value, which most often finds the fault in one trial."""
        watched = _affordable(case)
        self.trials.progress(f"Watching {count(len(watched), 'value')}")
        wrong = [x for x in self.attempt(case, watched) if x.kind == "wrong"]
        ends = {node.name for node in outputs(case.graph)} | self.steady.keys()
        showing = next((x for x in wrong if x.node in ends or unsteady.is_jump(case.nodes[x.node])), None)
        if not showing:
            return None
        first = _fault(case, _first(wrong, showing, case))
        position, seen = case.operators.index(first.operator), {maker(case.nodes[name]).name for name in watched}
        cleared = next((at for at, name in enumerate(case.operators[:position]) if name not in seen), position)
        return self._bisect(first, cleared, position + 1)

    def _bisect(self, fault: Fault, passing: int, failing: int) -> Fault:
        """Over how many of the operators are kept, from the first on."""
        whole, failure = fault.case, fault.failure
        while failing - passing > 1:
            middle = (passing + failing) // 2
            if failure.kind == "hang":  # Trials that end are quick, and show how long to wait for the next.
                middle = min(middle, 2 * passing or 1)
            self.trials.progress(f"Trying the first {count(middle, 'operator')}")
            case = whole.part(set(whole.operators[:middle]))
            if failure.kind == "wrong":
                real = (x for x in self.attempt(case) if x.kind == "wrong" and x.excess >= _margin(failure))
                found = next((_fault(case, x) for x in real), None)
            else:
                again = self.repeats(case, failure)
                found = Fault(case, again, case.operators[-1]) if again else None
            fault, passing, failing = (found, passing, middle) if found else (fault, middle, failing)
            self.best = fault
        return fault

    def _watched(self, case: Case, extra: Iterable[str]) -> list[str]:
        names = {*self.steady, *extra} & case.nodes.keys()
        # What goes into a dropout is checked here or not at all, since its result is taken on trust.
        drawn = [case.nodes[name] for name in names if unsteady.is_drawn(case.nodes[name])]
        names |= {x.name for node in drawn for x in maker(node).all_input_nodes if not unsteady.is_unwritten(x)}
        names -= set() if case.writes else {node.name for node in outputs(case.graph)}
        return [x.name for x in case.graph.nodes if x.name in names and x.op == "call_function" and is_tensor(x)]

    def _inspect(self, case: Case, watched: list[str], results: list[list[object]]) -> Inspection:
        self.latest = found = inspect(case, watched, results, BOUNDS.get(self._precision, (0.0,))[0])
        self.steady |= found.excused
        if found.swamped & {node.name for node in outputs(case.graph)}:
            self.blind = self.blind or "PyTorch's own rounding errors are as large as the result"
        return found


def _fault(case: Case, failure: Failure) -> Fault:
    return Fault(case, failure, maker(case.nodes[failure.node]).name)


def _margin(failure: Failure) -> float:
    """A value that is barely past its bound doesn't account for one that is far past it."""
    return min(math.sqrt(failure.excess), _WIDEST_MARGIN)


def _first(wrong: list[Failure], showing: Failure, case: Case) -> Failure:
    first = next(x for x in wrong if x.excess >= _margin(showing))
    operands = {x.name for x in maker(case.nodes[first.node]).all_input_nodes}
    cause = next((x for x in wrong if x.node in operands), None)  # Of a jump, a small error is cause enough.
    return _first(wrong, cause, case) if cause and unsteady.is_jump(case.nodes[first.node]) else first


def _affordable(case: Case) -> list[str]:
    """Every value if memory allows, and otherwise the jumps and as many others as fit, counted from the first."""
    room = min(_MOST_WATCHED, (available_bytes() or math.inf) / 16) / len(case.batches)
    watched = []
    for node in case.graph.nodes:
        if node.op == "call_function" and is_tensor(node):
            room -= value(node).nbytes
            if room > 0 or unsteady.is_jump(node):
                watched.append(node.name)
    return watched
