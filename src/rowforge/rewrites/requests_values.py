"""The state of request sharing: what each value of the model's graph has become."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadInput
from rowforge.core.graph import call, family, is_static, is_tensor, is_view, size, sizes, value
from rowforge.core.rowwise import Analysis, is_ragged, lead, row_shape
from rowforge.rewrites.requests_parts import Parts, Split

aten = torch.ops.aten


class Values:
    """A value is the request's (`once`), partly so (`splits`), or the row's. `whole` gives any of them for all rows."""

    def __init__(self, analysis: Analysis, index: fx.Node, requests: fx.Node, known: Mapping[str, Tensor]) -> None:
        """`requests` is their number, in the new graph. `known` has the weights that can never change."""
        self.analysis, self._requests, self._known = analysis, requests, known
        self.parts = Parts(index, size(value(requests)))
        self.once: dict[fx.Node, fx.Node] = {}
        self.kernels: dict[fx.Node, fx.Node] = {}  # As `once`, for operators with several results.
        self.splits: dict[fx.Node, Split] = {}
        self.wholes: dict[fx.Node, fx.Node] = {}
        self.uniform: set[fx.Node] = set()  # Those in `once` that don't even depend on the request.

    def shape(self, node: fx.Node) -> tuple[int, ...]:
        return row_shape(node, self.analysis.rows[node])

    def has_rows_first(self, node: fx.Node) -> bool:
        rows = self.analysis.rows.get(node)
        return rows is not None and (rows.batch, rows.axis, rows.outer) == (self.analysis.batch, 0, 1)

    def is_for_all_rows(self, node: fx.Node) -> bool:
        """Whether it has no rows, as a weight has none."""
        static = is_tensor(node) and is_static(sizes(node)) and not isinstance(self.analysis.batch, int)
        return static or node in self.analysis.constants

    def whole(self, node: fx.Node) -> fx.Node:
        if node not in self.wholes:
            self.wholes[node] = self._whole(node)
        if is_tensor(node) and sizes(self.wholes[node]) != sizes(node):  # A damaged file may call anything shared.
            raise BadInput(f"{node.meta.get('argument', node.name)} can't be shared: it isn't in rows.")
        return self.wholes[node]

    def _whole(self, node: fx.Node) -> fx.Node:
        if node in self.once and node not in self.uniform and family(node) not in (aten.expand, aten.permute):
            return self._for_each_row(node)
        # Scattered elements cost more to gather than to compute again.
        if node in self.splits and not (is_view(node) or family(node) in (aten.bmm, aten.index, aten.gather)):
            return self.in_layout(node, self.parts.of_rows(self.splits[node]))
        return self.parts.graph.node_copy(node, self.whole)

    def _for_each_row(self, node: fx.Node) -> fx.Node:
        if node.op == "placeholder" or is_ragged(node) or self.has_rows_first(node):
            return self.parts.for_each_row(self.once[node])
        before, after = self._around_rows(node)
        apart = self.parts.call(aten.reshape.default, self.once[node], [before, -1, *after])
        return self.in_layout(node, self.parts.for_each_row(self._swapped(apart)))

    def in_layout(self, node: fx.Node, x: fx.Node) -> fx.Node:
        """From a value with its rows first, as parts have them, to one with its rows where `node` has."""
        if self.has_rows_first(node):
            return x
        (before, after), shape = self._around_rows(node), list(self.shape(node))
        shape[self.analysis.rows[node].axis] = -1
        apart = self.parts.call(aten.reshape.default, x, [-1, before, *after])
        return self.parts.call(aten.reshape.default, self._swapped(apart), shape)

    def _around_rows(self, node: fx.Node) -> tuple[int, list[int]]:
        rows, shape = self.analysis.rows[node], self.shape(node)
        return lead(node, rows), [shape[rows.axis] // rows.outer, *shape[rows.axis + 1 :]]

    def _swapped(self, x: fx.Node) -> fx.Node:
        return self.parts.call(aten.permute.default, x, [1, 0, *range(2, value(x).ndim)])

    def set_split(self, node: fx.Node, split: Split) -> None:
        if (split.places >= 0).all():
            self.once[node] = self.in_layout(node, self.parts.of_requests(split))
        elif (split.places < 0).all():
            self.wholes[node] = self.in_layout(node, self.parts.of_rows(split))
        else:
            self.splits[node] = split

    def again(self, node: fx.Node, argument: Callable[[fx.Node], fx.Node], shape: list[Any] | None = None) -> fx.Node:
        """The node's operator on other arguments. `shape` is for the operators that are told their result's."""
        target: Any = node.target
        args, kwargs = node.args, node.kwargs
        if family(node) in (aten.reshape, aten.expand, aten.full):
            at = int(family(node) is not aten.full)
            args = (*args[:at], None, *args[at + 1 :])
        args, kwargs = fx.map_arg((args, kwargs), argument)
        if family(node) in (aten.reshape, aten.expand, aten.full):
            args = (*args[:at], shape, *args[at + 1 :])
        result = call(self.parts.graph, target, *args, **kwargs)
        result.meta |= {key: node.meta[key] for key in node.meta.keys() & {"layouts"}}
        return result

    def shape_for_requests(self, node: fx.Node) -> list[Any]:
        shape: list[Any] = list(self.shape(node))
        axis = self.analysis.rows[node].axis
        shape[axis] = self._requests if shape[axis] == 1 else self.parts.call(operator.mul, self._requests, shape[axis])
        return shape

    def known(self, node: fx.Node) -> Tensor | None:
        """The value for one row, if it is the same in every call and after every `refresh`."""
        if node.op == "placeholder":
            return self._known[name].cpu() if (name := node.meta.get("weight", "")) in self._known else None
        if family(node) is aten.expand and node in self.uniform:
            source = self.known(node.all_input_nodes[0])
            return None if source is None else source.expand(self.shape(node))
        if node not in self.analysis.constants:
            return None
        found = {x: self.known(x) for x in node.all_input_nodes}
        if any(x is None for x in found.values()):
            return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), found.__getitem__)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        return result.cpu() if isinstance(result, Tensor) and tuple(result.shape) == sizes(node) else None
