"""Reads annotations such as `f32[s0, 64][64, 1]cuda:0`, and works out the sizes in them."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from rowforge.readers.listing import Annotation, BadLine, Incomplete, NumberType, Size, TensorType
from rowforge.readers.text import Line, split_commas

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "c64": torch.complex64,
    "c128": torch.complex128,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u64": torch.uint64,
    "u32": torch.uint32,
    "u16": torch.uint16,
    "u8": torch.uint8,
    "b8": torch.bool,
}
_SHORT_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DEVICE = re.compile(r"(?:cpu|cuda|xpu|mps|meta|hpu|mtia|xla)(?::(?:0|[1-9]\d?))?")
_TENSOR = re.compile(r"(\w+) ?\[([^][]*)\](?:\[([^][]*)\])?([\w:]*)")


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 64:
        raise OverflowError("the result is too large")
    return base**exponent


ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: power,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Mod": operator.mod, "PythonMod": operator.mod, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "IntTrueDiv": operator.truediv, "FloatTrueDiv": operator.truediv, "CeilDiv": lambda a, b: -(-a // b),
    "floor": math.floor, "FloorToInt": math.floor, "ceiling": math.ceil, "CeilToInt": math.ceil,
    "PowByNatural": power, "FloatPow": power, "ToFloat": float, "TruncToInt": int,
    "Max": max, "Min": min, "max": max, "min": min, "Abs": abs,
}  # fmt: skip


def parse(line: Line) -> Annotation:
    """None for what says nothing about a value, such as `torch.Tensor`."""
    text = line.text.strip("\"' ")
    if text.startswith("Sym(") and text.endswith(")"):
        return NumberType(text[4:-1])
    match = _TENSOR.fullmatch(text)
    if not match or match[1] not in DTYPES:
        return None
    strides = None if match[3] is None else sizes(Line(line.number, match[3]))
    return TensorType(DTYPES[match[1]], sizes(Line(line.number, match[2])), strides, device(match[4]))


def sizes(line: Line) -> tuple[Size, ...]:
    return tuple(int(size) if re.fullmatch(r"[0-9]{1,18}", size) else size for size in split_commas(line))


def device(text: str) -> torch.device | None:
    return torch.device(text) if DEVICE.fullmatch(text) else None


def describe(dtype: Any, shape: Any) -> str:
    return f"{_SHORT_NAMES.get(dtype, dtype)}{list(shape)}"


def syntax_tree(line: Line) -> list[ast.stmt]:
    try:
        return ast.parse(line.text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadLine(line.number, f"`{line.text[:80]}` can't be read as Python. Is the line cut off?") from None


@lru_cache(maxsize=4096)
def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def evaluate(size: Size, known: Mapping[str, Any], line: int) -> Any:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                result = number
            case ast.Name(id=name) if name in known:
                result = known[name]
            case ast.Name(id=name):
                advice = f"Pass --size {name}=64."
                raise Incomplete(line, f"`{name}` is a symbolic size and the dump gives no value for it. {advice}")
            case ast.UnaryOp(op=ast.USub()):
                result = -value(node.operand)
            case ast.BinOp() if type(node.op) in ARITHMETIC:
                result = ARITHMETIC[type(node.op)](value(node.left), value(node.right))
            case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
                result = _FUNCTIONS[name](*map(value, node.args))
            case _:
                raise SyntaxError
        if abs(result) >= 2**63:
            raise OverflowError
        return result

    try:
        return size if isinstance(size, int) else value(_expression(size))
    except BadLine:
        raise
    except (SyntaxError, ArithmeticError, TypeError, ValueError, RecursionError, MemoryError):
        raise BadLine(line, f"`{str(size)[:80]}` isn't a size.") from None


def evaluate_all(sizes: tuple[Size, ...], known: Mapping[str, Any], line: int) -> tuple[int, ...]:
    return tuple(int(evaluate(size, known, line)) for size in sizes)
