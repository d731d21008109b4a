"""What to time, and how."""

from dataclasses import dataclass

from rowforge.tools.sources import Source

PRECISIONS = {"cpu": ("exact", "bf16", "int8"), "cuda": ("exact", "bf16", "fp8")}


@dataclass(frozen=True)
class Case:
    """One table of results."""

    source: Source
    threads: int  # For each call.
    callers: int = 1
    precision: str = "exact"

    @property
    def on_gpu(self) -> bool:
        return self.source.device != "cpu"


@dataclass(frozen=True)
class Method:
    contenders: tuple[str, ...]
    rounds: int
    turn_s: float  # How long each contender is timed in a round.
    reuse_caches: bool
    timeout_s: float  # For any one step, such as a compile.
    build_together: bool = False
