"""A graph as JSON, and back. Every shape is inferred again, so none is taken from a file on trust."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import Unsupported
from rowforge.core.graph import call, fake_mode, prune, size, value
from rowforge.runtime.portable import moved
from rowforge.runtime.sizes import Sizes, evaluate
from rowforge.runtime.structure import Structure
from rowforge.runtime.terms import COND, Place, decode, decode_operator, encode, encode_operator
from rowforge.torch_compat import (
    assumptions,
    python_dispatcher,
    python_source,
    symbolic_mode,
    tree_leaves,
    unguarded_choice,
)


def encode_graph(graph: fx.Graph, weights: Mapping[str, Any]) -> list[Any]:
    """A branch of `torch.cond` is among the weights, and is written in place."""
    numbers, inputs = {node: number for number, node in enumerate(graph.nodes)}, count()
    nodes: list[Any] = []
    for node in graph.nodes:
        held = weights.get(str(node.target) if node.op == "get_attr" else node.meta.get("weight", ""))
        if isinstance(held, fx.GraphModule):
            nodes.append({"branch": encode_graph(held.graph, dict(held.named_children()))})
        elif node.op == "get_attr":
            raise Unsupported("A model that makes a tensor from numbers inside torch.cond can't be saved.")
        elif node.op == "placeholder":
            named = held is not None and {"weight": node.meta["weight"], "dtype": encode(value(node).dtype)}
            nodes.append(named or {"input": next(inputs)})
        elif node.op == "output":
            nodes.append({"output": encode(list(node.args[0]), numbers)})
        else:
            args, kwargs = encode(list(node.args), numbers), {k: encode(v, numbers) for k, v in node.kwargs.items()}
            nodes.append({"op": encode_operator(node.target), "args": args, "kwargs": kwargs})
    return nodes


def decode_graph(
    stored: list[Any], structure: Structure, sizes: Sizes, weights: dict[str, Any], place: Place, *, moves: bool
) -> tuple[fx.Graph, Sizes]:
    """Adds any branches to `weights`. With `moves`, the graph was captured on another kind of device."""
    mode, symbols = symbolic_mode(dict(sizes.hints))
    names = {str(size(symbol)): name for name, symbol in symbols.items()}
    for condition in sizes.conditions:
        bool(evaluate(condition, symbols))  # Asking records it, and shape inference may need it.
    shapes, graph, inputs = sizes.at(symbols), fx.Graph(), count()

    def given(entry: dict[str, Any]) -> fx.Node:
        node = graph.placeholder(f"given{len(graph.nodes)}")
        if "branch" in entry:
            weights[name := f"branch {len(weights)}"] = _branch(entry["branch"], place)
            node.meta |= {"weight": name, "val": None}
        elif "weight" in entry:
            fake: Tensor = mode.from_tensor(weights[entry["weight"]], static_shapes=True)
            node.meta |= {"weight": entry["weight"], "val": fake.to(decode(entry.get("dtype")) or fake.dtype)}
        elif entry["input"] == (at := next(inputs)):
            with mode:
                fake = torch.empty(shapes[at], dtype=structure.slots[at].dtype, device=structure.slots[at].device)
            node.meta |= {"argument": structure.labels[at], "val": fake}
        else:
            raise ValueError("its inputs are out of order.")
        return node

    def add(target: Any, *args: Any, **kwargs: Any) -> Any:
        if target is COND:
            return _cond(graph, weights, *args)
        with unguarded_choice(target, mode):
            return (moved if moves else call)(graph, target, *args, **kwargs)

    _fill(graph, stored, place, given, add)
    prune(graph)
    # Shapes hold only where all that inference assumed is true, whatever the file's own conditions are.
    found = [python_source(x) for x in assumptions(mode, {x for s in symbols.values() for x in _free(size(s))})]
    tied = {old: python_source(size(symbols[name])) for old, name in names.items()}
    found += [f"{old} == {now}" for old, now in tied.items() if now != old]
    found = [re.sub(r"s\d+", lambda match: names[match[0]], condition) for condition in found]
    return graph, replace(sizes, conditions=tuple(dict.fromkeys([*sizes.conditions, *found])))


def _free(extent: Any) -> set[Any]:
    return getattr(extent, "free_symbols", set())


def _fill(
    graph: fx.Graph, stored: list[Any], place: Place, given: Callable[..., fx.Node], add: Callable[..., Any]
) -> None:
    nodes: list[Any] = []
    for entry in stored:
        if "op" in entry:
            target, args = decode_operator(entry["op"]), decode(entry["args"], nodes, place)
            kwargs = {name: decode(term, nodes, place) for name, term in entry["kwargs"].items() if name.isidentifier()}
            listed = target is operator.getitem and isinstance(args[0], list)
            nodes.append(args[0][args[1]] if listed else add(target, *args, **kwargs))
        elif "output" in entry:
            graph.output(tuple(decode(entry["output"], nodes, place)))
        else:
            nodes.append(given(entry))


def _branch(stored: list[Any], place: Place) -> fx.GraphModule:
    """ATen runs all of it, and so checks its shapes."""
    graph, inner = fx.Graph(), {}

    def given(entry: dict[str, Any]) -> fx.Node:
        name = f"given{len(graph.nodes)}"
        if "branch" not in entry:
            return graph.placeholder(name)
        inner[name] = _branch(entry["branch"], place)
        return graph.get_attr(name)

    _fill(graph, stored, place, given, lambda target, *args, **kwargs: graph.call_function(target, args, kwargs))
    return fx.GraphModule(inner, graph)


def _cond(graph: fx.Graph, weights: Mapping[str, Any], *args: Any) -> fx.Node:
    _, *branches, operands = args
    with fake_mode(graph), python_dispatcher():
        first, second = (weights[x.meta["weight"]](*fx.map_arg(operands, value)) for x in branches)

    def kinds(results: Any) -> list[Any]:
        return [(x.dtype, *map(size, x.shape)) if isinstance(x, Tensor) else x for x in tree_leaves(results)]

    if kinds(first) != kinds(second):
        raise ValueError("the branches of a torch.cond give different shapes.")
    node = graph.call_function(COND, args)
    node.meta["val"] = first
    return node
