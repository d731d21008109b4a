"""Row analysis: proves which operators treat the rows of a batch independently, and along which axis.

Any tensor can be cut into rows along an axis that the batch size divides, so a guess at the inputs can cost speed
but never the result. From there on the analysis follows operators, not sizes.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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
from rowforge.core.subsets import counters

aten = torch.ops.aten

NARROWEST_PRODUCT = 5  # Fewer outputs would leave most lanes of a packed product idle, and are plain dot products.
LARGEST_ROW = 1 << 18  # Bytes. Past this, keeping a row in cache is a lost cause, and ATen threads inside it.

MIXES = "it mixes rows"
VARIES = "the size of a row varies"
RECUT = "it only says anew what the rows are"
NO_RULE = "there is no native code for it"


@dataclass(frozen=True)
class Rows:
    """`axis` counts outer x batch x inner. [B, 9, 64] and its reshape [B * 9, 64] are both Rows(B, 0)."""

    batch: Size
    axis: int = 0
    outer: int = 1


def guess_batch(taken: Sequence[Sequence[Size]], returned: Sequence[Sequence[Size]]) -> Size | None:
    """From the shapes of a model's inputs and outputs. Offsets may be one longer than the batch."""
    extents = {extent for shape in taken for extent in shape} | {shape[0] - 1 for shape in taken if len(shape) == 1}
    leading = Counter(shape[0] for shape in taken if shape)
    found = [shape[0] for shape in returned if shape and shape[0] in extents]
    if found := [extent for extent in found if extent != 1 or leading[1] or leading[2]]:
        return max(found, key=lambda extent: (leading[extent], extent != 1, not isinstance(extent, int)))
    firsts = [shape[0] for shape in taken if len(shape) > 1] or [shape[0] for shape in taken if shape]
    return max(Counter(firsts).most_common(), key=lambda pair: (pair[0] != 1, pair[1]))[0] if firsts else None


def is_ragged(node: fx.Node) -> bool:
    return node.target is ops.bag and node.args[2] is not None


class Analysis:
    """Labels each value constant (it depends on weights alone), per-row, or neither: shared, or jagged.

    Besides the batch, any other leading size that varies counts rows of its own, as the requests of a batch do,
    and so does a number that the data decides.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = inputs(graph)
        taken, returned = ([sizes(x) for x in nodes if is_tensor(x)] for nodes in (self._inputs, outputs(graph)))
        self.batch = guess_batch(taken, returned) or 1
        leading = [shape[0] for shape in taken if len(shape) > 1 and not is_static(shape[:1])]
        leading += [x.meta["requests"] for x in self._inputs if "requests" in x.meta]
        bags = [sizes(node)[0] for node in graph.nodes if is_ragged(node) and not is_static(sizes(node))]
        self._batches = [self.batch, *(extent for extent in (*leading, *bags) if self.batch_axis(extent))]
        self._tokens = {(count, 1) for count in graph.output_node().meta.get("tokens", ())}
        self.constants = derived_from(graph, weights(graph))
        self.counters = {count: x for count, x in counters(graph).items() if x not in self.constants}
        self._batches += self.counters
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

    def batch_axis(self, batch: Size) -> tuple[int, int, int] | None:
        """Where a call shows a batch size that varies: which input, which axis, and by how much it is longer."""
        places = (
            (position, axis, int(extent - batch))
            for position, x in enumerate(self._inputs)
            for axis, extent in enumerate(sizes(x) if is_tensor(x) else ())
            if not isinstance(extent, int) and (extent - batch).is_Integer
        )
        return next(places, None)

    def cut(self, user: fx.Node, argument: fx.Node) -> Rows | None:
        """How `user` sees `argument`: in rows, or whole."""
        rows = self.rows.get(argument)
        return rows if rows and rows.batch == self.rows[user].batch else self._cuts.get((user, argument))

    def _seed(self, node: fx.Node) -> Rows | None:
        shape = sizes(node)
        if shape[:2] in self._tokens and is_static(shape[1:]):
            return Rows(shape[0])
        if self._is_one_row(node):
            return Rows(1)
        exact = [Rows(batch, axis) for batch in self._batches for axis, extent in enumerate(shape) if extent == batch]
        whole = [
            Rows(b, axis) for b in self._batches for axis, extent in enumerate(shape) if b != 1 and quotient(extent, b)
        ]
        candidates = sorted(exact + whole, key=lambda rows: rows.batch != self.batch)
        return next((rows for rows in candidates if is_static(shape[: rows.axis] + shape[rows.axis + 1 :])), None)

    def _is_one_row(self, node: fx.Node) -> bool:
        """A value whose size doesn't follow the batch is a batch of one, and one row has no other to mix with."""
        alone = self.batch == 1 or not isinstance(self.batch, int)
        return alone and is_static(sizes(node)) and sizes(node)[:2] not in self._tokens

    def _follow(self, node: fx.Node) -> Rows:
        if node.op != "call_function" or not is_tensor(node):
            raise Unsupported(NO_RULE)
        if family(node) is aten.reshape and self._changes_tokens(node):
            raise Unsupported(RECUT)
        carried = carried_axes(node) if not is_ragged(node) else []
        if is_ragged(node) or (self._is_one_row(node) and all(self._is_one_row(x) for x, _ in carried or ())):
            rows = self._seed(node)
            if rows is None or rows.axis:
                raise Unsupported("its bags don't divide among the rows")
        elif family(node) is aten.reshape:
            rows = self._through_reshape(node, node.all_input_nodes[0])
        elif carried is not None:
            rows = self._through(node, carried)
        else:
            raise Unsupported(NO_RULE)
        if family(node) not in (aten.reshape, aten.expand, aten.full) and not all(map(is_tensor, node.all_input_nodes)):
            raise Unsupported("it takes a number that varies from call to call")
        row_shape(node, rows)
        return rows

    def _changes_tokens(self, reshape: fx.Node) -> bool:
        before, after = sizes(reshape.all_input_nodes[0])[:2], sizes(reshape)[:2]
        return before != after and not self._tokens.isdisjoint((before, after))

    def _through_reshape(self, node: fx.Node, x: fx.Node) -> Rows:
        if x not in self.rows:
            raise Unsupported(_why_unlabelled(x))
        batch, before = self.rows[x].batch, lead(x, self.rows[x])
        for axis, extent in enumerate(sizes(node)):
            if quotient(extent, before * batch):
                return Rows(batch, axis, before)
            if not isinstance(extent, int) or not extent or before % extent:
                break
            before //= extent
        raise Unsupported(MIXES)

    def _through(self, node: fx.Node, carried: Carried) -> Rows:
        labels = {x: self.rows[x] for x, _ in carried if x in self.rows and self.rows[x].batch != 1}
        found = {(labels[x].batch, axes[labels[x].axis], labels[x].outer) for x, axes in carried if x in labels}
        if not found and family(node) in (aten.expand, aten.full) and (seed := self._seed(node)):
            found = {(seed.batch, seed.axis, seed.outer)}
        if not found:
            raise Unsupported(_why_unlabelled(node))
        batch, axis, outer = found.pop()
        if found or axis is None:
            raise Unsupported(MIXES)
        for x, axes in carried:
            own = axes.index(axis) if axis in axes and sizes(x)[axes.index(axis)] != 1 else None
            needed = None if own is None else Rows(batch, own, outer)
            if needed and x not in self.rows and sum(other is x for other, _ in carried) == 1:
                self._cuts[node, x] = needed
            elif labels.get(x) != needed:
                raise Unsupported(MIXES)
            row_shape(x, needed)
        return Rows(batch, axis, outer)


def row_shape(node: fx.Node, rows: Rows | None) -> tuple[int, ...]:
    """The shape that `node` would have in a batch of one."""
    shape: list[Any] = list(sizes(node))
    if rows and shape:
        shape[rows.axis] = quotient(shape[rows.axis], rows.batch)
    if not is_static(shape):
        raise Unsupported(VARIES)
    return tuple(shape)


def fits_a_row(shape: Sequence[Size]) -> bool:
    """Whether a value with its rows first can be native. Rewrites ask, since ATen is better left with its own forms."""
    return len(shape) > 1 and is_static(shape[1:]) and 0 not in shape and 4 * math.prod(shape[1:]) <= LARGEST_ROW


def lead(node: fx.Node, rows: Rows) -> int:
    """How many times the batch starts over as the elements of `node` are listed in order."""
    return math.prod(sizes(node)[: rows.axis]) * rows.outer


def _why_unlabelled(node: fx.Node) -> str:
    return "it is computed once for the whole batch" if is_static(sizes(node)) else VARIES
