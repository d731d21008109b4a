"""The list of what a dump may call. A name is looked up here, never imported or evaluated."""

import inspect
import math
import operator
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rowforge.readers.annotations import power
from rowforge.readers.plain import PLAIN
from rowforge.torch_compat import BUILT_IN_FUNCTIONS, OpOverload, OpOverloadPacket, is_dispatched, schema

Function = Callable[..., Any]

# ATen operators that reach files, the terminal or raw memory, or that trust their arguments.
_FORBIDDEN = re.compile(
    r"from_file|_print|set_?$|set_data|record_stream|_?pin_memory|_?resize(?!_as)|_reshape_alias|_?backward$|_make_"
    r"|_test_|_foobar|_cufft|.*sparse|.*nested|.*mkldnn|_unsafe_|_sink_tokens|_?copy_strided"
)
_NAMESPACES = {
    "torch": torch,
    "torch.functional": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
    **BUILT_IN_FUNCTIONS,
}
_PYTHON_METHODS = {
    "size",
    "dim",
    "numel",
    "nelement",
    "stride",
    "storage_offset",
    "element_size",
    "float",
    "double",
    "half",
    "bfloat16",
    "long",
    "int",
    "short",
    "char",
    "byte",
    "bool",
    "ndimension",
}
_PROPERTIES = {"T", "mT", "H", "mH", "shape", "dtype", "device", "ndim", "real", "imag", "data", "values", "indices"}
LAYERS = re.compile(
    r"Linear|Conv(Transpose)?[123]d|(Batch|Instance)Norm[123]d|(Layer|Group|RMS)Norm|Embedding|Dropout|Identity|Flatten"
    r"|(Adaptive)?(Max|Avg)Pool[123]d|(Log)?Softmax|(Leaky)?ReLU|GELU|SiLU|GLU|Tanh|Sigmoid"
)


class Foreign(Exception):
    """An operator of another library, or of several machines. What it computes is lost."""


def check(op: OpOverload) -> None:
    if not _is_allowed(op):
        raise PermissionError(f"{op} isn't a plain tensor operation")


@cache
def _is_allowed(op: OpOverload) -> bool:
    return op.namespace in ("aten", "prims") and is_dispatched(op) and not _FORBIDDEN.match(name_of(op))


def name_of(op: Any) -> str:
    """`add` for aten.add.Tensor."""
    return op.__name__.partition(".")[0]


def _arithmetic(function: Function, *operands: Any) -> Any:
    """Python's operators, less those uses that could fill the memory: repeated lists, and huge integers."""
    joins = function is operator.add and all(isinstance(x, list | tuple) and len(x) < 1000 for x in operands)
    if not joins and not all(isinstance(x, Tensor | int | float | complex) for x in operands):
        raise TypeError("its operands must be tensors or numbers")
    if function in (operator.lshift, operator.ilshift) and isinstance(operands[-1], int) and operands[-1] > 64:
        raise OverflowError("the result is too large")
    result = function(*operands)
    if isinstance(result, int) and abs(result) >= 2**64:
        raise OverflowError("the result is too large")
    return result


def _property(value: Any, name: str) -> Any:
    if name not in _PROPERTIES:
        raise PermissionError(f"`.{name}` isn't a tensor operation")
    return getattr(value, name)


def _require(condition: Any, *_: Any, **__: Any) -> None:
    if condition is False:
        raise ValueError("an assertion of the graph fails at these sizes")


def _setitem(target: Tensor, index: Any, value: Any) -> None:
    Tensor.__setitem__(target, index, value)


_BINARY = "add sub mul truediv floordiv mod matmul lshift rshift and or xor".split()  # noqa: SIM905
_OTHERS = "eq ne lt le gt ge neg pos invert abs".split()  # noqa: SIM905
_NUMERIC: dict[str, Function] = {
    **{f"operator.{name}": getattr(operator, f"__{name}__") for name in (*_BINARY, *_OTHERS)},
    **{f"operator.i{name}": getattr(operator, f"__i{name}__") for name in _BINARY},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log", "log2", "exp", "pow")},
    **dict.fromkeys(("operator.pow", "operator.ipow"), power),
    **dict.fromkeys(("operator.not", "torch.sym_not"), operator.not_),
    **dict.fromkeys(("max", "torch.sym_max"), max),
    **dict.fromkeys(("min", "torch.sym_min"), min),
    **dict.fromkeys(("int", "torch.sym_int"), int),
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
    "abs": abs,
    "round": round,
}
_FUNCTIONS: dict[str, Function] = {
    **{name: partial(_arithmetic, function) for name, function in _NUMERIC.items()},
    "alias": lambda value: value,
    "getattr": _property,
    "float": float,
    "len": len,
    "torch.sym_sum": sum,
    "operator.getitem": operator.getitem,
    "operator.setitem": _setitem,
    **dict.fromkeys(("torch._check", "torch._assert", "aten._assert_scalar"), _require),
    **dict.fromkeys(("Tensor.cpu", "Tensor.cuda", "Tensor.requires_grad_"), lambda x, *_, **__: x),
    **dict.fromkeys(("aten.sym_size", "aten.size"), Tensor.size),
    **dict.fromkeys(("aten.sym_stride", "aten.stride"), Tensor.stride),
    **dict.fromkeys(("aten.sym_numel", "aten.numel"), Tensor.numel),
    "aten.sym_storage_offset": Tensor.storage_offset,
    "aten.dim": Tensor.dim,
    "Tensor.type": lambda x, dtype: x.to(dtype),
    # Hints to autograd, the profiler or the compiler, which change no value.
    **dict.fromkeys(
        (
            *("torch._C._set_grad_enabled", "torch._check_is_size", "torch._C._log_api_usage_once"),
            *("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size"),
            *("profiler._record_function_enter_new", "profiler._record_function_exit"),
            *("torch.autograd.grad_mode._enter_inference_mode", "torch.autograd.grad_mode._exit_inference_mode"),
        ),
        lambda *_, **__: None,
    ),
    **PLAIN,
}
# TorchScript does its arithmetic on sizes with ATen's names.
_ON_NUMBERS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "floor_divide": "floordiv",
    "floordiv": "floordiv",
    "div": "truediv",
}


def family(path: str) -> str:
    """The path less its overload: `aten.add` for both torch.ops.aten.add.Tensor and aten::add."""
    if "::" in path:
        return path.replace("::", ".")
    if path.startswith("torch.ops."):
        return ".".join(path.split(".")[2:4])
    return re.sub(r"^_?operator\.(\w+?)_?$", r"operator.\1", path).removeprefix("builtins.")


@cache
def find(path: str) -> Function | None:
    """None if `path` names no tensor operation."""
    if function := _FUNCTIONS.get(family(path)):
        return function
    if path.startswith(("torch__inductor_fx_passes_", "torch._inductor.fx_passes.")):
        raise Foreign  # A function of the compiler that stands for a pattern it matched.
    if "::" in path or path.startswith("torch.ops."):
        return _operator(path)
    home, _, name = path.replace("torch.Tensor.", "Tensor.").rpartition(".")
    if home == "Tensor" and name.startswith("__"):
        return _FUNCTIONS.get(f"operator.{name.strip('_')}")
    function = getattr(Tensor if home == "Tensor" else _NAMESPACES.get(home), name, None)
    if not callable(function) or name.startswith("__") or _FORBIDDEN.match(name):
        return None
    if home == "Tensor" and name in _PYTHON_METHODS:
        return function
    if home in ("torch.nn.functional", "torch.functional") and inspect.isfunction(function):
        return function if name[0] != "_" and function.__module__ == home else None
    return function if _overloads(_packet("aten", getattr(function, "__name__", name))) else None


def _packet(namespace: str, name: str) -> OpOverloadPacket | None:
    packet = getattr(getattr(torch.ops, namespace), name, None) if re.fullmatch(r"\w+", name, re.ASCII) else None
    return packet if isinstance(packet, OpOverloadPacket) else None


def _overloads(packet: OpOverloadPacket | None) -> list[OpOverload]:
    return [op for name in packet.overloads() if _is_allowed(op := getattr(packet, name))] if packet else []


def _operator(path: str) -> Function | None:
    namespace, _, name = family(path).partition(".")
    if name and namespace not in ("aten", "prims", "prim"):
        raise Foreign
    packet = _packet(namespace, name)
    overloads = _overloads(packet)
    if "::" in path:
        return partial(_call_in_order, name, overloads) if overloads or name in _ON_NUMBERS else None
    # An overload that has since been renamed is chosen afresh from its arguments.
    exact = [op for op in overloads if f"torch.ops.{op}" == path]
    return exact[0] if exact else partial(_call_any, overloads) if overloads else None


def _call_any(overloads: list[OpOverload], *args: Any, **kwargs: Any) -> Any:
    return _first_that_fits([partial(op, *args, **kwargs) for op in overloads])


def _call_in_order(name: str, overloads: list[OpOverload], *args: Any) -> Any:
    """TorchScript passes every argument by position, and names no overload."""
    if name in _ON_NUMBERS and not any(isinstance(arg, Tensor) for arg in args):
        rounds = name == "div" and args[2:] in (("floor",), ("trunc",))
        return _FUNCTIONS["operator.floordiv" if rounds else f"operator.{_ON_NUMBERS[name]}"](*args[:2])
    calls: list[Function] = []
    for op in sorted(overloads, key=lambda op: len(schema(op).arguments)):
        parameters = schema(op).arguments
        if len(parameters) >= len(args) and not any(parameter.is_out for parameter in parameters):
            named = {p.name: arg for p, arg in zip(parameters, args, strict=False) if p.kwarg_only}
            calls.append(partial(op, *args[: len(args) - len(named)], **named))
    return _first_that_fits(calls)


def _first_that_fits(calls: list[Function]) -> Any:
    for call in calls:
        try:
            return call()
        except RuntimeError as error:
            if "Declaration:" not in str(error):  # Every complaint about the schema quotes it.
                raise
    raise TypeError("no overload takes these arguments")
