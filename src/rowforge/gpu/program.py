"""Splits a graph of launches where a CUDA graph can take over from Python."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import (
    has_effect,
    is_random,
    is_static,
    is_tensor,
    is_view,
    outputs,
    size,
    sizes,
    subgraph,
    value,
)
from rowforge.core.layouts import restore_layouts
from rowforge.gpu import ops
from rowforge.gpu.fuse import Fusion, is_alias, launches
from rowforge.gpu.lookups import Check, Tables
from rowforge.gpu.padding import Padding
from rowforge.runtime.executable import QUICKER
from rowforge.torch_compat import OpOverload, tree_leaves

_LONGEST_LEAD = 4  # Launches that may run from Python only so that a reader of an input can.
_WAITS = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


class Program:
    """`whole(context, constants, *inputs)` is `body(context, constants, *head(context, constants, *inputs))`.

    A CUDA graph fixes every address, and inputs have new ones on each call. Rather than copy them, Python launches
    the head, which is the kernels that read them. It writes to fixed buffers, and the body is replayed from there.
    """

    def __init__(self, fusion: Fusion, device: torch.device, live: Collection[fx.Node]) -> None:
        graph, self.faults, self.device = fusion.launches, fusion.faults, device
        self.live = [at for at, node in enumerate(fusion.constants) if node in live]
        context, constants, *inputs = graph.find_nodes(op="placeholder")
        nodes = [node for node in graph.nodes if node.op != "placeholder"]
        anywhere = {context, constants, *constants.users}
        early = _head(nodes, inputs, anywhere)
        head = _longest_first([node for node in nodes if node in early or node in anywhere])
        body = [node for node in nodes if node not in early and node.op != "output"]
        crossing = [node for node in graph.nodes if node in early and not node.users.keys() <= early]
        results = outputs(graph)
        self.whole = _module([context, constants, *inputs], nodes[:-1], results).forward
        self.head = _module([context, constants, *inputs], head, crossing).forward
        self.body = _module([context, constants, *crossing], body, results)
        self.copied = [at for at, node in enumerate(crossing) if is_tensor(node) and not _is_buffer(node)]
        self.checks_in_body = any(isinstance(node.meta.get("kernel"), Tables | Check) for node in body)
        self.replayable = sum(map(launches, body)) > 1 and all(_is_capturable(node, device) for node in nodes)
        self.replayable &= all(_is_told_by_address(fusion.constants[at]) for at in self.live)
        axes = _deciding_axes(fusion, [*(node for node in nodes if not is_alias(node)), *crossing])
        self.axes = list(axes.values())
        extents = [None if isinstance(extent, fx.Node) else extent for extent in axes]
        self.padding = Padding.of([node for node in body if node not in anywhere], crossing, results, extents)

    def key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Calls with the same key can share a CUDA graph. The number of ids in a jagged input is no part of it."""
        return tuple([inputs[at] if axis is None else inputs[at].size(axis) for at, axis in self.axes])


def _is_told_by_address(weight: fx.Node) -> bool:
    return is_tensor(weight) and value(weight).layout == torch.strided and is_static(sizes(weight))


def _is_buffer(node: fx.Node) -> bool:
    """Whether it is memory that the context lent."""
    return "kernel" in (node.all_input_nodes[0] if node.target is operator.getitem else node).meta


def _head(nodes: list[fx.Node], inputs: list[fx.Node], anywhere: set[fx.Node]) -> set[fx.Node]:
    early, aliases = set(inputs), {node for node in inputs if is_tensor(node)}
    for node in nodes[:-1]:
        if aliases.isdisjoint(node.all_input_nodes):
            if node.target is operator.getitem and node.args[0] in early:
                early.add(node)
            continue
        lead: set[fx.Node] = set()
        waiting = [node]
        while waiting and sum(map(launches, lead)) <= _LONGEST_LEAD:
            if (x := waiting.pop()) not in early and x not in anywhere and x not in lead:
                lead.add(x)
                waiting += x.all_input_nodes
        if not waiting and not any(map(is_random, lead)):
            early |= lead | {user for x in lead for user in x.users if user.target is operator.getitem}
            aliases |= {node} if is_view(node) else set()
    return early


def _longest_first(head: list[fx.Node]) -> list[fx.Node]:
    """Python queues the rest while the GPU is busy with lookups, or with the widest rows."""

    def length(node: fx.Node) -> tuple[bool, int]:
        row = sizes(node)[1:] if "kernel" in node.meta else ()
        return isinstance(node.meta.get("kernel"), Tables), math.prod(row) if is_static(row) else 0

    inside = set(head)
    order: dict[fx.Node, None] = {}

    def place(node: fx.Node) -> None:
        if node in inside and node not in order:
            for source in node.all_input_nodes:
                place(source)
            order[node] = None

    for node in [*sorted(head, key=length, reverse=True)[:2], *head]:
        place(node)
    return list(order)


def _is_capturable(node: fx.Node, device: torch.device) -> bool:
    if isinstance(node.target, OpOverload):
        foreign = node.target.namespace != "aten"
        if foreign or any(tag in _WAITS for tag in node.target.tags) or (has_effect(node) and not is_random(node)):
            return False
    elif node.op == "call_function" and launches(node) and "kernel" not in node.meta:
        return node.target in (ops.mix, ops.gram, ops.take, ops.scaled_linear, ops.nearest, ops.attend)
    return not is_tensor(node) or value(node).device == device


def _deciding_axes(fusion: Fusion, nodes: list[fx.Node]) -> dict[Any, tuple[int, int | None]]:
    """Each extent, or input that is a number, with where a call shows it."""
    extents: list[Any] = []
    for leaf in tree_leaves([value(node) for node in nodes]):
        extents += leaf.shape if isinstance(leaf, Tensor) else [leaf] if isinstance(leaf, torch.SymInt) else []
    symbols = {symbol for extent in extents for symbol in getattr(size(extent), "free_symbols", ())}
    axes: dict[Any, tuple[int, int | None]] = {}
    for at, node in enumerate(fusion.launches.find_nodes(op="placeholder")[2:]):
        if not is_tensor(node):
            axes |= {node: (at, None)} if node.users else {}
        elif not is_static(sizes(node)):
            for axis, extent in enumerate(sizes(node)):
                if symbols & getattr(extent, "free_symbols", set()):
                    axes.setdefault(extent, (at, axis))
    return axes


def _module(parameters: list[fx.Node], nodes: list[fx.Node], results: Any) -> fx.GraphModule:
    graph = subgraph(parameters, nodes, results)
    for node, placeholder in zip(parameters, graph.nodes, strict=False):
        placeholder.meta["val"] = value(node)
    for node in reversed(graph.nodes):
        node.target = QUICKER.get(node.target, node.target)
        if node.target is operator.getitem and not node.users:
            graph.erase_node(node)
    restore_layouts(graph)
    return fx.GraphModule({}, graph)
