"""Emits a `Product`: lay out a chunk of rows, multiply it into each panel of columns, and apply the epilogue."""

import math
from collections.abc import Callable, Sequence

import torch

from rowforge.cpu.code import Pointer, Val, share
from rowforge.cpu.dots import best_dot
from rowforge.cpu.expressions import Cursor, Scope, Spot, strides
from rowforge.cpu.operands import operand_for
from rowforge.cpu.panels import Panels
from rowforge.cpu.strips import Strips
from rowforge.cpu.target import Target
from rowforge.rows.ir import Product, View, views

_ROWS_AHEAD = 2


def packing(target: Target, shape: Sequence[int], weight: torch.dtype, bits: int | None) -> Panels | Strips:
    dot = best_dot(target, weight, bits)
    return Strips(target, dot, *shape) if dot else Panels(target, shape[0], weight)


def packing_of(target: Target, step: Product) -> Panels | Strips:
    return packing(target, step.weight.shape, step.weight.buffer.dtype, step.bits)


def workspace_bytes(target: Target, step: Product) -> int:
    packed = packing_of(target, step)
    return operand_for(step, packed).workspace(packed, step.weight.shape[1])


class ProductEmitter:
    def __init__(self, scope: Scope, step: Product) -> None:
        self.scope, self.code, self.step = scope, scope.code, step
        self.packing = packing_of(scope.target, step)
        self.operand = operand_for(step, self.packing)(scope, step, self.packing, self._read)
        # Beside AMX the epilogue of a wide row is half the time, and its short runs defeat the hardware's prefetcher.
        waits = "amx-tile" in scope.target.needs and isinstance(self.packing, Strips) and len(step.out.shape) <= 2
        self._fetched = [view for view in (step.out, *views(step.epilogue)) if waits and view.buffer.per_row]

    def emit(self) -> None:
        scope, code, width, chunk = self.scope, self.code, self.packing.width, self.packing.chunk
        full, rest = divmod(self.packing.columns, width)
        count = full + bool(rest)
        # A team splits the panels, and the rows too if it has threads to spare.
        groups = (scope.parts // count).max(1)
        low, high = share(scope.rows * math.prod(self.step.out.shape[:-1]), scope.part % groups, groups)
        first, stop = share(count, scope.part // groups, scope.parts // groups)
        with code.when(scope.part // groups < scope.parts // groups), code.loop(low, high, chunk) as start:
            rows = (high - start).min(chunk)
            self.operand.lay_out(start, rows)
            if full:
                with code.loop(first, stop.min(full)) as panel:
                    self._panel(start, rows, panel * width, width)
            if rest:
                with code.when((stop > full) & (first < stop)):
                    self._panel(start, rows, code.constant(full * width), rest)

    def _read(self, row: Val, start: Val, extent: int, lanes: int, use: Callable[[Val, Val], None]) -> None:
        self._across(row, start, extent, lanes, lambda cursor, spot, k: use(cursor.evaluate(self.step.source, spot), k))

    def _panel(self, start: Val, rows: Val, column: Val, extent: int) -> None:
        self.operand.multiply(rows, column, extent)
        with self.code.loop(0, rows) as row:
            sums = self.operand.sums_of(row, column)

            def finish(cursor: Cursor, spot: Spot, n: Val) -> None:
                for view in self._fetched:
                    (cursor.address(view, spot) + _ROWS_AHEAD * strides(view)[0]).prefetch(1)
                cursor.store(self.step.out, spot, cursor.evaluate(self.step.epilogue, spot, sums(n, spot.width)))

            self._across(start + row, column, extent, self.scope.target.lanes, finish)

    def _across(self, row: Val, start: Val, extent: int, lanes: int, body: Callable[[Cursor, Spot, Val], None]) -> None:
        """Runs `body` on each vector of a span of the last axis."""
        leading = len(self.step.out.shape) - 1

        def visit(offset: Val, width: int) -> None:
            def locate(view: View) -> Pointer:
                return self.scope.nth(view, row, leading) + (start + offset) * strides(view)[-1]

            body(Cursor(self.scope, locate, -1), Spot((0,), width), offset)

        if extent >= lanes:
            with self.code.loop(0, extent - lanes + 1, lanes) as offset:
                visit(offset, lanes)
        if extent % lanes:
            visit(self.code.constant(extent - extent % lanes), extent % lanes)
