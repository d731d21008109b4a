"""Merges the products of one input, and then whatever is done to neighbouring slices of the result."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx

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
from rowforge.core.rowwise import NARROWEST_PRODUCT
from rowforge.rewrites.pieces import Piece, piece_of
from rowforge.rewrites.rule import Fixed, Site, is_simple, replace

aten = torch.ops.aten

_WIDE = 512  # Past this, reading the input again costs less than cutting the result up.


def merge_products(graph: fx.Graph, fixed: Fixed) -> bool:
    siblings: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, weight, bias = arguments(node).values()
        plain = weight in fixed and (bias is None or (bias in fixed and sizes(bias) == sizes(weight)[:1]))
        plain = plain and value(weight).ndim == 2 and is_static(sizes(weight))
        if plain and node not in fixed and _width(node) <= _WIDE and not is_returned(node):
            siblings[x].append(node)
    groups: list[list[fx.Node]] = []
    for nodes in siblings.values():
        narrow, wide = (
            [node for node in nodes if (_width(node) < NARROWEST_PRODUCT) == flag] for flag in (True, False)
        )
        groups += [wide + narrow] if sum(map(_width, narrow)) >= NARROWEST_PRODUCT else [wide, narrow]
    groups = [group for group in groups if len(group) > 1]
    if groups:
        _bring_forward(graph, fixed)
    for group in groups:
        site = Site.at(first := min(group))
        with graph.inserting_before(first):
            x, weights, biases = zip(*(arguments(node).values() for node in group), strict=True)
            bias = None
            if any(biases):
                like = {"dtype": value(first).dtype, "device": value(first).device}
                pairs = zip(group, biases, strict=True)
                parts = [b or site.call(aten.full.default, [_width(node)], 0, **like) for node, b in pairs]
                bias = site.call(aten.cat.default, parts)
            _share_out(site, site.call(aten.linear.default, x[0], site.call(aten.cat.default, [*weights]), bias), group)
    return bool(groups)


def merge_pointwise(graph: fx.Graph, fixed: Fixed) -> bool:
    """f(x[:, :a], y[:, :a]) and f(x[:, a:b], y[:, a:b]) are slices of one f."""
    waiting: dict[Any, list[fx.Node]] = {}  # Runs, by what the next member has to be.
    runs: list[list[fx.Node]] = []
    for node in graph.nodes:
        if keys := _keys(node, fixed):
            if (run := waiting.pop(keys[0], None)) is None:
                runs.append(run := [])
            run.append(node)
            waiting[keys[1]] = run
    runs = [run for run in runs if len(run) > 1]
    if runs:
        _bring_forward(graph, fixed)
    changed: set[fx.Node] = set()
    for run in runs:
        if changed.isdisjoint(run):  # Else it waits for the next pass.
            changed.update(user for node in run for user in node.users)
            with graph.inserting_before(run[0]):
                _merge(Site.at(run[0]), run, fixed)
    prune(graph)
    return bool(runs)


def _keys(node: fx.Node, fixed: Fixed) -> tuple[Any, Any] | None:
    """What the node is, with its slices' starts, and with their ends."""
    pointwise = is_pointwise(node) or family(node) is aten.leaky_relu
    if not pointwise or not is_tensor(node) or has_effect(node) or node in fixed:
        return None
    shape, operands = sizes(node), node.all_input_nodes
    pieces = {x: piece for x in operands if (piece := piece_of(x)) and sizes(x) == shape and x not in fixed}
    pieces = {x: piece for x, piece in pieces.items() if piece.axis == len(shape) - 1}
    if not pieces or not is_simple(shape) or not all(map(is_tensor, operands)) or is_returned(node):
        return None

    def key(end: str) -> tuple[Any, str]:
        def describe(x: fx.Node) -> Any:
            if x in pieces:
                return operands.index(x), pieces[x].source, getattr(pieces[x], end)
            if x in fixed and sizes(x) == shape[-1:]:
                return operands.index(x), value(x).dtype
            return x, shape[-1]

        return node.target, repr(fx.map_arg((node.args, node.kwargs), describe))

    return key("start"), key("stop")


def _merge(site: Site, run: list[fx.Node], fixed: Fixed) -> None:
    first, width = run[0], _width(run[0])
    columns = {nodes[0]: nodes for nodes in zip(*(node.all_input_nodes for node in run), strict=True)}
    joined = {x for x, nodes in columns.items() if len(set(nodes)) > 1 or (x in fixed and sizes(x) == (width,))}
    # An operand that all members share is broadcast along a new axis, which counts them.
    stacked = any(sizes(x)[-1:] not in ((), (1,)) for x in columns.keys() - joined)

    def merged(x: fx.Node) -> fx.Node:
        if x not in joined:
            return site.reshape(x, (*sizes(x)[:-1], 1, _width(x))) if stacked and sizes(x) else x
        if x in fixed:
            x = site.call(aten.cat.default, list(columns[x]))
        else:
            x = piece_of(x)._replace(stop=piece_of(columns[x][-1]).stop).cut(site)  # type: ignore[union-attr]
        return site.reshape(x, (*sizes(x)[:-1], len(run), width)) if stacked else x

    args, kwargs = fx.map_arg((first.args, first.kwargs), merged)
    result = site.call(first.target, *args, **kwargs)  # type: ignore[arg-type]
    _share_out(site, site.reshape(result, (*sizes(first)[:-1], sum(map(_width, run)))), run)


def _width(node: fx.Node) -> int:
    return sizes(node)[-1]


def _share_out(site: Site, merged: fx.Node, members: Sequence[fx.Node]) -> None:
    bounds = pairwise(accumulate(map(_width, members), initial=0))
    parts = [Piece(merged, value(merged).ndim - 1, *span).cut(site) for span in bounds]
    for node, part in zip(members, parts, strict=True):
        replace(node, part)


def _bring_forward(graph: fx.Graph, fixed: Fixed) -> None:
    """So that the weights of every member exist where the first one stands."""
    last = max(graph.find_nodes(op="placeholder"))
    for node in [node for node in graph.nodes if node.op == "call_function" and node in fixed]:
        if node is not last.next:
            last.append(node)
        last = node
