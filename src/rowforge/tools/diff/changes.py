"""What differs between two graphs."""

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import fx

from rowforge.core.graph import operator_name, value
from rowforge.core.trees import leaves
from rowforge.readers import Graph, cost, nodes
from rowforge.readers.nodes import maker
from rowforge.tools.diff.align import align, canonical
from rowforge.tools.static import operators, static, substitute, type_of


@dataclass(frozen=True)
class Item:
    """An operator, an argument or the outputs, on one side."""

    name: str
    line: int | None
    op: str
    type: str


@dataclass(frozen=True)
class Change:
    kind: Literal["changed", "added", "removed"]
    old: Item | None
    new: Item | None
    details: list[str]


@dataclass(frozen=True)
class Side:
    where: str
    operators: int
    flops: int


@dataclass(frozen=True)
class Difference:
    same: bool
    old: Side
    new: Side
    changes: list[Change]
    counts: dict[str, int]  # For each kind of operator, how many more the new graph has.
    notes: list[str]


def difference(old: Graph, new: Graph) -> Difference:
    a, b = _Labelled(old), _Labelled(new)
    pairs = align(a.order, b.order, (a.labels | b.labels).__getitem__, _op)
    _pair_replaced(a.order, pairs)
    changes = [*_changed(a, b, pairs), *_unpaired(a.order, b.order, pairs)]
    changes.sort(key=lambda change: getattr(change.old or change.new, "line", None) or 0)
    counts = {op: more for op in sorted(a.counts | b.counts) if (more := b.counts[op] - a.counts[op])}
    notes = [f"The device changes from {old.device} to {new.device}."] if old.device.type != new.device.type else []
    same = not (changes or counts or notes)
    if old.lost or new.lost:
        lost = sum(old.lost.values()), sum(new.lost.values())
        notes.append(f"Operators that can't be read ({lost[0]} and {lost[1]}) are compared by kind and number only.")
    if any(x.printed is None and not x.is_argument for graph in (old, new) for x in graph.operands):
        notes.append("The values of some constants weren't printed, so only their shapes are compared.")
    return Difference(same, a.side, b.side, changes, counts, notes)


class _Labelled:
    def __init__(self, graph: Graph) -> None:
        fixed = static(graph.traced)
        self.order = canonical(fixed)
        self.printed = {x.name: x.printed.tolist() for x in graph.operands if x.printed is not None}
        taken = {x.name for x in graph.operands if x.is_argument}
        arguments = [node for node in fixed.find_nodes(op="placeholder") if node.name in taken]
        self.positions = {node: at for at, node in enumerate(arguments, 1)}
        self.facts = {node: self._facts(node) for node in self.order}
        self.labels = {node: repr((_op(node), facts)) for node, facts in self.facts.items()}
        self.counts = Counter(map(_op, operators(fixed))) + Counter(graph.lost)
        self.side = Side(graph.where, self.counts.total(), cost.flops(fixed))

    def _facts(self, node: fx.Node) -> dict[str, str]:
        """All that the node says, but for which values it reads."""
        if node.op == "output":
            return {"number": str(len(_operands(node)))}
        if node.op == "placeholder":
            strides = "contiguous" if value(node).is_contiguous() else str(list(value(node).stride()))
            return {
                "type": type_of(node),
                "strides": strides,
                "values": str(self.printed.get(node.name, "not printed")),
            }
        given = nodes.arguments(node) or {"index": node.args[1]}
        literals = substitute(given, lambda _: ...)
        return {"type": type_of(node)} | {name: _literal(x) for name, x in literals.items()}


def _literal(argument: Any) -> str:
    return repr(list(argument) if isinstance(argument, tuple) else argument).replace("Ellipsis", "a tensor")


def _op(node: fx.Node) -> str:
    if node.op != "call_function":
        return {"placeholder": "argument", "output": "outputs"}[node.op]
    printed = node.meta["stands_for"]
    return f"{printed} as {operator_name(node)}" if printed else operator_name(node)


def _operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in leaves(nodes.arguments(node) or node.args) if isinstance(x, fx.Node)]


def _item(node: fx.Node) -> Item:
    return Item(node.name, node.meta.get("line"), _op(node), type_of(node))


def _pair_replaced(old: list[fx.Node], pairs: dict[fx.Node, fx.Node]) -> None:
    """Another operator in the same place: it has the same operands, and a user in common."""
    taken = set(pairs.values())
    for node in old:
        if node not in pairs and node.op == "call_function":
            fed = [x for user in node.users if user in pairs for x in pairs[user].all_input_nodes if x not in taken]
            operands = list(map(pairs.get, node.all_input_nodes))
            if twin := next((x for x in fed if x.op == node.op and x.all_input_nodes == operands), None):
                pairs[node] = twin
                taken.add(twin)


def _changed(a: _Labelled, b: _Labelled, pairs: dict[fx.Node, fx.Node]) -> Iterator[Change]:
    taken = set(pairs.values())
    # Dynamo orders arguments by first use, so there the names say which is which.
    by_name = all(old.name == pairs[old].name for old in a.positions if old in pairs)
    ordered = len(a.positions) == len(b.positions) and not by_name
    for old, new in pairs.items():
        before, after = a.facts[old], b.facts[new]
        details = [f"{_op(old)} -> {_op(new)}"] if _op(old) != _op(new) else []
        details += [
            f"{key} {was[:80]} -> {after[key][:80]}" for key, was in before.items() if after.get(key, was) != was
        ]
        for at, (x, y) in enumerate(zip(_operands(old), _operands(new), strict=False), 1):
            if x in pairs and y in taken and pairs[x] is not y:  # Any other case is listed as added or removed.
                details.append(f"operand {at} {x.name} -> {y.name}, in place of {pairs[x].name}")
        if ordered and a.positions.get(old) != b.positions.get(new):
            details.append(f"position {a.positions.get(old)} -> {b.positions.get(new)}")
        if details:
            yield Change("changed", _item(old), _item(new), details)


def _unpaired(old: list[fx.Node], new: list[fx.Node], pairs: dict[fx.Node, fx.Node]) -> Iterator[Change]:
    paired = {*pairs, *pairs.values()}
    listed = {x for x in (*old, *new) if x not in paired and (x.target is not operator.getitem or maker(x) in paired)}
    yield from (Change("removed", _item(node), None, []) for node in old if node in listed)
    yield from (Change("added", None, _item(node), []) for node in new if node in listed)
