"""A case's result as a table and a few sentences."""

from collections.abc import Iterator

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from rowforge.tools.bench.results import Comparison, Entry, Result
from rowforge.tools.words import count, figure


def title(result: Result) -> str:
    batch = "as printed" if result.batch is None else f"batch {result.batch}"
    callers = f", {result.callers} callers" if result.callers > 1 else ""
    place = count(result.threads, "thread") if result.device == "cpu" else result.device
    return f"{result.source}, {batch}, {place}{callers}{f', {result.precision}' * (result.precision != 'exact')}"


def report(result: Result) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1), show_edge=False)
    table.add_column("", no_wrap=True)
    for heading in ("ms", "spread", "p99\nms", "calls/s", "cores", "compile\ns", "held\nMiB", "call\nMiB"):
        table.add_column(heading, justify="right", overflow="fold")
    for entry in result.contenders:
        table.add_row(label(entry, result), *_cells(entry))
    return Group(Text(title(result), style="bold"), table, *map(Text, sentences(result)), Text())


def label(entry: Entry, result: Result) -> str:
    name = entry.name if entry.precision == result.precision else f"{entry.name} {entry.precision}"
    return name if entry.threads == result.threads else f"{name} x{entry.threads}"


def _cells(entry: Entry) -> list[str]:
    timing, memory = entry.timing, entry.memory
    if not (timing and memory):
        return [entry.status]
    return [
        _figure(timing.ms) + (" wrong" if entry.status == "wrong" else ""),
        f"{timing.spread:.0%}" if len(timing.rounds_ms) > 1 else "",
        _figure(timing.p99_ms),
        _figure(timing.calls_per_s),
        f"{timing.cores_busy:.1f}",
        f"{entry.compile_s:.1f}{' cold' * entry.cold}",
        *("" if size is None else f"{size / 2**20:,.0f}" for size in (memory.held_bytes, memory.call_bytes)),
    ]


def _figure(value: float | None) -> str:
    return "" if value is None else figure(value)


def sentences(result: Result) -> Iterator[str]:
    for threads in {entry.threads for entry in result.contenders} - {result.threads}:
        yield f"x{threads}: with {count(threads, 'thread')} a call."
    yield from (_ratios(comparison, result.callers) for comparison in result.comparisons)
    if floor := result.floor:
        multiples = sorted(result.floor_multiples.items(), key=lambda item: item[1])
        yield (
            f"Floor: {_figure(floor.ms)} ms = products {_figure(floor.products_ms)}"
            f" at {floor.peak_flops_per_s / 1e9:,.0f} GFLOP/s + traffic {_figure(floor.traffic_ms)}."
            f" Times the floor: {', '.join(f'{name} {multiple:.2f}' for name, multiple in multiples) or 'no one ran'}."
        )
    yield from (f"{label(entry, result)}, {entry.status}: {entry.cause}" for entry in result.contenders if entry.cause)
    yield from (f"Note: {note}" for note in result.notes)


def _ratios(comparison: Comparison, callers: int) -> str:
    against = comparison.peer if comparison.against == comparison.peer else f"the fastest peer ({comparison.peer})"
    parts = [f"{comparison.speedup:.2f}x, rounds {min(comparison.rounds):.2f} to {max(comparison.rounds):.2f}"]
    others = {"throughput": comparison.throughput, "p99": comparison.p99} if callers > 1 else {}
    others["cold compile"] = comparison.cold_compile
    parts += [f"{name} {ratio:.2f}x" for name, ratio in others.items() if ratio]
    return f"{comparison.ours} against {against}: {'; '.join(parts)}"
