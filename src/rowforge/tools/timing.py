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

from rowforge.core.accuracy import Inputs

T = TypeVar("T")

_ROUNDS, _TURN_S = 5, 0.15
_PATIENCE_S = 5.0  # No round starts after this, so a slow model is timed on one call.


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


def alternate(calls: dict[str, Any], inputs: Sequence[Inputs], device: torch.device) -> dict[str, Timing]:
    """The check has warmed both up."""
    caller, deadline = Callers(), perf_counter() + _PATIENCE_S
    turns: dict[str, list[Turn]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            turns[name].append(caller.turn(synchronized(call, device), inputs, _TURN_S))
        if perf_counter() > deadline:
            break
    return {name: Timing.of(taken) for name, taken in turns.items()}
