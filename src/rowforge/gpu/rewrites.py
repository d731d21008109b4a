"""Respells a graph in the operators that the GPU's kernels take: one kind of cast, and every gather as `take`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import (
    Size,
    arguments,
    call,
    family,
    inputs,
    is_pointwise,
    is_returned,
    is_static,
    is_tensor,
    label,
    prune,
    quotient,
    size,
    sizes,
    value,
    weights,
)
from rowforge.core.ops import checked
from rowforge.gpu import ops
from rowforge.gpu.formulas import FLOATS, IDS
from rowforge.rewrites.pieces import join_parts
from rowforge.rewrites.rule import Fixed, Site, replace
from rowforge.rewrites.shapes import cast, padded_all_round, shape_of

aten = torch.ops.aten

Rule = Callable[[Site], fx.Node | None]
_MANY_COLUMNS = 4
_MOST_FOR_A_COLUMN = 64  # Values that may be cast in vain.


def apply(graph: fx.Graph, *rules: Rule) -> None:
    """Tries each rule on every node once."""
    fixed = Fixed(graph, weights(graph))
    for rule in rules:
        for node in list(graph.nodes):
            if node.op == "call_function" and node.users and is_tensor(node):
                with graph.inserting_before(node):
                    replacement = rule(Site.at(node, fixed))
                if replacement is not None:
                    replace(node, replacement)
        _measure_inputs(graph)
        prune(graph)


def origin(given: Sequence[fx.Node], extent: Size) -> tuple[fx.Node, int, int] | None:
    """The input and axis of which `extent` is a multiple, and that multiple."""
    axes = ((x, axis, each) for x in given if is_tensor(x) for axis, each in enumerate(sizes(x)))
    found = ((x, axis, quotient(extent, each)) for x, axis, each in axes if not isinstance(each, int))
    return next(((x, axis, times) for x, axis, times in found if times), None)


def _measure_inputs(graph: fx.Graph) -> None:
    """A value that is measured has one more user, and would be stored for its sake."""
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if node.all_input_nodes[0].op != "placeholder" and (found := origin(inputs(graph), size(value(node)))):
            x, axis, times = found
            with graph.inserting_before(node):
                read = call(graph, aten.sym_size.int, x, axis)
                replace(node, read if times == 1 else call(graph, operator.mul, read, times))


def is_cast(node: fx.Node) -> bool:
    return family(node) is aten._to_copy and value(node).device == value(node.all_input_nodes[0]).device


def only_rounds(node: fx.Node) -> bool:
    """A cast to an integer, or to FP8, is a step of the model."""
    return is_cast(node) and value(node).dtype in FLOATS


def pad_as_cat(site: Site) -> fx.Node | None:
    if family(site.node) is not aten.constant_pad_nd:
        return None
    x, pads, fill = arguments(site.node).values()
    return padded_all_round(site, x, pads, fill) if value(x).dtype in FLOATS else None


def gather_as_take(site: Site) -> fx.Node | None:
    kind, given = family(site.node), arguments(site.node)
    if kind is aten.embedding:
        x, axis, ids = given["weight"], 0, [given["indices"]]
    elif kind is aten.index_select and value(given["index"]).ndim == 1 and value(given["self"]).ndim:
        x, axis, ids = given["self"], given["dim"] % value(given["self"]).ndim, [given["index"]]
    elif site.node.target is aten.index.Tensor:
        axes = [axis for axis, index in enumerate(given["indices"]) if index]
        x, axis, ids = given["self"], axes[0], given["indices"][axes[0] : axes[-1] + 1]
    else:
        return None
    if not all(each and value(each).dtype in IDS and value(each).device == value(x).device for each in ids):
        return None
    pairs = zip(ids, shape_of(site, x)[axis:], strict=False)
    ids = [site.call(checked, each, limit, kind is aten.index, label(each)) for each, limit in pairs]
    return site.call(ops.take, x, axis, ids)


def trust_nearest(site: Site) -> fx.Node | None:
    """Its result can't be out of range, and without a late check a call needn't wait for the GPU."""
    if site.node.target is not checked:
        return None
    ids, limit, *_ = arguments(site.node).values()
    source = ids.args[0] if family(ids) is aten.reshape else ids
    within = source.target is ops.nearest and isinstance(limit, int) and sizes(source.args[1])[0] <= limit
    return ids if within else None


def plain_cast(site: Site) -> fx.Node | None:
    """Casts that differ only in how they are spelled would each be stored."""
    if not is_cast(site.node) or site.node.kwargs.keys() == {"dtype"} or value(site.node).layout != torch.strided:
        return None
    x = site.node.all_input_nodes[0]
    return cast(x, value(site.node).dtype) if value(x).dtype is not value(site.node).dtype else None


def cast_before_viewing(site: Site) -> fx.Node | None:
    """Autocast narrows X and Xᵀ apart, and a weight after it is repeated for every row."""
    if not is_cast(site.node) or family(x := site.node.all_input_nodes[0]) not in (aten.permute, aten.expand):
        return None
    return site.call(family(x).default, cast(x.all_input_nodes[0], value(site.node).dtype), *x.args[1:])


def join_neighbouring_slices(site: Site) -> fx.Node | None:
    if site.node.target is not aten.cat.default:
        return None
    joined = join_parts(site, *arguments(site.node).values())
    only = joined.all_input_nodes[0] if joined and family(joined) is aten.cat and len(joined.args[0]) == 1 else None
    # Merged lookups may be returned as they are, if no part of them is used elsewhere.
    alone = only and only.target in ops.MERGED and all(x is joined or [*x.users] == [site.node] for x in only.users)
    return only if alone else joined


def cast_before_cutting(site: Site) -> fx.Node | None:
    """Ids that come as columns of a float matrix are cast by one launch, and not by one each."""
    if not is_cast(site.node) or value(site.node).dtype not in IDS:
        return None
    if family(column := site.node.all_input_nodes[0]) not in (aten.select, aten.slice) or is_returned(site.node):
        return None
    matrix = column.all_input_nodes[0]
    if matrix.op != "placeholder" or len(matrix.users) < _MANY_COLUMNS or not is_static(row := sizes(matrix)[1:]):
        return None
    if math.prod(row) > _MOST_FOR_A_COLUMN * len(matrix.users):
        return None
    whole: Any = cast(matrix, value(site.node).dtype)
    return site.call(column.target, whole, *column.args[1:], **column.kwargs)  # type: ignore[arg-type]


def number_on_device(site: Site) -> None:
    """Such as `torch.sqrt(torch.tensor(width))`. One tensor on the CPU would rule out a CUDA graph."""
    device = value(site.node).device
    for x in site.node.all_input_nodes if is_pointwise(site.node) and site.node not in site.fixed else ():
        if x in site.fixed and is_tensor(x) and not sizes(x) and value(x).device != device:
            site.node.replace_input_with(x, site.call(aten._to_copy.default, x, device=device))


def hoist(node: Any, before: fx.Node) -> None:
    """With all that it needs."""
    if isinstance(node, fx.Node) and before < node:
        for operand in node.all_input_nodes:
            hoist(operand, before)
        before.prepend(node)
