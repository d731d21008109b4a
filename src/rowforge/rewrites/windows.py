"""Convolutions and pooling within a row, as products and reductions over its windows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.core.rowwise import fits_a_row
from rowforge.rewrites.rule import Fidelity, Site, rewrite
from rowforge.rewrites.shapes import is_native_float, padded

aten = torch.ops.aten


def _windows(site: Site, x: fx.Node, first: int, spans: Sequence[Sequence[int]], fill: float = 0) -> fx.Node:
    """Adds a last axis for each of `spans`, which are (extent, stride, padding, dilation) from the axis `first` on."""
    for axis, (_, _, padding, _) in enumerate(spans, first):
        x = padded(site, x, axis, padding, padding, fill)
    for axis, (extent, stride, _, dilation) in enumerate(spans, first):
        x = site.call(aten.unfold.default, x, axis, (extent - 1) * dilation + 1, stride)
        x = site.call(aten.slice.Tensor, x, -1, 0, None, dilation)
    return x


def _spans(count: int, *options: Sequence[int]) -> list[tuple[int, ...]]:
    """One number may stand for every axis."""
    return list(zip(*(list(option) * (count // len(option)) for option in options), strict=True))


def _is_small(node: fx.Node) -> bool:
    x, weight, _, _, _, _, transposed, _, groups = arguments(node).values()
    if transposed or not value(x).is_cpu or not is_native_float(x) or not is_static(sizes(weight)):
        return False
    (batch, _, *places), (columns, channels, *kernel) = sizes(node), sizes(weight)
    unfolded = batch, groups, *places, channels, *kernel
    return (groups == 1 or (columns, channels) == (groups, 1)) and all(
        map(fits_a_row, (sizes(x), sizes(node), unfolded))
    )


def _has_only_small_images(site: Site) -> bool:
    """Among the larger convolutions of an image model, a small one had better stay with them."""
    return all(map(_is_small, site.node.graph.find_nodes(op="call_function", target=aten.convolution.default)))


@rewrite(Fidelity.REASSOCIATES, aten.convolution.default)
def convolution_as_linear(site: Site, x: fx.Node, weight: fx.Node, bias: Any, *options: Any) -> fx.Node | None:
    """With the channels last, a window along one axis is a run of memory."""
    if not _has_only_small_images(site):
        return None
    (batch, columns, *places), kernel = sizes(site.node), sizes(weight)[2:]
    count = len(kernel)
    channels_last = [0, *range(2, count + 2), 1]
    x, weight = (site.call(aten.permute.default, each, channels_last) for each in (x, weight))
    spans = _spans(count, kernel, *options[:3])
    if set(spans) != {(1, 1, 0, 1)}:
        order = [*range(count + 1), *range(count + 2, 2 * count + 2), count + 1]
        x = site.call(aten.permute.default, _windows(site, x, 1, spans), order)
    if options[-1] == 1:
        x = site.reshape(x, (batch, math.prod(places), depth := math.prod(sizes(weight)[1:])))
        result = site.call(aten.linear.default, x, site.reshape(weight, (columns, depth)), bias)
    else:  # Each channel has its own kernel.
        taps = site.call(aten.permute.default, site.reshape(weight, (columns, *kernel)), [*range(1, count + 1), 0])
        x = site.reshape(x, (batch, *places, *kernel, columns))
        result = site.call(aten.sum.dim_IntList, site.call(aten.mul.Tensor, x, taps), list(range(-count - 1, -1)))
        result = site.call(aten.add.Tensor, result, bias) if bias else result
    result = site.reshape(result, (batch, *places, columns))
    return site.call(aten.permute.default, result, [0, count + 1, *range(1, count + 1)])


@rewrite(Fidelity.REASSOCIATES, aten.max_pool2d_with_indices.default, aten.adaptive_max_pool2d.default)
@rewrite(Fidelity.REASSOCIATES, aten.avg_pool2d.default, aten._adaptive_avg_pool2d.default)
def pool_as_reduction(site: Site, x: fx.Node, *_: Any) -> fx.Node | None:
    """ATen pools along one axis by adding a second."""
    given, averages = arguments(site.producer), family(site.producer) in (aten.avg_pool2d, aten._adaptive_avg_pool2d)
    if not (averages or site.only_first_used) or not value(x).is_cpu or value(x).dtype is not torch.float32:
        return None
    if not fits_a_row(sizes(x)) or not fits_a_row(sizes(site.node)) or not _has_only_small_images(site):
        return None
    if "output_size" in given:
        kernel, rests = zip(*map(divmod, sizes(x)[-2:], sizes(site.node)[-2:]), strict=True)
        given = {"kernel_size": kernel, "stride": kernel, "padding": [0], "ceil_mode": any(rests)}
    uneven = given.get("divisor_override") or (any(given["padding"]) and not given.get("count_include_pad", True))
    if given["ceil_mode"] or uneven:
        return None
    kernel = given["kernel_size"]
    spans = _spans(2, kernel, given["stride"] or kernel, given["padding"], given.get("dilation", [1]))
    windows = _windows(site, x, value(x).ndim - 2, spans, 0 if averages else -math.inf)
    return site.call(aten.mean.dim if averages else aten.amax.default, windows, [-2, -1])
