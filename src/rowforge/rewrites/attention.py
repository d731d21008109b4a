"""Attention over a short history, and 1x1 convolutions, as the products that they are."""

import math
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import sizes, value
from rowforge.core.rowwise import fits_a_row
from rowforge.rewrites.rule import Fidelity, Site, rewrite
from rowforge.rewrites.shapes import cast, is_native_float

aten = torch.ops.aten


@rewrite(Fidelity.REASSOCIATES, aten._scaled_dot_product_flash_attention_for_cpu.default)
def short_attention_as_products(site: Site, q: fx.Node, k: fx.Node, v: fx.Node, *options: Any) -> fx.Node | None:
    """A query whose keys are all masked gives zeros, as in the fused kernel."""
    dropout, causal, mask, scale = options
    (batch, heads, queries, width), keys = sizes(q), sizes(k)[2]
    shape = batch, heads, queries, keys
    if not site.only_first_used or dropout or not is_native_float(q) or sizes(k)[:2] != sizes(q)[:2]:
        return None
    if not all(map(fits_a_row, (shape, sizes(q), sizes(k), sizes(v)))) or sizes(v)[:2] != sizes(q)[:2]:
        return None
    q, k, v = (site.reshape(cast(x, torch.float32), (batch * heads, *sizes(x)[2:])) for x in (q, k, v))
    scores = site.reshape(site.call(aten.bmm.default, q, site.call(aten.permute.default, k, [0, 2, 1])), shape)
    scores = site.call(aten.mul.Tensor, scores, width**-0.5 if scale is None else scale)
    scores = site.call(aten.add.Tensor, scores, mask) if mask else scores
    if causal:
        later = site.call(aten.full.default, [queries, keys], True, dtype=torch.bool, device=value(q).device)
        scores = site.call(aten.masked_fill.Scalar, scores, site.call(aten.triu.default, later, 1), -math.inf)
    weights = site.reshape(site.call(aten._safe_softmax.default, scores, -1), (batch * heads, queries, keys))
    return cast(site.reshape(site.call(aten.bmm.default, weights, v), sizes(site.node)), value(site.node).dtype)


@rewrite(Fidelity.REASSOCIATES, aten.convolution.default)
def one_by_one_as_linear(site: Site, x: fx.Node, weight: fx.Node, bias: Any, *options: Any) -> fx.Node | None:
    """Among the larger convolutions of an image model, it had better stay with them."""
    stride, padding, _, transposed, _, groups = options
    kernels = site.node.graph.find_nodes(op="call_function", target=aten.convolution.default)
    if transposed or groups != 1 or set(stride) != {1} or any(padding) or not value(x).is_cpu:
        return None
    small = fits_a_row(sizes(x)) and fits_a_row(sizes(site.node))
    if not small or any(set(sizes(other.args[1])[2:]) != {1} for other in kernels):
        return None
    turned = site.call(aten.permute.default, site.reshape(x, (*sizes(x)[:2], math.prod(sizes(x)[2:]))), [0, 2, 1])
    product = site.call(aten.linear.default, turned, site.reshape(weight, sizes(weight)[:2]), bias)
    return site.reshape(site.call(aten.permute.default, product, [0, 2, 1]), sizes(site.node))
