"""What the emitter needs to know about a CPU."""

import ctypes
import sys
from dataclasses import dataclass, replace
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

    def plus(self, name: str, *features: str) -> "Target":
        return replace(self, name=name, needs=(*self.needs, *features))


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

AVX_VNNI = AVX2.plus("avx-vnni", "avxvnni")
AVX512_VNNI = AVX512.plus("avx512-vnni", "avx512vnni")
AVX512_BF16 = AVX512_VNNI.plus("avx512-bf16", "avx512bf16")
AMX = AVX512_BF16.plus("amx", "amx-tile", "amx-int8", "amx-bf16")

TARGETS = (AMX, AVX512_BF16, AVX512_VNNI, AVX512, AVX_VNNI, AVX2, PORTABLE)


@cache
def runnable() -> tuple[Target, ...]:
    """The targets that this machine can run, the fastest first."""
    features = binding.get_host_cpu_features()
    found = tuple(target for target in TARGETS if all(features.get(feature) for feature in target.needs))
    # On the CPUs that have AMX, AVX-512's bfloat16 product is slower than float32.
    return found[2:] if found[0] is AMX and not _may_use_tiles() else found


def _may_use_tiles() -> bool:
    """Linux kills a process that touches AMX's registers without having asked for them."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0
