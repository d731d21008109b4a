"""Reads `compile`'s option `shared`, and holds the model and the example to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadInput, Unsupported
from rowforge.core.graph import family, inputs, is_static, is_tensor, mutates, outputs, sizes, view_chain
from rowforge.core.rowwise import Analysis, is_ragged
from rowforge.rewrites import simplify
from rowforge.rewrites.requests import Bags, Shared, source_of
from rowforge.rewrites.requests_parts import numbered
from rowforge.runtime.captured import Captured
from rowforge.runtime.requests import Requests
from rowforge.runtime.requests_ties import tied
from rowforge.runtime.structure import Structure


def sharing(option: Any, captured: Captured, example: list[Tensor]) -> Captured:
    whole, columns = _named(option, captured.structure, example)
    if not whole and not columns:
        return captured
    graph = simplify(captured.variants[0].graph)
    if apart := _apart(graph, whole, example):
        with suppress(Unsupported):  # An operator that no file can hold. `_resolve` then says what to do.
            captured = tied(captured, apart)
            graph = simplify(captured.variants[0].graph)
    return replace(captured, shared=_resolve(graph, whole, columns, captured.structure, example))


def _apart(graph: fx.Graph, whole: set[int], example: list[Tensor]) -> list[int]:
    """An input that has the rows, and the shared ones, if the model never holds them to one size."""
    leading = {at: sizes(x)[0] for at, x in enumerate(inputs(graph)) if x.users and not is_static(sizes(x)[:1])}
    returned = {sizes(x)[:1] for x in outputs(graph) if is_tensor(x)}
    bags = list(_bags(graph, whole))
    uncounted = {at for each in bags for at in (*each.flat, *[each.offsets] * each.closed)}
    counted = sorted(whole.intersection(leading) - uncounted)
    rows = [at for at in leading if at not in whole and (leading[at],) in returned]
    places = [*sorted(rows, key=lambda at: leading[at] not in map(leading.get, counted))[:1], *counted]
    alike = len({len(example[at]) for at in places}) == 1
    return places if rows and alike and len({leading[at] for at in places}) > 1 else []


def _resolve(
    graph: fx.Graph, whole: set[int], columns: dict[int, set[int]], structure: Structure, example: list[Tensor]
) -> Shared:
    given, batch = inputs(graph), Analysis(graph).batch
    bags = tuple(_bags(graph, whole))
    plain = sorted(whole - {at for each in bags for at in (each.offsets, *each.flat)})
    places = [
        (at, axis, excess)
        for excess in (0, 1)
        for at in range(len(given))
        for axis, extent in enumerate(sizes(given[at]))
        if at not in whole and extent - excess == batch
    ]
    if not places:
        raise BadInput("shared= has to leave an input to the rows: one that the model uses, with the batch in it.")
    rows = example[places[0][0]].shape[places[0][1]] - places[0][2]
    written = {view_chain(node.all_input_nodes[0])[-1] for node in filter(mutates, graph.nodes)}
    for at, excess in [*((at, 0) for at in (*plain, *columns)), *((each.offsets, each.closed) for each in bags)]:
        x, label, shape = given[at], structure.labels[at], list(example[at].shape)
        if shape[:1] != [rows + excess]:
            raise BadInput(
                f"{label} can't be shared: its first axis isn't the model's batch. It has shape {shape}, and the "
                f"example has {rows} rows. Repeat it on every row. A bag's ids and offsets are shared together."
            )
        if x.users and sizes(x)[0] - int(excess) != batch:
            raise BadInput(
                f"{label} can't be shared: the model never combines its rows one to one with the others. "
                "Leave it out of shared=, and pass it with as few rows as the model needs."
            )
        if x in written or not is_static(sizes(x)[1:2] if at in columns else ()):
            raise Unsupported(f"{label} can't be shared: the model writes to it, or the number of its columns varies.")
    shared = Shared(places[0], tuple(plain), tuple((at, tuple(sorted(columns[at]))) for at in sorted(columns)), bags)
    for label, changes in Requests(shared, structure.labels).changes(example):
        if changes.any():
            row = int(changes.nonzero()[0]) + 1
            raise BadInput(
                f"{label} is listed in shared=, but rows {row - 1} and {row} of the example differ in it. "
                "The example has to be one request, repeated on every row."
            )
    return shared


def _named(option: Any, structure: Structure, example: list[Tensor]) -> tuple[set[int], dict[int, set[int]]]:
    """The inputs that are shared whole, and the columns of others."""
    whole: set[int] = set()
    columns: dict[int, set[int]] = defaultdict(set)
    several = isinstance(option, list | tuple | set | frozenset | range) and not _is_pair(option)
    for entry in option if several else () if option is None else [option]:
        if not _is_pair(entry):
            whole.update(_find(entry, structure))
            continue
        for at in _find(entry[0], structure):
            columns[at].update(_columns(entry[1], example[at], structure.labels[at]))
    return whole, {at: chosen for at, chosen in columns.items() if chosen and at not in whole}


def _is_pair(entry: Any) -> bool:
    if not isinstance(entry, list | tuple) or len(entry) != 2 or not isinstance(entry[0], int | str):
        return False
    return not isinstance(entry[1], int | str) and not _is_pair(entry[1])


def _find(name: Any, structure: Structure) -> list[int]:
    if not (found := structure.find(name)):
        raise BadInput(
            f"shared= lists {name!r}, which is no position, name or dict key of a tensor, nor (position, columns). "
            f"The example has {', '.join(structure.labels):.400}."
        )
    return found


def _columns(chosen: Any, matrix: Tensor, label: str) -> Sequence[int]:
    try:
        return numbered(matrix.shape[1:2])[chosen if isinstance(chosen, slice) else list(chosen)].tolist()
    except (IndexError, TypeError, ValueError):
        shape = list(matrix.shape)
        raise BadInput(f"shared= lists the columns {chosen!r:.80} of {label}, which has shape {shape}.") from None


def _bags(graph: fx.Graph, whole: set[int]) -> Iterator[Bags]:
    """Offsets differ from row to row even if the bags are the same, so they are shared with the ids that they count."""
    numbers = {node: at for at, node in enumerate(inputs(graph))}
    groups: dict[tuple[int, bool], set[int]] = defaultdict(set)
    pooled = set()
    for node in filter(is_ragged, graph.nodes):
        _, ids, offsets, weights, _, _, closed = node.args
        found = [numbers.get(source_of(x), -1) for x in (offsets, ids, weights) if x]
        if whole.issuperset(found):
            groups[found[0], closed].update(found[1:])
            pooled.add(node)
    members = [at for (offsets, _), flat in groups.items() for at in (offsets, *flat)]
    for node in graph.nodes:
        for x in map(source_of, node.all_input_nodes):
            counts = family(node) is torch.ops.aten.sym_size and numbers.get(x) in dict(groups.keys())
            elsewhere = node not in pooled and source_of(node) is not x and not counts
            if numbers.get(x) in members and (elsewhere or members.count(numbers[x]) > 1):
                raise Unsupported(f"{x.meta['argument']} can't be shared: the model uses it outside its bags too.")
    return (Bags(offsets, tuple(sorted(flat)), closed) for (offsets, closed), flat in groups.items())
