"""Computes once what a graph computes twice."""

from typing import Any

from torch import fx

from rowforge.core.graph import has_effect, outputs
from rowforge.rewrites.rule import replace


def merge_repeats(graph: fx.Graph) -> list[Any]:
    """Returns the operators that it dropped."""
    returned = {node for node in outputs(graph) if isinstance(node, fx.Node)}  # Each has memory of its own.
    first: dict[tuple[Any, str], fx.Node] = {}
    dropped = []
    for node in list(graph.nodes):
        if has_effect(node) or node in returned:
            continue
        # As text, because 1 == 1.0 == True.
        original = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if original is not node:
            dropped.append(node.target)
            replace(node, original)
    return dropped
