"""Every pooled lookup becomes `bag`, so that the rows that it sums are never stored."""

from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.axes import reduced_axes
from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, rewrite
from rowforge.rewrites.shapes import is_native_float, shape_of

aten = torch.ops.aten


@rewrite(Fidelity.EXACT, aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag_as_bag(site: Site, table: fx.Node, ids: fx.Node, offsets: fx.Node, *_: Any) -> fx.Node | None:
    """The other three results serve the backward pass."""
    if not site.only_first_used:
        return None
    given = arguments(site.producer)
    mode = ("sum", "mean", "max")[given["mode"]]
    padding = given["padding_idx"] if given["padding_idx"] >= 0 else None
    return site.call(
        ops.bag, table, ids, offsets, given["per_sample_weights"], mode, padding, given["include_last_offset"]
    )


@rewrite(Fidelity.EXACT, ops.bag)
def even_offsets_as_axis(site: Site, table: fx.Node, ids: fx.Node, offsets: Any, weights: Any, *rest: Any) -> Any:
    """EmbeddingBag flattens a matrix of ids, and counts off the offsets."""
    mode, padding, closed = rest
    if closed or family(offsets) is not aten.arange or value(ids).ndim != 1:
        return None
    given, bags = arguments(offsets), sizes(offsets)[0]
    step = given.get("step", 1)
    if given.get("start", 0) != 0 or not isinstance(step, int) or step < 1 or sizes(ids)[0] != bags * step:
        return None
    source = arguments(ids)["self"] if family(ids) is aten.reshape else None
    shape = shape_of(site, source) if source and sizes(source) == (bags, step) else [-1, step]
    ids, weights = (x and site.call(aten.reshape.default, x, shape) for x in (ids, weights))
    return site.call(ops.bag, table, ids, None, weights, mode, padding, False)


@rewrite(Fidelity.REASSOCIATES, aten.sum.dim_IntList, aten.mean.dim)
def pool_while_looking_up(site: Site, x: fx.Node, dims: Any, keep: bool, dtype: Any) -> fx.Node | None:
    if family(x) is not aten.embedding or len(x.users) > 1 or dtype or not is_native_float(x):
        return None
    table, ids, *_ = arguments(x).values()
    bag = sizes(ids)[-1:]
    if reduced_axes(x, dims) != [value(x).ndim - 2] or not is_static(bag) or bag == (0,):
        return None
    pooled = site.call(ops.bag, table, ids, None, None, family(site.node).__name__, None, False)
    return site.call(aten.unsqueeze.default, pooled, -2) if keep else pooled


@rewrite(Fidelity.EXACT, aten.index_select.default)
def index_select_as_embedding(site: Site, table: fx.Node, dim: int, ids: fx.Node) -> fx.Node | None:
    is_table = "weight" in table.meta and value(table).ndim == 2 and dim % 2 == 0 and value(ids).ndim == 1
    return site.call(aten.embedding.default, table, ids) if is_table else None
