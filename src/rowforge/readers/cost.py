"""The arithmetic and the memory that a traced graph needs, from its shapes alone."""

import math
from itertools import accumulate

import torch
from torch import fx

from rowforge.core.graph import is_view
from rowforge.readers import nodes


def flops(graph: fx.Graph) -> int:
    """Of matrix products, convolutions and attention, with a multiply-add counted as two."""
    total = 0
    for node in graph.nodes:
        if product := nodes.weight_operand(node):
            total += 2 * math.prod(nodes.shape(node)) * product[2]
        elif nodes.name(node) == "scaled_dot_product_attention":
            q, k, v = map(nodes.shape, node.args[:3])
            total += 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])
    return total


def span(tensor: torch.Tensor) -> int:
    """From its first element to its last: gaps between strided elements take memory too."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def size_in_bytes(tensor: torch.Tensor) -> int:
    return max(span(tensor), tensor.numel()) * tensor.element_size()


def peak_bytes(graph: fx.Graph) -> int:
    """The most that intermediate values and outputs hold at once, run one operator at a time."""
    holder: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, int] = {}
    order = {node: index for index, node in enumerate(graph.nodes)}
    for node, index in order.items():
        holder[node] = holder[node.all_input_nodes[0]] if is_view(nodes.maker(node)) else node
        last_use.update({holder[used]: index for used in (node, *node.all_input_nodes)})
    change = [0] * (len(order) + 1)
    for node, last in last_use.items():
        if node.op == "call_function" and nodes.is_tensor(node):
            change[order[node]] += node.meta["val"].nbytes
            change[last + 1] -= node.meta["val"].nbytes
    return max(accumulate(change))
