"""How each operator treats a value that is partly the request's. A rule returns whether it applied.

All but the sums, which reassociate, are exact.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core import ops
from rowforge.core.axes import carried_axes, reduced_axes
from rowforge.core.graph import arguments, family, sizes, value
from rowforge.rewrites.requests_parts import Split, numbered, where
from rowforge.rewrites.requests_values import Values
from rowforge.torch_compat import tree_leaves

aten = torch.ops.aten


def _mask(values: Values, x: fx.Node, axis: int) -> Tensor:
    """Which slices of `x` along `axis` belong to the request."""
    if x in values.splits:
        return values.splits[x].mask(axis)
    return torch.full(values.shape(x)[axis : axis + 1], x in values.once, device="cpu")


def _slices(values: Values, x: fx.Node, axis: int, positions: Tensor, *, shared: bool) -> fx.Node:
    """Those slices of `x`, for the requests or for the rows."""
    parts = values.parts
    if x in values.splits:
        return (parts.of_requests if shared else parts.of_rows)(values.splits[x].sliced(axis, positions))
    places = numbered(values.shape(x)).index_select(axis, positions)
    if x not in values.once or (x in values.uniform and not shared):
        return parts.elements(values.whole(x), places)
    return (
        parts.elements(values.once[x], places) if shared else parts.for_each_row(parts.elements(values.once[x], places))
    )


def _halves(values: Values, x: fx.Node, axis: int) -> tuple[Tensor, Tensor] | None:
    """The positions of the request's slices and of the others, each in the order in which they are stored."""
    if x not in values.splits or not (mask := _mask(values, x, axis)).any():
        return None
    first = values.splits[x].places.movedim(axis, 0).reshape(len(mask), -1)[:, 0]
    order = torch.where(first < 0, ~first, first).argsort(stable=True)
    return order[mask[order]], order[~mask[order]]


def _cut(values: Values, x: fx.Node, axis: int, halves: tuple[Tensor, Tensor]) -> tuple[fx.Node, fx.Node]:
    return _slices(values, x, axis, halves[0], shared=True), _slices(values, x, axis, halves[1], shared=False)


def slice_by_slice(values: Values, node: fx.Node) -> bool:
    """f(cat(a, b)) == cat(f(a), f(b)) along an axis that f carries."""
    carried, shape = carried_axes(node) or [], values.shape(node)
    axes_of = {x: list(axes) for x, axes in carried}
    if any(axes_of[x] != list(axes) for x, axes in carried):
        return False
    in_rows = [x for x in axes_of if values.analysis.cut(node, x)]

    def own_axis(x: fx.Node, axis: int) -> int | None:
        extents = values.shape(x) if x in in_rows else sizes(x)
        found = axes_of[x].index(axis) if axis in axes_of.get(x, ()) else None
        return found if found is not None and extents[found] == shape[axis] else None

    def mask_along(axis: int) -> Tensor:
        mask = torch.ones(shape[axis], dtype=torch.bool, device="cpu")
        for x in in_rows:
            mask &= x in values.once if (own := own_axis(x, axis)) is None else _mask(values, x, own)
        return mask

    masks = [mask_along(axis) for axis in range(len(shape))]
    axis = max(range(len(shape)), key=lambda axis: float(masks[axis].float().mean()))
    if not (mask := masks[axis]).any() or (family(node) is aten.expand and not axis):
        return False

    def part(shared: bool) -> fx.Node:
        positions = where(mask == shared)

        def argument(x: fx.Node) -> fx.Node:
            if x not in axes_of or (own := own_axis(x, axis)) is None:
                return values.once[x] if shared and x in in_rows else values.whole(x)
            if x in in_rows:
                return _slices(values, x, own, positions, shared=shared)
            return values.parts.pick(values.whole(x), own, positions)

        return values.again(node, argument, [-1, *shape[1:axis], len(positions), *shape[axis + 1 :]])

    if mask.all():
        values.once[node] = values.in_layout(node, part(True))
    else:
        values.splits[node] = Split.in_order(part(True), part(False), shape, axis, mask)
    return True


def move(values: Values, node: fx.Node) -> bool:
    """An operator that only chooses elements does to their places what it would do to them."""
    x, *indices = node.all_input_nodes
    if x not in values.splits or x in tree_leaves(node.args[1:]):  # It may be its own index.
        return False
    split = values.splits[x]
    if family(node) is aten.reshape:
        places = split.places.reshape(values.shape(node))
    else:
        given = {x: split.places} | {index: values.known(index) for index in indices}
        if any(each is None for each in given.values()):
            return False
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        places = node.target(*args, **kwargs)  # type: ignore[operator]
    values.set_split(node, Split(split.shared, split.own, places))
    return True


def concatenate(values: Values, node: fx.Node) -> bool:
    """The request's parts go side by side, and so do the row's."""
    given, dim = arguments(node).values()
    axis, parts, dtype = dim % value(node).ndim, values.parts, value(node).dtype
    masks = [_mask(values, x, axis) for x in given]
    if not any(mask.any() and x not in values.uniform for x, mask in zip(given, masks, strict=True)):
        return False

    def side(shared: bool) -> fx.Node:
        chosen = [(x, where(mask == shared)) for x, mask in zip(given, masks, strict=True)]
        slices = [_slices(values, x, axis, positions, shared=shared) for x, positions in chosen if len(positions)]
        return parts.cat([parts.cast(x, dtype) for x in slices], axis)

    values.splits[node] = Split.in_order(side(True), side(False), values.shape(node), axis, torch.cat(masks))
    return True


def split_linear(values: Values, node: fx.Node) -> bool:
    """linear(cat(u, x), cat(U, X)) == linear(u, U) + linear(x, X)."""
    x, weight, bias = arguments(node).values()
    axis, parts = value(x).ndim - 1, values.parts
    if value(weight).ndim != 2 or not (halves := _halves(values, x, axis)):
        return False
    matrices = [parts.pick(values.whole(weight), 1, positions) for positions in halves]
    shared, own = _cut(values, x, axis, halves)
    once = parts.call(aten.linear.default, shared, matrices[0], bias and values.whole(bias))
    each = parts.call(aten.linear.default, own, matrices[1], None)
    values.wholes[node] = parts.call(aten.add.Tensor, each, parts.for_each_row(once))
    return True


def split_reduction(values: Values, node: fx.Node) -> bool:
    """sum(cat(u, x)) == sum(u) + sum(x), and likewise for a mean and the extremes."""
    x, dims, *_ = arguments(node).values()
    axes, parts = reduced_axes(x, dims), values.parts
    axis = next((axis for axis in axes if _halves(values, x, axis)), None)
    if axis is None or not (halves := _halves(values, x, axis)):
        return False
    if family(node) in (aten.amax, aten.amin):
        join = aten.maximum.default if family(node) is aten.amax else aten.minimum.default
        once, each = (parts.call(family(node).default, half, axes) for half in _cut(values, x, axis, halves))
        result = parts.call(join, each, parts.for_each_row(once))
    else:
        # Narrow floats are summed in float32, and rounded once.
        dtype = value(node).dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        terms = (parts.cast(parts.cast(half, dtype), wide) for half in _cut(values, x, axis, halves))
        once, each = (parts.call(aten.sum.dim_IntList, half, axes) for half in terms)
        result = parts.call(aten.add.Tensor, each, parts.for_each_row(once))
        if family(node) is aten.mean:
            result = parts.call(aten.div.Tensor, result, math.prod(values.shape(x)[axis] for axis in axes))
    values.wholes[node] = parts.reshape(parts.cast(result, value(node).dtype), values.shape(node))
    return True


def split_bag(values: Values, node: fx.Node) -> bool:
    """A sum over fields that share one table."""
    table, ids, offsets, weights, mode, padding, _ = arguments(node).values()
    axis, parts = value(ids).ndim - 1, values.parts
    if offsets or weights or not (mode == "sum" or (mode == "mean" and padding is None)):
        return False
    if not (halves := _halves(values, ids, axis)):
        return False
    once, each = (
        parts.call(ops.bag, values.whole(table), half, None, None, "sum", padding, False)
        for half in _cut(values, ids, axis, halves)
    )
    total = parts.call(aten.add.Tensor, each, parts.for_each_row(once))
    values.wholes[node] = total if mode == "sum" else parts.call(aten.div.Tensor, total, sizes(ids)[axis])
    return True


def split_pairs(values: Values, node: fx.Node) -> bool:
    """Of the products of every pair of vectors, those between two of the request's are the request's."""
    left, right = arguments(node).values()
    lines, columns, parts = _halves(values, left, 1), _halves(values, right, 2), values.parts
    if not lines or not columns:
        return False
    count, _, width = shape = values.shape(node)
    (left_shared, left_own), (right_shared, right_own) = _cut(values, left, 1, lines), _cut(values, right, 2, columns)
    mirrored = family(right) is aten.permute and right.args[0] is left and [a % 3 for a in right.args[1]] == [0, 2, 1]
    order, places = torch.cat(columns), torch.empty(shape, dtype=torch.int64, device="cpu")
    if mirrored:
        order, columns = torch.cat(lines), lines
        right_shared = parts.call(aten.permute.default, left_shared, [0, 2, 1])
        both = parts.call(aten.permute.default, parts.cat([parts.for_each_row(left_shared), left_own], 1), [0, 2, 1])
    else:
        both = parts.cat([parts.for_each_row(right_shared), right_own], 2)
    blocks = [parts.call(aten.bmm.default, left_own, both)]
    places[:, lines[0][:, None], columns[0]] = numbered((count, len(lines[0]), len(columns[0])))
    places[:, lines[1][:, None], order] = ~numbered((count, len(lines[1]), width))
    if mirrored:
        places[:, lines[0][:, None], columns[1]] = places.mT[:, lines[0][:, None], columns[1]]
    else:
        blocks.append(parts.call(aten.bmm.default, parts.for_each_row(left_shared), right_own))
        after = count * len(lines[1]) * width
        places[:, lines[0][:, None], columns[1]] = ~(after + numbered((count, len(lines[0]), len(columns[1]))))
    own = parts.cat([parts.reshape(block, (1, math.prod(parts.row_shape(block)))) for block in blocks], 1)
    values.splits[node] = Split(parts.call(aten.bmm.default, left_shared, right_shared), own, places)
    return True


def with_rows_elsewhere(values: Values, node: fx.Node) -> bool:
    """As in attention, which puts positions before rows. Parts have their rows first, so that axis must be carried."""
    if family(node) in (aten.reshape, aten.permute, aten.slice, aten.select):
        return move(values, node)
    for x, axes in carried_axes(node) or ():
        if values.analysis.cut(node, x):
            if x not in values.splits or axes[0] != 0 or values.shape(x)[0] != values.shape(node)[0]:
                return False
        elif 0 in axes and sizes(x)[list(axes).index(0)] != 1:
            return False
    return family(node) is not aten.expand and slice_by_slice(values, node)


Rule = Callable[[Values, fx.Node], bool]

# In the order in which they are tried. For any other operator there is `slice_by_slice`.
RULES: dict[Any, tuple[Rule, ...]] = {
    aten.reshape: (move,),
    **dict.fromkeys((aten.slice, aten.select, aten.index, aten.gather), (slice_by_slice, move)),
    **dict.fromkeys((aten.sum, aten.mean, aten.amax, aten.amin), (slice_by_slice, split_reduction)),
    aten.cat: (concatenate, slice_by_slice),
    aten.linear: (slice_by_slice, split_linear),
    aten.bmm: (split_pairs, slice_by_slice),
    ops.bag: (slice_by_slice, split_bag),
}
