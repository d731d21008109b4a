"""A trace by torch.export, which takes whatever can be one graph."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import InputKind

from rowforge.capture.normalize import Parameter, normalize
from rowforge.capture.traced import Attempt, Spelling, Traced
from rowforge.core.graph import is_tensor, sizes, value
from rowforge.torch_compat import quiet_export, tensors_of, tree_map_only


class Exported(Traced):
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], attempt: Attempt) -> None:
        shapes = iter(attempt.shapes)
        # New tensors also keep export from merging two arguments that the example happens to share.
        args, kwargs = tree_map_only(Tensor, lambda x: x.new_empty(tuple(next(shapes))), (args, kwargs))
        dynamic_shapes: Any = attempt.dynamic_shapes or ShapesCollection()
        for tensor, axes in zip(tensors_of((args, kwargs)), attempt.axes, strict=False):
            dynamic_shapes[tensor] = {axis: Dim.AUTO for axis in axes if tensor.shape[axis] > 1}
        with torch.no_grad(), quiet_export():
            self.program = torch.export.export(
                model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=attempt.strict
            )
        graph = self.program.graph
        self.specs = dict(
            zip(graph.find_nodes(op="placeholder"), self.program.graph_signature.input_specs, strict=True)
        )
        inputs = [x for x, spec in self.specs.items() if spec.kind is InputKind.USER_INPUT and is_tensor(x)]
        super().__init__(attempt, graph, inputs, self.program.call_spec.out_spec)

    def normalized(self, labels: Sequence[str], prefix: str) -> tuple[fx.Graph, dict[str, Any]]:
        parameters, weights, names = [], {}, dict(zip(self.inputs, labels, strict=True))
        for node, spec in self.specs.items():
            if spec.kind is InputKind.USER_INPUT:
                parameters.append(Parameter("argument" if node in names else None, names.get(node, ""), value(node)))
                continue
            name = (prefix if spec.kind is InputKind.CONSTANT_TENSOR else "") + str(spec.target)
            weights[name] = self._stored(str(spec.target))
            parameters.append(Parameter("weight", name, value(node)))
        with self.attempt.backends():
            graph, constants = normalize(self.program.graph_module, parameters, prefix)
        return graph, weights | constants

    def agrees_with(self, other: "Exported", values: Mapping[Any, int]) -> bool:
        if self.returns != other.returns:
            return False
        if self._outline(values) != other._outline({}) or list(self.program.graph_module.children()):
            return False
        ours, theirs = self.program.constants, other.program.constants
        return all(ours[name] is theirs[name] or torch.equal(ours[name], theirs[name]) for name in ours)

    def _stored(self, name: str) -> Any:
        return self.program.state_dict[name] if name in self.program.state_dict else self.program.constants[name]

    def _outline(self, values: Mapping[Any, int]) -> list[str]:
        """The graph as text in which nodes and symbols are numbered in order."""
        spell = Spelling(values)
        numbers: dict[fx.Node, str] = {}
        lines: list[str] = []
        for node in self.graph.nodes:
            if isinstance(value(node), torch.SymInt):
                continue
            if node.target is torch.ops.aten.slice.Tensor and node.args[2:] in ((), (0, sys.maxsize)):
                numbers[node] = numbers[node.all_input_nodes[0]]  # `x[:]` is recorded only for a size that varies.
                continue
            numbers[node] = f"%{len(lines)}"
            args = fx.map_arg((node.args, node.kwargs), lambda x: numbers[x] if x in numbers else spell(value(x)))
            target = self.specs[node].target if node in self.specs else node.target
            shape = list(map(spell, sizes(node))) if is_tensor(node) else None
            lines.append(f"{target} {args} {shape}".replace("'", ""))
        return lines
