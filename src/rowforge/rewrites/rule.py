"""What a rewrite is, and the loop that applies them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import product
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import (
    Size,
    arguments,
    call,
    derived_from,
    family,
    has_effect,
    is_pointwise,
    prune,
    sizes,
    value,
)
from rowforge.core.layouts import is_pinned


class Fidelity(Enum):
    EXACT = "exact"
    REASSOCIATES = "reassociates"  # Changes rounding only.


@dataclass(frozen=True)
class Site:
    """The value being replaced. For an operator with several results, `index` says which one it is."""

    node: fx.Node
    producer: fx.Node
    index: int | None
    fixed: Container[fx.Node] = ()  # The nodes that are computed once, before any call.

    @classmethod
    def at(cls, node: fx.Node, fixed: Container[fx.Node] = ()) -> "Site":
        made: Any = node.args if node.target is operator.getitem else (node, None)
        return cls(node, made[0], made[1], fixed)

    @property
    def only_first_used(self) -> bool:
        """Of the producer's results."""
        return all(user.args[1] == 0 for user in self.producer.users if user.users)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return call(self.node.graph, target, *args, **kwargs)

    def reshape(self, x: fx.Node, shape: Sequence[Size]) -> fx.Node:
        """The shape has to be `is_simple`, or to vary only by sizes that `x` has."""
        given, measured = x, () if is_simple(shape) else sizes(x)

        def term(extent: Size) -> Any:
            if isinstance(extent, int):
                return extent
            return self.call(torch.ops.aten.sym_size.int, given, measured.index(extent)) if extent in measured else -1

        while x.target is torch.ops.aten.reshape.default:
            x = x.all_input_nodes[0]
        if sizes(x) == tuple(shape):
            return x
        return self.call(torch.ops.aten.reshape.default, x, list(map(term, shape)))


def is_simple(shape: Sequence[Size]) -> bool:
    """Whether `reshape` can work out whatever varies in it."""
    return sum(not isinstance(extent, int) for extent in shape) <= 1 and 0 not in shape


class Fixed:
    """The nodes that follow from `sources` alone, among those of the graph and those that are added to it."""

    def __init__(self, graph: fx.Graph, sources: Sequence[fx.Node]) -> None:
        self._known = dict.fromkeys(graph.nodes, False) | dict.fromkeys(derived_from(graph, sources), True)

    def __contains__(self, node: Any) -> bool:
        if isinstance(node, fx.Node) and node not in self._known:
            self._known[node] = not has_effect(node) and all(x in self for x in node.all_input_nodes)
        return self._known.get(node, False)


@dataclass(frozen=True)
class Rewrite:
    """`apply` takes the site and the operator's arguments, and returns the replacement or None."""

    apply: Callable[..., Any]
    fidelity: Fidelity


Rules = dict[Any, list[Rewrite]]
REWRITES: Rules = defaultdict(list)  # These only respell, and suit every device.
OPTIMIZATIONS: Rules = defaultdict(list)  # These suit native code on the CPU,
ECONOMIES: Rules = defaultdict(list)  # and these among them save work on any device.


def _registering(*tables: Rules) -> Callable[..., Callable[[Callable[..., Any]], Callable[..., Any]]]:
    def decorator(fidelity: Fidelity, *operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def register(apply: Callable[..., Any]) -> Callable[..., Any]:
            for rules, op in product(tables, operators):
                rules[op].append(Rewrite(apply, fidelity))
            return apply

        return register

    return decorator


rewrite, optimization = _registering(REWRITES), _registering(OPTIMIZATIONS)
economy = _registering(OPTIMIZATIONS, ECONOMIES)


def sweep(graph: fx.Graph, rules: Rules = REWRITES, fixed: Container[fx.Node] = ()) -> list[Rewrite]:
    """Tries every node that isn't fixed once, and returns the rewrites that fired."""
    fired = []
    for node in list(graph.nodes):
        if node.op != "call_function" or not node.users or is_pinned(node) or isinstance(value(node), list | tuple):
            continue
        producer = (site := Site.at(node, fixed)).producer
        candidates = rules.get(producer.target) or rules.get(family(producer)) or []
        if is_pointwise(producer):
            candidates = [*candidates, *rules.get(torch.Tag.pointwise, ())]
        for candidate in candidates if node not in fixed else ():
            with graph.inserting_before(node):
                replacement = candidate.apply(site, *arguments(producer).values())
            if replacement is not None:
                replace(node, replacement)
                fired.append(candidate)
                break
    prune(graph)
    return fired


def replace(node: fx.Node, replacement: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: replacement if x is node else x)
    node.graph.erase_node(node)
