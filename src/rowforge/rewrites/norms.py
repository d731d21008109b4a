"""Norms and extremes, without the results that only training needs."""

from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, value
from rowforge.rewrites.rule import Fidelity, Site, rewrite
from rowforge.rewrites.shapes import cast

aten = torch.ops.aten


@rewrite(Fidelity.EXACT, aten.native_layer_norm.default)
def drop_layer_norm_statistics(site: Site, *args: Any) -> fx.Node | None:
    return site.call(aten.layer_norm.default, *args) if site.only_first_used else None


@rewrite(Fidelity.EXACT, aten.max.dim, aten.min.dim)
def drop_position_of_extreme(site: Site, x: fx.Node, dim: int, keep: bool) -> fx.Node | None:
    extreme = aten.amax if site.producer.target is aten.max.dim else aten.amin
    return site.call(extreme.default, x, [dim], keep) if site.only_first_used else None


@rewrite(
    Fidelity.REASSOCIATES,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit_no_training.default,
)
def batch_norm_as_affine(site: Site, x: fx.Node, *_: Any) -> Any:
    """Among convolutions, an image's is left whole, to be folded into one or to take ATen one pass."""
    given, rank = arguments(site.producer), value(x).ndim
    if given.get("training") or not site.only_first_used or value(x).dtype not in (torch.float32, torch.bfloat16):
        return None
    if rank > 3 and site.node.graph.find_nodes(op="call_function", target=aten.convolution.default):
        return None
    scale, shift = (site.call(aten.reshape.default, term, [-1, *[1] * (rank - 2)]) for term in scale_and_shift(site))
    scaled = site.call(aten.mul.Tensor, cast(x, torch.float32), scale)
    return cast(site.call(aten.add.Tensor, scaled, shift), value(x).dtype)


def scale_and_shift(site: Site) -> tuple[fx.Node, fx.Node]:
    """Of a batch norm. They depend on weights alone."""
    given = arguments(site.producer)
    gain, bias, mean, variance = (x and cast(x, torch.float32) for x in list(given.values())[1:5])
    scale = site.call(aten.rsqrt.default, site.call(aten.add.Tensor, variance, given["eps"]))
    scale = site.call(aten.mul.Tensor, scale, gain) if gain else scale
    shift = site.call(aten.neg.default, site.call(aten.mul.Tensor, mean, scale))
    return scale, site.call(aten.add.Tensor, shift, bias) if bias else shift
