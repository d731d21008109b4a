"""Stages a graph as native regions with ATen between them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor, fx

from rowforge.core import jagged
from rowforge.core.graph import Size, building, inputs, prune, value
from rowforge.core.layouts import restore_layouts
from rowforge.core.rowwise import lead, row_shape
from rowforge.rows.describe import describe
from rowforge.rows.ir import Product, Program
from rowforge.rows.lowering import Source
from rowforge.rows.partition import IN_NUMPY, Partition, Region
from rowforge.runtime.executable import Staged
from rowforge.runtime.overwrites import may_overwrite, overwrite
from rowforge.runtime.plan import Line, Plan


class Kernel(Protocol):
    def bind(self, *fixed: Tensor) -> Any: ...

    def run(self, bound: Any, rows: int, *varying: Tensor) -> list[Tensor]: ...


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def pack(self, weight: Tensor, bits: int | None) -> Tensor: ...

    def kernel(self, program: Program) -> Kernel: ...


@building()
def stage_regions(graph: fx.Graph, engine: Engine, *, pack: bool = True) -> Staged:
    """`pack` says whether laying weights out anew is worth its cost."""
    partition = Partition(graph, pack=pack)
    assembler = _Assembler(graph, partition, engine)
    programs = [region.program for region in assembler.regions]
    lines = [
        Line(f"{engine.name} call {number}", *describe(step))
        for number, program in enumerate(programs, 1)
        for step in program.steps
    ]
    spans = graph.find_nodes(op="call_function", target=jagged.spans)
    lines[:0] = [Line("NumPy", "offsets of bags", str(node.args[1]), "from their lengths") for node in spans]
    plan = Plan(lines, partition.fallbacks, sum(program.copies for program in programs), regions=assembler.launched)
    return Staged(assembler.staged, plan, frozenset(assembler.own))


class _Assembler:
    """Builds the graph in which each region is one call."""

    def __init__(self, graph: fx.Graph, partition: Partition, engine: Engine) -> None:
        self.analysis, self.engine = partition.analysis, engine
        self.staged = fx.Graph()
        self.regions: list[Region] = []
        self.launched: list[tuple[list[fx.Node], Kernel]] = []
        self.own: set[fx.Node] = set()
        self.copies = {node: self.staged.node_copy(node) for node in graph.find_nodes(op="placeholder")}
        self.own.update(self.copies.values())
        self.inputs = inputs(graph)
        done: set[fx.Node] = set()
        overwriting = []
        for stage in partition.stages:
            for nodes in stage.native.values():
                self.launched.append((nodes, self._launch(partition.region(nodes))))
                done.update(nodes)
            for node in stage.rest:
                if node not in self.copies:
                    self.copies[node] = self.staged.node_copy(node, self.copies.__getitem__)
                if may_overwrite(node, partition.sources, done):
                    overwriting.append(self.copies[node])
                done.add(node)
                if node.op == "output" or node.target in IN_NUMPY:
                    self.own.add(self.copies[node])
        overwrite(self.staged, overwriting)
        prune(self.staged)
        self.own.update(x for x in restore_layouts(self.staged) if x.args[0] in self.own)

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        node = self.staged.call_function(function, args)
        self.own.add(node)
        return node

    def _launch(self, region: Region) -> Kernel:
        self.regions.append(region)
        kernel, rows = self.engine.kernel(region.program), self._rows(region.batch)
        operands = [self._operand(source, rows) for source in region.sources]
        products = {step.weight.buffer: step for step in region.program.steps if isinstance(step, Product)}
        for index, buffer in enumerate(region.program.operands):
            if step := products.get(buffer):
                operands[index] = self.staged.call_function(self.engine.pack, (operands[index], step.bits))
        fixed = sum(buffer.fixed for buffer in region.program.operands)
        results = self._call(kernel.run, self._call(kernel.bind, *operands[:fixed]), rows, *operands[fixed:])
        for index, node in enumerate(region.results):
            self.copies[node] = self._call(operator.getitem, results, index)
            cut = self.analysis.rows[node]
            if lead(node, cut) > 1 or cut.axis:
                shape = row_shape(node, cut)
                self.copies[node] = self._call(from_rows, self.copies[node], lead(node, cut), shape, cut.axis)
        return kernel

    def _rows(self, batch: Size) -> Any:
        if counter := self.analysis.counters.get(batch):
            return self._call(Tensor.size, self.copies[counter], 0)
        if isinstance(batch, sympy.Mul) and not self.analysis.batch_axis(batch):  # Tokens.
            factors = (self._rows(int(factor) if factor.is_Integer else factor) for factor in batch.args)
            return reduce(partial(self._call, operator.mul), factors)
        if (place := self.analysis.batch_axis(batch)) is None:
            return batch
        position, axis, excess = place
        extent = self.staged.call_method("size", (self.copies[self.inputs[position]], axis))
        self.own.add(extent)
        return self._call(operator.sub, extent, excess) if excess else extent

    def _operand(self, source: Source, rows: Any) -> fx.Node:
        node = self.copies[source.node]
        if node not in self.own:
            node = self.staged.call_function(plain, (node, value(source.node).dtype))
        if source.rows is None:
            return node
        before = lead(source.node, source.rows)
        if before == 1 and (
            source.node.op == "placeholder" or source.node is self.analysis.counters.get(source.rows.batch)
        ):
            return node
        size = math.prod(row_shape(source.node, source.rows))
        return self._call(to_rows, node, before, rows, size // before)


def plain(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What ATen returns may have a sign still to apply, or follow a default dtype that has changed since."""
    return x.resolve_neg() if x.dtype is dtype else x.to(dtype)


def to_rows(x: Tensor, lead: int, rows: int, rest: int) -> Tensor:
    """Brings the batch to the front. A reshape also proves that `x` is as large as native code will take it to be."""
    return x if lead == 1 and x.numel() == rows * rest else x.reshape(lead, rows, rest).transpose(0, 1)


def from_rows(x: Tensor, lead: int, row_shape: Sequence[int], axis: int) -> Tensor:
    shape = list(row_shape)
    shape[axis] *= len(x)
    return x.view(len(x), lead, math.prod(row_shape) // lead).transpose(0, 1).reshape(shape)
