"""`rowforge run`"""

import signal
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

import typer

from rowforge.cli import options
from rowforge.cli.output import Json, messages, print_json, results, working
from rowforge.tools.words import count, figure

if TYPE_CHECKING:
    from rowforge.tools.run import Outcome

_FALLBACKS_SHOWN = 10


def run(
    source: options.SourceName,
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
    """Compile a model, check it against PyTorch, and time both. If it fails, name the operator at fault."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a trial's process and files go too.
    with working():
        chosen = options.source_from(source, preset, graph, batch, batch_axis, device, size, weights)
        from rowforge.tools.faults.backends import Backend
        from rowforge.tools.faults.check import check
        from rowforge.tools.memory import within_memory
        from rowforge.tools.run import Options

        compiler = Backend(backend, Options(precision, threads, strict))
        with within_memory():
            outcome = check(chosen, compiler, timeout, partial(messages.print, soft_wrap=True))
    if json:
        print_json(asdict(outcome))
    else:
        results.print(*_lines(outcome), sep="\n", soft_wrap=True)
    raise typer.Exit(0 if outcome.passed else 1)


def _lines(outcome: "Outcome") -> Iterator[str]:
    batch = f", batch {outcome.batch}" if outcome.batch else ""
    yield f"{outcome.source}{batch}, {outcome.device}, {count(outcome.threads, 'thread')}, {outcome.precision}"
    if outcome.passed and outcome.excuses:
        yield f"check     passed: it differs from eager only by {' and '.join(outcome.excuses)}"
        yield f"          What is left is {outcome.error:.2g}, where rounding explains {outcome.eager_error:.2g}"
    elif outcome.passed:
        yield f"check     passed: error {outcome.error:.2g} against float64, PyTorch's own {outcome.eager_error:.2g}"
    else:
        yield f"check     FAILED: {outcome.reason}"
        if outcome.excuses:
            yield f"          No operator is at fault: the difference comes from {' and '.join(outcome.excuses)}."
    if outcome.fault:
        yield from outcome.fault.lines()
    (name, ours), (_, eager) = outcome.ms.items()
    if ours and eager:
        yield f"compile   {outcome.compile_s:.2f} s"
        yield f"eager     {figure(eager)} ms over {count(outcome.calls['eager'], 'call')}"
        yield f"{name:<9} {figure(ours)} ms over {count(outcome.calls[name], 'call')}: {eager / ours:.2f}x"
    if ours and outcome.backend == "rowforge":
        yield f"fallback  {count(len(outcome.fallback_ops), 'operator') if outcome.fallback_ops else 'none'}"
    kinds = Counter((fallback.op, fallback.reason) for fallback in outcome.fallback_ops)
    for (op, reason), number in kinds.most_common(_FALLBACKS_SHOWN):
        yield f"          {number} x {op}: {reason}"
    if len(kinds) > _FALLBACKS_SHOWN:
        yield "          and more: `rowforge show --plan` lists them all"
    yield from (f"note      {note}" for note in outcome.notes)
