"""The lookups that run ahead of a training graph: those with sparse gradients, which no compiler takes, and bags."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import fx

from rowforge.backend.dynamo import changes, needs_gradient
from rowforge.core.graph import ancestors


def lookup_arguments(node: fx.Node) -> dict[str, Any]:
    """By name. Empty for any other call, and for a lookup that gets no gradient."""
    if node.target not in (F.embedding, F.embedding_bag) or not needs_gradient(node):
        return {}
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return bound.arguments


def is_sparse(node: fx.Node) -> bool:
    return bool(lookup_arguments(node).get("sparse"))


def can_go_first(lookup: fx.Node) -> bool:
    """Whether it needs nothing but a table and ids, and nothing writes to any of them."""
    return not any(changes(x) or (x is not lookup and needs_gradient(x)) for x in ancestors([lookup]))
