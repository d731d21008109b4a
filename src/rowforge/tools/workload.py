"""A model with a supply of inputs, and which of them are timed and checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import nn

from rowforge.core.accuracy import Inputs
from rowforge.torch_compat import tensors_of

# An id takes 8 bytes and its table row 100 or more, so this many bytes of inputs reach far more than any cache holds.
_ROTATION_BYTES = 2**26
_MOST_DRAWS = 4096
_DRAWING_S = 3.0
_CHECKED_BYTES = 2**20


def bytes_of(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(tree))


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    device: torch.device
    draw: Callable[[int | None, int], Inputs]  # From a batch size, which a dump ignores, and a seed.
    batch: int | None
    notes: tuple[str, ...] = ()

    def inputs(self, seed: int) -> Inputs:
        return self.draw(self.batch, seed)

    @property
    def weight_bytes(self) -> int:
        return bytes_of([*self.model.parameters(), *self.model.buffers()])


def rotation(draw: Callable[[int], Inputs]) -> list[Inputs]:
    """Inputs from seeds 0, 1, 2..., enough that the table rows of one have left the cache when it comes round again."""
    deadline = perf_counter() + _DRAWING_S
    drawn = [draw(seed) for seed in range(2)]
    wanted = min(_MOST_DRAWS, _ROTATION_BYTES // max(1, bytes_of(drawn[0])))
    while len(drawn) < wanted and perf_counter() < deadline:
        drawn.append(draw(len(drawn)))
    return drawn


def checked_part(drawn: Sequence[Inputs]) -> list[Inputs]:
    """Two sets of inputs, or up to 16 small ones: a few rows say little about an error."""
    return list(drawn[: max(2, min(16, _CHECKED_BYTES // max(1, bytes_of(drawn[0]))))])
