"""Lets an assignment to some rows write where they lie. Or each expert that fills in its own would copy the batch."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import derived_from, seen_through_views, weights
from rowforge.torch_compat import tree_leaves

aten = torch.ops.aten


def _unless_empty(put: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In a small batch, most experts get no rows."""

    def put_rows(x: Tensor, dim: int, places: Tensor, rows: Tensor, **options: Any) -> Tensor:
        return put(x, dim, places, rows, **options) if places.numel() or rows.numel() else x

    return put_rows


_IN_PLACE: dict[Any, Any] = {
    aten.index_copy.default: _unless_empty(Tensor.index_copy_),
    aten.index_add.default: _unless_empty(Tensor.index_add_),
    aten.index_put.default: aten.index_put_.default,
}


def may_overwrite(node: fx.Node, native: Container[fx.Node], done: Container[fx.Node]) -> bool:
    """Whether its first argument is memory that this call made, and that only nodes which are `done` read too."""
    if node.target not in _IN_PLACE:
        return False
    x, *others = tree_leaves((node.args, node.kwargs))
    readers = [reader for reader in seen_through_views(x) if reader not in done]
    return (x in native or x.target in _IN_PLACE) and readers == [node] and all(other is not x for other in others)


def overwrite(staged: fx.Graph, nodes: list[fx.Node]) -> None:
    """A region that reads no input is run once, and every call has its result."""
    folded = derived_from(staged, weights(staged))
    for node in nodes:
        if node.args[0] not in folded:
            node.target = _IN_PLACE[node.target]
            node.meta.pop("layouts", None)
