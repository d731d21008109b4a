"""Lossy: large linear layers in FP8. Each row has its own scale, so there is no calibration and rows stay apart."""

from typing import Any

import torch
from torch import fx

from rowforge.core.axes import reduced_axes
from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.rewrites import only_rounds
from rowforge.rewrites.rule import Site
from rowforge.rewrites.shapes import shape_of

aten = torch.ops.aten

ALIGNED = 16
_SMALLEST = 512  # Depth and width. Below it, quantizing costs about what it saves.
_NO_LARGER = (aten.reshape, aten.silu, aten.relu, aten.gelu)  # Than their argument, in magnitude.


def linear_in_fp8(site: Site) -> fx.Node | None:
    if family(site.node) is not aten.linear or value(site.node).dtype is not torch.bfloat16:
        return None
    x, weight, bias = arguments(site.node).values()
    shape = sizes(weight)
    if (value(x).ndim, len(shape)) != (2, 2) or not is_static(shape) or min(shape) < _SMALLEST:
        return None
    if any(extent % ALIGNED for extent in shape):
        return None

    def narrow(matrix: Any) -> tuple[fx.Node, fx.Node]:
        # In the shape in which it is computed, so that one kernel can store both it and a residual.
        flattens = family(matrix) is aten.reshape and sizes(matrix.args[0])[-1:] == shape[1:]
        source = matrix.args[0] if flattens else matrix
        bound = _bound(site, source)
        scale = site.call(ops.bound_scale, source, bound) if bound else site.call(ops.row_scale, source)
        values, rows = site.call(ops.quantized, source, scale), shape_of(site, matrix)[0]
        flat = site.call(aten.reshape.default, values, [rows, shape[1]])
        return flat, site.call(aten.reshape.default, scale, [rows, 1])

    weight = site.call(aten.contiguous.default, weight)
    return site.call(ops.scaled_linear, *narrow(x), *narrow(weight), bias, torch.bfloat16)


def _bound(site: Site, x: Any) -> fx.Node | None:
    """A limit on the magnitudes in `x` that the weights decide, if a norm has given each row its scale already.

    A norm of n values gives none above sqrt(n), and typical ones near 1. FP8 spans far more than that.
    """
    if only_rounds(x) or family(x) in _NO_LARGER:
        return _bound(site, x.args[0])
    if family(x) is aten.cat:
        parts = [part for part in x.args[0] if family(part) is not aten.full or part.args[1] != 0]
        return _bound(site, parts[0]) if len(parts) == 1 else None
    if x.target not in (aten.mul.Tensor, aten.add.Tensor) or len(x.all_input_nodes) != 2 or x.kwargs:
        return None
    if x.target is aten.mul.Tensor and _normalizes(*x.args):
        return site.call(aten.full.default, [1], sizes(x)[-1] ** 0.5, dtype=torch.float32, device=value(x).device)
    varying, weight = sorted(x.all_input_nodes, key=site.fixed.__contains__)
    if weight in site.fixed and (bound := _bound(site, varying)):
        return site.call(x.target, bound, site.call(aten.amax.default, site.call(aten.abs.default, weight)))
    return None


def _normalizes(x: Any, factor: Any) -> bool:
    """Whether `factor` is `rsqrt(mean(x * x) + eps)` over the last axis."""
    if family(factor) is not aten.rsqrt or family(total := factor.args[0]) is not aten.add or total.kwargs:
        return False
    mean, eps = total.args
    if getattr(mean, "target", None) is not aten.mean.dim or not isinstance(eps, float) or eps < 0:
        return False
    square = mean.args[0]
    squares = (square.target, square.args) in ((aten.mul.Tensor, (x, x)), (aten.pow.Tensor_Scalar, (x, 2)))
    return squares and sizes(mean) == (*sizes(x)[:-1], 1) and reduced_axes(x, mean.args[1]) == [value(x).ndim - 1]
