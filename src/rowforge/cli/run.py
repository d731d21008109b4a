"""`rowforge run`"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from rowforge.cli import options
from rowforge.cli.output import Json, messages, print_json, results, working

if TYPE_CHECKING:
    from rowforge.tools.run import Outcome

Strict = Annotated[bool, typer.Option("--strict", help="Refuse a graph of which ATen would run any part.")]

_FALLBACKS_SHOWN = 10


def run(
    source: options.SourceName,
    graph: options.GraphNumber = None,
    batch: options.Batch = None,
    device: options.Device = None,
    precision: options.Precision = "exact",
    threads: options.Threads = None,
    strict: Strict = False,
    preset: options.Preset = None,
    batch_axis: options.BatchAxes = None,
    size: options.Sizes = None,
    weights: options.Weights = None,
    json: Json = False,
) -> None:
    """Compile a model, check it against PyTorch, and time both."""
    with working():
        chosen = options.source_from(source, preset, graph, batch, batch_axis, device, size, weights)
        from rowforge.tools import run as tool
        from rowforge.tools.memory import within_memory

        with within_memory():
            outcome = tool.run(chosen, tool.Options(precision, threads, strict), messages.print)
    if json:
        print_json(asdict(outcome))
    else:
        results.print(*_lines(outcome), sep="\n", soft_wrap=True)
    raise typer.Exit(0 if outcome.passed else 1)


def _lines(outcome: "Outcome") -> Iterator[str]:
    from rowforge.tools.words import count, figure

    batch = f", batch {outcome.batch}" if outcome.batch else ""
    yield f"{outcome.source}{batch}, {outcome.device}, {count(outcome.threads, 'thread')}, {outcome.precision}"
    if outcome.passed:
        yield f"check     passed: error {outcome.error:.2g} against float64, PyTorch's own {outcome.eager_error:.2g}"
    else:
        yield f"check     FAILED: {outcome.reason}"
    ours, eager = outcome.ms["rowforge"], outcome.ms["eager"]
    if ours and eager:
        yield f"compile   {outcome.compile_s:.2f} s"
        yield f"eager     {figure(eager)} ms over {count(outcome.calls['eager'], 'call')}"
        yield f"rowforge  {figure(ours)} ms over {count(outcome.calls['rowforge'], 'call')}: {eager / ours:.2f}x"
        yield f"fallback  {count(len(outcome.fallback_ops), 'operator') if outcome.fallback_ops else 'none'}"
    kinds = Counter((fallback.op, fallback.reason) for fallback in outcome.fallback_ops)
    for (op, reason), number in kinds.most_common(_FALLBACKS_SHOWN):
        yield f"          {number} x {op}: {reason}"
    if len(kinds) > _FALLBACKS_SHOWN:
        yield "          and more: `rowforge show --plan` lists them all"
    yield from (f"note      {note}" for note in outcome.notes)
