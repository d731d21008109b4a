"""Lets one CUDA graph serve a bucket of batch sizes, where spare rows at the end can't reach the real ones."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from rowforge.core.axes import carried_axes
from rowforge.core.graph import Size, family, is_static, is_tensor, quotient, size, sizes, value
from rowforge.core.ops import checked
from rowforge.gpu import ops
from rowforge.gpu.indices import power_of_two
from rowforge.gpu.lookups import Check, Tables

aten = torch.ops.aten

_BUCKETS_AN_OCTAVE = 8
_MOST_SPARE_ROWS = 128  # A large batch gains too little from a graph to pay for more.
_TAKE_SIZES = (aten.reshape, aten.expand, operator.getitem, operator.mul)
_ROW_BY_ROW = (aten._addmm_activation, ops.mix, ops.scaled_linear)
_TRUST_IDS = (aten.embedding, aten.gather, aten.index, aten.index_select, aten.scatter, checked)


def bucket(rows: int) -> int:
    step = min(_MOST_SPARE_ROWS, max(1, power_of_two(rows) // (2 * _BUCKETS_AN_OCTAVE)))
    return -(-rows // step) * step


@dataclass(frozen=True)
class Padding:
    """Says of each value whose first axis varies which size in a key it is a multiple of, and what multiple."""

    crossing: dict[int, tuple[int, int]]
    results: dict[int, tuple[int, int]]

    @classmethod
    def of(
        cls,
        body: Sequence[fx.Node],
        crossing: Sequence[fx.Node],
        results: Sequence[fx.Node],
        key: Sequence[Size],
    ) -> "Padding | None":
        if not all(map(_keeps_rows_apart, body)) or not all(map(is_tensor, results)):
            return None
        if not all(is_static(sizes(x)[1:]) if is_tensor(x) else isinstance(value(x), torch.SymInt) for x in crossing):
            return None
        found: list[dict[int, Any]] = []
        for nodes in (crossing, results, list(filter(is_tensor, body))):
            extents = {at: _rows(node) for at, node in enumerate(nodes) if not isinstance(_rows(node), int)}
            found.append({at: _multiple(extent, key) for at, extent in extents.items()})
        if not all(multiples := [multiple for each in found for multiple in each.values()]):
            return None
        symbols = [symbol for extent in {key[at] for at, _ in multiples} for symbol in extent.free_symbols]
        return cls(*found[:2]) if len(symbols) == len(set(symbols)) else None  # Related sizes can't be rounded apart.

    def round_up(self, key: Sequence[Any]) -> tuple[int, ...]:
        """Sizes that only the head sees are no part of a bucket."""
        seen = {at for at, _ in self.crossing.values()}
        return tuple([bucket(extent) if at in seen else 1 for at, extent in enumerate(key)])


def _rows(node: fx.Node) -> Size:
    return (*sizes(node), 1)[0] if is_tensor(node) else size(value(node))


def _multiple(extent: Size, key: Sequence[Size]) -> tuple[int, int] | None:
    found = ((at, quotient(extent, each)) for at, each in enumerate(key) if each is not None)
    return next(((at, times) for at, times in found if times), None)


def _keeps_rows_apart(node: fx.Node) -> bool:
    """Spare rows hold zeros or an earlier call's values, so no id may be read from them unless it has been checked."""
    if kernel := node.meta.get("kernel"):
        return not isinstance(kernel, Tables | Check)
    if is_tensor(node) and not is_static(sizes(node)[1:]):
        return False
    if family(node) in _TAKE_SIZES:  # A size can't become a number in a tensor through these.
        return True
    if "scaled_dot_product" in str(node.target):  # cuDNN then plans for each bucket, and not for each size.
        return all(is_tensor(x) and value(x).ndim == 4 for x in node.all_input_nodes)
    if not is_tensor(node) or not all(map(is_tensor, node.all_input_nodes)) or family(node) in _TRUST_IDS:
        return False
    varying = {x for x in node.all_input_nodes if not is_static(sizes(x))}
    if family(node) in _ROW_BY_ROW:
        return varying <= set(node.args[1:2] if node.target is not ops.scaled_linear else node.args[:2])
    carried = [(x, axes) for x, axes in carried_axes(node) or () if x in varying]
    return not varying or ({x for x, _ in carried} == varying and all(axes[0] == 0 for _, axes in carried))
