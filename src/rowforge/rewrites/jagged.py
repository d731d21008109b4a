"""Bags whose ids come as one flat tensor with lengths, as in TorchRec, read that tensor where it lies.

The model splits the ids by key, at sizes that it reads from the lengths, and gives each piece offsets of its own.
"""

import operator
from typing import Any

import torch
from torch import fx

from rowforge.core import jagged, ops
from rowforge.core.axes import reduced_axes
from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, optimization

aten = torch.ops.aten


@optimization(Fidelity.EXACT, ops.bag)
def read_pieces_in_place(site: Site, table: Any, ids: Any, offsets: Any, weights: Any, *options: Any) -> fx.Node | None:
    mode, padding, closed = options
    if closed is not True or family(offsets) is not aten.select or not (piece := _piece(ids)):
        return None
    flat, lengths, key = piece
    matrix, axis, line = arguments(offsets).values()
    if (axis % 2, line) != (0, key) or _counted(matrix) is not lengths:
        return None
    if weights:
        if not (weighted := _piece(weights)) or weighted[1:] != piece[1:]:
            return None
        weights = weighted[0]
    given = lengths.all_input_nodes[0] if family(lengths) is aten.reshape else lengths
    spans = site.call(aten.select.int, site.call(jagged.spans, given, sizes(lengths)[0], flat, weights), 0, key)
    return site.call(ops.bag, table, flat, spans, weights, mode, padding, ops.WITHIN)


def _piece(x: fx.Node) -> tuple[fx.Node, fx.Node, int] | None:
    """If `x` is `flat.split(lengths.sum(1).tolist())[key]`, those three."""
    if x.target is not operator.getitem or family(split := x.all_input_nodes[0]) is not aten.split_with_sizes:
        return None
    flat, counts, _ = arguments(split).values()
    if value(flat).ndim != 1 or not all(family(count) is aten._local_scalar_dense for count in counts):
        return None
    picks = [count.args[0] for count in counts]
    if not all(family(pick) is aten.select for pick in picks):
        return None
    totals = picks[0].args[0]
    if [pick.args for pick in picks] != [(totals, 0, key) for key in range(len(picks))]:
        return None
    if totals.target is not aten.sum.dim_IntList or sizes(totals) != (len(picks),):
        return None
    lengths, dims, *_ = arguments(totals).values()
    key: Any = x.args[1]
    return (flat, lengths, key) if value(lengths).ndim == 2 and reduced_axes(lengths, dims) == [1] else None


def _counted(offsets: fx.Node) -> fx.Node | None:
    """The lengths, if each line of `offsets` is a zero and then their running sum."""
    if family(offsets) is not aten.cat or len(parts := arguments(offsets)["tensors"]) != 2:
        return None
    zeros, sums = parts
    if family(zeros) is not aten.full or arguments(zeros)["fill_value"] != 0 or not is_static(sizes(zeros)):
        return None
    sums = sums.all_input_nodes[0] if family(sums) is aten._to_copy else sums
    if family(sums) is not aten.cumsum or sizes(zeros)[1:] != (1,):
        return None
    lengths, axis, _ = arguments(sums).values()
    whole = all(value(x).dtype in (torch.int32, torch.int64) for x in (lengths, sums, *parts))
    return lengths if whole and axis % 2 == 1 == arguments(offsets)["dim"] % 2 else None
