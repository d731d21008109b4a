"""Slices and concatenations that undo each other, and work of which only a slice is used."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from rowforge.core.axes import carried_axes
from rowforge.core.graph import (
    arguments,
    family,
    has_effect,
    is_pointwise,
    is_returned,
    is_static,
    is_tensor,
    prune,
    sizes,
    value,
)
from rowforge.core.layouts import is_pinned
from rowforge.rewrites.rule import Fidelity, Fixed, Site, economy, is_simple, replace

aten = torch.ops.aten

# Lookups aren't among them, since eager checks the ids of the part that isn't used too.
_NARROWED = {aten.linear, aten.bmm, aten.permute, aten.select, aten.slice, aten.cat, aten.expand, aten._to_copy}
_NARROWED |= {aten.layer_norm, aten._softmax, aten._safe_softmax, aten._log_softmax, aten.sum, aten.mean, aten.amax}
_NARROWED |= {aten.masked_fill, aten.leaky_relu, aten._prelu_kernel, aten.softplus, aten.hardswish, aten.var}


class Piece(NamedTuple):
    source: fx.Node
    axis: int
    start: int
    stop: int

    def cut(self, site: Site) -> fx.Node:
        whole = self.stop - self.start == sizes(self.source)[self.axis]
        return self.source if whole else site.call(aten.slice.Tensor, *self)

    def then(self, other: "Piece | None") -> "Piece | None":
        """Both as one, if the other comes next."""
        return self._replace(stop=other.stop) if other and other[:3] == (*self[:2], self.stop) else None


def piece_of(node: Any) -> Piece | None:
    """What a plain slice of an axis that doesn't vary takes."""
    if not isinstance(node, fx.Node) or node.target is not aten.slice.Tensor:
        return None
    source, dim, start, end, step = arguments(node).values()
    if step != 1 or not is_static([sizes(source)[dim], start or 0, end or 0]):
        return None
    start, stop, _ = slice(start, end).indices(sizes(source)[dim])
    return Piece(source, dim % value(source).ndim, start, stop) if start < stop else None


def _selected(node: fx.Node) -> Piece | None:
    if node.target is not aten.select.int:
        return piece_of(node)
    source, dim, index = arguments(node).values()
    if not is_static([extent := sizes(source)[dim], index]) or not is_simple(sizes(node)):
        return None
    return Piece(source, dim % value(source).ndim, index % extent, index % extent + 1)


@economy(Fidelity.EXACT, aten.cat.default)
def join_parts(site: Site, parts: list[fx.Node], dim: int) -> fx.Node | None:
    """Neighbouring slices become one, and a concatenation that only this one uses is spliced in."""
    axis, dtype = dim % value(site.node).ndim, value(site.node).dtype
    joined: list[Any] = []
    for part in parts:
        piece = piece_of(part)
        if family(part) is aten.cat and len(part.users) == 1 and _axis_of(part) == axis and _is_uniform(part, dtype):
            joined += part.args[0]  # type: ignore[arg-type]
        elif joined and isinstance(joined[-1], Piece) and (both := joined[-1].then(piece)):
            joined[-1] = both
        else:
            joined.append(piece if piece and piece.axis == axis else part)
    alone = len(joined) == 1 and not is_returned(site.node)
    if len(joined) == len(parts) and not alone:
        return None
    joined = [part.cut(site) if isinstance(part, Piece) else part for part in joined]
    return joined[0] if alone else site.call(aten.cat.default, joined, axis)


def _axis_of(cat: fx.Node) -> int:
    return arguments(cat)["dim"] % value(cat).ndim


def _is_uniform(cat: fx.Node, dtype: torch.dtype) -> bool:
    return all(value(x).dtype is dtype and value(x).ndim == value(cat).ndim for x in cat.all_input_nodes)


@economy(Fidelity.EXACT, aten.slice.Tensor)
def join_slices(site: Site, x: fx.Node, *_: Any) -> fx.Node | None:
    outer, inner = piece_of(site.node), piece_of(x)
    if not outer or not inner or outer.axis != inner.axis:
        return None
    return inner._replace(start=inner.start + outer.start, stop=inner.start + outer.stop).cut(site)


def take_parts_back(graph: fx.Graph) -> None:
    """A concatenation that is only cut into its parts again isn't made."""
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        axis, start, parts = _axis_of(cat), 0, {}
        if not _is_uniform(cat, value(cat).dtype) or not is_static([sizes(cat)[axis]]) or is_returned(cat):
            continue
        for part in cat.args[0]:
            parts[Piece(cat, axis, start, start := start + sizes(part)[axis])] = part
        # A lookup that nothing used would go, and its check with it.
        if {_selected(user) for user in cat.users} == parts.keys():
            for user in list(cat.users):
                with graph.inserting_before(user):
                    replace(user, _as(user, parts[_selected(user)]))  # type: ignore[index]
    prune(graph)


def _as(user: fx.Node, x: fx.Node) -> fx.Node:
    return x if sizes(x) == sizes(user) else Site.at(user).reshape(x, sizes(user))


def compute_only_what_is_used(graph: fx.Graph, fixed: Fixed) -> None:
    """f(x)[:, -1] == f(x[:, -1]) wherever f carries the axis. Of a transformer's last layer, one token may be left."""
    for node in list(reversed(graph.nodes)):
        wanted = {None if is_pinned(user) else _selected(user) for user in node.users}
        if len(wanted) != 1 or not (piece := wanted.pop()) or node in fixed or has_effect(node):
            continue
        if 2 * (piece.stop - piece.start) > sizes(node)[piece.axis] or (axes := _source_axes(node, piece.axis)) is None:
            continue
        if len(node.users) > 1 and is_returned(node):
            continue
        with graph.inserting_before(node):
            narrow = _narrowed(Site.at(node), piece, axes)
            for user in list(node.users):
                replace(user, _as(user, narrow))
        graph.erase_node(node)


def _source_axes(node: fx.Node, axis: int) -> dict[fx.Node, int] | None:
    """The arguments that have the axis, and where."""
    extent = sizes(node)[axis]
    if family(node) is aten.reshape:
        x = node.all_input_nodes[0]
        before = math.prod(sizes(node)[:axis])
        found = [at for at, n in enumerate(sizes(x)) if n == extent and math.prod(sizes(x)[:at]) == before]
        return {x: found[0]} if found else None
    carried = carried_axes(node) if is_tensor(node) and (is_pointwise(node) or family(node) in _NARROWED) else None
    places = [(x, list(axes).index(axis) if axis in axes else None) for x, axes in carried or ()]
    if all(at is None for _, at in places) or len(set(places)) != len(dict(places)):
        return None
    return {x: at for x, at in places if at is not None and sizes(x)[at] == extent}


def _narrowed(site: Site, piece: Piece, axes: dict[fx.Node, int]) -> fx.Node:
    node = site.node
    cut = {x: piece._replace(source=x, axis=at).cut(site) for x, at in axes.items()}
    args: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: cut.get(x, x))
    if family(node) in (aten.reshape, aten.expand):
        args = args[0], [piece.stop - piece.start if at == piece.axis else n for at, n in enumerate(args[1])]
    return site.call(node.target, *args, **kwargs)  # type: ignore[arg-type]
