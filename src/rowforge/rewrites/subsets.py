"""Rows that are picked by a mask or by indices become a lookup, so that native code can take them as a batch."""

import math
import operator
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import family, is_static, size, sizes, value
from rowforge.core.rowwise import fits_a_row
from rowforge.core.subsets import counters, positions
from rowforge.rewrites.compounds import picked_in_rows, wrapped
from rowforge.rewrites.rule import Fidelity, Site, is_simple, optimization
from rowforge.rewrites.shapes import is_native_float, shape_of

aten = torch.ops.aten


def _leading_mask(site: Site, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    mask, *others = indices
    if others or mask is None or mask in site.fixed or value(mask).dtype is not torch.bool or not value(mask).ndim:
        return None
    fits = sizes(mask) == sizes(x)[: value(mask).ndim] and fits_a_row((1, 1, *sizes(x)[value(mask).ndim :]))
    return mask if fits and is_simple(sizes(x)) else None


def _flattened(site: Site, x: fx.Node, mask: fx.Node) -> fx.Node:
    return site.reshape(x, (math.prod(sizes(mask)), *sizes(x)[value(mask).ndim :]))


def _positions_in(mask: fx.Node, count: Any, before: fx.Node) -> fx.Node | None:
    return next((x for x in mask.users if x.target is positions and x < before and sizes(x) == (count,)), None)


@optimization(Fidelity.EXACT, aten.index.Tensor)
def masked_rows_as_lookup(site: Site, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    if not (mask := _leading_mask(site, x, indices)):
        return None
    if not (places := _positions_in(mask, sizes(site.node)[0], site.node)):
        places = site.node.graph.call_function(positions, (mask,))
        # Inferred, it would have a size of its own.
        places.meta["val"] = value(site.node).new_empty(value(site.node).shape[:1], dtype=torch.int64)
    return site.call(aten.index_select.default, _flattened(site, x, mask), 0, places)


@optimization(Fidelity.EXACT, aten.index_put.default)
def masked_assignment_by_positions(site: Site, x: fx.Node, indices: list[Any], rows: fx.Node, adds: bool) -> Any:
    """`out[mask] = f(x[mask])` needn't search the mask again."""
    if not (mask := _leading_mask(site, x, indices)) or not sizes(rows) or value(rows).dtype is not value(x).dtype:
        return None
    count, *row = sizes(rows)
    if tuple(row) != sizes(x)[value(mask).ndim :] or not (places := _positions_in(mask, count, site.node)):
        return None
    put = aten.index_add.default if adds else aten.index_copy.default
    return site.call(
        aten.reshape.default, site.call(put, _flattened(site, x, mask), 0, places, rows), shape_of(site, x)
    )


@optimization(Fidelity.EXACT, aten.index.Tensor)
def indexed_rows_as_lookup(site: Site, x: fx.Node, indices: list[Any]) -> fx.Node | None:
    """`x[rows]`, `x[None, rows]` and `x[rows, places]`, where `x` or `rows` has a batch that the other lacks."""
    skipped = next(axis for axis, index in enumerate(indices) if index is not None)
    rows, *places = indices[skipped:]
    if x in site.fixed or rows in site.fixed or sizes(x)[:skipped] != (1,) * skipped or not is_native_float(x):
        return None
    if len(places) > 1 or any(not each or value(each).dtype is not torch.int64 for each in (rows, *places)):
        return None
    entries, *row = sizes(x)[skipped:]
    if value(rows).ndim != 1 or is_static(sizes(rows)) or any(sizes(each) != sizes(rows) for each in places):
        return None
    if not fits_a_row((1, 1, *row)) or entries == 0:
        return None
    table = site.reshape(x, (entries, *row))
    if not _is_found(rows):
        count = shape_of(site, table)[0]
        if isinstance(count, fx.Node):
            count = site.call(aten.full.default, [], count, dtype=torch.int64, device="cpu")
        rows = wrapped(site, rows, count)
    picked = site.call(aten.index_select.default, table, 0, rows)
    return site.reshape(picked_in_rows(site, picked, *places) if places else picked, sizes(site.node))


def _is_found(rows: Any) -> bool:
    """By a search, so that none is negative."""
    while family(rows) in (aten.select, aten.reshape):
        rows = rows.args[0]
    if rows.target is operator.getitem:
        return family(rows.args[0]) is aten._unique2 and rows.args[1] == 1
    return family(rows) is aten.nonzero


@optimization(Fidelity.EXACT, aten.sym_size.int)
def read_count_where_it_is_found(site: Site, x: fx.Node, dim: int) -> fx.Node | None:
    """So that the rows themselves needn't be stored."""
    counter = None if x.op == "placeholder" else counters(x.graph).get(size(value(site.node)))
    return site.call(aten.sym_size.int, counter, 0) if counter and counter < x else None
