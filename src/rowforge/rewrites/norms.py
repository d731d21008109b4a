"""Norms and extremes, without the results that only training needs."""

from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, value
from rowforge.rewrites.rule import Fidelity, Site, rewrite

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
def batch_norm_as_affine(site: Site, x: fx.Node, gain: Any, bias: Any, mean: Any, variance: Any, *_: Any) -> Any:
    """The scale and shift depend on weights alone. Images are left to ATen, which takes one pass over them."""
    given, rank = arguments(site.producer), value(x).ndim
    if given.get("training") or not site.only_first_used or rank > 3 or value(x).dtype is not torch.float32:
        return None
    scale = site.call(aten.rsqrt.default, site.call(aten.add.Tensor, variance, given["eps"]))
    scale = site.call(aten.mul.Tensor, scale, gain) if gain else scale
    shift = site.call(aten.neg.default, site.call(aten.mul.Tensor, mean, scale))
    shift = site.call(aten.add.Tensor, shift, bias) if bias else shift
    scale, shift = (site.call(aten.reshape.default, term, [-1, *[1] * (rank - 2)]) for term in (scale, shift))
    return site.call(aten.add.Tensor, site.call(aten.mul.Tensor, x, scale), shift)
