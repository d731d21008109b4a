"""The CPUs that this process may use."""

import os

from llvmlite import binding


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_vnni() -> bool:
    return any(map(binding.get_host_cpu_features().get, ("avxvnni", "avx512vnni")))


def gains_from_seven_bits() -> bool:
    """Without VNNI, products of 7-bit inputs are quicker, because more of them add up in 16 bits."""
    return bool(binding.get_host_cpu_features().get("avx2")) and not has_vnni()
