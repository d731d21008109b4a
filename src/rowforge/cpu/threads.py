"""Runs on the OpenMP pool that torch has loaded, and shares the cores between callers."""

import ctypes
import os
import threading
from collections import deque
from functools import cache

import torch

from rowforge.runtime.cpus import usable_cpus
from rowforge.torch_compat import native_library

_SYMBOLS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_CALM_CALLS = 4  # Calls in a row that must find themselves alone before one takes a team again.


@cache
def _openmp() -> dict[str, int]:
    library = ctypes.CDLL(native_library())
    found = {name: getattr(library, name, None) for name in _SYMBOLS}
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in found.items() if f}


def openmp_symbols() -> dict[str, int]:
    """Without OpenMP every call has one worker, and never reaches these."""
    return dict.fromkeys(_SYMBOLS, 1) | _openmp()


class Cores:
    """OpenMP gives each calling thread a team of its own, so without this four callers would run four teams."""

    def __init__(self, *, teams: bool) -> None:
        self.count = usable_cpus()
        self.teams = teams
        self.lock = threading.Lock()
        self.busy = 0
        self.callers = 0
        self.crowds: deque[int] = deque([1], _CALM_CALLS)

    def take(self, wanted: int) -> int:
        """Returns how many threads the caller may use. Its own it always has: a queue would leave cores idle."""
        with self.lock:
            self.callers += 1
            self.crowds.append(self.callers)
            if (crowd := max(self.crowds)) > 1:
                wanted = max(min(wanted, self.count // crowd, self.count - self.busy), 1)
            granted = wanted if self.teams else 1
            self.busy += granted
            return granted

    def give_back(self, granted: int) -> None:
        with self.lock:
            self.callers -= 1
            self.busy -= granted


cores = Cores(teams=torch.backends.openmp.is_available() and len(_openmp()) == len(_SYMBOLS))

if hasattr(os, "register_at_fork"):
    # A child has its parent's pool on record but none of its threads, and a team there would wait for ever.
    os.register_at_fork(after_in_child=lambda: cores.__init__(teams=False))  # type: ignore[misc]
