"""`rowforge show`"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rowforge.cli import options
from rowforge.cli.output import Html, Json, check_destination, messages, print_json, results, working
from rowforge.core.errors import BadInput
from rowforge.tools import words
from rowforge.tools.words import arithmetic, count, figure

if TYPE_CHECKING:
    from rowforge.readers import Graph
    from rowforge.tools.profile import Profile
    from rowforge.tools.sources import Source
    from rowforge.tools.summary import Summary

Plan = Annotated[bool, typer.Option("--plan", help="Also allocate the weights, compile, and say how it will run.")]
Profiled = Annotated[bool, typer.Option("--profile", help="Also compile, and time each region and layer.")]
Python = Annotated[bool, typer.Option("--python", help="Print a dump as a script that needs only PyTorch.")]

_LISTED = 12


def show(
    source: options.SourceName,
    plan: Plan = False,
    profile: Profiled = False,
    python: Python = False,
    html: Html = None,
    graph: options.GraphNumber = None,
    batch: options.Batch = None,
    device: options.Device = None,
    precision: options.Precision = "exact",
    threads: options.Threads = None,
    preset: options.Preset = None,
    batch_axis: options.BatchAxes = None,
    size: options.Sizes = None,
    weights: options.Weights = None,
    json: Json = False,
) -> None:
    """Say what a graph is, without allocating it; with --plan how it will run, and with --profile where time goes."""
    if python and (plan or profile):
        raise BadInput(f"Pass {'--plan' if plan else '--profile'} or --python, not both.")
    check_destination("--html", html, source, weights)
    with working():
        chosen = options.source_from(source, preset, graph, batch, batch_axis, device, size, weights)
        from rowforge.tools.explain import explain, explain_if_possible
        from rowforge.tools.run import Options
        from rowforge.tools.summary import summarize

        graphs, how = chosen.graphs(), Options(precision, threads)
        summaries = {number: summarize(found) for number, found in graphs.items()}
        first = min(graphs)
        script = _script(chosen, graphs[first], len(graphs)) if python else None
        explained = profiled = None
        notes: list[str] = []
        if plan or profile:
            explained, profiled = explain(chosen, graphs[first], how, timed=profile)
        elif html:
            explained, notes = explain_if_possible(chosen, graphs[first], how)
        if html:
            from rowforge.tools.page import write_page
            from rowforge.tools.page.drawing import draw

            notes += [f"This is graph 1 of {len(graphs)}. Pass --graph for another."] * (len(graphs) > 1)
            drawn = {"drawing": draw(graphs[first], explained), "plan": explained, "profile": profiled, "notes": notes}
            write_page(
                html, "show.html", source=source, summary=summaries[first], facts=_facts(summaries[first]), **drawn
            )
            messages.print(f"Wrote {html}", soft_wrap=True)

    if json:
        shown: dict[str, Any] = {"graphs": [{"graph": n} | asdict(summary) for n, summary in summaries.items()]}
        if explained:
            fallbacks = [asdict(fallback) for fallback in explained.fallback_ops]
            shown["plan"] = {
                "graph": first,
                "text": str(explained),
                "fallback_ops": fallbacks,
                "notes": explained.notes,
            }
        shown |= {"profile": {"graph": first} | asdict(profiled)} if profiled else {}
        print_json({"source": source} | shown | ({"python": script} if script else {}))
    elif script:
        print(script, end="")
    else:
        blocks = ["\n".join(_lines(number, summary)) for number, summary in summaries.items()]
        blocks += [f"Plan of graph {first}\n{explained}"] if plan else []
        blocks += ["\n".join(_times(first, profiled))] if profiled else []
        results.print("\n\n".join(blocks), soft_wrap=True)


def _script(source: "Source", graph: "Graph", among: int) -> str:
    from rowforge.tools.script import script

    if source.is_module:
        home = f" in rowforge.models.{source.name}" * source.built_in
        raise BadInput(f"--python applies to dumps. {source.name} is plain PyTorch{home}.")
    return (f"# Graph 1 of {among}. Pass --graph for another.\n" if among > 1 else "") + script(graph)


def _times(number: int, profile: "Profile") -> Iterator[str]:
    def row(name: str, ms: float, floor: float | None, detail: str = "") -> tuple[str, ...]:
        least = (figure(floor), f"{ms / floor:.2f}") if floor else ("", "")
        return name, figure(ms), f"{ms / profile.ms:.0%}", *least, detail

    rows: list[tuple[str, ...]] = [("", "ms", "share", "floor", "x floor", "")]
    for region in profile.regions:
        rows.append(row(region.name, region.ms, region.floor_ms))
        rows += [row(f"  {x.step} {x.size}".rstrip(), x.ms, x.floor_ms, x.detail) for x in region.layers]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    calls = f"{count(profile.calls, 'call')} on {count(profile.threads, 'thread')}"
    yield f"Profile of graph {number}: {figure(profile.ms)} ms, the mean of {calls}"
    for name, *numbers, detail in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), detail]).rstrip()


def _lines(number: int, summary: "Summary") -> Iterator[str]:
    batch = f", batch {summary.batch}" if summary.batch else ""
    yield f"Graph {number}: {summary.where}, {summary.form}, {summary.device}{batch}"
    for label, lines in _facts(summary).items():
        yield from (f"  {'' if index else label:<10} {line}" for index, line in enumerate(lines))


def _facts(summary: "Summary") -> dict[str, list[str]]:
    return {
        "inputs": _some([f"{name}: {kind}" for name, kind in summary.inputs.items()]),
        "outputs": _some([str(kind) for kind in summary.outputs]),
        "weights": [
            f"{summary.weights:,} in {count(summary.weight_tensors, 'tensor')}, {words.size(summary.weight_bytes)}"
        ],
        "products": [arithmetic(summary.flops)],
        "memory": [f"{words.size(summary.memory_bytes)} for one run in PyTorch"],
        "operators": [", ".join(f"{times} {name}" for name, times in summary.operators.items())],
        "notes": summary.notes,
    }


def _some(lines: list[str]) -> list[str]:
    if len(lines) > _LISTED + 1:
        return [*lines[:_LISTED], f"and {len(lines) - _LISTED} more: --json lists them all"]
    return lines or ["none"]
