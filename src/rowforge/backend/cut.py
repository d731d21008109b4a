"""Cuts a graph in two, so that each part can have a compiler of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.backend.dynamo import example, is_free, is_switch
from rowforge.core.graph import ancestors, subgraph
from rowforge.torch_compat import backend_fake_mode

Compiled = Callable[..., Any]


@dataclass(frozen=True)
class Piece:
    """A graph, with what to compile it for."""

    module: fx.GraphModule
    inputs: Sequence[Any]


class Cut:
    """Runs some calls `first`, and the `rest` after them. The first must be closed under what they need."""

    def __init__(self, whole: Piece, early: set[fx.Node]) -> None:
        graph = whole.module.graph
        given = dict(zip(graph.find_nodes(op="placeholder"), whole.inputs, strict=True))
        early = early - given.keys()
        late = ancestors([x for x in graph.nodes if x not in early and x not in given], lambda x: x not in early)
        late = ancestors(late, lambda x: x in early and is_free(x))
        self.crossing = [node for node in graph.nodes if node in early and node in late and not is_free(node)]
        early = ancestors([*early, *filter(is_switch, graph.nodes)])
        self._whole, self._given = graph, given
        self.first, self._first_takes = self._piece(early, [], self.crossing)
        self.rest, self._rest_takes = self._piece(late, self.crossing, graph.output_node().args[0])

    def joined(self, first: Compiled, rest: Compiled) -> Compiled:
        first_takes, rest_takes = self._first_takes, self._rest_takes

        def run(*args: Any) -> Any:
            return rest(*map(args.__getitem__, rest_takes), *first(*map(args.__getitem__, first_takes)))

        return run

    def _piece(self, nodes: set[fx.Node], passed: list[fx.Node], results: Any) -> tuple[Piece, list[int]]:
        """Every piece takes all the sizes, since those of its tensors may be made of any."""
        taken = {x: at for at, x in enumerate(self._given) if x in nodes or not isinstance(example(x), Tensor)}
        inside = [
            x for x in self._whole.nodes if x in nodes and x not in taken and x not in passed and x.op != "output"
        ]
        graph = subgraph([*taken, *passed], inside, results)
        for node, placeholder in zip((*taken, *passed), graph.nodes, strict=False):
            placeholder.meta = dict(node.meta) if node in taken else {"example_value": example(node)}
        inputs = [*map(self._given.__getitem__, taken), *(stand_in(example(node)) for node in passed)]
        return Piece(fx.GraphModule({}, graph), inputs), list(taken.values())


def stand_in(like: Tensor) -> Tensor:
    """An input for the compilers, which work in a fake mode of their own with the same symbols."""
    with backend_fake_mode():
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return fake.requires_grad_(like.requires_grad)
