"""Frees a graph from its printed batch size: sizes that were spelt out are read from the inputs instead."""

import math
import operator
from typing import Any

import torch
from torch import fx

from rowforge.core.trees import map_leaves
from rowforge.readers import nodes
from rowforge.readers.batch import Batch, Course, NoBatchAxis
from rowforge.readers.ties import Axis, covers_axis, extent, size_argument
from rowforge.readers.values import aten, blank, blank_like


def mixing(graph: fx.Graph, batch: Batch) -> fx.Node | None:
    """The first operator that reduces over the batch. Numbers after it may have been worked out from its size."""
    batched = {node for course in batch.rows for node, _ in course.axes}
    for node in graph.nodes:
        held = nodes.results(node).values() if node.op == "call_function" else ()
        picks = nodes.name(node) in nodes.GATHERS or nodes.name(node).startswith("new_")
        if held and not picks and not batched.isdisjoint(node.all_input_nodes) and batched.isdisjoint(held):
            return node
    return None


def generalize(graph: fx.Graph, batch: Batch) -> None:
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for course in batch.courses:
        with graph.inserting_before(first):
            size = _Sizes(graph, course, batch)
            for node, axis in course.axes:
                if nodes.name(node) == "unflatten":
                    _as_reshape(node)
                if covers_axis(node) and axis == nodes.arguments(node)["dim"] % len(nodes.shape(node)):
                    nodes.set_argument(node, "end", 2**63 - 1)
                elif argument := size_argument(node):
                    printed = nodes.arguments(node)[argument]
                    if argument == "end":
                        nodes.set_argument(node, argument, size(printed))
                    elif printed[axis] != -1:
                        nodes.set_argument(
                            node, argument, [size(old) if at == axis else old for at, old in enumerate(printed)]
                        )
        first = next(node for node in graph.nodes if node.op != "placeholder")


class _Sizes:
    """Makes the nodes that compute multiples of the length of one course."""

    def __init__(self, graph: fx.Graph, course: Course, batch: Batch) -> None:
        self.graph, self.course, self.batch = graph, course, batch
        self.made: dict[int, fx.Node] = {}

    def __call__(self, printed: int) -> fx.Node:
        unit = self.course.size
        if unit not in self.made:
            self.made[unit] = self._length()
        if printed not in self.made:
            self.made[printed] = self.graph.call_function(operator.mul, (self.made[unit], printed // unit))
        return self.made[printed]

    def _length(self) -> fx.Node:
        sources = self.course.arguments or [axis for course in self.batch.fences for axis in course.arguments]
        source = min(sources, key=lambda axis: extent([axis]))
        length = self.graph.call_function(aten.sym_size.int, source)
        if not self.course.arguments:
            return self.graph.call_function(operator.sub, (length, 1))
        multiple = extent([source]) // self.course.size
        return length if multiple == 1 else self.graph.call_function(operator.floordiv, (length, multiple))


def _as_reshape(node: fx.Node) -> None:
    node.target, node.args = aten.reshape.default, (node.args[0], list(nodes.shape(node)))


def resize(graph: fx.Graph, batch: Batch, rows: int) -> None:
    """Works out every shape again for a generalized graph, and checks that just the followed axes changed."""
    sizes: dict[Axis, int] = {}
    for courses, length in (
        (batch.rows, lambda _: rows),
        (batch.ids, lambda printed: max(round(printed * rows / batch.size), 1)),
        (batch.fences, lambda _: rows + 1),
    ):
        for course in courses:
            sizes.update({axis: extent([axis]) // course.size * length(course.size) for axis in course.axes})
    changed = {node for node, _ in sizes}
    stale: set[fx.Node] = set()
    for node in graph.nodes:
        expected = tuple(sizes.get((node, axis), size) for axis, size in enumerate(nodes.shape(node)))
        if math.prod(expected) >= 2**58:
            raise NoBatchAxis(f"`{node.name}` can't be addressed at a batch of {rows}. Pass a smaller --batch.")
        if node.op == "placeholder" and node in changed:
            node.meta["val"] = blank(expected, node.meta["val"].dtype)
        elif node.op == "call_function" and not stale.isdisjoint(node.all_input_nodes):
            _recompute(node, expected, rows)
        else:
            continue
        stale.add(node)


def _recompute(node: Any, expected: tuple[int, ...], rows: int) -> None:
    def example(x: Any) -> Any:
        value = x.meta["val"] if isinstance(x, fx.Node) else x
        return blank_like(value) if isinstance(value, torch.Tensor) else value

    args, kwargs = map_leaves(example, (tuple(node.args), dict(node.kwargs)))
    where = f"{nodes.name(node)} on line {node.meta.get('line')}"
    try:
        node.meta["val"] = node.target(*args, **kwargs)
    except Exception as error:  # PyTorch rejects bad operands with errors of every kind.
        raise NoBatchAxis(f"{where} fails at a batch of {rows}: {str(error).partition(chr(10))[0]}") from None
    is_working_space = node.target is operator.getitem and nodes.name(node.args[0]) in nodes.BAGS and node.args[1]
    if nodes.shape(node) != expected and not is_working_space:
        raise NoBatchAxis(f"{where} doesn't scale with the batch.")
