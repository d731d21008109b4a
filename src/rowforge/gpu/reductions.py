"""Respells norms, softmax and thin products in the one reduction that a kernel has: along the last axis, kept."""

import math

import torch
from torch import fx

from rowforge.core.axes import reduced_axes
from rowforge.core.graph import arguments, family, is_returned, is_static, sizes, value
from rowforge.gpu.formulas import FLOATS, FOLDS, WIDEST
from rowforge.rewrites.rule import Site
from rowforge.rewrites.shapes import cast, shape_of

aten = torch.ops.aten

_SOFTMAXES = (aten._softmax, aten._safe_softmax, aten._log_softmax)


def _has_short_rows(x: fx.Node) -> bool:
    shape = sizes(x)
    return value(x).dtype in FLOATS and len(shape) > 1 and is_static(shape[1:]) and 0 < shape[-1] <= WIDEST


def _mean(site: Site, x: fx.Node) -> fx.Node:
    return site.call(aten.mean.dim, x, [-1], True)


def _mean_square(site: Site, x: fx.Node) -> fx.Node:
    return _mean(site, site.call(aten.mul.Tensor, x, x))


def _centred(site: Site, x: fx.Node) -> fx.Node:
    """The mean is taken of distances from the first value, so that equal values give exactly zero, as in ATen."""
    distances = site.call(aten.sub.Tensor, x, site.call(aten.slice.Tensor, x, -1, 0, 1))
    return site.call(aten.sub.Tensor, distances, _mean(site, distances))


def norm_as_arithmetic(site: Site) -> fx.Node | None:
    kind, given = family(site.producer), arguments(site.producer)
    if kind not in (aten._fused_rms_norm, aten.layer_norm) or site.index:
        return None
    if len(given["normalized_shape"]) != 1 or not _has_short_rows(given["input"]):
        return None
    x = cast(given["input"], torch.float32)
    x = _centred(site, x) if kind is aten.layer_norm else x
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    scale = site.call(aten.rsqrt.default, site.call(aten.add.Tensor, _mean_square(site, x), eps))
    x = site.call(aten.mul.Tensor, x, scale)
    x = site.call(aten.mul.Tensor, x, given["weight"]) if given["weight"] else x
    x = site.call(aten.add.Tensor, x, given["bias"]) if given.get("bias") else x
    return cast(x, value(site.node).dtype)


def variance_as_arithmetic(site: Site) -> fx.Node | None:
    if site.producer.target not in (aten.var_mean.correction, aten.var.correction):
        return None
    x, dims, correction, keep = arguments(site.producer).values()
    if not _has_short_rows(x) or reduced_axes(x, dims) != [value(x).ndim - 1] or correction != 0 or not keep:
        return None
    x = cast(x, torch.float32)
    result = _mean(site, x) if site.index else _mean_square(site, _centred(site, x))
    return cast(result, value(site.node).dtype)


def softmax_as_arithmetic(site: Site) -> fx.Node | None:
    if (kind := family(site.node)) not in _SOFTMAXES:
        return None
    x, axis, _ = arguments(site.node).values()
    if not _has_short_rows(x) or math.prod(sizes(x)[axis:]) != sizes(x)[axis] or not axis % value(x).ndim:
        return None
    if value(site.node).dtype not in FLOATS or not 0 < sizes(x)[axis] <= WIDEST:
        return None
    shape = shape_of(site, x)
    x = cast(site.call(aten.reshape.default, x, shape[: axis % len(shape) + 1]), torch.float32)
    peak = site.call(aten.amax.default, x, [-1], True)
    if kind is aten._safe_softmax:  # A row that is all masked gives zeros. Any other adds up to 1 or more.
        peak = site.call(aten.clamp_min.default, peak, torch.finfo(torch.float32).min)
    powers = site.call(aten.exp.default, below := site.call(aten.sub.Tensor, x, peak))
    total = site.call(aten.sum.dim_IntList, powers, [-1], True)
    total = site.call(aten.clamp_min.default, total, 1) if kind is aten._safe_softmax else total
    if kind is aten._log_softmax:
        result = site.call(aten.sub.Tensor, below, site.call(aten.log.default, total))
    else:
        result = site.call(aten.mul.Tensor, powers, site.call(aten.reciprocal.default, total))
    return site.call(aten.reshape.default, cast(result, value(site.node).dtype), shape)


def thin_product_as_sum(site: Site) -> fx.Node | None:
    """With a vector on either side the tensor cores have nothing to do, and as arithmetic it fuses."""
    kind, bias = family(site.node), None
    if kind not in (aten.linear, aten.bmm) or site.node in site.fixed:
        return None
    left, right, *rest = arguments(site.node).values()
    if not _has_short_rows(left) or value(left).dtype is not value(site.node).dtype or not is_static(sizes(right)[1:]):
        return None
    if kind is aten.linear:
        if value(right).ndim != 2 or not is_static(sizes(right)) or min(sizes(right)) != 1:
            return None
        (bias,), left = rest, site.call(aten.unsqueeze.default, left, -2)
    elif min(*sizes(left)[1:], sizes(right)[2]) == 1:
        left = site.call(aten.unsqueeze.default, left, 2)
        right = site.call(aten.unsqueeze.default, site.call(aten.permute.default, right, [0, 2, 1]), 1)
    else:
        return None
    terms = site.call(aten.mul.Tensor, cast(left, torch.float32), cast(right, torch.float32))
    total = site.call(aten.sum.dim_IntList, terms, [-1])
    return cast(site.call(aten.add.Tensor, total, bias) if bias else total, value(site.node).dtype)


def reduce_last_axis(site: Site) -> fx.Node | None:
    """Views cost a kernel nothing, so the axes that are reduced are moved to the end and made one."""
    if site.node.target not in FOLDS or site.node in site.fixed:
        return None
    x, dims, keep, *_ = arguments(site.node).values()
    if not _has_short_rows(x) or 0 in (axes := reduced_axes(x, dims)) or (keep and axes == [value(x).ndim - 1]):
        return None
    if not 0 < (width := math.prod(sizes(x)[axis] for axis in axes)) <= WIDEST:
        return None
    shape, others = shape_of(site, x), [axis for axis in range(value(x).ndim) if axis not in axes]
    result = [shape[0], *sizes(site.node)[1:]]
    if width == 1 and not is_returned(site.node):
        return site.call(aten.reshape.default, cast(x, value(site.node).dtype), result)
    rows = site.call(aten.permute.default, x, [*others, *axes])
    rows = site.call(aten.reshape.default, rows, [*(shape[axis] for axis in others), width])
    options = {name: given for name, given in site.node.kwargs.items() if name == "dtype"}
    folded = site.call(site.node.target, rows, [-1], True, **options)
    return site.call(aten.reshape.default, folded, result)
