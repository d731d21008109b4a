"""What a name can stand for while a graph is traced, besides a tensor or a literal."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.readers.listing import leaves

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


def first_lost(values: Any) -> Lost | None:
    return next((x for x in leaves(values) if isinstance(x, Lost)), None)


def lost_if_unknown(value: Any) -> Any:
    if not is_unknown(value):
        return value
    advice = f"supply it with --weights, or pass rowforge.read its type, as in sizes={{'{value.name}': 'f32[8,16]'}}"
    return Lost(f"the shape of `{value.name}`, which isn't printed and doesn't follow from its use ({advice})")
