"""A model that cuts its batch up, does the same to each chunk and joins the results, as in ghost batch norm."""

from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import fx

from rowforge.core.axes import carried_axes
from rowforge.core.graph import Size, arguments, family, has_effect, is_pointwise, is_tensor, size, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, optimization

aten = torch.ops.aten

Chunks = tuple[fx.Node, ...]
_BY_ROW = (aten.linear, aten.layer_norm, aten._softmax, aten._to_copy, aten.leaky_relu)
_LONGEST = 200  # Operators on a chunk. Each is a level of recursion.


@optimization(Fidelity.REASSOCIATES, aten.cat.default)
def rejoin_chunks(site: Site, parts: list[fx.Node], dim: int) -> fx.Node | None:
    """cat([f(x[:n]), f(x[n:])]) == f(x) wherever f carries the rows."""

    @cache
    def joins(chunks: Chunks) -> bool:
        seen.append(chunks)
        if not all(is_tensor(chunk) and sizes(chunk) for chunk in chunks):
            return False
        return bool(_source(chunks)) or (len(seen) < _LONGEST and bool(cut := _cut(chunks)) and all(map(joins, cut)))

    @cache
    def whole(chunks: Chunks) -> fx.Node:
        if source := _source(chunks):
            return source
        first, wholes = chunks[0], {operands[0]: whole(operands) for operands in _cut(chunks)}
        args, kwargs = fx.map_arg((first.args, first.kwargs), lambda x: wholes.get(x, x))
        return site.call(first.target, *args, **kwargs)  # type: ignore[arg-type]

    seen: list[Chunks] = []
    if len(parts) == 1:
        return site.call(aten.clone.default, parts[0])
    is_whole = dim % value(site.node).ndim == 0 and joins(tuple(parts))
    return site.call(aten.clone.default, whole(tuple(parts))) if is_whole else None


def _source(chunks: Chunks) -> fx.Node | None:
    """The value whose rows these are, all of them and in order."""
    source, _ = _place(chunks[0])
    *starts, end = accumulate((sizes(chunk)[0] for chunk in chunks), initial=0)
    in_order = source and list(map(_place, chunks)) == [(source, start) for start in starts]
    return source if in_order and sizes(source)[0] == end else None


def _place(chunk: fx.Node) -> tuple[Any, Size]:
    """What it is a run of rows of, and the first of them."""
    cut = Site.at(chunk)
    given = arguments(cut.producer)
    if family(cut.producer) in (aten.split, aten.split_with_sizes) and given["dim"] == 0:
        return given["self"], sum(size(part.shape[0]) for part in value(cut.producer)[: cut.index])
    is_run = chunk.target is aten.slice.Tensor and (given["dim"], given["step"]) == (0, 1)
    return (given["self"], given["start"] or 0) if is_run else (None, 0)


def _cut(chunks: Chunks) -> list[Chunks]:
    """Their operands that are chunks too, if they differ in nothing else and the operator carries the rows."""
    first = chunks[0]
    if has_effect(first) or len({(x.target, _outline(x)) for x in chunks}) > 1:
        return []
    if not (is_pointwise(first) or family(first) in _BY_ROW) or not (carried := carried_axes(first)):
        return []
    cut = [each for each in zip(*(x.all_input_nodes for x in chunks), strict=True) if len(set(each)) > 1]
    with_rows = [x for x, axes in carried if 0 in axes]
    if {each[0] for each in cut} != set(with_rows) or any(axes[0] != 0 for x, axes in carried if x in with_rows):
        return []
    return cut if all(sizes(x)[0] == sizes(y)[0] for each in cut for x, y in zip(each, chunks, strict=True)) else []


def _outline(node: fx.Node) -> str:
    return repr(fx.map_arg((node.args, node.kwargs), lambda x: f"%{node.all_input_nodes.index(x)}"))
