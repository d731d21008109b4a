"""How much memory this process takes, and how much is left. It is measured on Linux only."""

import ctypes
import gc
import platform
import re
from pathlib import Path

import torch

from rowforge.readers.devices import capacity

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def available_bytes() -> int | None:
    """Of the machine's memory, or of a container's share of it."""
    free, used = proc_bytes("/proc/meminfo", "MemAvailable"), proc_bytes("/proc/self/status", "RssAnon")
    return None if free is None else min(free, capacity(torch.device("cpu")) - (used or 0))


def mapped_bytes() -> int | None:
    return proc_bytes("/proc/self/status", "VmData")


def resident_bytes() -> int:
    """What this process has allocated and still uses."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    return proc_bytes("/proc/self/status", "RssAnon") or 0


class PeakMemory:
    """The most that this process's memory has risen since this was made."""

    def __init__(self) -> None:
        resident_bytes()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            self._start = proc_bytes("/proc/self/status", "VmRSS")
        except OSError:
            self._start = None

    def rise(self) -> int | None:
        peak = proc_bytes("/proc/self/status", "VmHWM")
        return None if peak is None or self._start is None else peak - self._start


def keep_freed_memory() -> None:
    """As under tcmalloc or jemalloc, which PyTorch advises: large temporaries cost no page faults on each call."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def proc_field(path: str, name: str) -> str | None:
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.M) if Path(path).exists() else None
    return found[1] if found else None


def proc_bytes(path: str, name: str) -> int | None:
    text = proc_field(path, name)
    return int(text.split()[0]) * 1024 if text else None
