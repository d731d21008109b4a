"""What a case measured, and the ratios that follow from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rowforge.tools.bench.contenders import BASELINES, PEERS
from rowforge.tools.bench.floor import Floor
from rowforge.tools.bench.worker import Memory
from rowforge.tools.timing import Timing


@dataclass(frozen=True)
class Entry:
    name: str
    threads: int
    precision: str = "exact"  # Finer than the case's, where it has nothing so coarse.
    status: Literal["ok", "wrong", "failed", "missing"] = "ok"  # A wrong one is timed, but compared with no one.
    cause: str | None = None
    error: float | None = None
    compile_s: float | None = None
    cold: bool = False  # Whether it compiled with empty caches.
    memory: Memory | None = None
    timing: Timing | None = None


@dataclass(frozen=True)
class Comparison:
    """Every ratio is above 1 where ours is the better. A peer with several entries is taken at its best in each."""

    ours: str
    against: str  # A peer's name, or "fastest peer".
    peer: str  # The one with the least median latency.
    speedup: float
    rounds: list[float]  # The speedup in each round.
    throughput: float
    p99: float | None
    cold_compile: float | None


@dataclass(frozen=True)
class Result:
    source: str
    preset: str | None
    device: str
    precision: str
    batch: int | None  # None where a dump has no clear batch axis.
    threads: int
    callers: int
    rotation: int  # How many sets of inputs took turns.
    notes: tuple[str, ...]
    floor: Floor | None
    contenders: list[Entry]
    comparisons: list[Comparison]
    floor_multiples: dict[str, float]  # Time for each call done, over the floor.

    @property
    def passed(self) -> bool:
        return all(entry.status == "ok" for entry in self.contenders if entry.name not in PEERS)


def compare(entries: Sequence[Entry]) -> Iterator[Comparison]:
    timed = [(entry, entry.timing) for entry in entries if entry.status == "ok" and entry.timing]
    for ours, timing in timed:
        if baseline := BASELINES.get(ours.name):
            for against, names in ((baseline, [baseline]), ("fastest peer", list(PEERS))):
                if rivals := [(entry, theirs) for entry, theirs in timed if entry.name in names]:
                    yield _comparison(ours, timing, against, rivals)


def _comparison(ours: Entry, timing: Timing, against: str, rivals: list[tuple[Entry, Timing]]) -> Comparison:
    peer, best = min(rivals, key=lambda rival: rival[1].ms)
    tails = [theirs.p99_ms for _, theirs in rivals if theirs.p99_ms]
    cold = [entry.compile_s for entry, _ in rivals if entry.name == against and entry.cold]
    return Comparison(
        ours=ours.name,
        against=against,
        peer=peer.name,
        speedup=best.ms / timing.ms,
        rounds=[theirs / mine for theirs, mine in zip(best.rounds_ms, timing.rounds_ms, strict=False)],
        throughput=timing.calls_per_s / max(theirs.calls_per_s for _, theirs in rivals),
        p99=min(tails) / timing.p99_ms if timing.p99_ms and best.p99_ms else None,
        cold_compile=cold[0] / ours.compile_s if cold and cold[0] and ours.cold and ours.compile_s else None,
    )


def floor_multiples(entries: Sequence[Entry], floor: Floor, callers: int) -> dict[str, float]:
    times = [
        (entry.timing.ms if callers == 1 else 1e3 / entry.timing.calls_per_s, entry.name)
        for entry in entries
        if entry.status == "ok" and entry.timing
    ]
    return {name: ms / floor.ms for ms, name in sorted(times, reverse=True)}  # The best of each name comes last.
