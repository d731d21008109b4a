"""Runs the work of a small batch axis beside that of a large one, for a CUDA graph to record.

The layers of a request's one user are bound by reading their weights, and those of its many ads by arithmetic.
Casts of live weights go with the former.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import is_random, is_tensor, sizes, value
from rowforge.gpu.fuse import launches

_SMALLER = 8  # How many times smaller an axis has to be, since its values are all kept until the end.


class TwoStreams(fx.Interpreter):
    def __init__(self, body: fx.GraphModule, arguments: Sequence[Any], side: torch.cuda.Stream) -> None:
        super().__init__(body)
        self.extra_traceback = False
        self._arguments, self._side, self._aside = arguments, side, _aside(body.graph, arguments)

    def launch(self) -> Any:
        main = torch.cuda.current_stream()
        self._done: dict[fx.Node, tuple[torch.cuda.Event, Any]] = {}
        self._side.wait_stream(main)
        try:
            return self.run(*self._arguments)
        finally:
            main.wait_stream(self._side)
            self._done.clear()

    def run_node(self, n: fx.Node) -> Any:
        if n not in self._aside:
            for source in self._done.keys() & n.all_input_nodes:
                self._done[source][0].wait()
            return super().run_node(n)
        with torch.cuda.stream(self._side):
            result = super().run_node(n)
            if not n.users.keys() <= self._aside:  # Freed, it could be overwritten while main reads it.
                self._done[n] = self._side.record_event(), result
        return result


def _aside(graph: fx.Graph, arguments: Sequence[Any]) -> set[fx.Node]:
    """The nodes that need nothing but weights and values along the small axis, which may be fixed, as one user is."""
    placeholders = graph.find_nodes(op="placeholder")
    given = zip(placeholders, arguments, strict=True)
    extents = {sizes(node)[0]: len(x) for node, x in given if isinstance(x, Tensor) and is_tensor(node) and x.ndim}
    small = {extent for extent, count in extents.items() if count * _SMALLER <= max(extents.values())}
    fixed = {placeholders[0], placeholders[1], *placeholders[1].users}
    fixed |= {node for node in placeholders if not is_tensor(node)}
    aside = {node for node in placeholders if is_tensor(node) and value(node).ndim and sizes(node)[0] in small}
    for node in graph.nodes:
        sources = set(node.all_input_nodes) - fixed
        if node.op in ("placeholder", "output") or node in fixed or is_random(node):
            continue
        if not sources and not launches(node):  # Arithmetic on sizes, or a view of a weight.
            fixed.add(node)
        elif sources <= aside and (not is_tensor(node) or small.issuperset(_varying(node))):
            aside.add(node)
    return aside - set(placeholders)


def _varying(node: fx.Node) -> list[Any]:
    return [extent for extent in sizes(node) if not isinstance(extent, int)]
