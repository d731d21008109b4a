"""ATen's one kernel for a whole nn.TransformerEncoderLayer, which Dynamo and dumps keep, as its parts."""

import math
import operator
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, is_static, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, is_simple, rewrite
from rowforge.rewrites.shapes import HEADS_FIRST

aten = torch.ops.aten


@rewrite(Fidelity.REASSOCIATES, aten._transformer_encoder_layer_fwd.default)
def encoder_layer_as_parts(site: Site, x: fx.Node, *_: Any) -> fx.Node | None:
    given, shape = arguments(site.node), sizes(x)
    if not value(x).is_cpu or value(x).dtype is not torch.float32 or not is_simple(shape) or not is_static(shape[1:]):
        return None

    def linear(x: fx.Node, name: str) -> fx.Node:
        return site.call(aten.linear.default, x, given[name.format("weight")], given[name.format("bias")])

    def attend(x: fx.Node) -> fx.Node:
        joined = site.reshape(linear(x, "qkv_{}"), (*shape[:2], 3, given["num_heads"], shape[2] // given["num_heads"]))
        parts = (site.call(aten.select.int, joined, 2, part) for part in range(3))
        heads = _attention(site, [site.call(aten.permute.default, part, HEADS_FIRST) for part in parts], given)
        return linear(site.reshape(site.call(aten.permute.default, heads, HEADS_FIRST), shape), "proj_{}")

    def feed(x: fx.Node) -> fx.Node:
        activation = aten.gelu.default if given["use_gelu"] else aten.relu.default
        return linear(site.call(activation, linear(x, "ffn_{}_1")), "ffn_{}_2")

    for number, block in enumerate((attend, feed), 1):
        norm = shape[2:], given[f"norm_weight_{number}"], given[f"norm_bias_{number}"], given["eps"]
        if given["norm_first"]:
            x = site.call(aten.add.Tensor, x, block(site.call(aten.layer_norm.default, x, *norm)))
        else:
            x = site.call(aten.layer_norm.default, site.call(aten.add.Tensor, x, block(x)), *norm)
    return x


def _attention(site: Site, parts: list[fx.Node], given: dict[str, Any]) -> fx.Node:
    """Any number but zero in the mask hides a key, and a query that sees none gives NaN."""
    kernel, mask = aten._scaled_dot_product_flash_attention_for_cpu.default, given["mask"]
    if mask is None:
        return site.call(operator.getitem, site.call(kernel, *parts), 0)
    if value(mask).ndim == 2 and given["mask_type"] != 0:  # It is of each row's padding.
        mask = site.reshape(mask, (sizes(mask)[0], 1, 1, sizes(mask)[1]))
    hidden = site.call(aten.ne.Scalar, mask, 0)
    blank = site.call(aten.zeros_like.default, hidden, dtype=torch.float32)
    bias = site.call(aten.masked_fill.Scalar, blank, hidden, -math.inf)
    heads = site.call(operator.getitem, site.call(kernel, *parts, attn_mask=bias), 0)
    return site.call(aten.masked_fill.Scalar, heads, site.call(aten.all.dim, hidden, -1, True), math.nan)
