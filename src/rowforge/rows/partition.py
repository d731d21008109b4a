"""Decides which nodes run natively, and groups them into as few regions as their dependencies allow."""

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from rowforge.core import jagged, ops, subsets
from rowforge.core.errors import Unsupported
from rowforge.core.graph import (
    Fallback,
    Size,
    depends_on_layout,
    family,
    has_effect,
    is_pointwise,
    is_random,
    is_tensor,
    is_view,
    mutates,
    operator_name,
    sizes,
    value,
)
from rowforge.core.layouts import is_pinned
from rowforge.core.rowwise import LARGEST_ROW, NO_RULE, RECUT, Analysis, lead
from rowforge.rows import attention, pointwise, structured  # noqa: F401  (they register their lowerings)
from rowforge.rows.fuse import fuse
from rowforge.rows.ir import Map, Program, Role, views
from rowforge.rows.lowering import Lowering, Source
from rowforge.torch_compat import tensors_of

aten = torch.ops.aten

IN_NUMPY = jagged.spans, subsets.positions
_IMAGE = "it works on a convolution's result, which keeps ATen's layout"
_EQUALS = "native code ranks only floats, and gives indices only where equal values then come in ATen's order"
_MAKE_SCORES: tuple[Any, ...] = (aten.linear, ops.quantized_linear, aten._to_copy, aten.masked_fill, aten.reshape)
_MAKE_SCORES += (aten.scatter, aten.slice, aten.select, aten.cat)
_MOST_SCORES = 1 << 25  # Bytes in a row. They pass through memory a block at a time, and in ATen the whole batch's do.


@dataclass(frozen=True)
class Region:
    program: Program
    batch: Size
    sources: tuple[Source, ...]  # Of the program's operands.
    results: tuple[fx.Node, ...]  # What its outputs are.


@dataclass
class Stage:
    """A region for each batch that has one, and the nodes that ATen runs after them."""

    native: dict[Size, list[fx.Node]] = field(default_factory=dict)
    rest: list[fx.Node] = field(default_factory=list)


class Partition:
    def __init__(self, graph: fx.Graph, *, pack: bool) -> None:
        self.analysis = Analysis(graph)
        self.pack = pack
        self.reasons = dict(self.analysis.obstacles)
        self.sources: dict[fx.Node, list[Source]] = {}  # What each native node reads.
        self._images: set[fx.Node] = set()
        calls = [node for node in graph.nodes if node.op == "call_function" and node not in self.analysis.constants]
        if depends_on_layout(graph):
            self.reasons = dict.fromkeys(calls, "the graph uses as_strided, so layouts have to stay as they are")
        self._scores = _on_the_way_to_ranking(calls)
        for node in calls:
            self._try(node)
        self._leave_idle_views(graph)
        live = self._live(graph)
        self.stages = self._stages(live)
        self.fallbacks = [
            Fallback(operator_name(node), node.name, self.reasons[node])
            for node in live
            if self.reasons.get(node, RECUT) != RECUT and _does_work(node)
        ]

    def region(self, nodes: list[fx.Node]) -> Region:
        row = Lowering(self.analysis, pack=self.pack)
        for node in nodes:
            row.add(node)
        results = tuple(node for node in nodes if node in self._exported)
        outputs = []
        for node in results:
            result, rows = row.values[node], self.analysis.rows[node]
            shape = result.shape if lead(node, rows) == 1 and rows.axis == 0 else (1, *result.shape)
            outputs.append(row.buffer(Role.OUTPUT, shape, value(node).dtype))
            row.steps.append(Map(outputs[-1].view(), result.reshape(shape).expr))
        steps = fuse(row.steps)
        used = {view.buffer for view in views(steps)}
        sources = sorted((s for s in row.operands if row.operands[s] in used), key=lambda s: not row.operands[s].fixed)
        program = Program(tuple(row.operands[s] for s in sources), tuple(outputs), steps)
        return Region(program, self.analysis.rows[nodes[0]].batch, tuple(sources), results)

    def _try(self, node: fx.Node) -> None:
        """Lowers the node on its own, so that what can be lowered is stated in one place."""
        devices = {x.device.type for x in tensors_of(value(node))}
        if devices - {"cpu"}:
            self.reasons[node] = "there is native code only for the CPU"
        if _is_image(node) and (family(node) is aten.convolution or self._images.intersection(node.all_input_nodes)):
            self._images.add(node)
            self.reasons.setdefault(node, NO_RULE if family(node) is aten.convolution else _IMAGE)
        if family(node) in (aten.topk, aten.sort) and self.reasons.get(node) == NO_RULE:
            self.reasons[node] = _EQUALS
        if is_pinned(node):
            self.reasons.pop(node, None)
        if node in self.reasons or is_pinned(node):
            return
        row = Lowering(self.analysis, pack=self.pack)
        try:
            if has_effect(node):
                raise Unsupported(NO_RULE)
            row.add(node)
            buffers = {source.node: buffer for source, buffer in row.operands.items()}
            buffers[node] = row.scratch(row.shape, row.dtype).buffer
            unstored = [buffer for x, buffer in buffers.items() if _is_summed(x) and (x is node or x in self.sources)]
            most = _MOST_SCORES if node in self._scores else LARGEST_ROW
            if any(x.per_row and x.nbytes > most and x not in unstored for x in row.buffers):
                raise Unsupported(f"a row of {math.prod(row.shape):,} values or its input doesn't fit in cache")
            self.sources[node] = list(row.operands)
        except Unsupported as obstacle:
            self.reasons[node] = str(obstacle)

    def _leave_idle_views(self, graph: fx.Graph) -> None:
        """A view of ATen's value for ATen's use costs nothing there, and a copy here."""
        computed: set[fx.Node] = set()
        for node in self.sources:
            if not is_view(node) or node.args[0] in computed:
                computed.add(node)
        read: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            if node in self.sources and node not in computed and node not in read:
                del self.sources[node]
            read.update(source.node for source in self.sources.get(node, ()) if source.role is Role.INPUT)

    def _needs(self, node: fx.Node) -> dict[fx.Node, bool]:
        """What the node reads, and whether that has to be a whole tensor, outside any region."""
        if node not in self.sources:
            return dict.fromkeys(node.all_input_nodes, True)
        whole = {source.node for source in self.sources[node] if source.role is not Role.INPUT}
        counter = self.analysis.counters.get(self.analysis.rows[node].batch)
        return {source.node: source.node in whole for source in self.sources[node]} | (
            {counter: True} if counter else {}
        )

    def _live(self, graph: fx.Graph) -> list[fx.Node]:
        live = {node for node in graph.nodes if has_effect(node)}
        for node in reversed(graph.nodes):
            if node in live:
                live.update(self._needs(node))
        return [node for node in graph.nodes if node in live]

    def _stages(self, live: list[fx.Node]) -> list[Stage]:
        """Stage 0 has no region."""
        numbers = self._schedule(live)
        stages, writes = [Stage() for _ in range(max(numbers.values()) + 1)], []
        self._exported: set[fx.Node] = set()
        for node in live:
            native, stage = node in self.sources, stages[numbers[node]]
            self._exported.update(x for x in self._needs(node) if not native or numbers[x] != numbers[node])
            if node.op == "output" or mutates(node):
                writes.append(node)  # After all that reads the inputs.
            elif native:
                stage.native.setdefault(self.analysis.rows[node].batch, []).append(node)
            else:
                stage.rest.append(node)
        stages[-1].rest += writes
        return stages

    def _schedule(self, live: list[fx.Node]) -> dict[fx.Node, int]:
        """As early as can be, and then as late as keeps a value inside the region that uses it."""
        numbers: dict[fx.Node, int] = {}
        last_random = 0
        for node in live:
            native = node in self.sources
            waits = {x: native and (whole or x not in self.sources) for x, whole in self._needs(node).items()}
            numbers[node] = max([int(native), *(numbers[x] + wait for x, wait in waits.items())])
            if is_random(node):  # Draws stay in order, so that a seed gives what it gives in eager.
                numbers[node] = last_random = max(numbers[node], last_random)
        latest: dict[fx.Node, int] = {}
        for node in reversed(live):
            if node in self.sources:
                numbers[node] = latest.get(node, numbers[node])
            for x, whole in self._needs(node).items():
                limit = numbers[x] if whole else numbers[node]
                latest[x] = min(latest.get(x, limit), limit)
        return numbers


def _on_the_way_to_ranking(nodes: list[fx.Node]) -> set[fx.Node]:
    """Each `best`, what picks by it, and the products, masks and pointwise operators that serve nothing else."""
    found = {node for node in nodes if node.target is ops.best}
    found |= {user for node in found for user in node.users if family(user) is aten.gather}
    for node in reversed(nodes) if found else ():
        if found.issuperset(node.users) and (is_pointwise(node) or family(node) in _MAKE_SCORES):
            found.add(node)
    return found


def _is_summed(node: fx.Node) -> bool:
    """A matrix product that is spelled as a broadcast and a sum. Its terms are added as they are made."""
    return node.target is aten.mul.Tensor and [user.target for user in node.users] == [aten.sum.dim_IntList]


def _is_image(node: fx.Node) -> bool:
    return any(x.ndim == 4 for x in tensors_of(value(node)))


def _does_work(node: fx.Node) -> bool:
    returns_tensors = is_tensor(node) or isinstance(value(node), list | tuple)
    keeps_books = node.target in (operator.getitem, *IN_NUMPY) or (family(node) is aten.full and not sizes(node))
    return node.op == "call_function" and returns_tensors and not keeps_books
