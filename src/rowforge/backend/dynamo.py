"""Reads and cuts Dynamo's graphs. They call PyTorch's Python functions, and autograd hasn't seen them yet."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import size
from rowforge.torch_compat import MODE_SWITCHES, backend_fake_mode, is_written, storage_id, tensors_of

Compiled = Callable[..., Any]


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


def ancestors(nodes: Collection[fx.Node], through: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """`nodes` and what they need, followed only `through` some."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        if through(node := waiting.pop()):
            waiting += (new := [x for x in node.all_input_nodes if x not in found])
            found.update(new)
    return found


def trained(graph: fx.Graph) -> set[fx.Node]:
    """The calls that are made with gradients on, and that a result's gradient reaches."""
    enabled, recorded = torch.is_grad_enabled(), set()
    for node in graph.nodes:
        if node.target is MODE_SWITCHES[0]:
            enabled = bool(node.args[0])
        elif enabled and needs_gradient(node):
            recorded.add(node)
    return recorded & ancestors(graph.output_node().all_input_nodes, recorded.__contains__)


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
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in (*taken, *passed)}
        for node, placeholder in copies.items():
            placeholder.meta = dict(node.meta) if node in taken else {"example_value": example(node)}
        for node in self._whole.nodes:
            if node in nodes and node not in copies and node.op != "output":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(fx.map_arg(results, copies.__getitem__)))
        inputs = [*map(self._given.__getitem__, taken), *(stand_in(example(node)) for node in passed)]
        return Piece(fx.GraphModule({}, graph), inputs), list(taken.values())


def stand_in(like: Tensor) -> Tensor:
    """An input for the compilers, which work in a fake mode of their own with the same symbols."""
    with backend_fake_mode():
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return fake.requires_grad_(like.requires_grad)
