"""The CPUs that this process may use."""

import os

from llvmlite import binding


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gains_from_seven_bits() -> bool:
    """Without VNNI, products of 7-bit inputs are quicker, because more of them add up in 16 bits."""
    features = binding.get_host_cpu_features()
    return bool(features.get("avx2")) and not (features.get("avxvnni") or features.get("avx512vnni"))
