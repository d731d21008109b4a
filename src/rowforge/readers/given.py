"""What the user adds to a dump: sizes, shapes and real values, each found by the name of what it describes."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from rowforge.core.errors import BadInput
from rowforge.readers import annotations
from rowforge.readers.listing import TensorType
from rowforge.readers.text import Line
from rowforge.readers.values import Slot

Sizes = Mapping[str, int | float | str | Sequence[int]]
Weights = str | Path | Mapping[str, Tensor]
_MARKS = re.compile(r"^l_+(?:self|fn|mod)_+|(?<![a-z0-9])(?:modules|parameters|buffers)_")


def key(name: str) -> str:
    """The same for `a.0.weight` and Dynamo's `L_self_modules_a_modules_0_parameters_weight_`."""
    name = re.sub(r"\W", "_", name.lower().removeprefix("_orig_mod."))
    lifted = re.match(r"l_\w*?(?=(?:modules|parameters|buffers)_)", name)
    return _MARKS.sub(
        "", name[lifted.end() :] if lifted else name.removeprefix("l_") if name[-1:] == "_" else name
    ).strip("_")


def look_up(entries: Mapping[str, Any], keys: Mapping[str, str], slot: Slot) -> str | None:
    names = [name for name in (slot.node and slot.node.name, slot.name, slot.path) if name]
    exact = [name for name in names if name in entries]
    return next(iter(exact or [keys[key(name)] for name in names if key(name) in keys]), None)


@dataclass(frozen=True)
class Value:
    type: TensorType
    load: Callable[[], Tensor]


class Given:
    def __init__(self, sizes: Sizes | None, weights: Weights | None) -> None:
        sizes = sizes or {}
        self.numbers = {name: size for name, size in sizes.items() if isinstance(size, int | float)}
        self.shapes = {name: _shape(name, size) for name, size in sizes.items() if name not in self.numbers}
        self.values = _values(weights or {})
        self.used: set[str] = set()
        self._shape_keys, self._value_keys = (
            {key(name): name for name in names} for names in (self.shapes, self.values)
        )

    def value_name(self, slot: Slot) -> str | None:
        return look_up(self.values, self._value_keys, slot) if self.values else None

    def type_of(self, slot: Slot) -> TensorType | None:
        if self.shapes and (name := look_up(self.shapes, self._shape_keys, slot)):
            return self.shapes[name]
        return self.values[name].type if (name := self.value_name(slot)) else None


def _shape(name: str, size: Any) -> TensorType:
    if not isinstance(size, str):
        return TensorType(None, tuple(size))
    if isinstance(parsed := annotations.parse(Line(0, size)), TensorType):
        return parsed
    raise BadInput(f"{size!r} isn't a shape. Write it as in {name}=f32[8,16].")


def _values(weights: Weights) -> dict[str, Value]:
    if isinstance(weights, Mapping):
        return {name: Value(TensorType(x.dtype, tuple(x.shape)), x.detach) for name, x in weights.items()}
    try:
        file = safetensors.safe_open(weights, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"{weights} can't be read as a safetensors file: {error}.") from None
    headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    dtypes = {**annotations.DTYPES, "bool": torch.bool}
    return {
        name: Value(
            TensorType(dtypes.get(header.get_dtype().lower()), tuple(header.get_shape())),
            partial(file.get_tensor, name),
        )
        for name, header in headers.items()
    }
