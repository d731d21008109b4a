"""A graph at fixed sizes: the form in which the tools compare, draw and cut graphs."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import is_tensor, mutates, value
from rowforge.core.trees import leaves, map_leaves
from rowforge.readers import annotations
from rowforge.readers.values import META, aten, blank_like
from rowforge.torch_compat import tensors_of

_KEPT = ("line", "origin", "stands_for")


def static(graph: fx.Graph, examples: Mapping[str, Any] | None = None) -> fx.Graph:
    """A copy with sizes worked out, a meta tensor on each node, a flat tuple of outputs and no unused argument.

    `examples` has the arguments and attributes by name, and both become placeholders. By default they are the graph's.
    """
    fixed = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in sorted(graph.nodes, key=lambda node: node.op not in ("placeholder", "get_attr")):
        if node.op == "output":
            fixed.output(tuple(x for x in leaves(substitute(node.args, copies.get)) if is_tensor(x)))
        elif node.op == "call_function":
            copies[node] = _call(fixed, node, *substitute((node.args, node.kwargs), copies.get, META))
        elif node.users:
            copies[node] = example = value(node) if examples is None else examples[node.name]
            if isinstance(example, Tensor):
                copies[node] = placeholder(fixed, node, example)
                copies[node].meta["was"] = node.name  # FX changes a name such as `input`.
    return fixed


def placeholder(graph: fx.Graph, original: fx.Node, example: Tensor) -> fx.Node:
    node = graph.create_node("placeholder", original.name, name=original.name)
    node.target = node.name
    node.meta = {key: original.meta.get(key) for key in _KEPT} | {"val": blank_like(example)}
    return node


def substitute(tree: Any, change: Callable[[fx.Node], Any], device: torch.device | None = None) -> Any:
    """Replaces the nodes among an operator's arguments and, if `device` is given, the devices."""

    def replaced(leaf: Any) -> Any:
        if isinstance(leaf, fx.Node):
            return change(leaf)
        return device if device and isinstance(leaf, torch.device) else leaf

    return map_leaves(replaced, tree)


def operators(graph: fx.Graph) -> list[fx.Node]:
    """Taking one of an operator's results apart isn't an operator."""
    return [node for node in graph.nodes if node.op == "call_function" and node.target is not operator.getitem]


def type_of(node: fx.Node) -> str:
    """Such as `f32[8, 16]`. Of several results, the first."""
    return ", ".join(annotations.describe(x.dtype, x.shape) for x in tensors_of(value(node))[:1])


def _call(graph: fx.Graph, node: Any, args: Any, kwargs: Any) -> Any:
    operands, keywords = substitute((args, kwargs), lambda x: _copied(value(x)))
    if node.target is aten._assert_tensor_metadata.default:
        return None
    # A view can fail on the strides that the meta device picks. Where it succeeds, reshape is the same.
    result = (aten.reshape.default if node.target is aten.view.default else node.target)(*operands, **keywords)
    if not (tensors_of(result) or mutates(node)):
        return result
    copy = graph.create_node("call_function", node.target, args, kwargs, node.name)
    copy.meta = {key: node.meta.get(key) for key in _KEPT} | {"val": result}
    return copy


def _copied(example: Any) -> Any:
    """An operator may reshape its operand in place."""
    return example.detach() if isinstance(example, Tensor) else example
