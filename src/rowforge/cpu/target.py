"""What the emitter needs to know about a CPU."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    name: str
    cpu: str  # LLVM's name for it.
    needs: tuple[str, ...]
    lanes: int  # Of float32, in a vector.
    registers: int
    panel: int  # Vectors across a panel of weights. 64 lines of it have to fit in the first-level cache.
    tile: int  # The most vectors across a dense tile.
    chunk: int  # Rows that share each block of weights while it is in the first-level cache.


_X86_64_V3 = ("avx2", "fma", "bmi", "bmi2", "lzcnt", "movbe", "f16c")

AVX512 = Target(
    "avx512",
    "x86-64-v4",
    (*_X86_64_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    lanes=16,
    registers=32,
    panel=8,
    tile=4,
    chunk=64,
)
AVX2 = Target("avx2", "x86-64-v3", _X86_64_V3, lanes=8, registers=16, panel=12, tile=3, chunk=128)
PORTABLE = Target("portable", "", (), lanes=4, registers=16, panel=12, tile=3, chunk=128)

TARGETS = (AVX512, AVX2, PORTABLE)


@cache
def runnable() -> tuple[Target, ...]:
    """The targets that this machine can run, the fastest first."""
    features = binding.get_host_cpu_features()
    return tuple(target for target in TARGETS if all(features.get(feature) for feature in target.needs))
