"""Lays out a chunk of a product's rows in the workspace, as its kernel takes them, and reads the sums back."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from rowforge.core import ops
from rowforge.cpu.code import BF16, F32, I8, I16, I32, I64, Pointer, Val, vector
from rowforge.cpu.expressions import Scope
from rowforge.cpu.maths import ROUNDER, multiply_add
from rowforge.cpu.panels import DEPTH, Panels, panel_kernel, skipping_can_pay
from rowforge.cpu.strips import WORDS, Strips, strip_kernel
from rowforge.rows.ir import Product, View
from rowforge.rows.layout import LINE, round_up


class Reader(Protocol):
    def __call__(self, row: Val, start: Val, extent: int, lanes: int, use: Callable[[Val, Val], None]) -> None:
        """Gives `use` each vector of a span of one row of the source, and its offset in the span."""


class Floats:
    """Float32 rows, with a mask of the non-zeros in each block of depth."""

    def __init__(self, scope: Scope, step: Product, panels: Panels, read: Reader) -> None:
        self.scope, self.code, self.panels, self.read = scope, scope.code, panels, read
        self.depth, self.weights = step.weight.shape[1], scope.pointers[step.weight.buffer]
        self.sums = scope.workspace.of(F32)
        self.source = self.sums + panels.chunk * panels.width
        self.masks = (self.source + panels.chunk * round_up(self.depth, DEPTH)).of(I64)

    @staticmethod
    def workspace(panels: Panels, depth: int) -> int:
        return panels.chunk * (4 * panels.width + math.ceil(depth / DEPTH) * (4 * DEPTH + 8))

    def lay_out(self, start: Val, rows: Val) -> None:
        code, panels, non_zeros = self.code, self.panels, self.code.variable(0)
        # Zero times infinity is NaN, so only finite weights let zeros be skipped.
        finite = self.weights.load().intrinsic("fabs") < math.inf
        skips = finite & skipping_can_pay(panels.vectors(min(panels.columns, panels.width)))

        def block(row: Val, index: Val, extent: int) -> None:
            slot, mask = index * rows + row, code.variable(0)

            def copy(values: Val, k: Val) -> None:
                values = BF16.widen(BF16.narrow(values)) if self.weights.element is BF16 else values
                (self.source + slot * DEPTH + k).store(values)
                mask.set(mask.get() | values.ne(0).lane_bits() << k)

            self.read(start + row, index * DEPTH, extent, self.scope.target.lanes, copy)
            needed = skips.select(mask.get(), -1 if extent == DEPTH else 2**extent - 1)
            (self.masks + slot).store(needed)
            non_zeros.set(non_zeros.get() + needed.intrinsic("ctpop"))

        with code.loop(0, rows) as row:
            with code.loop(0, self.depth // DEPTH) as index:
                block(row, index, DEPTH)
            if self.depth % DEPTH:
                block(row, code.constant(self.depth // DEPTH), self.depth % DEPTH)
        self.non_zeros = non_zeros.get()

    def multiply(self, rows: Val, column: Val, extent: int) -> None:
        target, vectors = self.scope.target, self.panels.vectors(extent)
        self.stride = vectors * target.lanes
        weights = self.weights + self.panels.header + column * self.depth
        kernel = panel_kernel(self.code.module, target, vectors, self.panels.dtype)
        self.code.call(kernel, self.sums, self.source, self.masks, weights, rows, self.depth, self.non_zeros)

    def sums_of(self, row: Val, column: Val) -> Callable[[Val, int], Val]:
        return lambda n, width: (self.sums + row * self.stride + n).load(width)


class _Words:
    """Rows as lines of words, for `cpu/strips.py`."""

    def __init__(self, scope: Scope, step: Product, strips: Strips, read: Reader) -> None:
        self.scope, self.code, self.step, self.strips, self.read = scope, scope.code, step, strips, read
        self.line = WORDS * strips.dot.group  # In values.
        self.weights = scope.pointers[step.weight.buffer].of(I8)
        rows = round_up(strips.chunk, strips.down)
        self.sums = scope.workspace.of(strips.dot.total)
        self.source = (self.sums + rows * strips.width).of(I8)
        self.rest = self.source + rows * strips.lines * LINE

    @staticmethod
    def workspace(strips: Strips, depth: int) -> int:
        rows = round_up(strips.chunk, strips.down)
        return rows * (4 * strips.width + strips.lines * LINE + 8) + 4 * round_up(depth, LINE)

    def lay_out(self, start: Val, rows: Val) -> None:
        with self.code.loop(0, rows) as row:
            self._lay_out_row(start + row, row)

    def multiply(self, rows: Val, column: Val, extent: int) -> None:
        strips = self.strips
        weights = self.weights + strips.header + column * strips.column_bytes
        kernel = strip_kernel(self.code.module, strips)
        self.code.call(kernel, self.sums, self.source, weights, rows, strips.lines, extent)

    def sums_of(self, row: Val, column: Val) -> Callable[[Val, int], Val]:
        return lambda n, width: (self.sums + row * self.strips.width + n).load(width)

    def _lay_out_row(self, source_row: Val, row: Val) -> None:
        self._lines(source_row, lambda values, k: self._line(row, k).store(self._encode(values)))

    def _encode(self, values: Val) -> Val:
        raise NotImplementedError

    def _lines(self, source_row: Val, use: Callable[[Val, Val], None]) -> None:
        """The last is filled up with zeros."""
        zero = self.code.constant(0)
        self.read(source_row, zero, self.strips.depth, self.line, lambda x, k: use(x.shuffle(range(self.line)), k))

    def _line(self, row: Val, k: Val) -> Pointer:
        return (self.source + self.strips.place(row, k // self.line)).of(self.strips.dot.source)

    def _column_sums(self, column: Val, width: int) -> Val:
        return (self.weights.of(F32) + column).load(width)


class Bfloat16s(_Words):
    def _encode(self, values: Val) -> Val:
        low, high = (values.shuffle(range(start, start + WORDS)) for start in (0, WORDS))
        return self.code.intrinsic("x86.avx512bf16.cvtne2ps2bf16.512", vector(I16, self.line), high, low)


class Bytes(_Words):
    """The instructions take unsigned values, so signed ones are raised by 128, and the sums lowered to match."""

    @property
    def _raise(self) -> int:
        assert isinstance(self.step.source, View)
        return -torch.iinfo(self.step.source.buffer.dtype).min

    def _encode(self, values: Val) -> Val:
        return values + self._raise

    def sums_of(self, row: Val, column: Val) -> Callable[[Val, int], Val]:
        raised = super().sums_of(row, column)
        return lambda n, width: raised(n, width) - self._column_sums(column + n, width).to(I32) * self._raise


class Quantized(_Words):
    """As `ops.quantized_linear` defines it. Each row's step, and the value of its byte 0, wait for the epilogue."""

    def _lay_out_row(self, source_row: Val, row: Val) -> None:
        code, kept = self.code, self.rest.of(F32)
        low, high, poison = (code.variable(code.constant(0, F32, self._chains)) for _ in range(3))

        def survey(values: Val, k: Val) -> None:
            (kept + k).store(values)
            for start in range(0, self.line, self._chains):
                part = values.shuffle(range(start, start + self._chains))
                low.set(low.get().min(part))
                high.set(high.get().max(part))
                poison.set(multiply_add(part, 0, poison.get()))

        self._lines(source_row, survey)
        lowest, highest = low.get().fold(Val.min), high.get().fold(Val.max)
        steps = ops.steps(self.step.bits or 0)
        step = (highest / steps - lowest / steps).max(ops.SMALLEST_STEP) + poison.get().fold(operator.add)
        inverse = 1 / step
        zero = (-lowest * inverse).intrinsic("ceil")
        self._terms(row).store(code.join([step, -zero * step]))
        scale, shift = inverse.splat(self.line), (zero + ROUNDER).splat(self.line)
        with code.loop(0, self.strips.lines * self.line, self.line) as k:
            self._line(row, k).store(multiply_add((kept + k).load(self.line), scale, shift).bits_as(I32) & 0xFF)

    def sums_of(self, row: Val, column: Val) -> Callable[[Val, int], Val]:
        whole, terms = super().sums_of(row, column), self._terms(row).load(2)

        def rescaled(n: Val, width: int) -> Val:
            step, base = (terms.lane(index).splat(width) for index in range(2))
            return multiply_add(whole(n, width).to(F32), step, base * self._column_sums(column + n, width))

        return rescaled

    @property
    def _chains(self) -> int:
        """As many lanes as leave registers for the three of them. Several vectors hide each other's latency."""
        return min(self.line, self.scope.target.lanes * self.scope.target.registers // 8)

    def _terms(self, row: Val) -> Pointer:
        return self.rest.of(F32) + round_up(self.strips.depth, LINE) + row * 2


def operand_for(step: Product, packing: Panels | Strips) -> Any:
    if isinstance(packing, Panels):
        return Floats
    if step.weight.buffer.dtype is torch.bfloat16:
        return Bfloat16s
    return Quantized if step.bits else Bytes
