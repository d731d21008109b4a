"""Keeps a GPU's half-precision products quick on a CPU that has no instructions for them."""

import math

import torch
from torch import fx

from rowforge.readers import nodes
from rowforge.readers.autocast import HALVES
from rowforge.readers.values import aten, blank
from rowforge.torch_compat import cpu_multiplies

_WORTH_CASTING = 16  # Multiply-adds for each element of the operands.


def widen_products(graph: fx.Graph) -> int:
    """A GPU sums in float32 and rounds once, so casting up and back gives the same arithmetic. Counts the products."""
    count = 0
    for node in list(graph.nodes):
        product = nodes.weight_operand(node)
        if not product or (dtype := node.meta["val"].dtype) not in HALVES or cpu_multiplies(dtype):
            continue
        operands = [x for x in node.all_input_nodes if nodes.is_tensor(x)]
        if math.prod(nodes.shape(node)) * product[2] < _WORTH_CASTING * sum(x.meta["val"].numel() for x in operands):
            continue
        with graph.inserting_before(node):
            for operand in operands:
                node.replace_input_with(operand, _cast(graph, operand, torch.float32))
        with graph.inserting_after(node):
            rounded = _cast(graph, node, dtype)
        for user in set(node.users) - {rounded}:
            user.replace_input_with(node, rounded)
        node.meta["val"] = blank(nodes.shape(node), torch.float32)
        count += 1
    return count


def _cast(graph: fx.Graph, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    cast = graph.call_function(aten._to_copy.default, (node,), {"dtype": dtype})
    cast.meta = {"val": blank(nodes.shape(node), dtype), "line": node.meta.get("line")}
    return cast
