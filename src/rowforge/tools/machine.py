"""What this machine is, and how much of its memory a process takes. Memory is measured on Linux only."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from rowforge.readers.devices import capacity
from rowforge.runtime.cpus import usable_cpus

_PACKAGES = ("rowforge", "llvmlite", "zentorch", "openvino", "onnxruntime", "torchao", "triton")
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def hardware() -> dict[str, Any]:
    return {
        "cpu": _field("/proc/cpuinfo", "model name") or platform.processor(),
        "cpu_family": _field("/proc/cpuinfo", "cpu family"),
        "cpus": usable_cpus(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cache": _field("/proc/cpuinfo", "cache size"),
        "memory_bytes": _bytes("/proc/meminfo", "MemTotal"),
        "system": platform.platform(),
    }


def gpu_name(device: str) -> str | None:
    """Asked in a child, since a process that has started CUDA can't pass it on to a fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        name = child.submit(torch.cuda.get_device_name, device)
        return None if name.exception() else name.result()


def versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        return next((found.version for found in metadata.distributions(name=name)), None)

    return {"python": platform.python_version(), "torch": str(torch.__version__)} | {
        name: installed(name) for name in _PACKAGES
    }


def available_bytes() -> int | None:
    """Of the machine's memory, or of a container's share of it."""
    free, used = _bytes("/proc/meminfo", "MemAvailable"), _bytes("/proc/self/status", "RssAnon")
    return None if free is None else min(free, capacity(torch.device("cpu")) - (used or 0))


def background_cores() -> float:
    """How many cores stay busy while this process sleeps."""
    if not (uptime := Path("/proc/uptime")).exists():
        return 0.0
    start, idle = map(float, uptime.read_text().split())
    time.sleep(0.3)
    end, idle_after = map(float, uptime.read_text().split())
    return (os.cpu_count() or 1) - (idle_after - idle) / (end - start) if idle and end > start else 0.0


def mapped_bytes() -> int | None:
    return _bytes("/proc/self/status", "VmData")


def resident_bytes() -> int:
    """What this process has allocated and still uses."""
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    return _bytes("/proc/self/status", "RssAnon") or 0


class PeakMemory:
    """The most that this process's memory has risen since this was made."""

    def __init__(self) -> None:
        resident_bytes()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            self._start = _bytes("/proc/self/status", "VmRSS")
        except OSError:
            self._start = None

    def rise(self) -> int | None:
        peak = _bytes("/proc/self/status", "VmHWM")
        return None if peak is None or self._start is None else peak - self._start


def keep_freed_memory() -> None:
    """As under tcmalloc or jemalloc, which PyTorch advises: large temporaries cost no page faults on each call."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _field(path: str, name: str) -> str | None:
    found = re.search(rf"^{name}\s*:\s*(.*)$", Path(path).read_text(), re.M) if Path(path).exists() else None
    return found[1] if found else None


def _bytes(path: str, name: str) -> int | None:
    text = _field(path, name)
    return int(text.split()[0]) * 1024 if text else None
