"""Chooses the symbols for a trace's free sizes.

Proving two symbols equal takes as long as tracing ten operators, and a ranker may have hundreds of inputs. So sizes
that are equal in the example start as one symbol, and keep it only if the graph would have made them equal anyway.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from rowforge.capture.traced import Attempt
from rowforge.core.graph import family, is_pointwise, is_tensor, size, sizes, value, view_chain
from rowforge.torch_compat import assumptions, tensors_of

aten = torch.ops.aten

Place = tuple[int, int]  # An input and an axis.


@dataclass(frozen=True)
class Extent:
    symbol: str
    hint: int
    times: int = 1
    plus: int = 0

    def of(self, symbols: Mapping[str, Any]) -> Any:
        return symbols[self.symbol] * self.times + self.plus


Extents = dict[Place, Extent]


def shared_extents(attempt: Attempt) -> Extents:
    given = {(index, axis): attempt.shapes[index][axis] for index, axes in enumerate(attempt.axes) for axis in axes}
    return {place: Extent(f"equal{extent}", extent) for place, extent in given.items() if extent > 1}


def refined(extents: Extents, graph: fx.Graph, inputs: list[fx.Node], attempt: Attempt) -> Extents | None:
    """Better symbols to trace with again, if the graph shows any."""
    if all(extent.symbol.startswith("equal") and extent.times == 1 for extent in extents.values()):
        groups = _tied(graph, {inputs[index]: (index, axis) for index, axis in extents})
        tied = {at: Extent("tied{}_{}_{}".format(*groups[at], x.hint), x.hint) for at, x in extents.items()}
        if len(set(tied.values())) > len(set(extents.values())):
            return tied
    return _as_multiples(extents, inputs, attempt)


def _tied(graph: fx.Graph, places: dict[fx.Node, Place]) -> dict[Place, Place]:
    """For each place, the first of those whose rows it meets side by side."""
    groups = {place: place for place in places.values()}
    origins = dict(places)  # Of the nodes whose free sizes all come from one group.
    free = {node: _free(node) for node in graph.nodes}
    for node in graph.nodes:
        sources = [x for x in node.all_input_nodes if free[x]]
        if not sources or not free[node]:
            continue
        if family(node) in (aten._embedding_bag, aten._embedding_bag_forward_only):
            sources = node.all_input_nodes[2:3]
        elif family(node) in (aten.index_select, aten.embedding):
            sources = node.all_input_nodes[-1:]
        found = {groups[origins[x]] for x in sources if x in origins}
        measured = any(isinstance(value(x), torch.SymInt) for x in node.all_input_nodes)
        if len(found) > 1 and _lines_up(node, sources):
            groups = {place: min(found) if group in found else group for place, group in groups.items()}
        elif len(found) != 1 or (measured and family(node) not in (aten.view, aten.expand)):
            continue
        origins[node] = min(found)
    return groups


def _free(node: fx.Node) -> set[Any]:
    return {size(n) for x in tensors_of(value(node)) for n in x.shape if not isinstance(size(n), int)}


def _lines_up(node: fx.Node, sources: list[fx.Node]) -> bool:
    """With one free axis, of the same size as theirs, the operator needs that size to be the same in all of them."""
    joins = family(node) in (aten.cat, aten.stack, aten.bmm) or is_pointwise(node) or _writes_own_rows(node)
    if not (joins and is_tensor(node)) or sum(not isinstance(extent, int) for extent in sizes(node)) != 1:
        return False
    return all(_free(x) == _free(node) for x in sources)


def _writes_own_rows(node: fx.Node) -> bool:
    """`x[arange(len(x)), places] = ...`, whose shapes tracing doesn't check."""
    indices: Any = node.args[1] if family(node) in (aten.index_put, aten.index_put_) else ()
    return len(indices) == 2 and all(indices) and family(view_chain(indices[0])[-1]) is aten.arange


def _as_multiples(extents: Extents, inputs: list[fx.Node], attempt: Attempt) -> Extents | None:
    """Tracing learns of flat lengths only that `n // 26` is the batch. As `26 * batch`, they can be cut into rows."""
    traced = {at: value(inputs[at[0]]).shape[at[1]] for at, extent in extents.items() if extent.times == 1}
    symbols = {at: x.node._expr for at, x in traced.items() if isinstance(x, torch.SymInt)}
    if len(set(symbols.values())) < 2:
        return None
    places = {symbol: at for at, symbol in symbols.items()}
    conditions = assumptions(value(inputs[0]).fake_mode, set(places))
    pairs = [c.args for c in conditions if isinstance(c, sympy.Eq)] + [
        (s, size(traced[at])) for s, at in places.items()
    ]
    for left, right in ((a, b) for pair in pairs for a, b in (pair, pair[::-1])):
        if left in places and type(right).__name__ == "FloorDiv" and len(right.free_symbols) == 1:
            small, large = (extents[places[symbol]] for symbol in (left, *right.free_symbols))
            if right.args[1].is_Integer and (times := int(right.args[1])) > 1:
                multiple = Extent(small.symbol, small.hint, times, large.hint - times * small.hint)
                return {at: multiple if extent == large else extent for at, extent in extents.items()}
    hints = {symbol: extents[at].hint for symbol, at in places.items()}
    for few, many in (sorted(c.free_symbols, key=hints.__getitem__) for c in conditions if len(c.free_symbols) == 2):
        each, rest = divmod(hints[many], hints[few])
        if each > 2 and not rest and (attempt.as_many_to_a_row or _is_only_multiple(conditions, hints, few, many)):
            multiple = Extent(extents[places[few]].symbol, hints[few], each)
            return {at: multiple if extent == extents[places[many]] else extent for at, extent in extents.items()}
    return None


def _is_only_multiple(conditions: list[Any], hints: dict[Any, int], few: Any, many: Any) -> bool:
    """Flat ids that are viewed as `[batch, -1]` may have to be as many to a row as in the example."""
    times = hints[many] // hints[few]
    others = ({**hints, many: hints[few] * n} for n in (times - 1, times + 1, 2 * times))
    return not any(all(c.subs(values) for c in conditions) for values in others)
