"""`rowforge show`"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rowforge.cli import options
from rowforge.cli.output import Json, print_json, results, working
from rowforge.core.errors import BadInput

if TYPE_CHECKING:
    from rowforge.readers import Graph
    from rowforge.tools.sources import Source
    from rowforge.tools.summary import Summary

Plan = Annotated[bool, typer.Option("--plan", help="Also allocate the weights, compile, and say how it will run.")]
Python = Annotated[bool, typer.Option("--python", help="Print a dump as a script that needs only PyTorch.")]

_LISTED = 12


def show(
    source: options.SourceName,
    plan: Plan = False,
    python: Python = False,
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
    """Say what a graph is, without allocating it, and with --plan how it will run."""
    if plan and python:
        raise BadInput("Pass --plan or --python, not both.")
    with working():
        chosen = options.source_from(source, preset, graph, batch, batch_axis, device, size, weights)
        from rowforge.tools.summary import summarize

        graphs = chosen.graphs()
        summaries = {number: summarize(found) for number, found in graphs.items()}
        first = min(graphs)
        script = _script(chosen, graphs[first], len(graphs)) if python else None
        explained = _plan(chosen, graphs[first], precision, threads) if plan else None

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
        print_json({"source": source} | shown | ({"python": script} if script else {}))
    elif script:
        print(script, end="")
    else:
        blocks = ["\n".join(_lines(number, summary)) for number, summary in summaries.items()]
        blocks += [f"Plan of graph {first}\n{explained}"] if explained else []
        results.print("\n\n".join(blocks), soft_wrap=True)


def _script(source: "Source", graph: "Graph", among: int) -> str:
    from rowforge.tools.script import script

    if source.built_in:
        raise BadInput(f"--python applies to dumps. {source.name} is plain PyTorch in rowforge.models.{source.name}.")
    return (f"# Graph 1 of {among}. Pass --graph for another.\n" if among > 1 else "") + script(graph)


def _plan(source: "Source", graph: "Graph", precision: str, threads: int | None) -> Any:
    from rowforge.tools.memory import within_memory
    from rowforge.tools.run import Options, compile_workload

    with within_memory():
        workload = source.bind(graph)
        return compile_workload(workload, workload.draw(source.batch, 0), Options(precision, threads)).explain()


def _lines(number: int, summary: "Summary") -> Iterator[str]:
    from rowforge.tools.words import arithmetic, count, size

    batch = f", batch {summary.batch}" if summary.batch else ""
    yield f"Graph {number}: {summary.where}, {summary.form}, {summary.device}{batch}"
    fields = {
        "inputs": _some([f"{name}: {kind}" for name, kind in summary.inputs.items()]),
        "outputs": _some([str(kind) for kind in summary.outputs]),
        "weights": [f"{summary.weights:,} in {count(summary.weight_tensors, 'tensor')}, {size(summary.weight_bytes)}"],
        "products": [arithmetic(summary.flops)],
        "memory": [f"{size(summary.memory_bytes)} for one run in PyTorch"],
        "operators": [", ".join(f"{times} {name}" for name, times in summary.operators.items())],
        "notes": summary.notes,
    }
    for label, lines in fields.items():
        yield from (f"  {'' if index else label:<10} {line}" for index, line in enumerate(lines))


def _some(lines: list[str]) -> list[str]:
    if len(lines) > _LISTED + 1:
        return [*lines[:_LISTED], f"and {len(lines) - _LISTED} more: --json lists them all"]
    return lines or ["none"]
