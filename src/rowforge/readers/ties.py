"""Which axes of an operator's operands and results must grow together. Most need no rule, and are probed."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from rowforge.readers import nodes
from rowforge.readers.probe import Probed, probe
from rowforge.readers.values import signature
from rowforge.torch_compat import OpOverload

Axis = tuple[fx.Node, int]
_RESHAPES = ("reshape", "flatten", "unflatten", "view_copy")
_CUTS = {"slice", "select", "narrow", "unfold", "slice_scatter", "select_scatter"}
_CUTS |= {"split", "split_with_sizes", "tensor_split", "chunk", "unbind"}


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
        self._probed: dict[Any, Probed] = {}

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
            self._probed[key] = probe(node, operands)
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
