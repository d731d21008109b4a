"""Operators that have no native code of their own, spelled in those that have."""

import math
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import Size, arguments, family, is_static, sizes, value
from rowforge.core.rowwise import fits_a_row
from rowforge.rewrites.rule import Fidelity, Site, economy, is_simple, optimization
from rowforge.rewrites.shapes import is_native_float, padded_all_round, shape_of

aten = torch.ops.aten


@optimization(Fidelity.REASSOCIATES, aten.baddbmm.default)
def baddbmm_as_bmm(site: Site, term: fx.Node, left: fx.Node, right: fx.Node, beta: Any, alpha: Any) -> fx.Node | None:
    if value(left).dtype is not torch.float32:
        return None
    product = site.call(aten.bmm.default, left, right)
    product = product if alpha == 1 else site.call(aten.mul.Tensor, product, alpha)
    return site.call(aten.add.Tensor, product, term, alpha=beta) if beta else product


@economy(Fidelity.EXACT, aten.glu.default)
def glu_as_gate(site: Site, x: fx.Node, dim: int) -> fx.Node | None:
    if not is_static([half := sizes(site.node)[dim]]) or value(x).dtype is not torch.float32:
        return None
    first, second = (site.call(aten.slice.Tensor, x, dim, start, start + half) for start in (0, half))
    return site.call(aten.mul.Tensor, first, site.call(aten.sigmoid.default, second))


@optimization(Fidelity.REASSOCIATES, aten.log_sigmoid_forward.default)
def log_sigmoid_as_softplus(site: Site, x: fx.Node) -> fx.Node | None:
    if not site.only_first_used or not is_native_float(x):  # In float64, softplus's threshold would show.
        return None
    return site.call(aten.neg.default, site.call(aten.softplus.default, site.call(aten.neg.default, x)))


@optimization(Fidelity.REASSOCIATES, aten.var_mean.correction)
def moments_apart(site: Site, x: fx.Node, dims: Any, correction: Any, keep: bool) -> fx.Node:
    if site.index:
        return site.call(aten.mean.dim, x, dims, keep)
    return site.call(aten.var.correction, x, dims, correction=correction, keepdim=keep)


@optimization(Fidelity.REASSOCIATES, aten.std.correction)
def deviation_as_root(site: Site, x: fx.Node, dims: Any, correction: Any, keep: bool) -> fx.Node | None:
    if not is_native_float(x):  # In float16, the variance may overflow.
        return None
    return site.call(aten.sqrt.default, site.call(aten.var.correction, x, dims, correction=correction, keepdim=keep))


@optimization(Fidelity.EXACT, aten.any.dim, aten.all.dim)
def quantifier_as_extreme(site: Site, x: fx.Node, dim: int, keep: bool) -> fx.Node | None:
    if value(x).dtype is not torch.bool or not value(x).ndim or not is_static([sizes(x)[dim]]) or not sizes(x)[dim]:
        return None
    return site.call(aten.amax.default if family(site.node) is aten.any else aten.amin.default, x, [dim], keep)


@optimization(Fidelity.EXACT, aten.constant_pad_nd.default)
def pad_as_cat(site: Site, x: fx.Node, pads: list[Any], fill: Any) -> fx.Node | None:
    return padded_all_round(site, x, pads, fill) if fits_a_row(sizes(site.node)) else None


@economy(Fidelity.EXACT, aten.repeat.default)
def repeat_as_expand(site: Site, x: fx.Node, counts: list[Any]) -> fx.Node | None:
    if not is_simple(shape := sizes(site.node)) or not is_simple(sizes(x)):
        return None
    source = (*[1] * (len(counts) - value(x).ndim), *sizes(x))
    spread = site.reshape(x, [n for extent in source for n in (1, extent)])
    repeated = site.call(aten.expand.default, spread, [n for count in counts for n in (count, -1)])
    return site.call(aten.clone.default, site.reshape(repeated, shape))


@optimization(Fidelity.EXACT, aten.triu.default, aten.tril.default)
def triangle_as_mask(site: Site, x: fx.Node, diagonal: Any) -> fx.Node | None:
    if value(x).ndim < 3 or not is_static([diagonal, *sizes(x)[-2:]]):
        return None
    everything = site.call(aten.full.default, sizes(x)[-2:], True, dtype=torch.bool, device="cpu")
    kept = site.call(site.node.target, everything, diagonal)  # type: ignore[arg-type]
    return site.call(aten.masked_fill.Scalar, x, site.call(aten.logical_not.default, kept), 0)


@optimization(Fidelity.EXACT, aten.flip.default)
def flip_as_index(site: Site, x: fx.Node, dims: list[int]) -> fx.Node | None:
    batch = next((axis for axis, extent in enumerate(sizes(x)) if not isinstance(extent, int)), 0)
    if not dims or not fits_a_row((1, *sizes(x)[:batch], *sizes(x)[batch + 1 :])):
        return None
    if any(dim % value(x).ndim == batch for dim in dims):
        return None
    for dim in dims:
        backwards = site.call(aten.arange.start_step, sizes(x)[dim] - 1, -1, -1, device="cpu")
        x = site.call(aten.index.Tensor, x, [*[None] * (dim % value(x).ndim), backwards])
    return x


@optimization(Fidelity.EXACT, aten.copy.default, aten.fill.Tensor)
def overwrite_as_expand(site: Site, x: fx.Node, source: fx.Node, *_: Any) -> fx.Node | None:
    if value(source).ndim > value(x).ndim:
        return None
    typed = site.call(aten._to_copy.default, source, dtype=value(x).dtype)
    return site.call(aten.clone.default, site.call(aten.expand.default, typed, shape_of(site, x)))


@optimization(Fidelity.EXACT, aten.fill.Scalar, aten.empty.memory_format, aten.empty_like, aten.new_empty)
def blank_as_full(site: Site, x: Any, *_: Any) -> fx.Node:
    given, like = arguments(site.node), value(site.node)
    shape = given["size"] if "size" in given else shape_of(site, x)
    return site.call(aten.full.default, shape, given.get("value", 0), dtype=like.dtype, device=like.device)


@optimization(Fidelity.EXACT, aten.slice_scatter.default, aten.select_scatter.default)
def assignment_as_cat(site: Site, x: fx.Node, part: fx.Node, dim: int, *place: Any) -> fx.Node | None:
    """What is left of `x[:, a:b] = part` once no operator writes in place."""
    extent = sizes(x)[dim]
    if sizes(part) == sizes(x) and value(part).dtype is value(x).dtype:
        return site.call(aten.clone.default, part)
    if not is_static([extent, *(n or 0 for n in place)]) or value(part).dtype is not value(x).dtype:
        return None
    if family(site.node) is aten.select_scatter:
        place = place[0] % extent, place[0] % extent + 1, 1
        part = site.call(aten.unsqueeze.default, part, dim)
    start, stop, step = slice(*place).indices(extent)
    if step != 1 or start >= stop or 0 in sizes(x):
        return None
    before, after = (site.call(aten.slice.Tensor, x, dim, *span) for span in ((0, start), (stop, extent)))
    return site.call(aten.cat.default, [before, part, after], dim)


@optimization(Fidelity.EXACT, aten.index_put.default)
def masked_assignment_as_where(site: Site, x: fx.Node, indices: list[Any], fill: fx.Node, adds: bool) -> fx.Node | None:
    """What is left of `x[mask] = 0`."""
    mask, *others = indices
    if adds or others or mask is None or value(mask).dtype is not torch.bool or sizes(fill) or not is_simple(sizes(x)):
        return None
    if sizes(mask) != sizes(x)[: value(mask).ndim] or value(fill).dtype is not value(x).dtype:
        return None
    return site.call(
        aten.where.self, site.reshape(mask, (*sizes(mask), *[1] * (value(x).ndim - value(mask).ndim))), fill, x
    )


@optimization(Fidelity.EXACT, aten.index.Tensor)
def own_row_as_gather(site: Site, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    """`x[arange(len(x)), last]` only looks as if it mixed rows."""
    if len(indices) != 2 or None in indices or not fits_a_row(sizes(x)):
        return None
    (rows, place), batch = indices, sizes(x)[0]
    if not _counts(rows, batch) or sizes(place) != (batch,) or value(place).dtype is not torch.int64:
        return None
    return site.reshape(picked_in_rows(site, x, place), sizes(site.node))


def picked_in_rows(site: Site, x: fx.Node, place: fx.Node) -> fx.Node:
    """Each row's own `place` on axis 1, which is kept."""
    batch, extent, *rest = sizes(x)
    place = site.reshape(wrapped(site, place, extent), (batch, 1, *[1] * len(rest)))
    return site.call(aten.gather.default, x, 1, site.call(aten.expand.default, place, [-1, 1, *rest]))


@optimization(Fidelity.EXACT, aten.index_put.default)
def own_row_as_scatter(site: Site, x: fx.Node, indices: list[Any], fill: fx.Node, adds: bool) -> fx.Node | None:
    """`scores[arange(len(scores))[:, None], seen] = -inf`."""
    if adds or len(indices) != 2 or None in indices or value(x).ndim != 2 or sizes(fill):
        return None
    (rows, places), (batch, extent) = indices, sizes(x)
    counted = rows.args[0] if family(rows) is aten.reshape else rows
    if not _counts(counted, batch) or sizes(rows) != (batch, *[1] * (value(places).ndim - 1)):
        return None
    if sizes(places)[:1] != (batch,) or not is_static([extent, *sizes(places)[1:]]) or 0 in sizes(places):
        return None
    if value(places).dtype is not torch.int64 or value(fill).dtype is not value(x).dtype:
        return None
    places = site.reshape(wrapped(site, places, extent), (batch, math.prod(sizes(places)[1:])))
    return site.call(aten.scatter.src, x, 1, places, site.call(aten.expand.default, fill, shape_of(site, places)))


def _counts(rows: fx.Node, batch: Size) -> bool:
    given = arguments(rows) if family(rows) is aten.arange else {"start": None}
    return (given.get("start", 0), given.get("step", 1)) == (0, 1) and sizes(rows) == (batch,)


def wrapped(site: Site, places: fx.Node, extent: int | fx.Node) -> fx.Node:
    """A negative index counts from the end."""
    ahead = site.call(aten.add.Tensor, places, extent)
    wraps = site.call(aten.lt.Scalar, places, 0), site.call(aten.ge.Scalar, ahead, 0)
    return site.call(aten.where.self, site.call(aten.logical_and.default, *wraps), ahead, places)
