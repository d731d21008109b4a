"""Which axes of an operator's operands and results must grow together.

Most operators need no rule. Their meta kernel is asked: double some axes, and see whether it still accepts the
operands and which axes of the result double too.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch
from torch import fx

from rowforge.readers import nodes
from rowforge.readers.recorder import blank, signature
from rowforge.readers.values import aten
from rowforge.torch_compat import OpOverload

Axis = tuple[fx.Node, int]
_RESHAPES = ("reshape", "flatten", "unflatten", "view_copy")
_CUTS = (
    "slice",
    "select",
    "narrow",
    "split",
    "split_with_sizes",
    "chunk",
    "unbind",
    "tensor_split",
    "unfold",
    "slice_scatter",
    "select_scatter",
)
_MOST_PROBED = 6


@dataclass
class Ties:
    """An axis that is in none of these can't change."""

    equal: list[list[Axis]] = field(default_factory=list)
    regrouped: list[tuple[list[Axis], list[Axis]]] = field(default_factory=list)  # Runs of axes with equal products.
    stretches: bool = False  # Where tied axes differ in size, the longer has longer rows, not more of them.


def size_argument(node: fx.Node) -> str | None:
    """The argument that spells out the shape of the result, if one does."""
    given = nodes.arguments(node)
    if nodes.name(node) == "arange":
        return (
            "end"
            if given.get("start", 0) == 0 and given["end"] == nodes.shape(node)[0] * given.get("step", 1)
            else None
        )
    if "stride" in given:
        return None
    found = (name for name in ("size", "shape", "input_sizes") if isinstance(given.get(name), list | tuple))
    return next((name for name in found if len(given[name]) == len(nodes.shape(node))), None)


def covers_axis(node: fx.Node) -> bool:
    """Whether a slice takes the whole of its axis."""
    given = nodes.arguments(node)
    if nodes.name(node) not in ("slice", "slice_scatter") or given["start"] or given["step"] != 1:
        return False
    return given["end"] is None or given["end"] >= nodes.shape(given["self"])[given["dim"]]


class TieFinder:
    def __init__(self) -> None:
        self._found: dict[fx.Node, Ties] = {}
        self._probed: dict[Any, list[tuple[list[tuple[int, int]], list[tuple[Any, int]]]]] = {}

    def of(self, node: fx.Node) -> Ties:
        if node not in self._found:
            self._found[node] = self._find(node)
        return self._found[node]

    def _find(self, node: fx.Node) -> Ties:
        name, given, shape = nodes.name(node), nodes.arguments(node), nodes.shape(node)
        operands = [operand for operand in node.all_input_nodes if nodes.is_tensor(operand)]
        assert isinstance(node.target, OpOverload)
        if name in _RESHAPES:
            return Ties(regrouped=_regroup(operands[0], node))
        if name in nodes.BAGS:
            pooled = [(result, 0) for index, result in nodes.results(node).items() if index == 0]
            ids = [(given[part], 0) for part in ("indices", "per_sample_weights") if given[part] is not None]
            bags = [(given["offsets"], 0)]
            if nodes.name(given["offsets"]) == "arange":  # Bags of one size, from a matrix of ids.
                return Ties([ids + bags + pooled], stretches=True)
            return Ties([ids, bags, pooled] if given["include_last_offset"] else [ids, bags + pooled])
        if name == "cat":
            return Ties(
                [
                    [(x, axis) for x in (node, *operands) if len(nodes.shape(x)) == len(shape)]
                    for axis in range(len(shape))
                ]
            )
        if name == "stack":
            axes = [axis for axis in range(len(shape)) if axis != given["dim"] % len(shape)]
            return Ties([[(node, axis), *((x, index) for x in operands)] for index, axis in enumerate(axes)])
        if shape and (torch.Tag.pointwise in node.target.tags or name == "expand"):
            return _broadcast(node, operands)
        if size_argument(node) and (not operands or name.startswith("new_")):
            return Ties([[(x, axis)] for x in (node, *operands) for axis in range(len(nodes.shape(x)))])
        equal = self._probe(node, operands)
        if name in _CUTS and not covers_axis(node):
            cut = operands[0], given["dim" if "dim" in given else "dimension"] % len(nodes.shape(operands[0]))
            equal = [tie for tie in equal if cut not in tie]
        elif covers_axis(node):
            whole = [(x, given["dim"] % len(shape)) for x in (node, *operands)]
            equal = [tie for tie in equal if whole[1] not in tie] + [whole]
        return Ties(equal)

    def _probe(self, node: fx.Node, operands: list[fx.Node]) -> list[list[Axis]]:
        places = {operand: index for index, operand in enumerate(operands)}
        call = fx.map_arg((node.args, node.kwargs), lambda x: (places.get(x), x.meta["val"]))
        key = node.target, signature(call)
        if key not in self._probed:
            self._probed[key] = _probe(node, operands)
        held = nodes.results(node)
        return [
            [(operands[index], axis) for index, axis in grown]
            + [(held[index], axis) for index, axis in follow if index in held]
            for grown, follow in self._probed[key]
        ]


def _broadcast(node: fx.Node, operands: list[fx.Node]) -> Ties:
    shape = nodes.shape(node)
    ties: list[list[Axis]] = [[(node, axis)] for axis in range(len(shape))]
    for operand in operands:
        own = nodes.shape(operand)
        for axis, size in enumerate(own):
            if size == shape[axis - len(own)]:
                ties[axis - len(own)].append((operand, axis))
    return Ties(ties)


def _regroup(source: fx.Node, result: fx.Node) -> list[tuple[list[Axis], list[Axis]]]:
    before, after = (
        [(node, axis) for axis, size in enumerate(nodes.shape(node)) if size > 1] for node in (source, result)
    )
    runs = []
    while before and after and 0 not in nodes.shape(source):
        left, right = [before.pop(0)], [after.pop(0)]
        while (difference := extent(left) - extent(right)) != 0:
            (left if difference < 0 else right).append((before if difference < 0 else after).pop(0))
        runs.append((left, right))
    return runs


def extent(axes: list[Axis]) -> int:
    return math.prod(nodes.shape(node)[axis] for node, axis in axes)


def _probe(node: fx.Node, operands: list[fx.Node]) -> list[tuple[list[tuple[int, int]], list[tuple[Any, int]]]]:
    """For each axis, the fewest axes of the same size that must double with it, and the results' axes that then do."""
    by_size = defaultdict(list)
    for index, operand in enumerate(operands):
        for axis, size in enumerate(nodes.shape(operand)):
            if size > 1:
                by_size[size].append((index, axis))
    found = []
    for axes in by_size.values():
        by_place = [[x for x in axes if x[1] == axis] for axis in sorted({x[1] for x in axes})]
        if "backward" in nodes.name(node):  # Their meta kernels check next to nothing.
            trials = by_place
        elif len(axes) <= _MOST_PROBED:
            trials = [list(some) for count in range(1, len(axes) + 1) for some in combinations(axes, count)]
        else:
            trials = [[one] for one in axes] + by_place
        waiting = set(axes)
        for trial in trials:
            if waiting & set(trial) and (follow := _double(node, operands, trial)) is not None:
                found.append((trial, follow))
                waiting -= set(trial)
    return found


def _check_written(node: Any, args: Any, kwargs: Any) -> None:
    """The meta kernels of operators that write into part of a tensor don't check that it fits."""
    name = nodes.name(node).rstrip("_")
    if name in ("select_scatter", "slice_scatter"):
        args[1].expand_as(getattr(aten, name.removesuffix("_scatter"))(args[0], *args[2:], **kwargs))
    elif name == "index_put" and not any(ids is not None and ids.dtype == torch.bool for ids in args[1]):
        args[2].expand_as(aten.index.Tensor(args[0], args[1]))


def _double(node: fx.Node, operands: list[fx.Node], axes: list[tuple[int, int]]) -> list[tuple[Any, int]] | None:
    grown = {
        x: blank(
            [size * (1 + ((index, axis) in axes)) for axis, size in enumerate(nodes.shape(x))], x.meta["val"].dtype
        )
        for index, x in enumerate(operands)
    }
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: grown.get(x, x.meta["val"]))
    try:
        _check_written(node, args, kwargs)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:  # The kernel refuses, in whatever way it likes.
        return None
    printed, follow = node.meta["val"], []
    pairs: Any = (
        enumerate(zip(printed, result, strict=False))
        if isinstance(printed, list | tuple)
        else [(None, (printed, result))]
    )
    for index, (old, new) in pairs:
        for axis, (was, now) in enumerate(zip(getattr(old, "shape", ()), getattr(new, "shape", ()), strict=False)):
            if now == 2 * was > 0:
                follow.append((index, axis))
            elif now != was:
                return None
    return follow
