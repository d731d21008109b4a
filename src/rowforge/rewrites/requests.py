"""Request sharing: what depends only on the request is computed once for each, and then looked up by its rows.

The new graph takes the model's inputs, the shared ones with a row for each request; then the requests' columns of each
packed matrix; and last the request of each row.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core import ops
from rowforge.core.axes import carried_axes
from rowforge.core.graph import (
    call,
    depends_on_layout,
    fake_mode,
    family,
    has_effect,
    inputs,
    is_tensor,
    prune,
    quotient,
    size,
    sizes,
    value,
)
from rowforge.core.layouts import is_pinned
from rowforge.core.rowwise import Analysis, is_ragged
from rowforge.rewrites.requests_kernels import hoist_kernel
from rowforge.rewrites.requests_parts import Split, numbered
from rowforge.rewrites.requests_rules import RULES, slice_by_slice, with_rows_elsewhere
from rowforge.rewrites.requests_values import Values

aten = torch.ops.aten

_REQUESTS_HINT = 1_000_003  # Sizes with the same hint may be taken for one.


@dataclass(frozen=True)
class Bags:
    """Shared bags of any length. `flat` has their ids, and any weights; `closed` offsets end with the total."""

    offsets: int
    flat: tuple[int, ...]
    closed: bool


@dataclass(frozen=True)
class Shared:
    """What belongs to the request. Inputs are numbered as the graph takes them."""

    rows: tuple[int, int, int]  # Where a call shows how many rows it has: an input, an axis, and how much longer it is.
    inputs: tuple[int, ...]  # With rows along their first axis.
    columns: tuple[tuple[int, tuple[int, ...]], ...]  # A packed matrix, and the request's columns of it.
    bags: tuple[Bags, ...]


def source_of(x: fx.Node) -> fx.Node:
    """What `x` is a cast of, or else `x`."""
    return source_of(x.all_input_nodes[0]) if family(x) in (aten._to_copy, aten.clone) else x


def share_requests(graph: fx.Graph, shared: Shared, known: Mapping[str, Tensor]) -> fx.Graph:
    """`graph` is simplified. `known` has the weights that `refresh` never replaces, such as the indices of pairs."""
    values, jagged = _start(graph, shared, known)
    hoists = values.analysis.batch == values.parts.rows != 1 and not depends_on_layout(graph)
    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        if not jagged.keys().isdisjoint(node.all_input_nodes):
            _pool_once(values, node, jagged)
        elif not (hoists and _hoist(values, node)):
            values.whole(node)
    prune(values.parts.graph)
    return values.parts.graph


def savings(graph: fx.Graph) -> str:
    """A line for `explain()`, about a graph that `share_requests` made."""
    rows = sizes(inputs(graph)[-1])[0]
    requests = next(x.meta["requests"] for x in inputs(graph) if "requests" in x.meta)

    def share(operators: tuple[Any, ...], cost: Callable[[fx.Node], Any]) -> str:
        costs = [math.prod(sizes(node)) * cost(node) for node in graph.nodes if family(node) in operators]
        once, each = (sum(quotient(cost, batch) or 0 for cost in costs) for batch in (requests, rows))
        return f"{once:,} of {once + each:,}"

    products = share((aten.linear, aten.bmm), lambda node: sizes(node.all_input_nodes[0])[-1])
    lookups = share((aten.embedding, ops.bag), lambda _: 1)
    return f"Done once a request: {products} multiply-adds, and {lookups} values looked up."


def _start(graph: fx.Graph, shared: Shared, known: Mapping[str, Tensor]) -> tuple[Values, dict[fx.Node, fx.Node]]:
    """Makes the placeholders. Those of shared bags are returned apart: they have no form for all rows."""
    new, mode, given, analysis = fx.Graph(), fake_mode(graph), inputs(graph), Analysis(graph)
    requests = mode.from_tensor(torch.empty(_REQUESTS_HINT, device="meta"), static_shapes=False).shape[0]
    copies = {node: new.node_copy(node) for node in graph.find_nodes(op="placeholder")}

    def resize(node: fx.Node, like: Tensor, shape: list[Any]) -> fx.Node:
        with mode:
            node.meta |= {"val": like.new_empty(shape), "requests": size(requests)}
        return node

    for at, excess in [*((at, 0) for at in shared.inputs), *((bags.offsets, bags.closed) for bags in shared.bags)]:
        measured = resize(copies[given[at]], like := value(given[at]), [requests + int(excess), *like.shape[1:]])
    packed = {}
    for at, columns in shared.columns:
        packed[at] = measured = new.placeholder(f"columns{at}")
        resize(measured, like := value(given[at]), [requests, len(columns), *like.shape[2:]])
        measured.meta["argument"] = given[at].meta["argument"]
    index = new.placeholder("request_of_each_row")
    at, axis, excess = shared.rows
    with mode:
        fake = value(given[at]).new_empty(value(given[at]).shape[axis] - excess, dtype=torch.int64)
    index.meta |= {"argument": index.name, "val": fake}
    count = call(new, aten.sym_size.int, measured, 0)
    count = count if sizes(measured)[0] == size(requests) else call(new, operator.sub, count, 1)

    values = Values(analysis, index, count, known)
    values.once |= {given[at]: copies.pop(given[at]) for at in shared.inputs}
    jagged = {given[at]: copies[given[at]] for bags in shared.bags for at in (bags.offsets, *bags.flat)}
    values.wholes |= copies
    for at, columns in shared.columns:
        places = ~numbered((1, *sizes(given[at])[1:]))
        places[:, list(columns)] = numbered((1, *sizes(packed[at])[1:]))
        values.splits[given[at]] = Split(packed[at], copies[given[at]], places)
    return values, jagged


def _pool_once(values: Values, node: fx.Node, jagged: dict[fx.Node, fx.Node]) -> None:
    """The inputs of shared bags reach nothing but casts, and then the bags. The offsets may also be counted."""
    if family(node) is aten.sym_size:
        add, excess = values.parts.call, int(size(value(node)) - values.parts.rows)
        rows = add(aten.sym_size.int, values.parts.index, 0)
        values.wholes[node] = add(operator.add, rows, excess) if excess else rows
        return
    result = values.again(node, lambda x: jagged.get(x) or values.whole(x))
    (values.once if node.target is ops.bag else jagged)[node] = result


def _hoist(values: Values, node: fx.Node) -> bool:
    """Whether any of the node's work could be left to the requests."""
    analysis = values.analysis
    if has_effect(node) or is_pinned(node) or is_ragged(node):
        return False
    if node in analysis.obstacles:
        return hoist_kernel(values, node)
    rows = analysis.rows.get(node)
    if not rows or rows.batch != analysis.batch or 0 in values.shape(node):
        return False
    carried = node.all_input_nodes[:1] if family(node) is aten.reshape else [x for x, _ in carried_axes(node) or ()]
    in_rows = [x for x in carried if is_tensor(x) and analysis.cut(node, x)]
    if not all(x in in_rows or not is_tensor(x) or values.is_for_all_rows(x) for x in node.all_input_nodes):
        return False
    if all(x in values.once for x in in_rows):
        shape = values.shape_for_requests(node) if family(node) in (aten.reshape, aten.expand, aten.full) else None
        values.once[node] = values.again(node, lambda x: values.once[x] if x in in_rows else values.whole(x), shape)
        if values.uniform.issuperset(in_rows):
            values.uniform.add(node)
        return True
    if not all(map(values.has_rows_first, (node, *in_rows))):
        return with_rows_elsewhere(values, node)
    if family(node) is not aten.cat and values.splits.keys().isdisjoint(in_rows):
        return False
    return any(rule(values, node) for rule in RULES.get(family(node), (slice_by_slice,)))
