"""Compiles a Dynamo graph, or a part of one, that needs no gradients."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.backend.cut import Compiled, Piece
from rowforge.capture.normalize import Parameter, normalize, refuse_changing_weights
from rowforge.core.errors import BadInput, Overlap
from rowforge.core.graph import Size, mutates, quotient, sizes
from rowforge.core.rowwise import Analysis
from rowforge.devices import Compiler
from rowforge.rewrites import is_on_cpu, optimize, simplify
from rowforge.runtime.executable import Executable
from rowforge.runtime.memory import snapshot
from rowforge.torch_compat import backend_fake_mode, dynamo_fakes, dynamo_name, is_module_state

ROWS_WORTH_PACKING = 320  # From here on, packing live weights on every call costs less than it saves.
_ON_THE_CPU = 224
_TO_START_PACKING = 30_000  # It takes as long as packing so many weights.
_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    threads: int | None = None

    @classmethod
    def of(cls, options: dict[str, Any], mode: Any) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := [*(key for key in options if key not in known), *([mode] if mode else [])]:
            raise BadInput(
                f"The rowforge backend has no option or mode {unknown[0]!r}. Its options: {', '.join(known)}."
            )
        return cls(**options)


class Inference:
    """Its `graph` is normalized, and can be looked at before it is `compiled`."""

    def __init__(self, module: fx.GraphModule, parameters: Sequence[Parameter], options: Options) -> None:
        self._module, self._parameters, self._options = module, parameters, options
        self.graph, self._constants = normalize(module, parameters, "constant.")

    @classmethod
    def of(cls, piece: Piece, options: Options, *, training: bool = False) -> "Inference":
        """In `training`, a weight that requires a gradient is never frozen, even where it is read under `no_grad`."""
        parameters = []
        for node, given in zip(piece.module.graph.find_nodes(op="placeholder"), piece.inputs, strict=True):
            (fake,) = [given] if getattr(given, "fake_mode", None) is backend_fake_mode() else dynamo_fakes([given])
            is_weight = is_module_state(node) and not (training and options.freeze and fake.requires_grad)
            role, name = ("weight", node.name) if is_weight else ("argument", dynamo_name(node))
            parameters.append(Parameter(role, name, fake))
        return cls(piece.module, parameters, options)

    def compiled(self) -> Compiled:
        module, graph, compiler = self._module, self.graph, Compiler(threads=self._options.threads)
        weights = {p.name: index for index, p in enumerate(self._parameters) if p.role == "weight"}
        inputs = [index for index, p in enumerate(self._parameters) if p.role == "argument"]
        if self._options.freeze:
            refuse_changing_weights(graph)
            run = _frozen(Executable(compiler.stage(optimize(simplify(graph)))), self._constants, weights, inputs)
        else:
            run = _live(optimize(simplify(graph), live=True), compiler, self._constants, weights, inputs)

        def run_or_defer(*args: Any) -> Any:
            try:
                return run(*args)
            except Overlap:
                return module.forward(*args)

        return run_or_defer if any(map(mutates, graph.nodes)) else run


def _fewest_rows_to_pack(graph: fx.Graph, batch: Size) -> float:
    """A layer that each row passes through many times, as each token of a sequence does, repays it sooner."""
    products = graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    found = [(math.prod(sizes(x.args[1])), quotient(math.prod(sizes(x)[:-1]), batch)) for x in products]
    layers = [(weights, times) for weights, times in found if isinstance(weights, int) and weights and times]
    if not is_on_cpu(graph):
        return ROWS_WORTH_PACKING / max((times for _, times in layers), default=1)
    cost, gain = sum(n + _TO_START_PACKING for n, _ in layers), sum(n * times for n, times in layers)
    return _ON_THE_CPU * (cost / gain if cost < gain else 1)


def _live(
    graph: fx.Graph, compiler: Compiler, constants: dict[str, Any], weights: dict[str, int], inputs: list[int]
) -> Compiled:
    """Reads the weights on every call: nothing tells us of a write through `.data`, NumPy or a fused optimizer."""
    order, analysis = [*weights.values(), *inputs], Analysis(graph)
    fewest = _fewest_rows_to_pack(graph, analysis.batch)

    def build(*, pack: bool) -> Compiled:
        executable = Executable(compiler.stage(graph, pack=pack, live=weights), live=list(weights))
        run, folded = executable.run, executable.fold(constants, {})
        return lambda *args: run(folded, *map(args.__getitem__, order))

    if (place := analysis.batch_axis(analysis.batch)) is None:
        return build(pack=analysis.batch >= fewest)
    small, large = build(pack=False), build(pack=True)
    position, axis, _ = place
    index = inputs[position]
    return lambda *args: (large if args[index].shape[axis] >= fewest else small)(*args)


def _frozen(executable: Executable, constants: dict[str, Any], weights: dict[str, int], inputs: list[int]) -> Compiled:
    """Dynamo shares one graph between the instances of a class, so each set of parameters has its own snapshot."""
    snapshots: dict[tuple[int, ...], tuple[Any, ...]] = {}
    positions = list(weights.values())

    def run(*args: Any) -> Any:
        key = tuple(map(id, map(args.__getitem__, positions)))
        if (folded := snapshots.get(key)) is None:
            copies = {name: _frozen_copy(args[index]) for name, index in weights.items()}
            folded = snapshots[key] = executable.fold(constants | copies, {})
            for index in positions:  # An id is used again once its tensor is gone.
                weakref.finalize(args[index], snapshots.pop, key, None)
        return executable.run(folded, *map(args.__getitem__, inputs))

    return run


def _frozen_copy(weight: Tensor) -> Tensor:
    """Dynamo compiles a model again for other shapes, and its tables shouldn't be stored once for each."""
    copy = _copies.get(id(weight))
    if copy is None or (copy.dtype, copy.device) != (weight.dtype, weight.device) or not torch.equal(copy, weight):
        copy = _copies[id(weight)] = snapshot(weight)
    return copy
