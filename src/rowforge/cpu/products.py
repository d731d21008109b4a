"""Emits a `Product`: lay out a chunk of rows and note their zeros, multiply it into each panel, apply the epilogue."""

import math
from collections.abc import Callable

from rowforge.cpu.code import F32, I64, Pointer, Val, share
from rowforge.cpu.expressions import Cursor, Scope, Spot, strides
from rowforge.cpu.panels import DEPTH, HEADER, Panels, panel_kernel, skipping_can_pay
from rowforge.cpu.target import Target
from rowforge.rows.ir import Product, View


def workspace_bytes(target: Target, step: Product) -> int:
    return target.chunk * (4 * target.panel * target.lanes + math.ceil(step.weight.shape[1] / DEPTH) * (4 * DEPTH + 8))


class ProductEmitter:
    def __init__(self, scope: Scope, step: Product) -> None:
        self.scope, self.code, self.step = scope, scope.code, step
        columns, self.depth = step.weight.shape
        self.panels = Panels(scope.target, columns)
        self.chunk = scope.target.chunk
        self.sums = scope.workspace.of(F32)
        self.source = self.sums + self.chunk * self.panels.width
        self.masks = (self.source + self.chunk * math.ceil(self.depth / DEPTH) * DEPTH).of(I64)
        self.weights = scope.pointers[step.weight.buffer]

    def emit(self) -> None:
        scope, code, panels = self.scope, self.code, self.panels
        count = panels.full + bool(panels.last)
        # A team splits the panels, and the rows too if it has threads to spare.
        groups = (scope.parts // count).max(1)
        low, high = share(scope.rows * math.prod(self.step.out.shape[:-1]), scope.part % groups, groups)
        first, stop = share(count, scope.part // groups, scope.parts // groups)
        with code.when(scope.part // groups < scope.parts // groups), code.loop(low, high, self.chunk) as start:
            rows = (high - start).min(self.chunk)
            non_zeros = self._lay_out(start, rows)
            if panels.full:
                with code.loop(first, stop.min(panels.full)) as panel:
                    self._panel(start, rows, non_zeros, panel * panels.width, panels.width, scope.target.panel)
            if panels.last:
                with code.when((stop > panels.full) & (first < stop)):
                    column = code.constant(panels.full * panels.width)
                    self._panel(start, rows, non_zeros, column, panels.columns % panels.width, panels.last)

    def _lay_out(self, start: Val, rows: Val) -> Val:
        """Returns how many values can't be skipped."""
        code, non_zeros = self.code, self.code.variable(0)
        # Zero times infinity is NaN, so only finite weights let zeros be skipped.
        finite = self.weights.load().intrinsic("fabs") < math.inf
        skips = finite & skipping_can_pay(self.scope.target.panel if self.panels.full else self.panels.last)

        def block(row: Val, index: Val, extent: int) -> None:
            slot, mask = index * rows + row, code.variable(0)

            def copy(cursor: Cursor, spot: Spot, k: Val) -> None:
                values = cursor.evaluate(self.step.source, spot)
                (self.source + slot * DEPTH + k).store(values)
                mask.set(mask.get() | values.ne(0).lane_bits() << k)

            self._across(start + row, index * DEPTH, extent, copy)
            needed = skips.select(mask.get(), -1 if extent == DEPTH else 2**extent - 1)
            (self.masks + slot).store(needed)
            non_zeros.set(non_zeros.get() + needed.intrinsic("ctpop"))

        with code.loop(0, rows) as row:
            with code.loop(0, self.depth // DEPTH) as index:
                block(row, index, DEPTH)
            if self.depth % DEPTH:
                block(row, code.constant(self.depth // DEPTH), self.depth % DEPTH)
        return non_zeros.get()

    def _panel(self, start: Val, rows: Val, non_zeros: Val, column: Val, extent: int, vectors: int) -> None:
        code, step, target = self.code, self.step, self.scope.target
        weights = self.weights + HEADER + column * self.depth
        kernel = panel_kernel(code.module, target, vectors)
        code.call(kernel, self.sums, self.source, self.masks, weights, rows, self.depth, non_zeros)
        with code.loop(0, rows) as row:
            sums = self.sums + row * (vectors * target.lanes)

            def finish(cursor: Cursor, spot: Spot, n: Val) -> None:
                cursor.store(step.out, spot, cursor.evaluate(step.epilogue, spot, (sums + n).load(spot.width)))

            self._across(start + row, column, extent, finish)

    def _across(self, row: Val, start: Val, extent: int, body: Callable[[Cursor, Spot, Val], None]) -> None:
        """Runs `body` on each vector of a span of the last axis."""
        lanes, leading = self.scope.target.lanes, len(self.step.out.shape) - 1

        def visit(offset: Val, width: int) -> None:
            def locate(view: View) -> Pointer:
                return self.scope.nth(view, row, leading) + (start + offset) * strides(view)[-1]

            body(Cursor(self.scope, locate, -1), Spot((0,), width), offset)

        if extent >= lanes:
            with self.code.loop(0, extent - lanes + 1, lanes) as offset:
                visit(offset, lanes)
        if extent % lanes:
            visit(self.code.constant(extent - extent % lanes), extent % lanes)
