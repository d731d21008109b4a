"""What a name can stand for while a graph is traced, besides a tensor or a literal."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

aten: Any = torch.ops.aten
META = torch.device("meta")


@dataclass(frozen=True)
class Lost:
    """A value that the dump gives no way to compute."""

    cause: str


@dataclass(eq=False)
class Slot:
    """A value that the graph takes from outside: an argument, or a constant of the printed module."""

    name: str
    line: int
    is_argument: bool
    is_weight: bool | None = None  # None until the text or the value's uses say.
    path: str | None = None  # Its name in the model's state dict.
    dtype: torch.dtype | None = None  # May be known before the shape is.
    example: Any = None  # A meta tensor or a number; None while the shape is unknown.
    size: int | str | None = None  # What a number is, as printed.
    node: fx.Node | None = None
    printed: Tensor | None = None


def is_unknown(value: Any) -> bool:
    return isinstance(value, Slot)
