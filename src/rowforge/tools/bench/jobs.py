"""What a contender is built from, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rowforge.core.accuracy import Inputs
from rowforge.tools.precision import Task
from rowforge.torch_compat import tensors_of, tree_flatten, tree_unflatten


@dataclass(frozen=True)
class Job:
    model: nn.Module  # Under autocast, if that is how this contender gets to its precision.
    inputs: Inputs
    task: Task
    device: torch.device
    precision: str  # This contender's.
    threads: int  # For each call.
    callers: int
    folder: Path  # Empty, and removed after the case.


def unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Runner:
    """Only `call` is timed, so a peer never pays for converting to and from its own types."""

    call: Callable[..., Any]
    feed: Callable[[Inputs], Inputs] = unchanged
    read: Callable[[Any], Any] = unchanged


@dataclass(frozen=True)
class Contender:
    build: Callable[[Job], Runner]
    needs: tuple[str, ...] = ()  # Modules, without which it is listed as missing.
    precisions: tuple[str, ...] = ()  # Those that `build` sees to.
    autocasts: bool = True
    gpu: bool = True

    def runs_at(self, asked: str) -> str:
        """The nearest to `asked` that it has, and none coarser."""
        if asked in self.precisions:
            return asked
        return "bf16" if self.autocasts and asked in ("bf16", "fp8") else "exact"


class Flat(nn.Module):
    """A model from tensors to tensors, which is all that exported programs take and return."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model = job.model
        self.taken = tree_flatten(job.inputs)
        self.returned = tree_flatten(job.model(*job.inputs))
        self.example = tensors_of(job.inputs)
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors_of(self.model(*self.rebuild(self.taken, tensors)))

    def read(self, outputs: Any) -> Any:
        return self.rebuild(self.returned, [torch.as_tensor(output) for output in outputs])

    @staticmethod
    def rebuild(like: tuple[list[Any], Any], tensors: Any) -> Any:
        leaves, spec = like
        rest = iter(tensors)
        return tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)
