"""What this machine is, and how busy."""

import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from rowforge.runtime.cpus import usable_cpus
from rowforge.tools.footprint import proc_bytes, proc_field

_PACKAGES = ("rowforge", "llvmlite", "zentorch", "openvino", "onnxruntime", "torchao", "triton")


def hardware() -> dict[str, Any]:
    return {
        "cpu": proc_field("/proc/cpuinfo", "model name") or platform.processor(),
        "cpu_family": proc_field("/proc/cpuinfo", "cpu family"),
        "cpus": usable_cpus(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cache": proc_field("/proc/cpuinfo", "cache size"),
        "memory_bytes": proc_bytes("/proc/meminfo", "MemTotal"),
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


def background_cores() -> float:
    """How many cores stay busy while this process sleeps."""
    if not (uptime := Path("/proc/uptime")).exists():
        return 0.0
    start, idle = map(float, uptime.read_text().split())
    time.sleep(0.3)
    end, idle_after = map(float, uptime.read_text().split())
    return (os.cpu_count() or 1) - (idle_after - idle) / (end - start) if idle and end > start else 0.0
