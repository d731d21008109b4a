"""Row analysis: proves which operators treat the rows of a batch independently, and along which axis.

Any tensor can be cut into rows along an axis that the batch size divides, so a guess at the inputs can cost speed
but never the result. From there on the analysis follows operators, not sizes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.axes import Carried, carried_axes
from rowforge.core.errors import Unsupported
from rowforge.core.graph import (
    Size,
    derived_from,
    family,
    inputs,
    is_static,
    is_tensor,
    outputs,
    quotient,
    sizes,
    weights,
)

aten = torch.ops.aten

MIXES = "it mixes rows"
VARIES = "the size of a row varies"
NO_RULE = "there is no native code for it"


@dataclass(frozen=True)
class Rows:
    """`axis` counts outer x batch x inner. [B, 9, 64] and its reshape [B * 9, 64] are both Rows(0)."""

    axis: int
    outer: int = 1


def guess_batch(taken: Sequence[Sequence[Size]], returned: Sequence[Sequence[Size]]) -> Size | None:
    """From the shapes of a model's inputs and outputs. Offsets may be one longer than the batch."""
    extents = {extent for shape in taken for extent in shape} | {shape[0] - 1 for shape in taken if len(shape) == 1}
    leading = Counter(shape[0] for shape in taken if shape)
    found = [shape[0] for shape in returned if shape and shape[0] in extents]
    if found := [extent for extent in found if extent != 1 or leading[1] or leading[2]]:
        return max(found, key=lambda extent: (extent != 1, leading[extent]))
    firsts = [shape[0] for shape in taken if len(shape) > 1] or [shape[0] for shape in taken if shape]
    return max(Counter(firsts).most_common(), key=lambda pair: (pair[0] != 1, pair[1]))[0] if firsts else None


def is_ragged(node: fx.Node) -> bool:
    return node.target is ops.bag and node.args[2] is not None


class Analysis:
    """Labels each value constant (it depends on weights alone), per-row, or neither: shared, or jagged."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = inputs(graph)
        taken, returned = ([sizes(x) for x in nodes if is_tensor(x)] for nodes in (self._inputs, outputs(graph)))
        varying = [shape for shape in returned if not is_static(shape)]
        self.batch = guess_batch(taken, varying or returned) or 1
        self.constants = derived_from(graph, weights(graph))
        self.rows: dict[fx.Node, Rows] = {}
        self.obstacles: dict[fx.Node, str] = {}  # Why an operator can't run one row at a time.
        self._cuts: dict[tuple[fx.Node, fx.Node], Rows] = {}  # An unlabelled argument that a user needs in rows.
        for node in graph.nodes:
            if node in self.constants or node.op == "output":
                continue
            try:
                self.rows[node] = self._follow(node)
            except Unsupported as obstacle:
                self.obstacles[node] = str(obstacle)
                if is_tensor(node) and (seed := self._seed(node)):
                    self.rows[node] = seed

    def batch_axis(self) -> tuple[int, int, int]:
        """Where a call shows a batch size that varies: which input, which axis, and by how much it is longer."""
        return next(
            (position, axis, int(extent - self.batch))
            for position, x in enumerate(self._inputs)
            for axis, extent in enumerate(sizes(x) if is_tensor(x) else ())
            if not isinstance(extent, int) and (extent - self.batch).is_Integer
        )

    def cut(self, user: fx.Node, argument: fx.Node) -> Rows | None:
        """How `user` sees `argument`: in rows, or whole."""
        return self.rows.get(argument) or self._cuts.get((user, argument))

    def row_shape(self, node: fx.Node, rows: Rows | None) -> tuple[int, ...]:
        """The shape that `node` would have in a batch of one."""
        shape = [
            quotient(extent, self.batch) if rows and axis == rows.axis else extent
            for axis, extent in enumerate(sizes(node))
        ]
        if not is_static(shape):
            raise Unsupported(VARIES)
        return tuple(shape)  # type: ignore[arg-type]

    def lead(self, node: fx.Node, rows: Rows) -> int:
        """How many times the batch starts over as the elements of `node` are listed in order."""
        return math.prod(sizes(node)[: rows.axis]) * rows.outer

    def _seed(self, node: fx.Node) -> Rows | None:
        shape = sizes(node)
        if self.batch == 1:
            return Rows(0) if is_static(shape) else None
        axes = [axis for axis, extent in enumerate(shape) if extent == self.batch]
        axes += [axis for axis, extent in enumerate(shape) if quotient(extent, self.batch)]
        return next((Rows(axis) for axis in axes if is_static(shape[:axis] + shape[axis + 1 :])), None)

    def _follow(self, node: fx.Node) -> Rows:
        if node.op != "call_function" or not is_tensor(node):
            raise Unsupported(NO_RULE)
        sized = family(node) in (aten.reshape, aten.expand, aten.full)
        scalars = [x for x in node.all_input_nodes if not is_tensor(x)]
        if is_ragged(node):
            if not quotient(sizes(node)[0], self.batch) or node.args[0] in self.rows:
                raise Unsupported("its bags don't divide among the rows")
            rows = Rows(0)
        elif self.batch == 1:
            rows = Rows(0)  # One row has no other to mix with.
        elif family(node) is aten.reshape:
            rows = self._through_reshape(node, node.all_input_nodes[0])
        elif (carried := carried_axes(node)) is not None:
            rows = self._through(node, carried)
        else:
            raise Unsupported(NO_RULE)
        if scalars and not sized:
            raise Unsupported("it takes a number that varies from call to call")
        self.row_shape(node, rows)
        return rows

    def _through_reshape(self, node: fx.Node, x: fx.Node) -> Rows:
        if x not in self.rows:
            raise Unsupported(self._unlabelled(x))
        lead = self.lead(x, self.rows[x])
        for axis, extent in enumerate(sizes(node)):
            if quotient(extent, lead * self.batch):
                return Rows(axis, lead)
            if not isinstance(extent, int) or not extent or lead % extent:
                break
            lead //= extent
        raise Unsupported(MIXES)

    def _through(self, node: fx.Node, carried: Carried) -> Rows:
        found = {(axes[self.rows[x].axis], self.rows[x].outer) for x, axes in carried if x in self.rows}
        if not found and family(node) in (aten.expand, aten.full) and (seed := self._seed(node)):
            found = {(seed.axis, seed.outer)}
        if not found:
            raise Unsupported(self._unlabelled(node))
        axis, outer = found.pop()
        if found or axis is None:
            raise Unsupported(MIXES)
        for x, axes in carried:
            own = axes.index(axis) if axis in axes and sizes(x)[axes.index(axis)] != 1 else None
            needed = None if own is None else Rows(own, outer)
            if needed and x not in self.rows and sum(other is x for other, _ in carried) == 1:
                self._cuts[node, x] = needed
            if self.cut(node, x) != needed:
                raise Unsupported(MIXES)
            self.row_shape(x, needed)
        return Rows(axis, outer)

    def _unlabelled(self, node: fx.Node) -> str:
        return "it is computed once for the whole batch" if is_static(sizes(node)) else VARIES
