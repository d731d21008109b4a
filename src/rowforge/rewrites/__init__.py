"""Graph to graph."""

from collections.abc import Callable

from torch import fx

from rowforge.core.graph import building, copy, depends_on_layout, is_tensor, mutates, prune, value, weights
from rowforge.core.layouts import remember_layouts
from rowforge.rewrites import (  # noqa: F401  (they register their rewrites)
    attention,
    chunks,
    compounds,
    encoders,
    folding,
    jagged,
    lookups,
    norms,
    positions,
    products,
    quantized,
    recurrent,
    shapes,
    subsets,
    top,
    units,
    windows,
)
from rowforge.rewrites.asserts import check_by_row
from rowforge.rewrites.pieces import compute_only_what_is_used, take_parts_back
from rowforge.rewrites.repeats import merge_repeats
from rowforge.rewrites.rule import ECONOMIES, OPTIMIZATIONS, Fixed, sweep
from rowforge.rewrites.siblings import merge_pointwise, merge_products
from rowforge.rewrites.tokens import cut_into_tokens

AfterPass = Callable[[fx.Graph], None]


@building()
def simplify(graph: fx.Graph, after_pass: AfterPass = lambda _: None) -> fx.Graph:
    """Returns a copy with one spelling of each thing, for any device."""
    graph = copy(graph)
    prune(graph)
    remember_layouts(graph)
    if depends_on_layout(graph):
        return graph
    while sweep(graph) + merge_repeats(graph):
        after_pass(graph)
    return graph


def is_on_cpu(graph: fx.Graph) -> bool:
    return all(value(node).is_cpu for node in graph.nodes if is_tensor(node))


@building()
def optimize(
    graph: fx.Graph, after_pass: AfterPass = lambda _: None, *, live: bool = False, merge: bool = True
) -> fx.Graph:
    """Returns a copy of a simplified graph that has less to do, and on the CPU suits its native code.

    `live` weights change between calls. Without `merge`, siblings stay apart and the batch stays as it is.
    """
    if depends_on_layout(graph) or any(map(mutates, graph.nodes)):
        return graph
    graph, native = copy(graph), is_on_cpu(graph)
    rules = OPTIMIZATIONS if native else ECONOMIES
    constant = Fixed(graph, weights(graph))
    fixed = Fixed(graph, []) if live else constant

    def settle() -> None:
        after_pass(graph)
        while sweep(graph, fixed=constant) + merge_repeats(graph) + sweep(graph, rules, fixed):
            after_pass(graph)

    check_by_row(graph)
    settle()
    compute_only_what_is_used(graph, constant)
    settle()
    if not merge:
        return graph
    if merge_products(graph, fixed):
        after_pass(graph)
    while merge_pointwise(graph, fixed):
        after_pass(graph)
    take_parts_back(graph)
    settle()
    if native and not live:  # On long sequences, only a packed weight beats ATen's products.
        cut_into_tokens(graph, constant)
        after_pass(graph)
    return graph
