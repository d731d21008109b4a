"""Computes once what a graph computes twice."""

from typing import Any

from torch import fx

from rowforge.core.graph import has_effect, is_returned
from rowforge.rewrites.rule import replace


def merge_repeats(graph: fx.Graph) -> list[Any]:
    """Returns the operators that it dropped."""
    first: dict[tuple[Any, str], fx.Node] = {}
    dropped = []
    for node in list(graph.nodes):
        if has_effect(node) or is_returned(node):
            continue
        # As text, because 1 == 1.0 == True.
        original = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if original is not node:
            dropped.append(node.target)
            replace(node, original)
    return dropped
