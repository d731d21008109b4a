"""`rowforge diff`"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from rowforge.cli import options
from rowforge.cli.output import Json, print_json, results, working
from rowforge.core.errors import BadInput
from rowforge.tools.words import arithmetic, count

if TYPE_CHECKING:
    from rowforge.readers import Graph
    from rowforge.tools.diff.changes import Change, Difference
    from rowforge.tools.sources import Source

Old = Annotated[str, typer.Argument(metavar="A", help=options.SOURCE_HELP, show_default=False)]
New = Annotated[
    str | None, typer.Argument(metavar="B", help="Leave it out if A holds both graphs.", show_default=False)
]
Graphs = Annotated[
    str | None, typer.Option(metavar="N[,M]", help="Which graph of each, counted from 1, or which two of one file.")
]

_LISTED = 40
_MARKS = {"changed": "~", "added": "+", "removed": "-"}


def diff(
    old: Old,
    new: New = None,
    graph: Graphs = None,
    batch: options.Batch = None,
    preset: options.Preset = None,
    batch_axis: options.BatchAxes = None,
    size: options.Sizes = None,
    json: Json = False,
) -> None:
    """Compare two graphs, whatever their names, comments and order of independent operators."""
    numbers = [number for part in graph.split(",") for number in options.counts("--graph", part)] if graph else []
    if len(numbers) > 2 or (len(numbers) == 1 and new is None):
        raise BadInput("--graph takes two numbers, as in 1,3, or with two sources one number for both.")
    if old == new == "-":
        raise BadInput("Standard input can be read only once. Pass - alone if it holds both graphs.")
    with working():
        names = [old] if new is None else [old, new]
        sources = [options.source_from(name, preset, None, batch, batch_axis, None, size, None) for name in names]
        from rowforge.tools.diff.changes import difference

        found = difference(*_pair(sources, numbers))
    if json:
        print_json(asdict(found))
    else:
        results.print(*_lines(found), sep="\n", soft_wrap=True)
    raise typer.Exit(0 if found.same else 1)


def _pair(sources: list["Source"], numbers: list[int]) -> list["Graph"]:
    held = [source.graphs() for source in sources]
    if not numbers:
        wanted = 2 // len(sources)
        for source, graphs in zip(sources, held, strict=True):
            if len(graphs) != wanted:
                advice = "Name a second source" if len(graphs) < wanted else "Say which to compare, as in --graph 1,2"
                raise BadInput(f"{source.name} holds {count(len(graphs), 'graph')}. {advice}.")
        return [graph for graphs in held for graph in graphs.values()]
    for at in (0, -1):
        if numbers[at] not in held[at]:
            raise BadInput(f"{sources[at].name}: there is no graph {numbers[at]}. It holds {len(held[at])}.")
    return [held[at][numbers[at]] for at in (0, -1)]


def _lines(found: "Difference") -> Iterator[str]:
    for letter, side in (("A", found.old), ("B", found.new)):
        yield f"{letter}  {side.where}: {count(side.operators, 'operator')}, {arithmetic(side.flops)}"
    yield "The two graphs are the same." if found.same else "The graphs differ."
    yield from map(_change, found.changes[:_LISTED])
    if len(found.changes) > _LISTED:
        yield f"and {len(found.changes) - _LISTED:,} more: --json lists them all"
    if found.counts:
        yield f"Operators: {', '.join(f'{more:+} {op}' for op, more in found.counts.items())}"
    if not found.same:
        more = found.new.flops - found.old.flops
        share = f" ({more / found.old.flops:+.1%})" if found.old.flops else ""
        yield f"FLOPs: {'+' if more > 0 else '-'}{arithmetic(abs(more))}{share}" if more else "FLOPs: unchanged"
    yield from (f"Note: {note}" for note in found.notes)


def _change(change: "Change") -> str:
    sides = [(letter, item) for letter, item in (("A", change.old), ("B", change.new)) if item]
    places = " ".join(f"{letter}:{item.line}" for letter, item in sides if item.line)
    item = sides[0][1]
    same_op = all(other.op == item.op for _, other in sides)
    what = item.op if item.op == "outputs" else f"{item.name} = {item.op}" if same_op else item.name
    return f"{_MARKS[change.kind]} {places:<13} {what}: {'; '.join(change.details) or item.type}"
