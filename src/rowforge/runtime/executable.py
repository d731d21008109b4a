"""Turns a staged graph into a function, with all that the weights alone decide done beforehand."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadInput, Overlap
from rowforge.core.graph import (
    Fallback,
    copy,
    derived_from,
    inputs,
    is_static,
    is_tensor,
    mutates,
    outputs,
    sizes,
    value,
    view_chain,
    weights,
)
from rowforge.core.layouts import laid_out, restore_layouts
from rowforge.runtime.plan import Plan
from rowforge.torch_compat import without_autocast

aten = torch.ops.aten


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


QUICKER: dict[Any, Any] = {  # To call from Python.
    aten.select.int: torch.select,
    aten.reshape.default: torch.reshape,
    aten.sym_size.int: Tensor.size,
    aten.nonzero.default: torch.nonzero,
    aten._assert_scalar.default: _require,
}


@dataclass(frozen=True)
class Staged:
    """What a back end makes of a graph: one with the same placeholders and outputs, whose nodes call anything."""

    graph: fx.Graph
    plan: Plan
    own: frozenset[fx.Node] = frozenset()  # Nodes that neither autograd nor autocast can affect.


def unstaged(graph: fx.Graph, fallbacks: Sequence[Fallback] = ()) -> Staged:
    """With no back end: ATen runs all of it."""
    graph = copy(graph)
    restore_layouts(graph)
    return Staged(graph, Plan([], list(fallbacks)))


class Executable:
    """Call `run(constants, *live weights, *inputs)`, with what `fold` made of the weights that aren't live."""

    def __init__(self, result: Staged, live: Sequence[str] = ()) -> None:
        staged, self.plan = result.graph, result.plan
        named = {node.meta["weight"]: node for node in weights(staged)}
        constant = derived_from(staged, [node for node in weights(staged) if node.meta["weight"] not in live])
        self._folded = [node for node in staged.nodes if node in constant]
        self._kept = [node for node in self._folded if not node.users.keys() <= constant]
        forward = _function(staged, constant, self._kept, [*(named[name] for name in live), *inputs(staged)])
        only_kernels = all(node in result.own or node in constant for node in staged.nodes)
        self.run: Callable[..., Sequence[Any]] = forward if only_kernels else _plainly(forward)

    def fold(self, tensors: Mapping[str, Any], memo: dict[Any, Any]) -> tuple[Any, ...]:
        """Through `memo`, graphs for different batch sizes share their packed weights."""
        values: dict[fx.Node, Any] = {}

        def evaluate() -> None:
            for node in self._folded:
                if node.op == "placeholder":
                    values[node] = _as_compiled(node, tensors)
                    continue
                key = node.target, repr(fx.map_arg((node.args, node.kwargs), lambda x: f"@{id(values[x])}"))
                if key not in memo:
                    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    memo[key] = node.target(*args, **kwargs)
                values[node] = memo[key]

        _plainly(evaluate)()
        return tuple(values[node] for node in self._kept)


def _as_compiled(node: fx.Node, tensors: Mapping[str, Any]) -> Any:
    """Native code takes a weight's size on trust, and the weight may come from a damaged file."""
    found = tensors.get(name := node.meta["weight"])
    expected = is_tensor(node) and is_static(sizes(node)) and (value(node).dtype, sizes(node))
    if expected and (found is None or (found.dtype, found.shape) != expected):
        raise BadInput(f"The model is damaged: its weight {name} has to be {expected[0]} {list(expected[1])}.")
    return found


def _plainly(function: Callable[..., Any]) -> Callable[..., Any]:
    """The graph has its casts written out and is for inference, whatever modes the caller is in."""

    def run(*args: Any) -> Any:
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext(), without_autocast():
            return function(*args)

    return run


def _function(
    staged: fx.Graph, constant: set[fx.Node], kept: list[fx.Node], parameters: list[fx.Node]
) -> Callable[..., Any]:
    graph = fx.Graph()
    constants = graph.placeholder("constants")
    copies = {node: graph.placeholder(f"argument{index}") for index, node in enumerate(parameters)}
    copies |= {node: graph.call_function(operator.getitem, (constants, index)) for index, node in enumerate(kept)}
    for written in {node.all_input_nodes[0] for node in filter(mutates, staged.nodes)}.intersection(parameters):
        others = [copies[node] for node in parameters if node is not written]
        graph.call_function(_refuse_overlap, (copies[written], others))
    for node in staged.nodes:
        if node not in constant and node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = node.target if node.kwargs else QUICKER.get(node.target, node.target)

    def returned(node: fx.Node) -> fx.Node:
        """A caller who writes to a result must not reach the weights."""
        chain = view_chain(node)
        while chain[-1].target is laid_out:
            chain += view_chain(chain[-1].all_input_nodes[0])
        return graph.call_function(_unshared, (copies[node],)) if constant.intersection(chain) else copies[node]

    graph.output(fx.map_arg(tuple(outputs(staged)), returned))
    return fx.GraphModule({}, graph).forward


def _unshared(result: Any) -> Any:
    return result.clone() if isinstance(result, Tensor) else result


def _refuse_overlap(written: Tensor, others: Sequence[Any]) -> None:
    """The graph was traced as if its arguments were apart, and makes its writes last."""
    start, end = _span(written)
    spans = (_span(other) for other in others if isinstance(other, Tensor) and other.device == written.device)
    if any(max(start, other_start) < min(end, other_end) for other_start, other_end in spans):
        raise Overlap("The model writes to an argument that shares memory with another. Pass a copy of one of them.")


def _span(x: Tensor) -> tuple[int, int]:
    reach = sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True)) + 1
    return x.data_ptr(), x.data_ptr() + (reach * x.element_size() if x.numel() else 0)
