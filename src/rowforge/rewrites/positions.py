"""Operators that find an extreme or count along an axis, as comparisons with the positions on it."""

import math
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, is_simple, optimization
from rowforge.rewrites.shapes import cast

aten = torch.ops.aten

_SHORT = 64  # A few times so many comparisons for each value still take less than a call to ATen.
_DTYPES = (torch.float32, torch.int64, torch.int32)


def _axis(x: fx.Node, dim: int | None, most: float) -> int | None:
    """The axis, if it is short and within a row."""
    if dim is None or value(x).ndim < 2 or not is_simple(sizes(x)):
        return None
    extent = sizes(x)[dim]
    return dim % value(x).ndim if isinstance(extent, int) and extent <= most else None


def _positions(site: Site, count: int, after: int, dtype: torch.dtype = torch.int32) -> fx.Node:
    """With `after` axes of one."""
    return site.reshape(site.call(aten.arange.default, count, dtype=dtype, device="cpu"), (count, *[1] * after))


def _spread(site: Site, x: fx.Node, axis: int) -> fx.Node:
    return site.reshape(x, (*sizes(x)[:axis], 1, *sizes(x)[axis:]))


def _typed(site: Site, x: fx.Node) -> fx.Node:
    return cast(x, value(site.node).dtype)


def _is_nan(site: Site, x: fx.Node) -> fx.Node:
    return site.call(aten.ne.Tensor, x, x)


@optimization(Fidelity.EXACT, aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim)
def first_extreme(site: Site, x: fx.Node, dim: int | None, keep: bool) -> fx.Node | None:
    """As in ATen, the first of equals wins, and a NaN beats any number."""
    if (axis := _axis(x, dim, math.inf)) is None or value(x).dtype not in _DTYPES:
        return None
    fold = aten.amax.default if family(site.producer) in (aten.argmax, aten.max) else aten.amin.default
    if site.index == 0:
        return site.call(fold, x, [axis], keep)
    best = site.call(aten.eq.Tensor, x, site.call(fold, x, [axis], True))
    others = site.call(aten.logical_not.default, site.call(aten.logical_or.default, best, _is_nan(site, x)))
    positions = _positions(site, sizes(x)[axis], value(x).ndim - 1 - axis)
    late = site.call(aten.scalar_tensor.default, sizes(x)[axis], dtype=torch.int32, device="cpu")
    return _typed(site, site.call(aten.amin.default, site.call(aten.where.self, others, late, positions), [axis], keep))


@optimization(Fidelity.REASSOCIATES, aten.cumsum.default)
def running_sum_by_mask(site: Site, x: fx.Node, dim: int, _: Any) -> fx.Node | None:
    if (
        (axis := _axis(x, dim, 2 * _SHORT)) is None
        or value(site.node).dtype not in _DTYPES
        or not is_static(sizes(x)[1:])
    ):
        return None
    extent, after = sizes(x)[axis], value(x).ndim - 1 - axis
    counts = site.call(aten.le.Tensor, _positions(site, extent, after + 1), _positions(site, extent, after))
    zero = site.call(aten.scalar_tensor.default, 0, dtype=value(site.node).dtype, device="cpu")
    return site.call(
        aten.sum.dim_IntList,
        site.call(aten.where.self, counts, _spread(site, _typed(site, x), axis + 1), zero),
        [axis],
        dtype=value(site.node).dtype,
    )


@optimization(Fidelity.EXACT, aten.bucketize.Tensor, aten.searchsorted.Tensor)
def bucket_by_counting(site: Site, *_: Any) -> fx.Node | None:
    """Of sorted edges, as ATen requires. A NaN is above them all."""
    given = arguments(site.node)
    x, edges = given["self"], given.get("boundaries") or given["sorted_sequence"]
    if value(edges).ndim != 1 or given.get("sorter"):
        return None
    if not is_static(sizes(edges)) or not 0 < sizes(edges)[0] <= 4 * _SHORT or not is_simple(sizes(x)):
        return None
    if value(x).dtype not in _DTYPES or value(x).dtype is not value(edges).dtype:
        return None
    beyond = aten.lt.Tensor if given["right"] or given.get("side") == "right" else aten.le.Tensor
    passed = site.call(aten.logical_not.default, site.call(beyond, _spread(site, x, value(x).ndim), edges))
    return _typed(site, site.call(aten.sum.dim_IntList, passed, [-1], dtype=torch.int32))
