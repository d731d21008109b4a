"""The devices that a dump or an option names, and what this machine has of them."""

import os
import re
from pathlib import Path

import torch

from rowforge.core.errors import BadInput

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_NAME = re.compile(r"(?:cpu|cuda|xpu|mps|meta|hpu|mtia|xla)(?::(?:0|[1-9]\d?))?")


def parse(text: str) -> torch.device | None:
    return torch.device(text) if _NAME.fullmatch(text) else None


def named(option: str | torch.device) -> torch.device:
    if (device := parse(str(option))) is None:
        raise BadInput(f"{str(option)!r} is not a device. Pass --device cpu or --device cuda.")
    return device


def is_here(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count())


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(installed, int(limit)) if limit.isdecimal() else installed
