"""Brings matrix products to the shapes at which the tensor cores run at speed."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, derived_from, family, is_static, sizes, value, weights
from rowforge.gpu import ops
from rowforge.gpu.formulas import HALVES, VIEWS, fusible
from rowforge.gpu.rewrites import hoist, is_cast
from rowforge.rewrites.rule import Site, is_simple, replace
from rowforge.rewrites.shapes import cast, padded, shape_of

aten = torch.ops.aten

_ALIGNED = 8  # Values in 16 bytes. Otherwise cuBLAS falls back to kernels of an older generation.
_LINE = 64  # Values in a cache line.
_DEEPEST_SEARCH = 128
_LARGEST_GRAM = 64, 256  # Of V X, which a program keeps in registers.


def _transposed(x: Any) -> fx.Node | None:
    """What `x` is the batched transpose of."""
    swaps = family(x) is aten.permute and [axis % 3 for axis in x.args[1]] == [0, 2, 1] and value(x).ndim == 3
    return x.args[0] if swaps else None


def linear_over_middle_axis_as_mix(site: Site) -> fx.Node | None:
    """As a linear layer it would need its input transposed in memory first."""
    if family(site.node) is not aten.linear:
        return None
    x, weight, bias = arguments(site.node).values()
    if not (source := _transposed(x)) or value(weight).ndim != 2 or not is_static(sizes(weight)):
        return None
    result = site.call(aten.permute.default, site.call(ops.mix, weight, source), [0, 2, 1])
    return site.call(aten.add.Tensor, result, bias) if bias else result


def linear_on_a_matrix(site: Site) -> fx.Node | None:
    """Only then does cuBLAS add the bias itself, whatever the input's strides."""
    if family(site.node) is not aten.linear:
        return None
    x, weight, bias = arguments(site.node).values()
    if value(x).ndim <= 2 or value(weight).ndim != 2 or not is_simple(sizes(x)) or not is_static(sizes(weight)):
        return None
    flat = site.reshape(x, (math.prod(sizes(x)[:-1]), sizes(x)[-1]))
    shape = [*shape_of(site, x)[:-1], sizes(weight)[0]]
    return site.call(aten.reshape.default, site.call(aten.linear.default, flat, weight, bias), shape)


def chain_as_gram(site: Site) -> fx.Node | None:
    if site.node.target is not aten.bmm.default or value(site.node).dtype not in HALVES:
        return None
    inner, right = arguments(site.node).values()
    if inner.target is not aten.bmm.default or len(inner.users) > 1 or _transposed(right) is not inner.args[1]:
        return None
    v, x = inner.args
    shape = sizes(inner)[1:]
    if not is_static([*shape, sizes(x)[1]]) or any(map(int.__gt__, shape, _LARGEST_GRAM)):
        return None
    return site.call(ops.gram, v, _cast_at_sources(site, x.args[0], value(x).dtype) if is_cast(x) else x)


def _cast_at_sources(site: Site, x: Any, dtype: torch.dtype) -> fx.Node:
    """Narrow copies of the sources usually exist already, and are half as much to read."""
    if x.target is aten.cat.default:
        return site.call(x.target, [_cast_at_sources(site, part, dtype) for part in x.args[0]], *x.args[1:])
    if x.target is ops.take:
        return site.call(x.target, _cast_at_sources(site, x.args[0], dtype), *x.args[1:])
    return cast(x, dtype)


def merge_products(graph: fx.Graph) -> None:
    """Products of one input with several weights become one product, which reads the input once."""
    constant = derived_from(graph, weights(graph))
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    stretch, previous = 0, None
    for node in graph.nodes:
        if node.target is ops.mix and node.args[0] in constant:
            groups[node.args[1], None].append(node)
        elif family(node) is aten.linear and node not in constant:
            # Only neighbours: these aren't bound by reading their input, and an early result holds its memory.
            x, weight, bias = arguments(node).values()
            stretch, previous = stretch + (x is not previous), x
            if value(weight).ndim == 2 and all(each in constant for each in (weight, bias) if each):
                groups[x, stretch, bias is None].append(node)
    for group in groups.values():
        if len(group) > 1:
            _merge(group)


def _merge(group: list[fx.Node]) -> None:
    first = group[0]
    graph, site = first.graph, Site.at(first)
    for node in group:
        for operand in node.args[:1] if first.target is ops.mix else node.args[1:]:
            hoist(operand, first)
    with graph.inserting_before(first):
        if first.target is ops.mix:
            axis, weight = 1, site.call(aten.cat.default, [node.args[0] for node in group])
            merged = site.call(ops.mix, weight, first.args[1])
        else:
            axis, (_, *columns) = -1, zip(*(arguments(node).values() for node in group), strict=True)
            joined = [site.call(aten.cat.default, list(column)) if column[0] else None for column in columns]
            merged = site.call(aten.linear.default, first.args[0], *joined)
        ends = [sum(sizes(node)[axis] for node in group[:count]) for count in range(len(group) + 1)]
        parts = [site.call(aten.slice.Tensor, merged, axis, *ends[at : at + 2]) for at in range(len(group))]
    for node, part in zip(group, parts, strict=True):
        replace(node, part)


def align_mix(site: Site) -> fx.Node | None:
    """Its other users read the input from the padded copy, so that only one is stored."""
    if site.node.target is not ops.mix or value(site.node).dtype not in HALVES:
        return None
    weight, x = arguments(site.node).values()
    depth = sizes(weight)[1]
    if not depth % _ALIGNED:
        return None
    spare = -depth % (2 * _ALIGNED)  # Rows of the weight then start on a 32-byte sector.
    users = [user for user in x.users if user is not site.node and user.target is not ops.mix and user.op != "output"]
    with x.graph.inserting_before(min(x.users)):
        deeper = padded(site, x, 1, 0, spare)
        again = site.call(aten.slice.Tensor, deeper, 1, 0, depth)
    for user in users:
        user.replace_input_with(x, again)
    return site.call(ops.mix, padded(site, weight, 1, 0, spare), deeper)


def align_linear(site: Site, multiple: int = _ALIGNED) -> fx.Node | None:
    """The kernel that produces the input writes its padding, and the weight's is added once."""
    if family(site.node) is not aten.linear or value(site.node).dtype not in HALVES:
        return None
    x, weight, bias = arguments(site.node).values()
    if value(weight).ndim != 2 or not is_static(sizes(weight)) or min(sizes(weight)) < 2:
        return None
    producer = x
    while family(producer) is aten.reshape:
        producer = producer.args[0]
    width, depth = sizes(weight)
    free = family(producer) not in VIEWS and fusible(producer, value(x).device) and len(producer.users) == 1
    deeper, wider = -depth % (_LINE if free and depth > 8 * _LINE else multiple), -width % multiple
    if not deeper and not wider:
        return None
    weight = padded(site, padded(site, weight, 1, 0, deeper), 0, 0, wider)
    bias = bias and padded(site, bias, 0, 0, wider)
    result = site.call(aten.linear.default, padded(site, x, -1, 0, deeper), weight, bias)
    return site.call(aten.slice.Tensor, result, -1, 0, width) if wider else result


def activation_as_epilogue(site: Site) -> fx.Node | None:
    """cuBLAS's GELU is the tanh form, within 5e-4 of the other: less than rounding its argument to bfloat16 costs."""
    if (kind := family(site.node)) not in (aten.relu, aten.gelu):
        return None
    shaped = site.node.all_input_nodes[0]
    product = shaped.all_input_nodes[0] if family(shaped) is aten.reshape else shaped
    if family(product) is not aten.linear or len(product.users) > 1 or len(shaped.users) > 1:
        return None
    x, weight, bias = arguments(product).values()
    if not bias or (value(x).ndim, value(weight).ndim, value(bias).ndim) != (2, 2, 1):
        return None
    if kind is aten.gelu and value(x).dtype is not torch.bfloat16:
        return None
    matrix = site.call(aten.permute.default, weight, [1, 0])
    result = site.call(aten._addmm_activation.default, bias, x, matrix, use_gelu=kind is aten.gelu)
    return result if shaped is product else site.call(aten.reshape.default, result, shaped.args[1])


def extreme_of_linear_as_nearest(site: Site) -> fx.Node | None:
    """Finds the nearest code without storing the distance to every one."""
    if family(site.node) not in (aten.argmin, aten.argmax):
        return None
    scores, axis, keep = arguments(site.node).values()
    product = scores.args[0] if family(scores) is aten.reshape and len(scores.users) == 1 else scores
    if family(product) is not aten.linear or len(product.users) > 1 or sizes(product)[-1] != sizes(scores)[-1]:
        return None
    x, weight, bias = arguments(product).values()
    if keep or axis not in (-1, value(scores).ndim - 1) or value(x).dtype is not torch.float32:
        return None
    if (
        (value(x).ndim, value(weight).ndim) != (2, 2)
        or not is_static(sizes(weight))
        or sizes(weight)[1] > _DEEPEST_SEARCH
    ):
        return None
    bias = bias or site.call(aten.full.default, sizes(weight)[:1], 0, dtype=torch.float32, device=value(x).device)
    found = site.call(ops.nearest, x, weight, bias, family(site.node) is aten.argmax)
    return found if product is scores else site.call(aten.reshape.default, found, scores.args[1][:-1])
