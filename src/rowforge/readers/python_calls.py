"""What a dump may call besides tensor operators: Python's arithmetic, questions about tensors, and hints."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from rowforge.readers.symbolic import power

Function = Callable[..., Any]
_PROPERTIES = {"T", "mT", "H", "mH", "shape", "dtype", "device", "ndim", "real", "imag", "data", "values", "indices"}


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
PYTHON_CALLS: dict[str, Function] = {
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
}
