"""Emits the expressions of a step: loads and stores through views, and arithmetic on vectors."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rowforge.cpu import maths
from rowforge.cpu.code import BF16, BIT, F32, I32, I64, S8, U8, Code, Narrow, Pointer, Val
from rowforge.cpu.target import Target
from rowforge.rows.faults import Fault
from rowforge.rows.ir import Apply, Buffer, Checked, Expr, Literal, Pick, Sum, View, views

ELEMENTS = {torch.float32: F32, torch.int64: I64, torch.int32: I32, torch.bool: BIT}
ELEMENTS |= {torch.bfloat16: BF16, torch.int8: S8, torch.uint8: U8}


@dataclass(frozen=True)
class Scope:
    """What the function of one step is given. Pointers are to the first of its `rows`."""

    code: Code
    target: Target
    pointers: dict[Buffer, Pointer]
    counts: dict[Buffer, Val]  # The rows of a table, or the length of a stream.
    first: Val  # Which row of the batch that is.
    rows: Val
    part: Val  # Which of a team that splits the columns this thread is.
    parts: Val
    workspace: Pointer
    report: Callable[[Fault, Val, Val | int], Any]

    def refuse(self, condition: Val, fault: Fault, found: Val, limit: Val | int) -> None:
        """The call will fail, but it runs to its end: a thread that left early would strand its team."""
        with self.code.when(condition, likely=False):
            self.report(fault, found, limit)

    def nth(self, view: View, position: Val, axes: int) -> Pointer:
        """Counts through the rows and the first `axes` axes in order."""
        address, span = self.pointers[view.buffer], 1
        stride, *inner = strides(view)[: axes + 1]
        runs: list[list[int]] = []  # Neighbouring axes that are one run in memory need no division.
        for extent, step in zip(view.shape[:axes][::-1], inner[::-1], strict=True):
            if runs and step == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= extent
            elif extent > 1:
                runs.append([extent, step])
        if runs and stride == runs[-1][0] * runs[-1][1]:
            stride = runs.pop()[1]
        for extent, step in runs:
            address += position // span % extent * step
            span *= extent
        return address + position // span * stride


def strides(view: View) -> tuple[int, ...]:
    """With the rows as the first axis."""
    return (view.buffer.size if view.buffer.per_row else 0, *view.strides)


@dataclass(frozen=True)
class Spot:
    """`width` elements along the vector axis, at `offsets` from a cursor."""

    offsets: tuple[int, ...]
    width: int


class Cursor:
    """A position in a step's loops. It remembers loads, so it serves one straight run of code."""

    def __init__(self, scope: Scope, locate: Callable[[View], Pointer], axis: int) -> None:
        self.scope, self.code, self.locate, self.axis = scope, scope.code, locate, axis
        self.bases: dict[View, Pointer] = {}
        self.loads: dict[tuple[View, int, int], Val] = {}

    def load(self, view: View, spot: Spot) -> Val:
        key = view, self._offset(view, spot), spot.width
        if key not in self.loads:
            address, stride = self.address(view, spot), strides(view)[self.axis]
            if stride in (0, 1):
                self.loads[key] = address.load(spot.width) if stride else address.load().splat(spot.width)
            else:
                self.loads[key] = self.code.join([(address + lane * stride).load() for lane in range(spot.width)])
        return self.loads[key]

    def store(self, view: View, spot: Spot, value: Val) -> None:
        address, stride = self.address(view, spot), strides(view)[self.axis]
        if stride == 1:
            address.store(value)
        else:
            for lane in range(value.width):
                (address + lane * stride).store(value.lane(lane))

    def address(self, view: View, spot: Spot) -> Pointer:
        if view not in self.bases:
            self.bases[view] = self.locate(view)
        return self.bases[view] + self._offset(view, spot)

    def evaluate(self, expr: Expr, spot: Spot, total: Val | None = None) -> Val:
        match expr:
            case View():
                return self.load(expr, spot)
            case Literal():
                return self.code.constant(expr.value, ELEMENTS[expr.dtype], spot.width)
            case Sum():
                assert total is not None
                return total
            case Apply():
                args = [self.evaluate(argument, spot, total) for argument in expr.args]
                return _cast(args[0], ELEMENTS[expr.dtype]) if expr.op == "cast" else OPERATIONS[expr.op](*args)
            case Checked():
                index = self.evaluate(expr.index, spot, total)
                outside = index.outside(expr.extent)
                with self.code.when(outside.lane_bits().ne(0), likely=False):
                    culprit = index.lane(0)
                    for lane in range(1, spot.width):
                        culprit = outside.lane(lane).select(index.lane(lane), culprit)
                    self.scope.report(Fault.INDEX, culprit, expr.extent)
                return outside.select(0, index)
            case Pick():
                base, stride = self.address(expr.base, spot), strides(expr.base)[self.axis]
                if stride == 1 and not scatters(expr, self.axis):
                    return (base + self.evaluate(expr.offset, Spot(spot.offsets, 1), total)).load(spot.width)
                offset = self.evaluate(expr.offset, spot, total)
                return self.code.join([(base + n * stride + offset.lane(n)).load() for n in range(spot.width)])

    def _offset(self, view: View, spot: Spot) -> int:
        return sum(map(operator.mul, strides(view)[-len(spot.offsets) :], spot.offsets))


def scatters(pick: Pick, axis: int) -> bool:
    """Whether neighbours along the axis have offsets of their own."""
    return any(strides(view)[axis] for view in views(pick.offset))


def vectors(extent: int, lanes: int) -> Sequence[tuple[int, int]]:
    """The offsets and widths that cover `extent`. LLVM handles an odd width without touching memory beyond it."""
    return [(offset, min(lanes, extent - offset)) for offset in range(0, extent, lanes)]


def _cast(x: Val, element: Any) -> Val:
    if isinstance(element, Narrow):
        return element.widen(element.narrow(_cast(x, element.wide)))
    if not x.is_float or element in (BIT, F32):
        return x.to(element)
    limit = 2 ** (element.width - 1)  # Beyond it LLVM's result is undefined, and PyTorch's is the lowest integer.
    return (x.intrinsic("fabs") < limit).select(x.to(element), -limit)


def _keeping_nan(choose: Callable[[Val, Val], Val]) -> Callable[[Val, Val], Val]:
    return lambda a, b: b.ne(b).select(b, choose(a, b)) if a.is_float else choose(a, b)


def _floor_divide(x: Val, divisor: Val) -> Val:
    truncated = x / divisor
    return (truncated * divisor > x).select(truncated - 1, truncated)


OPERATIONS: dict[str, Callable[..., Val]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": lambda x: x.intrinsic("fabs") if x.is_float else x.max(-x),
    "maximum": _keeping_nan(Val.max),
    "minimum": _keeping_nan(Val.min),
    "floor_divide": _floor_divide,
    "remainder": lambda x, divisor: x - _floor_divide(x, divisor) * divisor,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "eq": Val.eq,
    "ne": Val.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "where": Val.select,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "exp": maths.exp,
    "exp_of_negative": maths.exp_of_negative,
    "expm1": maths.expm1,
    "log": maths.log,
    "log2": maths.log2,
    "log10": maths.log10,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "pow": lambda x, y: x.intrinsic("pow", y),
    "sin": maths.sin,
    "cos": maths.cos,
}
