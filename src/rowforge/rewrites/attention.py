"""Attention over a short history, as the products that it is."""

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
