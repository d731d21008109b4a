"""Questions about Dynamo's graphs. They call PyTorch's Python functions, and autograd hasn't seen them yet."""

from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import ancestors, size
from rowforge.torch_compat import MODE_SWITCHES, is_written, storage_id, tensors_of


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(size, example(node).shape))


def needs_gradient(node: fx.Node) -> bool:
    """Whether autograd records this call."""
    return node.op != "placeholder" and any(x.grad_fn is not None for x in tensors_of(example(node)))


def changes(node: Any) -> bool:
    """Whether the graph ever writes to this value. If not, it can be read earlier or later."""
    return any(map(is_written, tensors_of(example(node))))


def is_switch(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in MODE_SWITCHES


def is_plain(graph: fx.Graph) -> bool:
    """Whether calls can be moved: there is no nested graph, unknown mode, size read from data or unusual tensor."""

    def plain(node: fx.Node) -> bool:
        tensors = tensors_of(example(node))
        ordinary = all(x.layout == torch.strided and hasattr(x, "fake_mode") for x in tensors)
        known = "example_value" in node.meta or node.op == "output" or is_switch(node) or _only_writes(node)
        return (
            node.op not in ("get_attr", "call_module") and ordinary and known and not node.meta.get("unbacked_bindings")
        )

    return all(map(plain, graph.nodes))


def _only_writes(node: fx.Node) -> bool:
    return bool(node.args) and changes(node.args[0])


def is_free(node: fx.Node) -> bool:
    """A size or a view, which both sides of a cut can work out for themselves."""
    if node.op == "placeholder" or "example_value" not in node.meta or changes(node):
        return False
    taken = tensors_of([example(x) for x in node.all_input_nodes if isinstance(example(x), Tensor) or is_free(x)])
    return {*map(storage_id, tensors_of(example(node)))} <= {*map(storage_id, taken)}


def trained(graph: fx.Graph) -> set[fx.Node]:
    """The calls that are made with gradients on, and that a result's gradient reaches."""
    enabled, recorded = torch.is_grad_enabled(), set()
    for node in graph.nodes:
        if node.target is MODE_SWITCHES[0]:
            enabled = bool(node.args[0])
        elif enabled and needs_gradient(node):
            recorded.add(node)
    return recorded & ancestors(graph.output_node().all_input_nodes, recorded.__contains__)
