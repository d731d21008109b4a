"""The input sizes for which a captured graph is right, and the generated function that holds a call to them."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from torch import Tensor, sym_float

from rowforge.core.errors import Unsupported
from rowforge.runtime.structure import Source

_FUNCTIONS = {f.__name__: f for f in (min, max, abs, math.ceil, math.floor, math.trunc)} | {"float": sym_float}
_SYNTAX = (
    *(ast.Expression, ast.Load, ast.Name, ast.Constant, ast.Call, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Div, ast.Mod, ast.USub, ast.Not, ast.And, ast.Or),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


@cache
def parse(formula: str) -> ast.Expression:
    """Formulas are stored in files, so they may hold nothing but arithmetic on sizes."""
    tree = ast.parse(formula, mode="eval")
    for part in ast.walk(tree):
        named = not isinstance(part, ast.Name) or part.id in _FUNCTIONS or is_symbol(part.id)
        numeric = not isinstance(part, ast.Constant) or isinstance(part.value, int | float)
        if not (isinstance(part, _SYNTAX) and named and numeric):
            raise Unsupported(f"The model depends on its sizes in a way that can't be checked: {formula}")
    return tree


def is_symbol(name: str) -> bool:
    return name[:1] == "s" and name[1:].isdecimal() and name.isascii()


def symbols_in(formula: str) -> list[str]:
    return sorted({part.id for part in ast.walk(parse(formula)) if isinstance(part, ast.Name) and is_symbol(part.id)})


def evaluate(formula: str, values: Mapping[str, Any]) -> Any:
    return eval(_compiled(formula), {"__builtins__": _FUNCTIONS}, values)


@cache
def _compiled(formula: str) -> Any:
    return compile(parse(formula), "<size>", "eval")


@dataclass(frozen=True)
class Sizes:
    """Formulas are Python, over symbols such as s0. `hints` has the value that each had in the example."""

    shapes: tuple[tuple[str, ...], ...]
    conditions: tuple[str, ...]
    hints: Mapping[str, int]

    def at(self, values: Mapping[str, Any]) -> list[list[Any]]:
        return [[evaluate(formula, {**self.hints, **values}) for formula in shape] for shape in self.shapes]

    @cached_property
    def misfit(self) -> Callable[[Sequence[Tensor]], tuple[Any, ...] | None]:
        """None if the tensors fit. Otherwise what to give `complaint`."""
        source = Source("tensors")
        source.names |= _FUNCTIONS
        origins: dict[str, tuple[int, int]] = {}
        waiting: list[tuple[str, tuple[int, int] | None]] = [(condition, None) for condition in self.conditions]
        for index, shape in enumerate(self.shapes):
            source.add(f"[{', '.join(f'n{index}_{axis}' for axis in range(len(shape)))}] = tensors[{index}].shape")
            for axis, formula in enumerate(shape):
                extent, free = f"n{index}_{axis}", symbols_in(formula)
                if len(free) == 1 and free[0] not in origins:
                    origins[free[0]] = index, axis
                    base, slope = (evaluate(formula, {free[0]: n}) for n in (0, 1))
                    solved = extent if formula == free[0] else f"({extent} - {base}) // {slope - base or 1}"
                    source.add(f"{free[0]} = {solved}")
                    waiting += [] if formula == free[0] else [(f"{free[0]} >= 0", None)]
                if formula not in free or origins[formula] != (index, axis):
                    waiting.append((formula, (index, axis)))
            for check in [check for check in waiting if set(symbols_in(check[0])) <= origins.keys()]:
                waiting.remove(check)
                formula, place = check
                code = ast.unparse(parse(formula))
                test = f"not ({code})" if place is None else f"n{place[0]}_{place[1]} != ({code})"
                cause = source.name([origins[symbol] for symbol in symbols_in(formula)])
                source.add(f"try: fails = {test}")
                source.add(f"except ZeroDivisionError: return {source.name(check)}, {cause}, None")
                source.add(f"if fails: return {source.name(check)}, {cause}, ({code})")
        if waiting:
            raise Unsupported(f"A size of the model can't be read from its inputs: {waiting[0][0]}")
        return source.build()


def complaint(misfit: tuple[Any, ...], labels: Sequence[str], tensors: Sequence[Tensor]) -> str:
    (formula, place), causes, needed = misfit

    def axis_of(index: int, axis: int) -> str:
        return f"axis {axis} of {labels[index]}"

    if place is None:
        names = {s: f"{labels[at]}.shape[{axis}]" for s, (at, axis) in zip(symbols_in(formula), causes, strict=True)}
        needs = re.sub(r"s\d+", lambda symbol: names[symbol[0]], formula)
        found = " and ".join(f"{labels[at]} has shape {list(tensors[at].shape)}" for at in dict(causes))
        return f"{found}, but the model was captured for calls with {needs}." if causes else f"The model needs {needs}."
    problem = (
        f"{labels[place[0]]} has shape {list(tensors[place[0]].shape)}, but its axis {place[1]} has to be {needed}"
    )
    if causes:
        return f"{problem}, to go with {' and '.join(axis_of(*cause) for cause in causes)}."
    return f"{problem}. If the model lets that axis vary, say so with `dynamic_shapes`."
