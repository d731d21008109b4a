"""Turns a Python syntax tree into literals and steps. Nothing in it is evaluated by Python."""

import ast
import math
from dataclasses import dataclass
from typing import Any

import torch

from rowforge.readers import devices
from rowforge.readers.listing import Attribute, BadLine, Ref, Step
from rowforge.readers.text import MAX_NESTING

OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Not: "not",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
NAMED_VALUES: dict[str, Any] = {
    "inf": math.inf,
    "nan": math.nan,
    "Ellipsis": ...,
    "NoneType": None,
    **{f"{home}.{name}": getattr(math, name) for home in ("math", "torch") for name in ("inf", "nan", "pi", "e")},
    **{
        f"torch.{name}": value
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
    },
}
_MODULES = ("torch", "math", "operator", "_operator")


def dotted(node: ast.expr) -> str:
    """`a.b.c` for a chain of attributes, and "" for anything else."""
    parts = []
    while not isinstance(node, ast.Name):
        match node:
            case ast.Attribute(value=inner, attr=part):
                pass
            case ast.Call(func=ast.Name(id="getattr"), args=[inner, ast.Constant(value=str() as part)]):
                pass
            case _:
                return ""
        parts.append(part)
        node = inner
    return ".".join([node.id, *reversed(parts)])


@dataclass
class Expressions:
    """Reads the expressions of one line. The calls in them are appended to `steps`, innermost first."""

    line: int
    steps: list[Step]
    defined: set[str]
    depth: int = 0

    def value(self, node: ast.expr | None) -> Any:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise BadLine(self.line, f"expressions may nest at most {MAX_NESTING} deep.")
        found = None if node is None else self._value(node)
        self.depth -= 1
        return found

    def emit(self, op: str, *args: Any, kwargs: dict[str, Any] | None = None) -> Ref:
        self.steps.append(Step(self.line, f"#{len(self.steps)}", op, args, kwargs or {}))
        return Ref(self.steps[-1].name)

    def arguments(self, call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if any(keyword.arg is None for keyword in call.keywords):
            raise self._refusal(call)
        return tuple(map(self.value, call.args)), {str(word.arg): self.value(word.value) for word in call.keywords}

    def _value(self, node: ast.expr) -> Any:
        path = dotted(node)
        if path in NAMED_VALUES and path not in self.defined:
            return NAMED_VALUES[path]
        if path.startswith("self."):
            return Attribute(path.removeprefix("self."))
        if path.startswith("torch.ops."):  # An operator handed to a higher-order one.
            return path
        match node:
            case ast.Constant(value=value) if not isinstance(value, bytes):
                return value
            case ast.Name(id=name):
                return Ref(name)
            case ast.List(elts=items):
                return [self.value(item) for item in items]
            case ast.Tuple(elts=items):
                return tuple(self.value(item) for item in items)
            case ast.Dict(keys=keys, values=items) if all(isinstance(key, ast.Constant) for key in keys):
                return {self.value(key): self.value(item) for key, item in zip(keys, items, strict=True)}
            case ast.Slice():
                return slice(self.value(node.lower), self.value(node.upper), self.value(node.step))
            case ast.UnaryOp(op=op):
                operand = self.value(node.operand)
                if isinstance(op, ast.USub) and isinstance(operand, int | float):
                    return -operand
                return self.emit(f"operator.{OPERATORS[type(op)]}", operand)
            case ast.BinOp(left=left, op=op, right=right):
                return self.emit(f"operator.{OPERATORS[type(op)]}", self.value(left), self.value(right))
            case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in OPERATORS:
                return self.emit(f"operator.{OPERATORS[type(test)]}", self.value(left), self.value(right))
            case ast.Subscript():
                return self.emit("operator.getitem", self.value(node.value), self.value(node.slice))
            case ast.Attribute():
                return self.emit("getattr", self.value(node.value), node.attr)
            case ast.Call():
                return self._call(node)
        raise self._refusal(node)

    def _call(self, node: ast.Call) -> Any:
        path = dotted(node.func)
        root = path.partition(".")[0]
        args, kwargs = self.arguments(node)
        if path in ("device", "torch.device"):
            name = ":".join(str(part) for part in (*args, *kwargs.values()) if part is not None)
            if device := devices.parse(name):
                return device
        elif path == "slice" and 1 <= len(args) <= 3:
            return slice(*args)
        elif path == "torch.Size" and len(args) == 1:
            return args[0]
        elif root == "self":
            return self.emit("call", Attribute(path.removeprefix("self.")), *args, kwargs=kwargs)
        elif isinstance(node.func, ast.Attribute) and root not in _MODULES and (not root or root in self.defined):
            return self.emit(f"Tensor.{node.func.attr}", self.value(node.func.value), *args, kwargs=kwargs)
        elif path:
            return self.emit(path, *args, kwargs=kwargs)
        raise self._refusal(node)

    def _refusal(self, node: ast.expr) -> BadLine:
        return BadLine(self.line, f"this line has a Python {type(node).__name__} that isn't a tensor operation.")
