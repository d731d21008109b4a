"""Questions about the nodes of a traced graph, shared by the analyses."""

import operator
from typing import Any

from torch import fx

from rowforge.core.allowed import name_of
from rowforge.core.graph import is_tensor, is_view
from rowforge.torch_compat import OpOverload, named_arguments

BAGS = ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
GATHERS = ("index", "index_select", "gather", "embedding", "take_along_dim")
_COPIES = ("clone", "_to_copy", "to", "type_as", "lift_fresh_copy", "repeat", "constant_pad_nd", "pad", "flip", "roll")


def name(node: fx.Node) -> str:
    return name_of(node.target) if node.op == "call_function" else ""


def arguments(node: fx.Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, node.kwargs) if isinstance(node.target, OpOverload) else {}


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    if (position := list(arguments(node)).index(name)) < len(node.args):
        node.update_arg(position, value)
    elif name in node.kwargs:
        node.update_kwarg(name, value)


def shape(node: Any) -> tuple[int, ...]:
    """Empty for whatever isn't a tensor."""
    return tuple(node.meta["val"].shape) if is_tensor(node) else ()


def results(node: fx.Node) -> dict[int | None, fx.Node]:
    """The nodes that hold an operator's tensors, by their place among its results."""
    if is_tensor(node):
        return {None: node}
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}  # type: ignore[misc]


def outputs(graph: fx.Graph) -> list[fx.Node]:
    return graph.output_node().all_input_nodes


def rearranges(node: fx.Node) -> bool:
    """Whether its values are those of its first operand."""
    return is_view(node) or node.target is operator.getitem or name(node) in _COPIES


def weight_operand(node: fx.Node) -> tuple[fx.Node, fx.Node, int] | None:
    """For a matrix product or convolution: the operand in the weight's place, the other one, and the fan-in."""
    op, args = name(node), [arg for arg in node.args if is_tensor(arg)]
    pair: Any = None
    if op in ("mm", "addmm", "bmm", "baddbmm", "matmul") and len(args) > 1:
        a, b = args[-2:]
        pair = (a, b, shape(a)[-1]) if len(shape(a)) < len(shape(b)) else (b, a, shape(a)[-1])
    elif op == "linear" or (op.lstrip("_").startswith("conv") and "weight" in arguments(node) and "backward" not in op):
        pair = args[1], args[0], args[1].meta["val"].numel() // max(shape(args[1])[0], 1)  # type: ignore[union-attr]
    return pair


def maker(node: fx.Node) -> fx.Node:
    return maker(node.all_input_nodes[0]) if node.target is operator.getitem else node
