"""`rowforge bench`"""

import re
import signal
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Annotated

import typer

from rowforge.cli import options
from rowforge.cli.output import Html, Json, check_destination, messages, print_json, results, working
from rowforge.core.errors import BadInput

Sources = Annotated[list[str] | None, typer.Argument(metavar="SOURCE", help=f"{options.SOURCE_HELP} Default: dlrm.")]
Batches = Annotated[str | None, typer.Option(metavar="N,...", help="Rows a call. By default, the source's own.")]
Threads = Annotated[str | None, typer.Option(metavar="N,...", help="Threads a call. By default, as many as PyTorch's.")]
Callers = Annotated[str, typer.Option(metavar="N,...", help="Threads that call at once.")]
Contenders = Annotated[
    str | None,
    typer.Option(
        metavar="NAME,...",
        help="Whom to time. By default: rowforge, eager and inductor; torchao at int8 and fp8; and on the CPU "
        "max-autotune, aotinductor, zentorch, openvino and onnxruntime.",
    ),
]
Backend = Annotated[bool, typer.Option("--backend", help="Also time backend-frozen, backend-live and torch.compile.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
Seconds = Annotated[float, typer.Option(min=0, max=600, help="The length of a turn, which is at least one call.")]
ReuseCaches = Annotated[bool, typer.Option("--reuse-caches", help="Use everyone's usual caches, not empty ones.")]
BuildTogether = Annotated[bool, typer.Option("--build-together", help="Compile all contenders at once.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Timeout = Annotated[int, typer.Option(min=1, max=86400, help="Seconds that one step, such as a compile, may take.")]


def bench(
    sources: Sources = None,
    batch: Batches = None,
    device: Device = "cpu",
    precision: options.Precision = "exact",
    threads: Threads = None,
    callers: Callers = "1",
    contenders: Contenders = None,
    backend: Backend = False,
    rounds: Rounds = 7,
    seconds: Seconds = 0.4,
    reuse_caches: ReuseCaches = False,
    build_together: BuildTogether = False,
    timeout: Timeout = 900,
    preset: options.Preset = None,
    graph: options.GraphNumber = None,
    batch_axis: options.BatchAxes = None,
    size: options.Sizes = None,
    weights: options.Weights = None,
    html: Html = None,
    json: Json = False,
) -> None:
    """Time rowforge beside its peers: one table for each source, batch, thread count and caller count."""
    sources = sources or ["dlrm"]
    batches: Sequence[int | None] = options.counts("--batch", batch) or [None]
    thread_counts = options.counts("--threads", threads, options.MOST_THREADS)
    caller_counts = options.counts("--callers", callers, options.MOST_THREADS)
    if sources.count("-") * len(batches) > 1:
        raise BadInput("Standard input can be read only once. Save the dump to a file to time several batches.")
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", device):
        raise BadInput(f"--device takes cpu, cuda or cuda:N, not {device!r}.")
    if device != "cpu" and "-" in sources:
        raise BadInput("On a GPU each contender reads the source for itself. Save the dump to a file.")
    check_destination("--html", html, *sources, weights)
    named = [options.source_from(name, preset, graph, None, batch_axis, device, size, weights) for name in sources]

    import torch

    from rowforge.tools import machine
    from rowforge.tools.bench.cases import Case, Method
    from rowforge.tools.bench.contenders import choose
    from rowforge.tools.bench.report import report
    from rowforge.tools.bench.rounds import run_cases

    chosen = choose(contenders, device.partition(":")[0], precision, backend=backend)
    method = Method(chosen, rounds, seconds, reuse_caches, timeout, build_together)
    grid = product(named, batches, thread_counts or [torch.get_num_threads()], caller_counts)
    cases = [Case(replace(source, batch=rows), each, calling, precision) for source, rows, each, calling in grid]
    hardware, versions = machine.hardware(), machine.versions()
    console, done = messages if json else results, []
    hardware |= {} if device == "cpu" else {"gpu": machine.gpu_name(device)}
    processors = [hardware.get("gpu"), hardware["cpu"], f"{hardware['cpus']} CPUs", hardware["vectors"]]
    heading = f"{', '.join(filter(None, processors))}; torch {versions['torch']}"
    console.print(f"{heading}\n")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that gigabytes of peers' files are removed.
    with closing(run_cases(cases, method, partial(messages.print, soft_wrap=True))) as pending:
        for _ in cases:
            with working():
                done.append(next(pending))
            console.print(report(done[-1]), soft_wrap=True)
    passed = all(result.passed for result in done)
    if json:
        setting = {"passed": passed, "hardware": hardware, "versions": versions, "method": asdict(method)}
        print_json(setting | {"cases": [asdict(result) for result in done]})
    if html:
        from rowforge.tools.page.bench import write_bench_page

        with working():
            write_bench_page(html, heading, cases, done)
        messages.print(f"Wrote {html}", soft_wrap=True)
    raise typer.Exit(0 if passed else 1)
