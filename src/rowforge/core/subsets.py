"""Rows that the data picks, as a mask does for an expert. How many there are is known only in the middle of a call."""

import operator

import sympy
import torch
from torch import Tensor, fx

from rowforge.core.graph import Size, inputs, is_repeatable, is_tensor, sizes


def positions(mask: Tensor) -> Tensor:
    """Where the flattened mask is true."""
    return torch.from_numpy(mask.numpy().ravel().nonzero()[0])  # On a large batch, ATen takes five times as long.


positions.tags = (torch.Tag.dynamic_output_shape,)  # type: ignore[attr-defined]


def counters(graph: fx.Graph) -> dict[Size, fx.Node]:
    """For each such number of rows, the first value that is so long."""
    given = {symbol for x in inputs(graph) if is_tensor(x) for n in sizes(x) for symbol in sympy.S(n).free_symbols}
    found: dict[Size, fx.Node] = {}
    for node in graph.nodes:
        producer = node.all_input_nodes[0] if node.target is operator.getitem else node
        if is_tensor(node) and not is_repeatable(producer):
            for count in sizes(node)[:1]:
                if isinstance(count, sympy.Symbol) and count not in given:
                    found.setdefault(count, node)
    return found
