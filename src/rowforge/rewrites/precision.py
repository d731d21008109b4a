"""The lossy rewrites: products and tables in int8 or bfloat16. They run last, on the layers that a choice names."""

import operator
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from rowforge.core import ops
from rowforge.core.graph import arguments, call, copy, derived_from, family, is_static, prune, sizes, value, weights
from rowforge.rewrites.rule import replace
from rowforge.rewrites.shapes import cast

aten = torch.ops.aten

DTYPES = {"int7": torch.int8, "int8": torch.int8, "bf16": torch.bfloat16}  # From the coarsest. "int7" is for products.
FLOATS = (torch.float32, torch.bfloat16)  # What a layer may be narrowed from.
Choice = Mapping[str, str]  # The precision of each layer, by name. One that isn't named stays as it is.

_SMALLEST = (16, 32)  # A product with fewer outputs or inputs costs more to round than it saves.
_TINY = torch.finfo(torch.float32).tiny


def scales_of(layer: str) -> str:
    """The name of the weight that holds an int8 layer's scales: a table's by column, a product's by input."""
    return f"{layer}:scales"


def tables(graphs: Iterable[fx.Graph]) -> set[str]:
    """The weights that are only ever looked up in."""
    nodes = [node for graph in graphs for node in weights(graph)]
    other = [node for node in nodes if not all(_looks_up(user, node) for user in node.users)]
    return {node.meta["weight"] for node in nodes if node.users} - {node.meta["weight"] for node in other}


def products(graph: fx.Graph) -> dict[fx.Node, str]:
    """Those worth narrowing, each with a name that comes from its weights, and so is the same in any graph."""
    constants, names = derived_from(graph, weights(graph)), {}
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        weight = arguments(node)["weight"]
        if weight in constants and node not in constants and value(weight).dtype in FLOATS and is_static(sizes(weight)):
            columns, depth = sizes(weight)
            if columns >= _SMALLEST[0] and _SMALLEST[1] <= depth <= ops.DEEPEST:
                names[node] = _name(weight)
    return names


def narrowed(graph: fx.Graph, choice: Choice) -> fx.Graph:
    """Returns a copy that takes the chosen tables in their new dtypes, and the scales of int8 layers."""
    if not choice:
        return graph
    graph = copy(graph)
    for node, name in products(graph).items():
        if name in choice:
            with graph.inserting_before(node):
                lower = _bfloat16_product if choice[name] == "bf16" else partial(_int8_product, int(choice[name][-1]))
                replace(node, lower(node, name, *arguments(node).values()))
    for table in weights(graph):
        if (name := table.meta["weight"]) in choice and all(_looks_up(user, table) for user in table.users):
            _narrow_table(table, name, DTYPES[choice[name]])
    prune(graph)
    return graph


def int8_weight(weight: Tensor, scales: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For inputs times `scales`. Returns bytes that keep the promise of `ops.quantized_linear`, and each row's step."""
    weight = weight.float() / scales
    pairs = ops.RUNS[bits]
    runs = functional.pad(weight, (0, -weight.shape[1] % (4 * pairs))).unflatten(1, (-1, pairs, 2, 2))
    worst = torch.maximum(runs.relu().sum((2, 4)), (-runs).relu().sum((2, 4))).amax((1, 2))
    room = (2**15 - 1) // (2**bits - 1) - pairs  # Rounding may add a half to each weight.
    step = torch.maximum(weight.abs().amax(1) / 127, worst / room).clamp(min=_TINY)
    return (weight / step[:, None]).nan_to_num(0).round().to(torch.int8), step


def _looks_up(user: fx.Node, table: fx.Node) -> bool:
    return family(user) in (ops.bag, aten.embedding) and user.args[0] is table and table not in user.args[1:]


def _name(weight: fx.Node) -> str:
    """A weight that is computed, from a norm folded into it say, is told apart by a checksum of the computation."""
    if "weight" in weight.meta:
        return f"{weight.meta['weight']} product"
    found: dict[fx.Node, str] = {}

    def describe(node: fx.Node) -> Any:
        if node not in found:
            how = node.meta.get("weight") or (getattr(node.target, "__name__", ""), fx.map_arg(node.args, describe))
            found[node] = f"{zlib.crc32(repr(how).encode()):08x}"
        return found[node]

    checksum = describe(weight)
    sources = [node for node in found if "weight" in node.meta]
    largest = max(sources, key=lambda node: value(node).numel(), default=None)
    return f"{largest.meta['weight'] if largest else 'constant'} product {checksum}"


def _scales(graph: fx.Graph, layer: str, like: fx.Node) -> fx.Node:
    """One for each place along the last axis of `like`."""
    if found := [node for node in weights(graph) if node.meta["weight"] == scales_of(layer)]:
        return found[0]
    with graph.inserting_before(next(iter(graph.nodes))):
        node = graph.placeholder(f"scales{len(weights(graph))}")
    node.meta |= {"weight": scales_of(layer), "val": value(like).new_empty(sizes(like)[-1], dtype=torch.float32)}
    return node


def _biased(node: fx.Node, y: fx.Node, bias: fx.Node | None) -> fx.Node:
    return cast(call(node.graph, aten.add.Tensor, y, bias) if bias else y, value(node).dtype)


def _bfloat16_product(node: fx.Node, _: str, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
    y = call(node.graph, aten.linear.default, cast(x, torch.bfloat16), cast(weight, torch.bfloat16))
    return _biased(node, cast(y, value(node).dtype), bias)


def _int8_product(bits: int, node: fx.Node, name: str, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node:
    graph, scales = node.graph, _scales(node.graph, name, weight)
    both = call(graph, int8_weight, weight, scales, bits)
    integers, step = (call(graph, operator.getitem, both, index) for index in range(2))
    y = call(graph, ops.quantized_linear, call(graph, aten.mul.Tensor, x, scales), integers, bits)
    return _biased(node, call(graph, aten.mul.Tensor, y, step), bias)


def _narrow_table(table: fx.Node, name: str, dtype: torch.dtype) -> None:
    graph, computed = table.graph, torch.float32 if dtype is torch.int8 else dtype
    table.meta["val"] = value(table).to(dtype)
    for node in list(table.users):
        with graph.inserting_before(node):
            rest: list[Any] = list(node.args[1:])
            if node.target is ops.bag and rest[2]:
                rest[2] = cast(rest[2], computed)  # The weights of the ids.
            y = call(graph, node.target, cast(table, computed), *rest, **node.kwargs)  # type: ignore[arg-type]
            if dtype is torch.int8:
                y = call(graph, aten.mul.Tensor, y, _scales(graph, name, table))
            replace(node, cast(y, value(node).dtype))
