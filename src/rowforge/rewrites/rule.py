"""What a rewrite is, and the loop that applies them."""

import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import fx

from rowforge.core.graph import arguments, call, family, prune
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

    @property
    def only_first_used(self) -> bool:
        """Of the producer's results."""
        return all(user.args[1] == 0 for user in self.producer.users if user.users)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return call(self.node.graph, target, *args, **kwargs)


@dataclass(frozen=True)
class Rewrite:
    """`apply` takes the site and the operator's arguments, and returns the replacement or None."""

    apply: Callable[..., Any]
    fidelity: Fidelity


REWRITES: dict[Any, list[Rewrite]] = defaultdict(list)


def rewrite(fidelity: Fidelity, *operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(apply: Callable[..., Any]) -> Callable[..., Any]:
        for op in operators:
            REWRITES[op].append(Rewrite(apply, fidelity))
        return apply

    return register


def sweep(graph: fx.Graph) -> list[Rewrite]:
    """Tries every node once, and returns the rewrites that fired."""
    fired = []
    for node in list(graph.nodes):
        if (
            node.op != "call_function"
            or not node.users
            or is_pinned(node)
            or isinstance(node.meta.get("val"), list | tuple)
        ):
            continue
        site = Site(node, *node.args) if node.target is operator.getitem else Site(node, node, None)
        for candidate in REWRITES.get(site.producer.target) or REWRITES[family(site.producer)]:
            with graph.inserting_before(node):
                replacement = candidate.apply(site, *arguments(site.producer).values())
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
