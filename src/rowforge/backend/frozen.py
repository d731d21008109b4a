"""Finds the part of a training graph that no gradient passes through, such as a frozen encoder under its adapter."""

from torch import Tensor, fx, nn

from rowforge.backend.cut import Cut, Piece
from rowforge.backend.dynamo import changes, example, is_free, needs_gradient
from rowforge.core.graph import ancestors
from rowforge.torch_compat import tensors_of


def cut_frozen(whole: Piece) -> Cut | None:
    """None if there is no such part, or if it uses no weight, and so is too slight to be worth a call of its own."""
    barred: set[fx.Node] = set()
    while part := _frozen_part(whole.module.graph, barred):
        cut = Cut(whole, part)
        # What is written in place has to stay on one side, with all that reads it.
        if not (torn := [x for x in cut.crossing if changes(x) or not isinstance(example(x), Tensor)]):
            return cut if cut.crossing else None
        barred.update(torn)
    return None


def _frozen_part(graph: fx.Graph, barred: set[fx.Node]) -> set[fx.Node]:
    known = {node for node in graph.find_nodes(op="placeholder") if not changes(node)}
    weights = {node for node in known if isinstance(example(node), nn.Parameter)}
    weighted: set[fx.Node] = set()
    for node in graph.nodes:
        taken = node.all_input_nodes
        if node.op == "placeholder" or example(node) is None or node in barred or needs_gradient(node):
            continue
        if known.issuperset(taken) and (is_free(node) or not any(x.requires_grad for x in tensors_of(example(node)))):
            known.add(node)
            if not weighted.isdisjoint(taken):
                weighted.add(node)
            elif not weights.isdisjoint(taken) and isinstance(example(node), Tensor | tuple):
                (weights if is_free(node) else weighted).add(node)
    return ancestors(weighted)
