"""`torch.compile(model, backend="rowforge")`."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.capture.normalize import Parameter, normalize, refuse_changing_weights
from rowforge.core.errors import BadInput, Overlap
from rowforge.core.graph import mutates
from rowforge.core.rowwise import Analysis
from rowforge.devices import Compiler
from rowforge.rewrites import simplify
from rowforge.runtime.executable import Executable
from rowforge.runtime.memory import snapshot
from rowforge.torch_compat import dynamo_fakes, dynamo_name, is_module_state, leaves_grad_mode_changed

_ROWS_WORTH_PACKING = 320  # From here on, packing live weights on every call costs less than it saves.
_OPTIONS = ("freeze", "threads")
_copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], *, options: dict[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Dynamo has checked the shapes, dtypes and devices of the arguments by the time that the result is called."""
    options = options or {}
    if unknown := [*(key for key in options if key not in _OPTIONS), *([mode] if mode else [])]:
        raise BadInput(
            f"The rowforge backend has no option or mode {unknown[0]!r}. Its options: {', '.join(_OPTIONS)}."
        )
    if _needs_gradients(module):
        warnings.warn(
            "rowforge compiles inference only, so this graph runs eagerly. Call the model under torch.no_grad().",
            stacklevel=2,
        )
        return module.forward
    parameters = [
        Parameter("weight", node.name, fake)
        if is_module_state(node)
        else Parameter("argument", dynamo_name(node), fake)
        for node, fake in zip(module.graph.find_nodes(op="placeholder"), dynamo_fakes(example_inputs), strict=True)
    ]
    if leaves_grad_mode_changed(module) or not any(isinstance(p.fake, Tensor) for p in parameters):
        return module.forward
    graph, constants = normalize(module, parameters, "constant.")
    weights = {p.name: index for index, p in enumerate(parameters) if p.role == "weight"}
    inputs = [index for index, p in enumerate(parameters) if p.role == "argument"]
    compiler = Compiler(threads=options.get("threads"))
    if options.get("freeze"):
        refuse_changing_weights(graph)
        run = _frozen(Executable(compiler.stage(simplify(graph))), constants, weights, inputs)
    else:
        run = _live(simplify(graph), compiler, constants, weights, inputs)

    def run_or_defer(*args: Any) -> Any:
        try:
            return run(*args)
        except Overlap:
            return module.forward(*args)

    return run_or_defer if any(map(mutates, graph.nodes)) else run


def _needs_gradients(module: fx.GraphModule) -> bool:
    values = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return any(isinstance(result, Tensor) and result.grad_fn is not None for result in values)


def _live(
    graph: fx.Graph, compiler: Compiler, constants: dict[str, Any], weights: dict[str, int], inputs: list[int]
) -> Callable[..., Any]:
    """Reads the weights on every call: nothing tells us of a write through `.data`, NumPy or a fused optimizer."""
    order, analysis = [*weights.values(), *inputs], Analysis(graph)

    def build(*, pack: bool) -> Callable[..., Any]:
        executable = Executable(compiler.stage(graph, pack=pack), live=list(weights))
        run, folded = executable.run, executable.fold(constants, {})
        return lambda *args: run(folded, *map(args.__getitem__, order))

    if (place := analysis.batch_axis(analysis.batch)) is None:
        return build(pack=analysis.batch >= _ROWS_WORTH_PACKING)
    small, large = build(pack=False), build(pack=True)
    position, axis, _ = place
    index = inputs[position]
    return lambda *args: (large if args[index].shape[axis] >= _ROWS_WORTH_PACKING else small)(*args)


def _frozen(
    executable: Executable, constants: dict[str, Any], weights: dict[str, int], inputs: list[int]
) -> Callable[..., Any]:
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
