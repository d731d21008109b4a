"""Works out a symbolic size, such as `FloorDiv(s0, 2)`, without Python's `eval`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from rowforge.readers.listing import BadLine, Incomplete, Size


def power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int) and abs(base) > 1 and exponent > 64:
        raise OverflowError("the result is too large")
    return base**exponent


_ARITHMETIC: dict[type, Callable[..., Any]] = {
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
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                result = _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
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
