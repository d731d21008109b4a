"""Turns a graph into a function: native regions and ATen between them, with all that weights decide done beforehand."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from rowforge.core.graph import derived_from, has_effect, inputs, is_tensor, is_view, outputs, prune, value
from rowforge.core.rowwise import Analysis
from rowforge.rows.ir import Program, Role
from rowforge.rows.lowering import Source
from rowforge.rows.partition import Partition, Region


class Kernel(Protocol):
    def bind(self, *fixed: Tensor) -> Any: ...

    def run(self, bound: Any, rows: int, *varying: Tensor) -> list[Tensor]: ...


class Engine(Protocol):
    @property
    def name(self) -> str: ...

    def pack(self, weight: Tensor) -> Tensor: ...

    def kernel(self, program: Program) -> Kernel: ...


class Executable:
    """Call `run(constants, *live weights, *inputs)`, with what `fold` made of the weights that aren't live."""

    def __init__(self, graph: fx.Graph, engine: Engine, *, live: Sequence[str] = (), pack: bool = True) -> None:
        partition = Partition(graph, pack=pack)
        assembler = _Assembler(graph, partition, engine)
        self.fallbacks, self.regions = partition.fallbacks, assembler.regions
        staged = assembler.staged
        named = {node.meta["weight"]: node for node in staged.find_nodes(op="placeholder") if "weight" in node.meta}
        constant = derived_from(staged, [node for name, node in named.items() if name not in live])
        self._folded = [node for node in staged.nodes if node in constant]
        self._kept = [node for node in self._folded if not node.users.keys() <= constant]
        forward = _function(staged, constant, self._kept, [*(named[name] for name in live), *inputs(staged)])
        self._devices = {"cpu", *(value(node).device.type for node in graph.nodes if is_tensor(node))}
        only_kernels = all(node in assembler.own or node in constant for node in staged.nodes)
        self.run: Callable[..., Sequence[Any]] = forward if only_kernels else self._plainly(forward)

    def fold(self, weights: Mapping[str, Any], memo: dict[Any, Any]) -> tuple[Any, ...]:
        """Through `memo`, graphs for different batch sizes share their packed weights."""
        values: dict[fx.Node, Any] = {}

        def evaluate() -> None:
            for node in self._folded:
                if node.op == "placeholder":
                    values[node] = weights[node.meta["weight"]]
                    continue
                key = node.target, repr(fx.map_arg((node.args, node.kwargs), lambda x: f"@{id(values[x])}"))
                if key not in memo:
                    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    memo[key] = node.target(*args, **kwargs)  # type: ignore[operator]
                values[node] = memo[key]

        self._plainly(evaluate)()
        return tuple(values[node] for node in self._kept)

    def _plainly(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The graph has its casts written out and is for inference, whatever modes the caller is in."""
        devices = [device for device in self._devices if torch.amp.is_autocast_available(device)]

        def run(*args: Any) -> Any:
            if not torch.is_grad_enabled() and not any(map(torch.is_autocast_enabled, devices)):
                return function(*args)
            with torch.no_grad(), ExitStack() as modes:
                for device in filter(torch.is_autocast_enabled, devices):
                    modes.enter_context(torch.autocast(device, enabled=False))
                return function(*args)

        return run


class _Assembler:
    """Builds the graph in which each region is one call."""

    def __init__(self, graph: fx.Graph, partition: Partition, engine: Engine) -> None:
        self.analysis, self.engine = partition.analysis, engine
        self.staged = fx.Graph()
        self.regions: list[Region] = []
        self.own: set[fx.Node] = set()  # Nodes that neither autograd nor autocast can affect.
        self.copies = {node: self.staged.node_copy(node) for node in graph.find_nodes(op="placeholder")}
        self.own.update(self.copies.values())
        self.inputs = inputs(graph)
        for stage in partition.stages:
            if stage.native:
                self._launch(partition.region(stage))
            for node in stage.rest:
                if node not in self.copies:
                    self.copies[node] = self.staged.node_copy(node, self.copies.__getitem__)
        self.own.add(self.staged.output_node())
        prune(self.staged)

    def _call(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        node = self.staged.call_function(function, args)
        self.own.add(node)
        return node

    def _launch(self, region: Region) -> None:
        self.regions.append(region)
        kernel, rows = self.engine.kernel(region.program), self._rows(self.analysis)
        operands = [self._operand(source, rows) for source in region.sources]
        fixed = sum(buffer.fixed for buffer in region.program.operands)
        results = self._call(kernel.run, self._call(kernel.bind, *operands[:fixed]), rows, *operands[fixed:])
        for index, node in enumerate(region.results):
            self.copies[node] = self._call(operator.getitem, results, index)
            cut = self.analysis.rows[node]
            if self.analysis.lead(node, cut) > 1 or cut.axis:
                shape = self.analysis.row_shape(node, cut)
                self.copies[node] = self._call(
                    from_rows, self.copies[node], self.analysis.lead(node, cut), shape, cut.axis
                )

    def _rows(self, analysis: Analysis) -> Any:
        if isinstance(analysis.batch, int):
            return analysis.batch
        position, axis, excess = analysis.batch_axis()
        extent = self.staged.call_method("size", (self.copies[self.inputs[position]], axis))
        self.own.add(extent)
        return self._call(operator.sub, extent, excess) if excess else extent

    def _operand(self, source: Source, rows: Any) -> fx.Node:
        node = self.copies[source.node]
        if source.role is Role.WEIGHT:
            return self.staged.call_function(self.engine.pack, (node,))
        if source.rows is None:
            return node
        lead = self.analysis.lead(source.node, source.rows)
        if lead == 1 and source.node.op == "placeholder":
            return node
        size = math.prod(self.analysis.row_shape(source.node, source.rows))
        return self._call(to_rows, node, lead, rows, size // lead)


def to_rows(x: Tensor, lead: int, rows: int, rest: int) -> Tensor:
    """Brings the batch to the front. The reshape also proves that `x` is as large as native code will take it to be."""
    return x.reshape(lead, rows, rest).transpose(0, 1) if lead > 1 else x.reshape(rows, rest)


def from_rows(x: Tensor, lead: int, row_shape: Sequence[int], axis: int) -> Tensor:
    shape = list(row_shape)
    shape[axis] *= len(x)
    return x.view(len(x), lead, math.prod(row_shape) // lead).transpose(0, 1).reshape(shape)


def _function(
    staged: fx.Graph, constant: set[fx.Node], kept: list[fx.Node], parameters: list[fx.Node]
) -> Callable[..., Any]:
    graph = fx.Graph()
    constants = graph.placeholder("constants")
    copies = {node: graph.placeholder(f"argument{index}") for index, node in enumerate(parameters)}
    copies |= {node: graph.call_function(operator.getitem, (constants, index)) for index, node in enumerate(kept)}
    for node in staged.nodes:
        if node not in constant and node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)

    def returned(node: fx.Node) -> fx.Node:
        """A caller who writes to a result must not reach the weights."""
        root = node
        while root not in constant and not has_effect(root) and (is_view(root) or root.target is operator.getitem):
            root = root.all_input_nodes[0]
        return graph.call_function(_unshared, (copies[node],)) if root in constant else copies[node]

    graph.output(fx.map_arg(tuple(outputs(staged)), returned))
    return fx.GraphModule({}, graph).forward  # type: ignore[no-any-return]


def _unshared(result: Any) -> Any:
    return result.clone() if isinstance(result, Tensor) else result
