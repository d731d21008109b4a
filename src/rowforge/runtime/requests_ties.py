"""Gives shared inputs the batch's size, in a model that never makes the two equal, as when it returns both towers."""

import re
from dataclasses import replace

from rowforge.runtime.captured import Captured, Variant
from rowforge.runtime.sizes import Sizes, evaluate, is_symbol, symbols_in
from rowforge.runtime.stored_graphs import decode_graph, encode_graph


def tied(captured: Captured, places: list[int]) -> Captured:
    """For calls in which those inputs have the same first size."""
    weights = dict(captured.weights)
    variants = []
    for variant in captured.variants:
        if sizes := _equated(variant.sizes, {variant.sizes.shapes[at][0] for at in places}):
            stored = encode_graph(variant.graph, weights)  # Reading it back infers every shape again.
            graph, sizes = decode_graph(stored, captured.structure, sizes, weights, lambda device: device, moves=False)
            variants.append(Variant(sizes, graph, variant.returns))
    return replace(captured, variants=tuple(variants), weights=weights) if variants else captured


def _equated(sizes: Sizes, formulas: set[str]) -> Sizes | None:
    """With one size for all of `formulas`, or None if the graph is only for calls where they differ."""
    symbols = sorted(filter(is_symbol, formulas))
    common, *different = formulas.difference(symbols) or symbols[:1]

    def renamed(formula: str) -> str:
        formula = re.sub(r"s\d+", lambda name: common if name[0] in symbols else name[0], formula)
        return formula if symbols_in(formula) else str(evaluate(formula, {}))

    conditions = dict.fromkeys(map(renamed, sizes.conditions))
    hints = {name: hint for name, hint in sizes.hints.items() if name == common or name not in symbols}
    if different or not all(evaluate(condition, hints) for condition in conditions):
        return None
    return Sizes(tuple(tuple(map(renamed, x)) for x in sizes.shapes), tuple(filter(symbols_in, conditions)), hints)
