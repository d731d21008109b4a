"""Brings matrix products to the shapes at which the tensor cores run at speed."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, derived_from, family, is_static, sizes, value, weights
from rowforge.gpu import ops
from rowforge.gpu.formulas import VIEWS, fusible
from rowforge.gpu.rewrites import cast, is_cast, padded
from rowforge.rewrites.rule import Site, replace

aten = torch.ops.aten

_HALVES = (torch.bfloat16, torch.float16)
_ALIGNED = 8  # Values in 16 bytes. Otherwise cuBLAS falls back to kernels of an older generation.
_LINE = 64  # Values in a cache line.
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


def chain_as_gram(site: Site) -> fx.Node | None:
    if site.node.target is not aten.bmm.default or value(site.node).dtype not in _HALVES:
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
    return cast(site, x, dtype)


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
    graph, site = first.graph, Site(first, first, None)
    for node in group:
        for operand in node.args[:1] if first.target is ops.mix else node.args[1:]:
            _hoist(operand, first)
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


def _hoist(constant: Any, before: fx.Node) -> None:
    if isinstance(constant, fx.Node) and before < constant:
        for operand in constant.all_input_nodes:
            _hoist(operand, before)
        before.prepend(constant)


def align_mix(site: Site) -> fx.Node | None:
    if site.node.target is not ops.mix:
        return None
    weight, x = arguments(site.node).values()
    spare = -sizes(weight)[1] % _LINE
    return site.call(ops.mix, padded(site, weight, 1, 0, spare), x) if spare else None


def align_linear(site: Site) -> fx.Node | None:
    """The kernel that produces the input writes its padding, and the weight's is added once."""
    if family(site.node) is not aten.linear or value(site.node).dtype not in _HALVES:
        return None
    x, weight, bias = arguments(site.node).values()
    if value(weight).ndim != 2 or not is_static(sizes(weight)) or min(sizes(weight)) < 2:
        return None
    producer = x
    while family(producer) is aten.reshape:
        producer = producer.args[0]
    width, depth = sizes(weight)
    free = family(producer) not in VIEWS and fusible(producer, value(x).device) and len(producer.users) == 1
    deeper, wider = -depth % (_LINE if free and depth > 8 * _LINE else _ALIGNED), -width % _ALIGNED
    if not deeper and not wider:
        return None
    weight = padded(site, padded(site, weight, 1, 0, deeper), 0, 0, wider)
    bias = bias and padded(site, bias, 0, 0, wider)
    result = site.call(aten.linear.default, padded(site, x, -1, 0, deeper), weight, bias)
    return site.call(aten.slice.Tensor, result, -1, 0, width) if wider else result


def relu_as_epilogue(site: Site) -> fx.Node | None:
    if family(site.node) is not aten.relu or family(product := site.node.all_input_nodes[0]) is not aten.linear:
        return None
    x, weight, bias = arguments(product).values()
    if len(product.users) > 1 or not bias or (value(x).ndim, value(weight).ndim, value(bias).ndim) != (2, 2, 1):
        return None
    return site.call(aten._addmm_activation.default, bias, x, site.call(aten.permute.default, weight, [1, 0]))
