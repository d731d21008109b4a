"""Every private part of torch that rowforge uses. They change between releases, and this is where to mend them."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# Where PyTorch's printers say that built-in tensor functions live.
BUILT_IN_FUNCTIONS = {
    "torch._C._nn": torch._C._nn,
    "torch._C._linalg": torch._C._linalg,  # type: ignore[attr-defined]
    "torch._C._fft": torch._C._fft,  # type: ignore[attr-defined]
    "torch._C._special": torch._C._special,  # type: ignore[attr-defined]
    "torch._VF": torch._C._VariableFunctions,
    "torch._VariableFunctionsClass": torch._C._VariableFunctions,
}


def tensors_of(tree: Any) -> tuple[torch.Tensor, ...]:
    return tuple(leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def schema(op: OpOverload) -> Any:
    return op._schema


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by the name in its schema, in order, with defaults filled in."""
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(op._schema.arguments)
    }


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether Dynamo lifted this argument of a graph out of a module, as it does parameters and buffers."""
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {}) or isinstance(
        placeholder.meta.get("example_value"), torch.nn.Parameter
    )


def python_dispatcher() -> Any:
    """Without it, some operators fix the value of a symbolic size."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def without_autocast() -> Any:
    """On every device. A graph has its casts written out."""
    return torch._C._DisableAutocast()


def python_source(expression: Any) -> str:
    """A SymPy expression over sizes, as Python with its functions unqualified."""
    from torch.utils._sympy.printers import PythonPrinter

    return str(PythonPrinter().doprint(expression)).replace("math.", "").replace("torch.sym_", "")


def drop_cublas_workspaces() -> None:
    """The next product on each stream allocates a new one."""
    torch._C._cuda_clearCublasWorkspaces()


def native_library() -> str:
    """The path of torch's extension module. Symbols of the libraries that it links, OpenMP's too, resolve from it."""
    return str(torch._C.__file__)


def trace(function: Callable[..., Any], fakes: Sequence[Any], *, functionalize: bool) -> fx.GraphModule:
    """Records the ATen operators that `function` reaches, below autocast and composite operators.

    With `functionalize`, none writes in place, except that a last `copy_` stands for all writes to an argument.
    """
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    def functional(*args: Any) -> Any:
        in_cpp = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with torch._C._ExcludeDispatchKeyGuard(in_cpp), FunctionalTensorMode():
            wrapped = tree_map_only(torch.Tensor, FunctionalTensor.to_functional, args)
            results = function(*wrapped)
            results, after = tree_map_only(FunctionalTensor, FunctionalTensor.from_functional, (results, wrapped))
        for before, now in zip(args, after, strict=True):
            if now is not before:
                before.copy_(now)
        return results

    with next(x.fake_mode for x in fakes if isinstance(x, FakeTensor)), python_dispatcher():
        return make_fx(functional if functionalize else function)(*fakes)


def interpreter(module: fx.GraphModule) -> fx.Interpreter:
    """One that ties the data-dependent sizes of a second trace to those of the first."""
    from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

    class Interpreter(PropagateUnbackedSymInts):
        def run_node(self, n: fx.Node) -> Any:
            with unguarded_choice(n.target, torch._guards.active_fake_mode()):
                return super().run_node(n)

    return Interpreter(module)


def symbolic_mode(hints: dict[str, int]) -> tuple[FakeTensorMode, dict[str, Any]]:
    """A new fake mode, and a symbolic size in it for each name."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    shapes = ShapeEnv()
    # Noting the line of each guard would import half of Inductor, to learn which files to pass over.
    vars(shapes)["_get_stack_summary"] = lambda *args, **kwargs: (torch._guards.SLoc(None, None), "")
    symbols = {
        name: shapes.create_symintnode(shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC), hint=hint)
        for name, hint in hints.items()
    }
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # An entry costs more than it saves, since callers remember whole calls.
    return mode, symbols


def assumptions(mode: FakeTensorMode, symbols: set[Any]) -> list[Any]:
    """All that tracing assumed of these sizes, as SymPy conditions, except that none is 0 or 1."""
    shapes: Any = mode.shape_env
    guards = [shapes.replace(guard.expr) for guard in shapes.guards]
    guards += [shapes.replace(check.expr) for check in shapes.deferred_runtime_asserts.get(None, ())]
    for symbol in sorted(symbols, key=str):
        bounds = shapes.var_to_range[symbol]
        guards += [symbol >= bounds.lower] if bounds.lower > 2 else []
        guards += [symbol <= bounds.upper] if bounds.upper < 2**62 else []
    implied = {guard for s in symbols for guard in (sympy.Ne(s, 1), sympy.Ge(s, 2), sympy.Gt(s, 1))}
    return [g for g in dict.fromkeys(guards) if g.free_symbols and g.free_symbols <= symbols and g not in implied]


def dynamo_fakes(example_inputs: Sequence[Any]) -> list[Any]:
    """The arguments of a Dynamo graph, with the symbols that Dynamo gave their sizes and its Python floats."""
    context = torch._guards.TracingContext.get()

    def fake(x: torch.Tensor) -> Any:
        symbolic = context.tensor_to_context.get(x)
        source = getattr(symbolic, "tensor_source", None)
        assert context.fake_mode is not None
        return context.fake_mode.from_tensor(
            x, static_shapes=symbolic is None, symbolic_context=symbolic, source=source
        )

    return list(tree_map_only(torch.Tensor, fake, example_inputs))


def dynamo_name(placeholder: fx.Node) -> str:
    """What the user's code calls this argument of a Dynamo graph, such as `ids[3]`."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", placeholder.name)
    return re.sub(r"^L\['(\w+)'\]", r"\1", name if isinstance(name, str) else name())


def leaves_grad_mode_changed(module: fx.GraphModule) -> bool:
    """As a bare call of `torch.set_grad_enabled` does."""
    switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches) and switches[-1].args[0] != torch.is_grad_enabled()


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Tracing logs an error before it raises it. What other threads log still shows."""
    names = ["torch._subclasses.fake_tensor", "torch.export._trace"]
    names += [f"torch.fx.experimental.{name}" for name in ("recording", "symbolic_shapes")]
    thread = threading.get_ident()

    def is_another_threads(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            logger.addFilter(is_another_threads)
            stack.callback(logger.removeFilter, is_another_threads)
        yield


@contextmanager
def quiet_export() -> Iterator[None]:
    """Export also prints the graph so far. Only that `print` is silenced: stderr belongs to the whole process."""
    names = vars(import_module("torch.export._trace"))
    names["print"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        names.pop("print", None)


def without_torch_functions() -> Any:
    return torch._C.DisableTorchFunction()


def is_higher_order(function: Any) -> bool:
    return isinstance(function, HigherOrderOperator)


def without_dispatch_modes() -> Any:
    return _disable_current_modes()


def alias_of_fake(fake: Any) -> FakeTensor:
    """Another object with the same sizes and strides, without inferring them again."""
    with in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, fake, fake.fake_device)


def likeness(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one native call whether its arguments have these tensors' types, dtypes, devices, sizes and strides."""
    from torch._C._dynamo.guards import TensorGuards

    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Of contiguous tensors on the CPU. It goes round the dispatcher, and takes a third of `torch.empty`'s time."""
    from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

    return partial(_empty_strided_cpu, tuple(shape), torch.empty(shape, device="meta").stride(), dtype)


def unguarded_choice(op: Any, mode: Any) -> Any:
    """Choosing a convolution's kernel compares its sizes, which would split a model into variants for nothing."""
    chooses = op is torch.ops.aten.convolution.default and getattr(mode, "shape_env", None) is not None
    return mode.shape_env.suppress_guards() if chooses else nullcontext()


def data_checks(mode: FakeTensorMode) -> int:
    """How many assumptions tracing has made about numbers read from tensors."""
    shapes: Any = mode.shape_env
    return sum(len(checks) for symbol, checks in shapes.deferred_runtime_asserts.items() if symbol is not None)


def is_dispatched(op: OpOverload) -> bool:
    """False for TorchScript's own built-ins, which print, save files and work on strings."""
    return torch._C._dispatch_has_kernel(op.name())


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device_type.upper()}")


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def unrecorded() -> Any:
    """Operators inside this context reach no dispatch mode."""
    return torch._C._DisableTorchDispatch()


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for products in a half-precision dtype."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()


def import_tracer() -> None:
    import_module("torch._dynamo")


def set_inductor_freezing(freezing: bool) -> None:
    """For the whole process: Dynamo reads `freezing` before `torch.compile`'s own options apply."""
    from torch._inductor import config

    config.freezing = freezing


def compiled_frames() -> int:
    """How many frames Dynamo has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"]


def aot_compile(program: Any, path: str, callers: int) -> Any:
    """AOTInductor's runner, whose `run` takes and returns lists of tensors. A .pt2 would copy the weights twice."""
    from torch._C._aoti import AOTIModelContainerRunnerCpu
    from torch._inductor import aot_compile

    library = aot_compile(program.module(), *program.example_inputs, options={"aot_inductor.output_path": path})
    return AOTIModelContainerRunnerCpu(str(library), callers)


# How Dynamo's graphs enter and leave no_grad and autocast, and a call in them that does nothing.
MODE_SWITCHES = (
    torch._C._set_grad_enabled,
    torch.amp._enter_autocast,
    torch.amp._exit_autocast,
    torch._C._log_api_usage_once,
)


def is_written(example: torch.Tensor) -> bool:
    """Whether Dynamo's graph writes to this example value, or to a view of it, at any point."""
    return example._version > 0


def backend_fake_mode() -> Any:
    return torch._guards.TracingContext.get().fake_mode


def with_inductor(module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, list(inputs))


def with_aot_autograd(module: fx.GraphModule, inputs: Sequence[Any], decomposed: Sequence[Any], **stages: Any) -> Any:
    """`stages` are AOTAutograd's compilers and partitioner. The `decomposed` operators are written out in others."""
    from torch._decomp import get_decompositions
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(decompositions=get_decompositions(decomposed), **stages)(module, inputs)


@contextmanager
def outside_tracing() -> Iterator[None]:
    """AOTAutograd calls its compilers in a fake mode, and with the Python dispatcher on."""
    with _disable_current_modes(), torch._C._DisablePythonDispatcher():
        yield


def _mend_lstm_tracing() -> None:
    """torch 2.11 squeezes the wrong axis of the last state, wherever oneDNN isn't used and the batch isn't 1."""
    from torch._decomp import decompositions

    layer = decompositions.one_layer_lstm

    def mended(x: torch.Tensor, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        y, last = layer(x, hidden, *args, **kwargs)
        return y, tuple(state.reshape(first.shape) for state, first in zip(last, hidden, strict=True))

    decompositions.one_layer_lstm = mended  # type: ignore[assignment]


if torch.__version__ < (2, 13):  # type: ignore[operator]
    _mend_lstm_tracing()
