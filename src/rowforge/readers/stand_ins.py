"""Decides what each argument's stand-in must be like, from the uses that the graph makes of it.

Needs flow backward, from an operator to its operands, through everything that only moves or rescales values.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from rowforge.readers import nodes

BYTE_SPREAD = 32.0  # A quantized tensor that fills its range and hardly ever saturates.
_BYTES = (torch.int8, torch.uint8)
_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
_JOINS = ("cat", "stack", "where", "slice_scatter", "select_scatter", "masked_fill", "index_put", "copy", "copy_")
_KEEPS_SCALE = ("relu", "round", "clamp", "clamp_min", "clamp_max", "neg")
_NEEDS_POSITIVE = ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal")


@dataclass
class Need:
    limit: int | None = None  # Values index something of this size.
    offsets: tuple[int, bool] | None = None  # How many ids they divide into bags, and whether they give the end.
    mask: bool = False
    positive: bool = False
    spread: float | None = None  # The standard deviation wanted.
    lean: float = 0.0  # The mean wanted, in standard deviations.
    gain: bool = False  # It multiplies something else, so belongs near its spread and not near 0.
    weight: bool = False

    def below(self, limit: int) -> None:
        self.limit = limit if self.limit is None else min(self.limit, limit)

    def want(self, spread: float | None) -> None:
        if spread is not None and 1e-30 < spread < 1e30:
            self.spread = min(self.spread or spread, spread)  # Too small is coarse, but too large saturates.

    def add(self, other: "Need", moved: bool) -> None:
        if other.limit is not None:
            self.below(other.limit)
        if other.offsets:
            self.offsets = min(self.offsets or other.offsets, other.offsets)
        self.want(other.spread)
        self.mask |= other.mask
        self.positive |= other.positive
        self.lean = self.lean or other.lean
        self.gain |= other.gain
        self.weight |= other.weight and moved


def recipe(example: torch.Tensor, need: Need, name: str) -> dict[str, Any]:
    """The arguments of `draw.stand_in`."""
    found: dict[str, Any] = {"shape": tuple(example.shape), "dtype": example.dtype}
    if not example.is_contiguous():
        found["strides"] = example.stride()
    is_real, spread = example.is_floating_point() or example.is_complex(), float(f"{need.spread or 1.0:.4g}")
    if need.offsets and example.ndim:
        return {**found, "kind": "offsets with end" if need.offsets[1] else "offsets", "limit": need.offsets[0]}
    if need.limit is not None and example.dtype != torch.bool:
        return {
            **found,
            "kind": "ids",
            "limit": need.limit if is_real else min(need.limit, torch.iinfo(example.dtype).max),
        }
    if example.dtype in _BYTES and not need.mask:
        return {**found, "mean": 128.0 * (example.dtype == torch.uint8), "spread": BYTE_SPREAD}
    if need.positive:
        return {**found, "kind": "positive", "spread": spread if is_real else 2.0}
    if need.mask or not is_real or ("mask" in name.lower() and not need.weight):
        return {**found, "kind": "mask"}
    if need.gain:
        return {**found, "mean": spread, "spread": spread / 8}
    return {**found, "mean": need.lean * spread, "spread": spread}


class Needs:
    def __init__(self, graph: fx.Graph) -> None:
        self.of: dict[Any, Need] = defaultdict(Need)
        self.known: dict[Any, float] = {}  # The spread of what was dequantized, which its scale gives away.
        self.computed: set[fx.Node] = set()  # What has been through a product or a lookup, so is no weight.
        calls = [node for node in graph.nodes if node.op == "call_function"]
        for node in graph.nodes:
            self._know(node)
        # A second sweep lets a sum's operand match the other one, whose need arises earlier in the graph.
        for last in (False, True) if self.known else (True,):
            self.last = last
            for node in reversed(calls):
                self._pass_back(node, self.of[node])

    def _know(self, node: fx.Node) -> None:
        source = node.all_input_nodes[0] if node.all_input_nodes else None
        looks_up = nodes.name(node) in ("embedding", *nodes.BAGS)
        if looks_up or nodes.weight_operand(node) or not self.computed.isdisjoint(node.all_input_nodes):
            self.computed.add(node)
        if nodes.is_tensor(node) and node.meta["val"].dtype in _BYTES:
            self.known[node] = BYTE_SPREAD
        elif source in self.known and (nodes.rearranges(node) or nodes.name(node) == "sub"):
            self.known[node] = self.known[source]
        elif source in self.known and nodes.name(node) == "mul" and isinstance(node.args[1], int | float):
            self.known[node] = self.known[source] * abs(node.args[1]) or 1.0
        elif source in self.known and nodes.name(node) in nodes.BAGS:
            self.known[node] = self.known[source] * math.sqrt(_bag_size(node))

    def _pass_back(self, node: fx.Node, need: Need) -> None:
        name, given = nodes.name(node), nodes.arguments(node)
        operands = [x for x in node.all_input_nodes if nodes.name(x) != "sym_size"]
        if not operands or "val" not in node.meta or name == "sym_size":
            return
        if nodes.is_tensor(node) and node.meta["val"].dtype in _BYTES:
            need.spread = BYTE_SPREAD
        self._index_uses(name, given)
        for role in _PARAMETERS:
            if isinstance(given.get(role), fx.Node):
                self.of[given[role]].weight = True
        if nodes.rearranges(node) or name in (*nodes.GATHERS, *_KEEPS_SCALE):
            self.of[operands[0]].add(need, moved=nodes.rearranges(node))
            if name == "relu" and _is_final(node):
                self.of[operands[0]].lean = 1.0
        elif name in _JOINS:
            for operand in operands:
                if nodes.is_tensor(operand) and operand.meta["val"].dtype == node.meta["val"].dtype:
                    self.of[operand].add(need, moved=False)
        elif product := nodes.weight_operand(node):
            self._product(node, need, *product)
        elif name in nodes.BAGS:
            self.of[given["weight"]].want(
                (need.spread or 1.0) / math.sqrt(_bag_size(node) if given["mode"] == 0 else 1)
            )
        elif name.rstrip("_") in ("add", "sub", "mul", "div"):
            self._arithmetic(name.rstrip("_"), need, *node.args[:2])
        elif "norm" in name:
            self._norm(given)
        elif name in _NEEDS_POSITIVE or (name == "pow" and isinstance(node.args[1], float) and node.args[1] % 1):
            self.of[operands[0]].positive = True
        elif name == "rsub" and node.args[1] == 1:
            self.of[operands[0]].mask = True
        elif name == "cumsum" and need.offsets:
            self.of[operands[0]].below(need.offsets[0] // max(nodes.shape(node)[-1], 1) + 1)
        elif name in ("remainder", "fmod") and isinstance(node.args[1], int) and need.limit:
            self.of[operands[0]].below(node.args[1])

    def _index_uses(self, name: str, given: dict[str, Any]) -> None:
        def index(ids: Any, indexed: Any, axis: int) -> None:
            self.of[ids].below((nodes.shape(indexed) or (1,))[axis])

        if name == "embedding" or name in nodes.BAGS:
            index(given["indices"], given["weight"], 0)
        if name in nodes.BAGS:
            count = nodes.shape(given["indices"])[0]
            self.of[given["offsets"]].add(Need(offsets=(count, given["include_last_offset"])), moved=False)
        elif name.startswith("embedding") and "num_weights" in given:
            self.of[given["indices"]].below(given["num_weights"])
        elif isinstance(given.get("indices"), list | tuple) and "self" in given:
            for axis, ids in enumerate(given["indices"]):
                if nodes.is_tensor(ids):
                    index(ids, given["self"], axis)
        elif nodes.is_tensor(ids := given.get("index", given.get("indices"))) and isinstance(given.get("dim"), int):
            index(ids, given.get("self"), given["dim"])
        elif name.startswith("max_pool") and "indices" in given:
            self.of[given["indices"]].below(math.prod(nodes.shape(given["self"])[2:]))
        elif name.startswith(("nll_loss", "cross_entropy")) and not given["target"].meta["val"].is_floating_point():
            index(given["target"], given["self"], min(1, len(nodes.shape(given["self"])) - 1))
        elif name.startswith("binary_cross_entropy"):
            self.of[given["target"]].mask = True
        elif name == "one_hot":
            self.of[given["self"]].below(given["num_classes"])

    def _product(self, node: fx.Node, need: Need, weight: fx.Node, other: fx.Node, fan_in: int) -> None:
        if weight in self.computed:
            return
        self.of[weight].weight |= len(nodes.shape(weight)) < 3 or "conv" in nodes.name(node)
        if not (need.spread or self.last):
            return
        spread, fan_in = need.spread or 1.0, max(fan_in, 1)
        incoming = self.known.get(other, math.sqrt(0.5) if nodes.name(other) == "relu" else 1.0)
        self.of[weight].want(spread / incoming / math.sqrt(fan_in))
        # Inputs that come from a ReLU are positive, so weights that lean that way keep a last ReLU mostly open.
        self.of[weight].lean = need.lean * 3 / math.sqrt(fan_in)
        for bias in set(node.all_input_nodes) - {weight, other}:
            self.of[bias].add(Need(spread=spread / 8, lean=need.lean, weight=len(nodes.shape(bias)) == 1), moved=True)

    def _arithmetic(self, name: str, need: Need, a: Any, b: Any) -> None:
        if name == "div" and nodes.is_tensor(b):
            self.of[b].positive = True
        for this, other in ((a, b), (b, a)):
            if not nodes.is_tensor(this):
                continue
            mine, is_number = self.of[this], isinstance(other, int | float)
            is_vector = (
                sum(size > 1 for size in nodes.shape(this)) <= 1
                and not is_number
                and nodes.shape(this) != nodes.shape(other)
            )
            mine.positive |= need.positive and is_number and name != "sub"
            mine.mask |= name == "sub" and this is b and a == 1
            if need.limit is not None:
                mine.below(_operand_limit(name, need.limit, other))
            if name in ("add", "sub"):
                mine.lean = mine.lean or need.lean
                spread = need.spread or (self.of[other].spread if self.known and not is_number else None)
                mine.want((spread or 1.0) / 8 if is_vector and (spread or self.last) else spread)
            elif name == "mul":
                mine.gain |= is_vector
                factor = abs(other) if is_number else self.known.get(other)
                mine.want(need.spread / factor if need.spread and factor else None)

    def _norm(self, given: dict[str, Any]) -> None:
        for role, value in given.items():
            if isinstance(value, fx.Node):
                self.of[value].gain |= role == "weight"
                self.of[value].positive |= role in ("running_var", "rstd", "save_invstd")
                self.of[value].want(0.125 if role in ("bias", "running_mean") else None)


def _operand_limit(name: str, limit: int, other: Any) -> int:
    if not isinstance(other, int):
        return (limit + 1) // 2 if name == "add" else 1 if name == "mul" else limit
    return limit - max(other, 0) if name == "add" else (limit - 1) // max(other, 1) + 1 if name == "mul" else limit


def _bag_size(bag: fx.Node) -> float:
    given = nodes.arguments(bag)
    # To one significant figure, so that weights don't change with the batch size.
    return float(f"{max(nodes.shape(given['indices'])[0] / max(nodes.shape(given['offsets'])[0], 1), 1):.1g}")


def _is_final(node: fx.Node) -> bool:
    return all(
        user.op == "output" or (nodes.rearranges(user) and all(u.op == "output" for u in user.users))
        for user in node.users
    )
