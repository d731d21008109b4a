"""Tells a graph's weights from its inputs and gradients, where the text doesn't."""

from typing import Any

from torch import fx

from rowforge.readers import nodes
from rowforge.readers.batch import ADVICE, NoBatchAxis
from rowforge.readers.stand_ins import Needs
from rowforge.readers.values import Slot


def _is_backward(slots: list[Slot]) -> bool:
    """A backward graph takes gradients and saved activations. A joint one takes only what its forward graph does."""
    kinds = {slot.name.partition("_")[0] for slot in slots if slot.is_argument and nodes.is_tensor(slot.node)}
    return "tangents" in kinds and bool(kinds - {"tangents", "primals"})


def gradient_axes_of(slots: list[Slot]) -> dict[fx.Node, int]:
    if not _is_backward(slots):
        return {}
    gradients = [slot.node for slot in slots if slot.name.startswith("tangents") and nodes.shape(slot.node)]
    if not gradients:
        raise NoBatchAxis(f"no gradient of this backward graph has a batch axis. {ADVICE}")
    return {node: 0 for node in gradients if node}


def weights_of(slots: list[Slot], needs: Needs) -> set[fx.Node]:
    """Those that the text calls weights, and where it doesn't say, those that are used as weights are."""
    # In a backward graph, activations stand in the weight's place of products too.
    trusted = "primals" if _is_backward(slots) else ""
    return {
        slot.node
        for slot in slots
        if slot.node
        and (needs.of[slot.node].weight and slot.name.startswith(trusted) if slot.is_weight is None else slot.is_weight)
    }


def inputs_of(slots: list[Slot], batched: set[fx.Node], weights: set[fx.Node]) -> set[Any]:
    used = [slot for slot in slots if slot.is_argument and nodes.is_tensor(slot.node) and slot.node and slot.node.users]
    named = {slot.node for slot in used if slot.is_weight is False}
    if batched:
        return named | batched
    # Without a batch axis to go by, vectors that the text doesn't name are most likely scales and biases.
    others = [slot.node for slot in used if slot.is_weight is None and slot.node not in weights]
    shaped = [node for node in others if len(nodes.shape(node)) > 1 or not node.meta["val"].is_floating_point()]  # type: ignore[union-attr]
    return named | set(shaped or others) or {slot.node for slot in used if not slot.is_weight}
