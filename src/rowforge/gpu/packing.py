"""Rearranges the weights of linear layers, once, so that each call has less to do."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.core.layouts import is_pinned
from rowforge.gpu.rewrites import only_rounds
from rowforge.rewrites.rule import Site, replace
from rowforge.rewrites.shapes import cast, shape_of

aten = torch.ops.aten

_ALIGNED = 16  # Values, which is a whole vector for the narrowest type.
_WORTH_CUTTING = 0.9


def _layer(site: Site) -> tuple[Any, Any, Any] | None:
    """The input, weight and bias, where only the input varies."""
    if family(site.node) is not aten.linear:
        return None
    x, weight, bias = arguments(site.node).values()
    fixed = value(weight).ndim == 2 and all(each in site.fixed for each in (weight, bias) if each)
    return (x, weight, bias) if fixed and x not in site.fixed else None


def _beneath_casts(x: Any) -> fx.Node | None:
    """What `x` is a cast or a reshape of, with the same last axis, if nothing else uses any of them."""
    while len(x.users) == 1:
        if not only_rounds(x) and (family(x) is not aten.reshape or sizes(x.args[0])[-1:] != sizes(x)[-1:]):
            return x
        x = x.args[0]
    return None


def _in_place_of(site: Site, x: fx.Node, source: fx.Node) -> fx.Node:
    return site.call(aten.reshape.default, cast(source, value(x).dtype), shape_of(site, x))


def gain_into_weight(site: Site) -> fx.Node | None:
    """linear(x * g, W) == linear(x, W * g). A wide row's gains are more to read than the row itself."""
    if not (layer := _layer(site)) or value(site.node).dtype is not torch.bfloat16:  # Float16 lacks range.
        return None
    x, weight, bias = layer
    product = _beneath_casts(x)
    if not product or product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return None
    rest, gain = sorted(product.all_input_nodes, key=site.fixed.__contains__)
    if gain not in site.fixed or sizes(gain) != sizes(x)[-1:] or sizes(rest) != sizes(product):
        return None
    unrounded = cast(weight.args[0] if only_rounds(weight) else weight, torch.float32)
    weight = cast(site.call(aten.mul.Tensor, unrounded, gain), torch.bfloat16)
    return site.call(aten.linear.default, _in_place_of(site, x, rest), weight, bias)


def aligned_parts_first(site: Site) -> fx.Node | None:
    """One odd part early in a concatenation would leave all those after it to be stored value by value."""
    if not (layer := _layer(site)) or not (joined := _beneath_casts(layer[0])) or family(joined) is not aten.cat:
        return None
    (x, weight, bias), (parts, axis) = layer, arguments(joined).values()
    widths = [sizes(part)[-1] for part in parts]
    order = sorted(range(len(parts)), key=lambda at: widths[at] % _ALIGNED != 0)
    if order == sorted(order) or axis not in (-1, value(joined).ndim - 1):
        return None
    edges = [0, *accumulate(widths)]
    weight = site.call(
        aten.cat.default, [site.call(aten.slice.Tensor, weight, 1, *edges[at : at + 2]) for at in order], 1
    )
    joined = site.call(aten.cat.default, [parts[at] for at in order], -1)
    return site.call(aten.linear.default, _in_place_of(site, x, joined), weight, bias)


def drop_unused_outputs(site: Site) -> None:
    """Where only slices of a layer's result are used, each is computed from the same slice of the weight."""
    if not (layer := _layer(site)) or value(site.node).ndim != 2:
        return
    (x, weight, bias), chains = layer, [_views_from(user) for user in site.node.users]
    if not all(chains) or sum(math.prod(sizes(c[-1])[1:]) for c in chains) > _WORTH_CUTTING * sizes(weight)[0]:
        return

    def viewed(matrix: fx.Node, chain: list[fx.Node]) -> fx.Node:
        for view in chain:
            details = view.args[1:] if family(view) is aten.slice else ([sizes(matrix)[0], *sizes(view)[1:]],)
            matrix = site.call(view.target, matrix, *details)  # type: ignore[arg-type]
        return site.call(aten.reshape.default, matrix, [sizes(matrix)[0], -1])

    for chain in chains:
        columns = viewed(site.call(aten.permute.default, weight, [1, 0]), chain)
        cut = site.call(aten.contiguous.default, site.call(aten.permute.default, columns, [1, 0]))
        added = bias and site.call(aten.select.int, viewed(site.call(aten.reshape.default, bias, [1, -1]), chain), 0, 0)
        result = site.call(aten.linear.default, x, cut, added)
        replace(chain[-1], site.call(aten.reshape.default, result, [shape_of(site, x)[0], *sizes(chain[-1])[1:]]))


def _views_from(node: fx.Node) -> list[fx.Node]:
    """Slices and reshapes that leave the first axis alone, each the only user of the last."""
    if family(node) not in (aten.slice, aten.reshape) or is_pinned(node) or 0 in sizes(node):
        return []
    if sizes(node)[:1] != sizes(node.all_input_nodes[0])[:1] or not is_static(sizes(node)[1:]):
        return []
    if family(node) is aten.slice and (len(node.all_input_nodes) > 1 or not arguments(node)["dim"] % value(node).ndim):
        return []
    return [node, *(_views_from(next(iter(node.users))) if len(node.users) == 1 else ())]
