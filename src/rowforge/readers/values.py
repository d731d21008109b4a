"""What a name can stand for while a graph is traced: a meta tensor, a slot of unknown shape, or a lost value."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.trees import leaves
from rowforge.torch_compat import unrecorded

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


def blank(shape: Any, dtype: torch.dtype | None, strides: Any = None) -> Tensor:
    """A meta tensor that is no part of the graph."""
    with unrecorded():
        if strides is None:
            return torch.empty(shape, dtype=dtype, device=META)
        return torch.empty_strided(shape, strides, dtype=dtype, device=META)


def blank_like(x: Tensor) -> Tensor:
    return blank(x.shape, x.dtype, x.stride())


def signature(value: Any) -> Any:
    """Hashable, and equal for operands that give results of the same shape, strides and dtype."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(signature, value))
    return signature(list(value.items())) if isinstance(value, dict) else (type(value), value)
