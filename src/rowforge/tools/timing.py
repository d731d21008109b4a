"""Times whole Python calls, from one caller or several, on inputs that rotate."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from time import perf_counter, process_time
from typing import Any, TypeVar

import numpy as np
import torch

from rowforge.tools.sources import Inputs, bytes_of

T = TypeVar("T")

# An id takes 8 bytes and its table row 100 or more, so this many bytes of inputs reach far more than any cache holds.
_ROTATION_BYTES = 2**26
_MOST_DRAWS = 4096
_DRAWING_S = 3.0
_CHECKED_BYTES = 2**20


def rotation(draw: Callable[[int], Inputs]) -> list[Inputs]:
    """Inputs from seeds 0, 1, 2..., enough that the table rows of one have left the cache when it comes round again."""
    deadline = perf_counter() + _DRAWING_S
    drawn = [draw(seed) for seed in range(2)]
    wanted = min(_MOST_DRAWS, _ROTATION_BYTES // max(1, bytes_of(drawn[0])))
    while len(drawn) < wanted and perf_counter() < deadline:
        drawn.append(draw(len(drawn)))
    return drawn


def checked_part(drawn: Sequence[Inputs]) -> list[Inputs]:
    """Two sets of inputs, or up to 16 small ones: a few rows say little about an error."""
    return list(drawn[: max(2, min(16, _CHECKED_BYTES // max(1, bytes_of(drawn[0]))))])


def synchronized(call: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    if device.type != "cuda":
        return call

    def waiting(*inputs: Any) -> Any:
        result = call(*inputs)
        torch.cuda.synchronize(device)
        return result

    return waiting


@dataclass(frozen=True)
class Turn:
    """One contender's share of one round. Times are in seconds."""

    latencies: list[float]
    elapsed: float
    cpu: float


@dataclass(frozen=True)
class Timing:
    ms: float  # The median of the rounds' medians.
    rounds_ms: list[float]
    spread: float  # The slowest round less the fastest, as a share of `ms`.
    p99_ms: float | None  # Given from 100 calls on.
    calls: int
    calls_per_s: float
    cores_busy: float

    @classmethod
    def of(cls, turns: Sequence[Turn]) -> "Timing":
        rounds = [1e3 * float(np.median(turn.latencies)) for turn in turns]
        latencies = np.concatenate([turn.latencies for turn in turns])
        ms = float(np.median(rounds))
        return cls(
            ms=ms,
            rounds_ms=rounds,
            spread=(max(rounds) - min(rounds)) / ms,
            p99_ms=1e3 * float(np.percentile(latencies, 99)) if len(latencies) >= 100 else None,
            calls=len(latencies),
            calls_per_s=float(np.median([len(turn.latencies) / turn.elapsed for turn in turns])),
            cores_busy=sum(turn.cpu for turn in turns) / sum(turn.elapsed for turn in turns),
        )


class Callers:
    """This thread and others that last from turn to turn, as a server's do, and so keep their OpenMP teams."""

    def __init__(self, number: int = 1) -> None:
        self._number = number
        threads = torch.get_num_threads()
        self._others = ThreadPoolExecutor(number, initializer=lambda: torch.set_num_threads(threads))
        self._positions = count()  # A turn goes on through the rotation from where the last one stopped.

    def together(self, job: Callable[[], T]) -> list[T]:
        start_line = threading.Barrier(self._number)

        @torch.no_grad()
        def caller() -> T:
            start_line.wait()
            return job()

        others = [self._others.submit(caller) for _ in range(self._number - 1)]
        return [caller(), *(other.result() for other in others)]

    def turn(self, call: Callable[..., Any], inputs: Sequence[Inputs], seconds: float) -> Turn:
        """Each caller makes one call after another for `seconds`, and at least one."""

        def calls() -> list[float]:
            latencies = []
            while True:
                arguments = inputs[next(self._positions) % len(inputs)]
                before = perf_counter()
                call(*arguments)
                after = perf_counter()
                latencies.append(after - before)
                if after >= start + seconds:
                    return latencies

        cpu, start = process_time(), perf_counter()
        each = self.together(calls)
        elapsed, cpu = perf_counter() - start, process_time() - cpu
        return Turn([latency for latencies in each for latency in latencies], elapsed, cpu)
