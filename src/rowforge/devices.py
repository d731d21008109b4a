"""Sends a graph to the back end for its device."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import torch
from torch import fx

from rowforge.core.accuracy import BOUNDS
from rowforge.core.errors import BadInput, Unsupported
from rowforge.core.graph import is_tensor, value
from rowforge.cpu.kernel import Cpu
from rowforge.cpu.target import runnable
from rowforge.runtime.executable import Staged
from rowforge.runtime.regions import stage_regions

_OLDEST_GPU = (8, 0)  # Ampere, the first with bfloat16.
_OLDEST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Compiler:
    precision: str = "exact"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in ("exact", *BOUNDS):
            raise Unsupported(f"There is no precision {self.precision!r}. There are: exact, {', '.join(BOUNDS)}.")
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise BadInput(f"threads has to be a whole number from 1 up, not {self.threads!r}.")

    def stage(self, graph: fx.Graph, *, pack: bool = True, live: Collection[str] = ()) -> Staged:
        """`live` weights are read on each call. Without `pack`, they aren't laid out anew each time."""
        device, fp8 = gpu_among(value(node) for node in graph.nodes if is_tensor(node)), self.precision == "fp8"
        if fp8 and not (device and has_fp8(device)):
            raise Unsupported('precision="fp8" needs Triton, and the model on one NVIDIA GPU from Ada or Hopper on.')
        if device:
            from rowforge.gpu.stage import stage  # Imports Triton.

            return stage(graph, device, pack=pack, fp8=fp8, live=live)
        return stage_regions(graph, self._cpu, pack=pack)

    @cached_property
    def _cpu(self) -> Cpu:
        return Cpu(runnable()[0], self.threads)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_WITH_FP8


def gpu_among(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """The one GPU that they are on, if Triton can compile for it. Otherwise ATen runs what is on a GPU."""
    gpus = {x.device for x in tensors if x.is_cuda}
    if len(gpus) != 1 or torch.version.hip or not find_spec("triton"):
        return None
    (gpu,) = gpus
    return gpu if torch.cuda.get_device_capability(gpu) >= _OLDEST_GPU else None


def device_named(name: str | torch.device | None) -> torch.device | None:
    try:
        device = None if name is None else torch.device(name)
    except (RuntimeError, TypeError):
        raise BadInput(f"{name!r} is not a device. There are cpu and cuda.") from None
    if device is None or device.type == "cpu":
        return device and torch.device("cpu")
    if device.type != "cuda":
        raise Unsupported(f"A model can't run on {device}. There are cpu and cuda.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise Unsupported(f"{device} is asked for, but PyTorch finds {torch.cuda.device_count() or 'no'} GPU here.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
