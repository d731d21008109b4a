"""What a back end is tried on: an ATen graph at fixed sizes, with values for its arguments."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from rowforge.core.accuracy import Inputs
from rowforge.core.errors import Unsupported
from rowforge.core.graph import copy, derived_from, is_tensor, mutates, outputs
from rowforge.readers.nodes import maker
from rowforge.tools.exporting import exported
from rowforge.tools.static import operators, placeholder, static, substitute
from rowforge.torch_compat import tree_leaves

Values = dict[str, Tensor]  # By the name of a node. Cutting a graph keeps the names.
_FRAME = re.compile(r'File "(.*)", line (\d+), in \S+\n\s*(.*)')


@dataclass(frozen=True)
class Case:
    graph: fx.Graph
    device: torch.device
    weights: Values
    batches: list[Values]  # The inputs of each call.

    @classmethod
    def of(cls, model: nn.Module, batches: Sequence[Inputs], device: torch.device) -> "Case":
        graph, weights, names = _as_read(model) if _was_read(model) else _exported(model, batches[0])
        named = [dict(zip(names, tree_leaves(batch), strict=True)) for batch in batches]
        try:
            graph = static(graph, weights | named[0])
        except Exception as error:  # PyTorch has errors of every kind for what needs real data.
            raise Unsupported(f"This graph has no fixed shapes, so it can't be taken apart: {error}") from None
        taken, end = graph.find_nodes(op="placeholder"), graph.output_node()
        for node in (x for x in taken if end in x.users):  # So that every result has an operator to blame.
            with graph.inserting_before(end):
                end.replace_input_with(node, alias := graph.call_function(torch.ops.aten.alias.default, (node,)))
            alias.meta = node.meta
        held, *given = (
            {x.name: values[x.meta["was"]] for x in taken if x.meta["was"] in values} for values in (weights, *named)
        )
        return cls(graph, device, held, given)

    @cached_property
    def nodes(self) -> dict[str, fx.Node]:
        return {node.name: node for node in self.graph.nodes}

    @cached_property
    def operators(self) -> list[str]:
        return [node.name for node in operators(self.graph)]

    @cached_property
    def writes(self) -> bool:
        return any(map(mutates, self.graph.nodes))

    @property
    def elements(self) -> int:
        return sum(x.numel() for x in (self.weights | self.batches[0]).values())

    def run(self, inputs: Values, after: Callable[[fx.Node, Any], Any] = lambda _, result: result) -> list[Tensor]:
        """In eager PyTorch, on copies. `after` sees each value, and gives the one to go on with."""
        values: dict[fx.Node, Any] = {}
        last_uses = {operand: node for node in self.graph.nodes for operand in node.all_input_nodes}
        given = self.weights | inputs
        for node in self.graph.nodes:
            args, kwargs = substitute((node.args, node.kwargs), values.__getitem__, self.device)
            if node.op == "placeholder":
                values[node] = after(node, given[node.name].clone() if self.writes else given[node.name])
            elif node.op == "call_function":
                values[node] = after(node, node.target(*args, **kwargs))
            for operand in node.all_input_nodes:
                if last_uses[operand] is node:
                    del values[operand]
        return list(args[0])

    def is_valid(self) -> bool:
        """Whether eager PyTorch takes it. That is tried on the CPU, where a bad index is an exception and no more."""
        weights, *batches = ({name: x.cpu() for name, x in values.items()} for values in (self.weights, *self.batches))
        try:
            for batch in batches:
                Case(self.graph, torch.device("cpu"), weights, batches).run(batch)
        except Exception:
            return False
        return True

    def call(self, *inputs: Tensor) -> list[Tensor]:
        """As a model, for the accuracy check."""
        return self.run(dict(zip(self.batches[0], inputs, strict=True)))

    def part(self, kept: Collection[str], returned: Collection[str] | None = None) -> "Case":
        """Just these operators. What they read from the others becomes an argument, with the values that eager gives.

        Unless `returned` says otherwise, the outputs are the values that the rest of the graph used.
        """
        inside = {node: None for node in self.graph.nodes if node.op == "call_function" and maker(node).name in kept}
        read = sorted({x for node in inside for x in node.all_input_nodes if x not in inside})
        weights, batches = self._values_of([node for node in read if node.op != "placeholder"])
        graph = fx.Graph()
        copies = {node: placeholder(graph, node, (weights | batches[0])[node.name]) for node in read}
        for node in inside:
            copies[node] = graph.create_node(
                node.op, node.target, *fx.map_arg((node.args, node.kwargs), copies.get), node.name
            )
            copies[node].meta = node.meta
        ends = [x for x in inside if is_tensor(x) and not (x.users and x.users.keys() <= inside.keys())]
        graph.output(
            tuple(copies[x] for x in ends) if returned is None else tuple(copies[self.nodes[name]] for name in returned)
        )
        return Case(graph, self.device, weights, batches)._trimmed()

    def returning(self, extra: Sequence[str]) -> "Case":
        """With these values as further outputs, after its own."""
        graph, added = copy(self.graph), []
        named = {node.name: node for node in graph.nodes}
        for node in map(named.__getitem__, extra):
            with graph.inserting_after(node):  # As it is now, before anything writes to it.
                added.append(graph.call_function(torch.ops.aten.clone.default, (node,)) if self.writes else node)
        graph.output_node().args = ((*outputs(graph), *added),)
        return replace(self, graph=graph)

    def _values_of(self, cut: list[fx.Node]) -> tuple[Values, list[Values]]:
        if not cut:
            return self.weights, self.batches
        fixed = derived_from(self.graph, map(self.nodes.__getitem__, self.weights))
        batches = [batch | self._record(batch, set(cut)) for batch in self.batches]
        weights = {node.name: batches[0][node.name] for node in cut if node in fixed}
        return self.weights | weights, [_only(batch, batch.keys() - weights.keys()) for batch in batches]

    def _record(self, inputs: Values, wanted: set[fx.Node]) -> Values:
        found: Values = {}

        def keep(node: fx.Node, result: Any) -> Any:
            if node in wanted:
                found[node.name] = result.clone()
            return result

        torch.manual_seed(0)
        self.run(inputs, keep)
        return found

    def _trimmed(self) -> "Case":
        names = [node.name for node in self.graph.find_nodes(op="placeholder")]
        return replace(
            self, weights=_only(self.weights, names), batches=[_only(batch, names) for batch in self.batches]
        )


def _only(values: Values, names: Iterable[str]) -> Values:
    return {name: values[name] for name in names if isinstance(values.get(name), Tensor)}


def _was_read(model: nn.Module) -> bool:
    return isinstance(model, fx.GraphModule) and "line" in model.graph.output_node().meta


def _as_read(model: Any) -> tuple[fx.Graph, dict[str, Any], list[str]]:
    weights = {node.name: getattr(model, node.target) for node in model.graph.find_nodes(op="get_attr")}
    return model.graph, weights, [node.name for node in model.graph.find_nodes(op="placeholder")]


def _exported(model: nn.Module, inputs: Inputs) -> tuple[fx.Graph, dict[str, Any], list[str]]:
    with torch.no_grad():
        program = exported(model, inputs, functional=True)
    state, specs = program.state_dict | program.constants, program.graph_signature.input_specs
    for node in program.graph.nodes:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        own = [frame for frame in frames if not frame[0].startswith(str(Path(torch.__file__).parent))]
        node.meta["origin"] = "{}:{}: {}".format(*own[-1]) if own else None
    weights = {spec.arg.name: state[spec.target].detach() for spec in specs if spec.target}
    return program.graph, weights, [spec.arg.name for spec in specs if not spec.target]
