"""One run of torch.export: the graph, its weights, and the sizes for which it holds."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ShapesCollection
from torch.export.graph_signature import InputKind

from rowforge.capture.normalize import Parameter, normalize, refuse_changing_weights
from rowforge.core.graph import Size, is_tensor, outputs, size, sizes, value
from rowforge.core.rowwise import guess_batch
from rowforge.runtime.sizes import Sizes
from rowforge.torch_compat import assumptions, python_source, tensors_of, tree_map_only


@dataclass(frozen=True)
class Attempt:
    """The shape of each tensor of the example, and its axes that may vary. Export never looks at values."""

    shapes: Sequence[Sequence[int]]
    axes: Sequence[Sequence[int]] = ()
    dynamic_shapes: Any = None  # The user's, in place of `axes`.
    strict: bool = False


class Exported:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], attempt: Attempt) -> None:
        shapes = iter(attempt.shapes)
        # New tensors also keep export from merging two arguments that the example happens to share.
        args, kwargs = tree_map_only(Tensor, lambda x: x.new_empty(tuple(next(shapes))), (args, kwargs))
        dynamic_shapes: Any = attempt.dynamic_shapes or ShapesCollection()
        for tensor, axes in zip(tensors_of((args, kwargs)), attempt.axes, strict=False):
            dynamic_shapes[tensor] = {axis: Dim.AUTO for axis in axes if tensor.shape[axis] > 1}
        with torch.no_grad():
            self.program = torch.export.export(
                model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=attempt.strict
            )
        self.attempt = attempt
        graph = self.program.graph
        self.specs = dict(
            zip(graph.find_nodes(op="placeholder"), self.program.graph_signature.input_specs, strict=True)
        )
        self.inputs = [x for x, spec in self.specs.items() if spec.kind is InputKind.USER_INPUT and is_tensor(x)]
        if attempt.dynamic_shapes is None:
            self._tie_related_axes()
        self.hints: dict[Any, int] = {}
        self.origins: dict[Any, tuple[int, int]] = {}  # The input and axis that give each symbol its value.
        for index, x in enumerate(self.inputs):
            for axis, extent in enumerate(sizes(x)):
                if len(free := getattr(extent, "free_symbols", ())) == 1 and (symbol := min(free)) not in self.hints:
                    self.hints[symbol], self.origins[symbol] = solve(extent, attempt.shapes[index][axis]), (index, axis)

    @property
    def batch(self) -> Size | None:
        return guess_batch(
            [sizes(x) for x in self.inputs], [sizes(x) for x in outputs(self.program.graph) if is_tensor(x)]
        )

    def _tie_related_axes(self) -> None:
        """`gather` asks only that one batch be no longer than the other. If they are equal here, they are one."""
        extents = {size(extent): extent for x in self.inputs for extent in value(x).shape}
        given = {
            e: n
            for x, shape in zip(self.inputs, self.attempt.shapes, strict=True)
            for e, n in zip(sizes(x), shape, strict=True)
        }
        symbols = {extent for extent in extents if isinstance(extent, sympy.Symbol)}
        for condition in assumptions(value(self.inputs[0]).fake_mode, symbols):
            if isinstance(condition, sympy.Le | sympy.Ge) and set(condition.args) <= symbols:
                first, second = condition.args
                if given[first] == given[second]:
                    bool(extents[first] == extents[second])  # Asking records it.

    def shapes_at(self, values: Mapping[Any, int]) -> list[tuple[int, ...]]:
        known = {**self.hints, **values}
        return [tuple(int(sympy.sympify(extent).subs(known)) for extent in sizes(x)) for x in self.inputs]

    def sizes(self) -> Sizes:
        return Sizes(
            tuple(tuple(map(python_source, sizes(x))) for x in self.inputs),
            tuple(map(python_source, assumptions(value(self.inputs[0]).fake_mode, set(self.hints)))),
            {str(symbol): hint for symbol, hint in self.hints.items()},
        )

    def normalized(self, labels: Sequence[str], prefix: str) -> tuple[fx.Graph, dict[str, Any]]:
        """Constants have the same names in every export, but not the same values, so they get a prefix."""
        parameters, weights, names = [], {}, dict(zip(self.inputs, labels, strict=True))
        for node, spec in self.specs.items():
            if spec.kind is InputKind.USER_INPUT:
                parameters.append(Parameter("argument" if node in names else None, names.get(node, ""), value(node)))
                continue
            name = (prefix if spec.kind is InputKind.CONSTANT_TENSOR else "") + str(spec.target)
            weights[name] = self._stored(str(spec.target))
            parameters.append(Parameter("weight", name, value(node)))
        # Tracing an LSTM picks oneDNN's kernel even for an empty batch, on which it kills the process.
        empty = any(0 in shape for shape in self.attempt.shapes)
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None) if empty else nullcontext():
            graph, constants = normalize(self.program.graph_module, parameters, prefix)
        refuse_changing_weights(graph)
        return graph, weights | constants

    def agrees_with(self, other: "Exported", values: Mapping[Any, int]) -> bool:
        """Whether this graph, with its symbols at `values`, is the other one."""
        if self.program.call_spec.out_spec != other.program.call_spec.out_spec:
            return False
        if self._outline(values) != other._outline({}) or list(self.program.graph_module.children()):
            return False
        ours, theirs = self.program.constants, other.program.constants
        return all(ours[name] is theirs[name] or torch.equal(ours[name], theirs[name]) for name in ours)

    def _stored(self, name: str) -> Any:
        return self.program.state_dict[name] if name in self.program.state_dict else self.program.constants[name]

    def _outline(self, values: Mapping[Any, int]) -> list[str]:
        """The graph as text in which nodes and symbols are numbered in order."""
        symbols = dict(values)

        def concrete(extent: Any) -> str:
            expression = sympy.sympify(size(extent) if isinstance(extent, torch.SymInt) else extent)
            for symbol in sorted(expression.free_symbols - symbols.keys(), key=str):
                symbols[symbol] = sympy.Symbol(f"n{len(symbols) - len(values)}")
            return str(expression.xreplace(symbols))

        numbers: dict[fx.Node, str] = {}
        lines: list[str] = []
        for node in self.program.graph.nodes:
            if isinstance(value(node), torch.SymInt):
                continue
            if node.target is torch.ops.aten.slice.Tensor and node.args[2:] in ((), (0, sys.maxsize)):
                numbers[node] = numbers[node.all_input_nodes[0]]  # `x[:]` is recorded only for a size that varies.
                continue
            numbers[node] = f"%{len(lines)}"
            args = fx.map_arg((node.args, node.kwargs), lambda x: numbers[x] if x in numbers else concrete(value(x)))
            target = self.specs[node].target if node in self.specs else node.target
            shape = list(map(concrete, sizes(node))) if is_tensor(node) else None
            lines.append(f"{target} {args} {shape}".replace("'", ""))
        return lines


def solve(extent: Any, given: int) -> int:
    """The value of the one symbol in a linear `extent`."""
    (symbol,) = extent.free_symbols
    base, next_up = (int(extent.subs(symbol, n)) for n in (0, 1))
    return (given - base) // (next_up - base or 1)
