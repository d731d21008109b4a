"""Finds what a dump calls. A name is looked up here, never imported or evaluated."""

import inspect
import re
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rowforge.core.allowed import FORBIDDEN, is_allowed
from rowforge.readers.plain import PLAIN
from rowforge.readers.python_calls import (
    PYTHON_CALLS,
    Function,
)
from rowforge.torch_compat import BUILT_IN_FUNCTIONS, OpOverload, OpOverloadPacket, schema

_FUNCTIONS = PYTHON_CALLS | PLAIN
_NAMESPACES = {
    "torch": torch,
    "torch.functional": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
    **BUILT_IN_FUNCTIONS,
}
_PYTHON_METHODS = {"size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size"}
_PYTHON_METHODS |= {"float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"}
LAYERS = re.compile(
    r"Linear|Conv(Transpose)?[123]d|(Batch|Instance)Norm[123]d|(Layer|Group|RMS)Norm|Embedding|Dropout|Identity|Flatten"
    r"|(Adaptive)?(Max|Avg)Pool[123]d|(Log)?Softmax|(Leaky)?ReLU|GELU|SiLU|GLU|Tanh|Sigmoid"
)


class Foreign(Exception):
    """An operator of another library, or of several machines. What it computes is lost."""


# TorchScript does its arithmetic on sizes with ATen's names.
_ON_NUMBERS = {name: name for name in ("add", "sub", "mul", "floordiv")} | {
    "floor_divide": "floordiv",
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
    if not callable(function) or name.startswith("__") or FORBIDDEN.match(name):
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
    return [op for name in packet.overloads() if is_allowed(op := getattr(packet, name))] if packet else []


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
