"""A GPU's bags in training: one launch pools them all, and one more makes the gradients of all their tables."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.autograd.function import Function, once_differentiable

from rowforge.backend.cut import Compiled, Piece, stand_in
from rowforge.backend.dynamo import example, shape, trained
from rowforge.backend.inference import Inference, Options
from rowforge.backend.lookups import can_go_first, lookup_arguments
from rowforge.core.graph import is_static
from rowforge.gpu.indices import power_of_two
from rowforge.gpu.launch import Parameter, Source, binary, dense
from rowforge.gpu.lookups import MOST_TABLES, WIDEST_TABLE

_TILE = 1024
_UNUSUAL = "max_norm", "scale_grad_by_freq", "sparse", "per_sample_weights"

Bag = dict[str, Any]  # The arguments of `F.embedding_bag`.


def merge_bags(graph: fx.Graph) -> list[fx.Node]:
    """Returns the merged calls. They stand last, after their users, until a `Cut` puts them first."""
    if torch.are_deterministic_algorithms_enabled() or not torch.is_grad_enabled():
        return []  # Atomics add in any order.
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    live = trained(graph)
    for node in graph.nodes:
        if (
            node.target is F.embedding_bag
            and node in live
            and _suits(bag := lookup_arguments(node))
            and can_go_first(node)
        ):
            types = [x and example(x).dtype for x in (bag["input"], bag["offsets"])]
            groups[shape(node), bag["mode"], bag["include_last_offset"], *types].append(node)
    runs = (group[at : at + MOST_TABLES] for group in groups.values() for at in range(0, len(group), MOST_TABLES))
    return [_merge(graph, run) for run in runs]


def _suits(bag: Bag) -> bool:
    table = bag["weight"]
    usual = not any(map(bag.get, _UNUSUAL)) and example(table).dtype is torch.float32 and len(shape(table)) == 2
    pooling = bag["mode"] == "sum" or (bag["mode"] == "mean" and bag["padding_idx"] is None)
    fixed = is_static([*shape(table), bag["padding_idx"] or 0]) and 0 not in shape(table)
    return usual and pooling and fixed and shape(table)[1] <= WIDEST_TABLE


def _merge(graph: fx.Graph, run: list[fx.Node]) -> fx.Node:
    bags = list(map(lookup_arguments, run))
    operands = [bag[name] for name in ("weight", "input", "offsets") for bag in bags if bag[name]]
    pool, spread = _pooling(bags, operands), _Spread(bags)

    def pooled(*tensors: Tensor) -> Tensor:
        return _Bags.apply(pool, spread, *tensors)

    with graph.inserting_before(graph.output_node()):
        merged = graph.call_function(pooled, tuple(operands))
        merged.meta["example_value"] = torch.cat(list(map(example, run)), 1)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        parts = graph.call_function(torch.split, (merged, shape(run[0])[1], 1))
    for at, node in enumerate(run):
        with graph.inserting_before(node):
            part = graph.call_method("contiguous", (graph.call_function(operator.getitem, (parts, at)),))
        node.replace_all_uses_with(part, propagate_meta=True)
        graph.erase_node(node)
    return merged


def _pooling(bags: list[Bag], operands: list[fx.Node]) -> Compiled:
    """The inference path's kernel, which also checks every id and offset."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"{node.name}_{at}") for at, node in enumerate(operands)}
    for node, placeholder in zip(operands, graph.nodes, strict=True):
        placeholder.meta = dict(node.meta)
    calls = [{name: given for name, given in bag.items() if name != "norm_type"} for bag in bags]
    results = [graph.call_function(F.embedding_bag, (), fx.map_arg(call, copies.__getitem__)) for call in calls]
    graph.output((graph.call_function(torch.cat, (results, 1)),))
    return Inference.of(
        Piece(fx.GraphModule({}, graph), [stand_in(example(x)) for x in operands]), Options()
    ).compiled()


class _Spread:
    """Adds each bag's gradient to the rows that it pooled. The tables' gradients lie end to end in one matrix."""

    def __init__(self, bags: list[Bag]) -> None:
        first, tables = bags[0], len(bags)
        self.rows, self.width = [shape(bag["weight"])[0] for bag in bags], shape(first["weight"])[1]
        kinds = {"ids": first["input"]} | ({"offsets": first["offsets"]} if first["offsets"] else {})
        lines = [f"which = tl.program_id(0) % {tables}", f"bag = (tl.program_id(0) // {tables}).to(tl.int64)"]
        for at, (bag, limit, base) in enumerate(zip(bags, self.rows, accumulate(self.rows, initial=0), strict=False)):
            padding = -1 if bag["padding_idx"] is None else bag["padding_idx"] % limit
            choice = [f"{name} = {name}{at}" for name in (*kinds, "count")]
            numbers = {"base": base, "limit": limit, "padding": padding}
            choice += [f"{name} = tl.full([], {number}, tl.int64)" for name, number in numbers.items()]
            lines += [f"if which == {at}:", *(f"    {line}" for line in choice)] if at else choice
        lines += _bounds(ragged="offsets" in kinds) + _additions(self.width, tables, mean=first["mode"] == "mean")
        pointers = [
            Parameter(f"{kind}{at}", example(x).dtype, False) for kind, x in kinds.items() for at in range(tables)
        ]
        floats = Parameter("out", torch.float32), Parameter("gradient", torch.float32)
        counts = [Parameter(f"count{at}") for at in range(tables)]
        self.source = Source("spread", (*floats, Parameter("bags"), *pointers, *counts), tuple(lines), warps=2)
        self._binary = binary(self.source, example(first["weight"]).device)

    def __call__(self, gradient: Tensor, indices: Sequence[Tensor]) -> Sequence[Tensor]:
        out, bags, tables = gradient.new_zeros(sum(self.rows), self.width), len(gradient), len(self.rows)
        counts = [ids.numel() for ids in indices[:tables]]
        self._binary.launch(bags * tables, out, dense(gradient), bags, *(x.contiguous() for x in indices), *counts)
        return out.split(self.rows)


def _bounds(*, ragged: bool) -> list[str]:
    """The forward pass has checked the offsets, and that closed ones end with the count."""
    if not ragged:
        return ["at = bag * (count // bags)", "end = at + count // bags"]
    return [
        "at = tl.maximum(tl.load(offsets + bag).to(tl.int64), 0)",
        "end = tl.load(offsets + bag + 1, mask=bag + 1 < bags, other=0).to(tl.int64)",
        "end = tl.where(bag + 1 < bags, tl.minimum(end, count), count)",
    ]


def _additions(width: int, tables: int, *, mean: bool) -> list[str]:
    lanes = power_of_two(width)
    depth = max(1, min(8, _TILE // lanes))
    return [
        f"step, column = tl.arange(0, {depth})[:, None], tl.arange(0, {lanes})[None, :]",
        f"row = tl.load(gradient + (bag * {tables} + which) * {width} + column, mask=column < {width}, other=0)",
        *(["row = row / tl.maximum(end - at, 1).to(tl.float32)"] if mean else []),
        f"rows = tl.broadcast_to(row, ({depth}, {lanes}))",
        "while at < end:",
        "    found = tl.load(ids + at + step, mask=at + step < end, other=-1).to(tl.int64)",
        f"    used = (found >= 0) & (found < limit) & (found != padding) & (column < {width})",
        f"    tl.atomic_add(out + (base + found) * {width} + column, rows, mask=used, sem='relaxed')",
        f"    at += {depth}",
    ]


class _Bags(Function):
    @staticmethod
    def forward(context: Any, pool: Compiled, spread: _Spread, *tensors: Tensor) -> Tensor:
        context.spread = spread
        context.save_for_backward(*tensors[len(spread.rows) :])
        return pool(*tensors)[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        indices = context.saved_tensors
        return None, None, *context.spread(gradient, indices), *[None] * len(indices)
