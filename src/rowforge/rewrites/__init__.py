"""Graph to graph, for every device."""

from collections.abc import Callable

from torch import fx

from rowforge.core.graph import copy, depends_on_layout, prune
from rowforge.core.layouts import remember_layouts
from rowforge.rewrites import lookups, norms, products, quantized, shapes  # noqa: F401  (they register rewrites)
from rowforge.rewrites.repeats import merge_repeats
from rowforge.rewrites.rule import sweep


def simplify(graph: fx.Graph, after_pass: Callable[[fx.Graph], None] = lambda _: None) -> fx.Graph:
    """Returns a rewritten copy."""
    graph = copy(graph)
    prune(graph)
    remember_layouts(graph)
    if depends_on_layout(graph):
        return graph
    while sweep(graph) + merge_repeats(graph):
        after_pass(graph)
    return graph
