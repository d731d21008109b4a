"""`rowforge minify`"""

import signal
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rowforge.cli import options
from rowforge.cli.output import Json, check_destination, messages, print_json, results, working
from rowforge.tools.words import count

if TYPE_CHECKING:
    from rowforge.tools.faults.minify import Minified

Out = Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="The script to write.", show_default=False)]

_INTERRUPTED = 130


def minify(
    source: options.SourceName,
    out: Out,
    backend: options.BackendName = "rowforge",
    timeout: options.TrialTimeout = 600,
    graph: options.GraphNumber = None,
    batch: options.Batch = None,
    device: options.Device = None,
    precision: options.Precision = "exact",
    threads: options.Threads = None,
    strict: options.Strict = False,
    preset: options.Preset = None,
    batch_axis: options.BatchAxes = None,
    size: options.Sizes = None,
    weights: options.Weights = None,
    json: Json = False,
) -> None:
    """Shrink a graph on which a back end is wrong, raises, crashes or hangs to a script of a few operators."""
    check_destination("--out", out, source, weights)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with working():
        chosen = options.source_from(source, preset, graph, batch, batch_axis, device, size, weights)
        from rowforge.tools.faults.backends import Backend
        from rowforge.tools.faults.check import prepare
        from rowforge.tools.faults.minify import minify as shrink
        from rowforge.tools.faults.trials import trying
        from rowforge.tools.memory import within_memory
        from rowforge.tools.run import Options

        suspect = Backend(backend, Options(precision, threads, strict))
        with within_memory():
            case, _, suspect = prepare(chosen.load(), suspect)
            with trying(suspect, timeout, partial(messages.print, soft_wrap=True)) as trials:
                result = shrink(case, trials, out)
    if json:
        print_json({"source": source, "backend": backend} | asdict(result))
    else:
        results.print(*_lines(result, backend), sep="\n", soft_wrap=True)
    raise typer.Exit(_INTERRUPTED if result.interrupted else 1 if result.file or result.notes else 0)


def _lines(result: "Minified", backend: str) -> Iterator[str]:
    if result.interrupted:
        yield f"Interrupted. {'The file holds the best so far' if result.file else 'No failure had been found'}."
    elif not result.file:
        yield f"{backend} doesn't fail on this graph, so there is nothing to shrink and no file is written."
    if result.fault:
        yield from result.fault.lines()
    if result.after:
        yield f"shrunk    from {result.before} to {result.after}, in {count(result.trials, 'trial')}"
        yield f"wrote     {result.file}" + ", which fails in the same way" * bool(result.reproduces)
    yield from (f"note      {note}" for note in result.notes)
