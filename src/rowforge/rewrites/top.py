"""Ranking within a row, as in taking the best few of a whole catalogue.

Indices are native only where equal values would come in ATen's order.
"""

from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.graph import is_static, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, optimization
from rowforge.rewrites.shapes import is_native_float

aten = torch.ops.aten

_SHORT = 1024  # Of more, ATen is the quicker to keep a large share.


@optimization(Fidelity.EXACT, aten.topk.default)
def top_by_heap(site: Site, x: fx.Node, count: Any, dim: int, largest: bool, ordered: bool) -> fx.Node | None:
    if not _can_rank(x, dim) or not isinstance(count, int) or not count:
        return None
    as_aten = ops.HEAP_SHARE * count <= sizes(x)[dim]
    if not as_aten and not (ordered and site.only_first_used and sizes(x)[dim] <= _SHORT):
        return None
    return _ranked(site, x, dim, count, largest, not as_aten)


@optimization(Fidelity.EXACT, aten.sort.default, aten.sort.stable)
def sort_by_heap(site: Site, x: fx.Node, *options: Any) -> fx.Node | None:
    *stable, dim, descending = options
    if not _can_rank(x, dim) or not (any(stable) or site.only_first_used):
        return None
    return _ranked(site, x, dim, sizes(x)[dim], descending, True)


def _can_rank(x: fx.Node, dim: int) -> bool:
    shape = sizes(x)
    return len(shape) > 1 and is_static([shape[dim]]) and 0 < shape[dim] < 2**31 and is_native_float(x)


def _ranked(site: Site, x: fx.Node, dim: int, count: int, largest: bool, stable: bool) -> fx.Node:
    places = site.call(ops.best, x, dim % value(x).ndim, count, largest, stable)
    return places if site.index else site.call(aten.gather.default, x, dim, places)
