"""Compiles a forward or a backward graph for the CPU."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from rowforge.backend.cut import Compiled
from rowforge.backend.inference import ROWS_WORTH_PACKING, Inference, Options
from rowforge.capture.normalize import Parameter
from rowforge.core.graph import (
    ancestors,
    family,
    has_effect,
    is_static,
    is_tensor,
    is_view,
    sizes,
    subgraph,
    value,
    view_chain,
)

aten = torch.ops.aten

_SUM_ROWS = aten.embedding_dense_backward, aten._embedding_bag_backward, aten.index_add, aten.index_put


def compile_pass(module: fx.GraphModule, weights: set[str], options: Options) -> Compiled:
    """What goes row by row is compiled together. The sums over rows, which give weights their gradients, follow."""
    graph, taken = module.graph, module.graph.find_nodes(op="placeholder")
    tail = _tail(graph, weights)
    body = [node for node in graph.nodes if node not in tail and node.op != "placeholder"]
    crossing = [node for node in body if not tail.isdisjoint(node.users)]
    whole = fx.Graph()
    copies = {node: whole.node_copy(node) for node in taken}

    def add(read: Sequence[fx.Node], nodes: list[fx.Node], results: list[fx.Node], packed: Collection[str]) -> None:
        parameters = [Parameter("weight" if x.name in packed else "argument", x.name, value(x)) for x in read]
        run = Inference(fx.GraphModule(module, subgraph(read, nodes, results)), parameters, options).compiled()
        found = whole.call_function(run, tuple(map(copies.__getitem__, read)))
        copies.update({node: whole.call_function(operator.getitem, (found, at)) for at, node in enumerate(results)})

    if body:
        add([x for x in taken if not tail.issuperset(x.users) or not is_tensor(x)], body, crossing, weights)
    for node in filter(tail.__contains__, graph.nodes):
        if _has_zeros_to_skip(node):
            add(node.all_input_nodes, [node], [node], [node.all_input_nodes[-1].name])
        else:
            copies[node] = whole.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, whole).forward


def _has_zeros_to_skip(node: fx.Node) -> bool:
    """The gradient of a large weight before a ReLU. Each of the layer's outputs is then a row of the product."""
    if node.target is not aten.mm.default or value(node).dtype is not torch.float32:
        return False
    extents = [extent for x in node.all_input_nodes for extent in sizes(x)]
    masked = family(view_chain(node.all_input_nodes[0])[-1]) is aten.where
    return masked and is_static(extents) and min(extents) >= ROWS_WORTH_PACKING


def _tail(graph: fx.Graph, weights: set[str]) -> set[fx.Node]:
    """The sums over rows that no product waits for, all that follows them, and the views that only they read."""

    def sums_rows(node: fx.Node) -> bool:
        if node.target is aten.mm.default:
            return not any(x.name in weights for x in node.all_input_nodes)
        axes: Any = node.args[1] if node.target is aten.sum.dim_IntList else None
        return family(node) in _SUM_ROWS or 0 in (axes or ())

    waiting = [
        x for node in graph.nodes if family(node) in (aten.mm, aten.addmm, aten.bmm) for x in node.all_input_nodes
    ]
    needed = ancestors([*waiting, *(node for node in graph.nodes if node.op == "call_function" and has_effect(node))])
    tail = {graph.output_node()}
    for node in graph.nodes:
        if node not in needed and (sums_rows(node) or not tail.isdisjoint(node.all_input_nodes)):
            tail.add(node)
    for node in reversed(graph.nodes):
        if is_view(node) and tail.issuperset(node.users):
            tail.add(node)
    return tail
