"""Builds a row program from lazy values, so that a chain of pointwise operators becomes one step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rowforge.core.errors import Unsupported
from rowforge.rows.ir import DTYPES, Apply, Buffer, Expr, Literal, Map, Role, Step, View, substitute, views, walk, wide

_LARGEST_EXPRESSION = 48  # Operators such as SiLU repeat their operand, so nesting them would grow without bound.
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Value:
    """An expression whose views all have `shape`."""

    builder: "Builder"
    expr: Expr
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.expr.dtype

    def to(self, dtype: torch.dtype) -> "Value":
        """To a narrow dtype it rounds or wraps, and stays wide."""
        if dtype == self.dtype or self.is_stored_as(dtype):
            return self
        return replace(self, expr=Apply("cast", (self.expr,), supported(dtype))).to(wide(dtype))

    def is_stored_as(self, dtype: torch.dtype) -> bool:
        return isinstance(self.expr, View) and self.expr.buffer.dtype == dtype

    def apply(self, op: str, *others: Any) -> "Value":
        """The operands are of this value's dtype, or Python numbers."""
        return self.builder.apply(op, self, *(self.builder.coerce(other, self.dtype) for other in others))

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return self.builder.apply("where", condition, self, self.builder.coerce(otherwise, self.dtype))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Value":
        try:
            expr = substitute(self.expr, lambda view: view.moved(move))
        except RuntimeError:
            expr = self.copied().moved(move)
        return Value(self.builder, expr, tuple(move(torch.empty(self.shape, device="meta")).shape))

    def reshape(self, shape: Sequence[int]) -> "Value":
        return self.moved(lambda x: x.view(tuple(shape)))

    def expand(self, shape: Sequence[int]) -> "Value":
        """Stores first, so that nothing is computed again for each repeat."""
        if tuple(shape) == self.shape:
            return self
        repeats = views(self.expr) and math.prod(shape) > math.prod(self.shape)
        return (self.stored() if repeats else self).moved(lambda x: x.expand(tuple(shape)))

    def copied(self, dtype: torch.dtype | None = None) -> View:
        out = self.builder.scratch(self.shape, dtype or self.dtype)
        self.builder.steps.append(Map(out, self.expr))
        return out

    def view(self) -> View:
        return self.expr if isinstance(self.expr, View) else self._copy

    @cached_property
    def _copy(self) -> View:
        return self.copied()

    def stored(self) -> "Value":
        return self if isinstance(self.expr, Literal) else replace(self, expr=self.view())

    def for_two_passes(self) -> "Value":
        """A scale or a mask is quicker to apply twice than to store."""
        ops = [part.op for part in walk(self.expr) if isinstance(part, Apply)]
        return self if len(ops) <= 2 and set(ops) <= {"mul", "add", "sub", "where"} else self.stored()

    def reduce(self, op: str, axes: Sequence[int]) -> "Value":
        """The axes stay, with an extent of one."""
        kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(self.shape))
        if kept == self.shape:
            return self
        out = self.builder.scratch(kept, self.dtype)
        self.builder.steps.append(Map(out.moved(lambda x: x.expand(self.shape)), self.expr, op))
        return self.builder.load(out)

    def __add__(self, other: Any) -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.coerce(other, self.dtype) / self

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __lt__(self, other: Any) -> "Value":
        return self.apply("lt", other)

    def __gt__(self, other: Any) -> "Value":
        return self.apply("gt", other)


class Builder:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []

    def buffer(self, role: Role, shape: Sequence[int], dtype: torch.dtype, *, fixed: bool = False) -> Buffer:
        if 0 in shape:
            raise Unsupported("one of its tensors is empty")
        self.buffers.append(Buffer(len(self.buffers), role, supported(dtype), tuple(shape), fixed))
        return self.buffers[-1]

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        return self.buffer(Role.SCRATCH, shape, dtype).view()

    def load(self, view: View) -> Value:
        return Value(self, view, view.shape)

    def coerce(self, operand: Any, dtype: torch.dtype) -> Value:
        if isinstance(operand, Value):
            return operand.to(dtype)
        if not isinstance(operand, int | float):
            raise Unsupported(f"it takes a {type(operand).__name__}")
        if supported(dtype) is not torch.bool and not dtype.is_floating_point and not _fits(operand, dtype):
            raise Unsupported(f"{operand} is not an {dtype}")
        exact = torch.int64 if isinstance(operand, int) and _fits(operand, torch.int64) else torch.float64
        rounded = torch.tensor(operand, dtype=exact, device="cpu").to(dtype)
        return Value(self, Literal(rounded.item(), wide(dtype)), ())

    def apply(self, op: str, *operands: Value) -> Value:
        shape = tuple(torch.broadcast_tensors(*(torch.empty(x.shape, device="meta") for x in operands))[0].shape)
        small = [x.stored() if sum(1 for _ in walk(x.expr)) > _LARGEST_EXPRESSION else x for x in operands]
        dtype = torch.bool if op in _COMPARISONS else operands[-1].dtype
        return Value(self, Apply(op, tuple(x.expand(shape).expr for x in small), dtype), shape)


def supported(dtype: torch.dtype) -> torch.dtype:
    if dtype not in DTYPES:
        raise Unsupported(f"there is no native code for {str(dtype).removeprefix('torch.')}")
    return dtype


def _fits(number: float, dtype: torch.dtype) -> bool:
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max
