"""Shrinks a graph that a back end fails on, and writes what is left as a script."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import fx

from rowforge.core.graph import value
from rowforge.readers import Graph, Operand
from rowforge.readers.stand_ins import Needs, recipe
from rowforge.runtime.files import replacing
from rowforge.tools.faults.blame import blame
from rowforge.tools.faults.case import Case, Values
from rowforge.tools.faults.locate import Fault, Search
from rowforge.tools.faults.report import Finding
from rowforge.tools.faults.shrink import Shrinker
from rowforge.tools.faults.trials import Trials
from rowforge.tools.script import script
from rowforge.tools.words import count

_MOST_SPELT_OUT = 2**16  # Values of all arguments together.


@dataclass(frozen=True)
class Size:
    operators: int
    elements: int  # Of all arguments.

    @classmethod
    def of(cls, case: Case) -> "Size":
        return cls(len(case.operators), case.elements)

    def __str__(self) -> str:
        return f"{count(self.operators, 'operator')} on {count(self.elements, 'value')}"


@dataclass
class Minified:
    """Filled in as the work goes on, so that it is true whenever an interrupt comes."""

    before: Size
    after: Size | None = None
    fault: Finding | None = None
    file: str | None = None
    reproduces: bool | None = None  # Whether it fails with the file's own values, in a new process.
    rewrite: str | None = None
    trials: int = 0
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)


def minify(case: Case, trials: Trials, out: Path) -> Minified:
    result, search = Minified(Size.of(case)), Search(trials)

    def keep(fault: Fault, *, values: bool = False) -> Graph:
        graph = _as_dump(fault.case, values=values)
        with replacing(out) as temporary:
            temporary.write_text(script(replace(graph, notes=_preface(fault, trials, out))), encoding="utf-8")
        result.after, result.fault, result.file = Size.of(fault.case), Finding.of(fault), str(out)
        return graph

    def improved(fault: Fault) -> None:
        keep(fault)
        trials.progress(f"Down to {result.after}")

    try:
        trials.progress(f"Trying all {count(len(case.operators), 'operator')}")
        _, fault = search.check(case)
        if not (fault := fault and search.locate(fault)):
            notes = [f"The check shows nothing: {search.blind}."] if search.blind else []
            return Minified(result.before, trials=trials.count, notes=notes)
        keep(fault)
        fault = Shrinker(search, fault, improved).shrink()
        # Stand-ins come first: they make a shorter file, and give away none of the user's weights.
        for values in (False, True) if fault.case.elements <= _MOST_SPELT_OUT else (False,):
            trials.afresh()
            written = _drawn(keep(fault, values=values), fault.case)
            result.reproduces = written.is_valid() and search.repeats(written, fault.failure) is not None
            if result.reproduces:
                result.notes += [f"It needs particular values, so {out} spells them out."] * values
                break
        else:
            result.notes.append(f"{out} doesn't fail by itself: that takes more values or calls than it holds.")
        if trials.backend.is_ours:
            result.rewrite, note = blame(search, fault)
            result.notes.append(note)
    except KeyboardInterrupt:
        result.interrupted = True
        if search.best and not result.file:
            keep(search.best)
            result.fault = None  # It hasn't been located yet.
    result.trials = trials.count
    return result


def _as_dump(case: Case, *, values: bool) -> Graph:
    needs, given = Needs(case.graph).of, (case.weights | case.batches[-1]) if values else {}

    def operand(node: fx.Node) -> Operand:
        drawn = recipe(value(node), needs[node], node.name)
        return Operand(
            node.name,
            "weight" if node.name in case.weights else "input",
            True,
            value(node),
            drawn,
            given.get(node.name),
        )

    return Graph(
        "", "script", case.device, None, list(map(operand, case.graph.find_nodes(op="placeholder"))), [], case.graph
    )


def _drawn(graph: Graph, like: Case) -> Case:
    """With the values that the script gives it."""

    def draw(names: Values, seed: int) -> Values:
        return {x.name: x.value(seed, like.device) for x in graph.operands if x.name in names}

    return replace(like, weights=draw(like.weights, 0), batches=[draw(like.batches[0], seed) for seed in range(2)])


def _preface(fault: Fault, trials: Trials, out: Path) -> list[str]:
    found, name = Finding.of(fault), trials.backend.name
    command = [*(["rowforge", "run"] if trials.backend.is_ours else ["python"]), out.name, "--backend", name]
    return [
        f"With the back end {name}, {found.op} ({found.node}) fails: {found.message}.",
        *([f"It came from {found.source}"] if found.source else []),
        f"To see it: {shlex.join(command)}",
    ]
