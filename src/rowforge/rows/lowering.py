"""The state of lowering one region, and the table of operators that can be lowered."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from rowforge.core.errors import Unsupported
from rowforge.core.graph import arguments, family, is_static, is_tensor, sizes, value
from rowforge.core.rowwise import NO_RULE, VARIES, Analysis, Rows, row_shape
from rowforge.rows.builder import Builder, Value
from rowforge.rows.ir import Buffer, Product, Role, View, views, wide

aten = torch.ops.aten

BYTES = (torch.int8, torch.uint8)
_ROUNDINGS = (aten.floor, aten.ceil, aten.trunc, aten.round)
_LOWERINGS: dict[Any, Callable[..., Value]] = {}


def lowers(*operators: Any) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """A lowering takes the `Lowering` and the operator's arguments, tensors as nodes, and returns one row's value."""

    def register(lowering: Callable[..., Value]) -> Callable[..., Value]:
        _LOWERINGS.update(dict.fromkeys(operators, lowering))
        return lowering

    return register


@dataclass(frozen=True)
class Source:
    """Where an operand of the program comes from."""

    node: fx.Node
    role: Role
    rows: Rows | None = None


class Lowering(Builder):
    node: fx.Node  # The one being lowered.

    def __init__(self, analysis: Analysis, *, pack: bool) -> None:
        super().__init__()
        self.analysis = analysis
        self.pack = pack  # Whether laying out a weight anew is worth its cost.
        self.values: dict[fx.Node, Value] = {}
        self.operands: dict[Source, Buffer] = {}

    def add(self, node: fx.Node) -> None:
        """Raises Unsupported, with the reason, for a node that can't be lowered."""
        lowering = _LOWERINGS.get(node.target) or _LOWERINGS.get(family(node))
        if lowering is None:
            raise Unsupported(NO_RULE)
        self.node, dtype, casts = node, value(node).dtype, family(node) is aten._to_copy
        # Like Inductor, it keeps float32 between bfloat16 operators, and rounds only where the graph casts.
        result = lowering(self, *arguments(node).values()).to(dtype if casts else self.dtype).expand(self.shape)
        if dtype in BYTES and not result.is_stored_as(dtype):
            result = self.load(result.copied(dtype))
        stores = len(node.users) > 1 and (not _is_shared_out(node) or self.fits_an_epilogue(result))
        self.values[node] = result.stored() if stores else result

    def fits_an_epilogue(self, x: Value) -> bool:
        """Storing such a value costs nothing, which is no longer so once it has been cut up or turned."""
        results = {view.buffer for view in views(x.expr) if view.whole}
        return any(isinstance(step, Product) and step.out.buffer in results for step in self.steps)

    @property
    def shape(self) -> tuple[int, ...]:
        return row_shape(self.node, self.analysis.rows[self.node])

    @property
    def dtype(self) -> torch.dtype:
        """What the current node is computed in."""
        return wide(value(self.node).dtype)

    def require_floats(self) -> None:
        """Tracing lets integers through to operators that refuse them. ATen then raises its own error."""
        if self.dtype is not torch.float32:
            raise Unsupported(f"there is no native code for it in {str(self.dtype).removeprefix('torch.')}")

    def read(self, argument: Any, dtype: torch.dtype | None = None) -> Value:
        """An argument of the current node, a tensor or a number."""
        if not is_tensor(argument):
            return self.coerce(argument, dtype or self.dtype)
        if (found := self.values.get(argument)) is None:
            rows = self.analysis.cut(self.node, argument)
            found = self.load(self._operand(Source(argument, Role.INPUT if rows else Role.SHARED, rows)).view())
        steps = not self.dtype.is_floating_point or family(self.node) in _ROUNDINGS
        if value(argument).dtype is torch.bfloat16 and steps:
            found = found.to(torch.bfloat16)  # A bucket or a comparison has to see the value that eager sees.
        return found.to(dtype or found.dtype)

    def whole(self, node: fx.Node, role: Role) -> View:
        """A weight, or a table of any rank as a matrix."""
        return self._operand(Source(node, role)).view()

    def stream(self, node: fx.Node) -> View:
        """Offsets often come as one matrix, a line for each table, and such a line is only an address."""
        line: Any = 0
        if family(node) is aten.select and value(node).ndim == 1:
            matrix, axis, index = arguments(node).values()
            if axis % 2 == 0 and isinstance(index, int) and index >= 0:
                node, line = matrix, index
        return View(self._operand(Source(node, Role.STREAM)), line, (), ())

    def _operand(self, source: Source) -> Buffer:
        if source not in self.operands:
            tensor = value(source.node)
            if tensor.device.type != "cpu" or tensor.layout != torch.strided:
                raise Unsupported("there is native code only for dense tensors on the CPU")
            fixed = source.node in self.analysis.constants and source.role not in (Role.INPUT, Role.STREAM)
            self.operands[source] = self.buffer(source.role, _shape(source, fixed), tensor.dtype, fixed=fixed)
        return self.operands[source]


def _is_shared_out(node: fx.Node) -> bool:
    """Among slices, each of which can then take its part of the work along."""
    if any(user.target is not aten.slice.Tensor or user.args[1] == 0 for user in node.users):
        return False
    return sum(math.prod(sizes(user)[1:]) for user in node.users) == math.prod(sizes(node)[1:])


def _shape(source: Source, fixed: bool) -> tuple[int, ...]:
    if source.role is Role.STREAM:
        return ()
    if source.role is not Role.TABLE:
        return row_shape(source.node, source.rows)
    entries, *entry = sizes(source.node)
    if not is_static(entry):
        raise Unsupported(VARIES)
    return entries if fixed else 1, math.prod(entry)
