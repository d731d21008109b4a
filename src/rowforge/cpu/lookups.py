"""Emits a `Lookup`. Each id is read once and checked before use, and rows are fetched well before they are added."""

import math
from collections.abc import Sequence

from rowforge.core.ops import WITHIN
from rowforge.cpu.code import F32, I8, I16, I64, S8, Pointer, Val, Variable
from rowforge.cpu.expressions import Cursor, Scope, Spot, strides, vectors
from rowforge.cpu.maths import multiply_add
from rowforge.rows.faults import Fault, ignores_trailing_ids
from rowforge.rows.ir import Buffer, Lookup, Step, View
from rowforge.rows.layout import LINE

_LINES_AHEAD = 96
_BYTES_IN_A_HALF = 256  # So many add up to what 16 bits hold.
FEW_ROWS = 4  # With more, one lookup alone keeps enough reads in flight.


def fetched_together(steps: Sequence[Step]) -> dict[int, list[int]]:
    """Lookups whose ids all exist when the first of them runs, by its position. They then wait on memory as one."""
    groups: dict[int, list[int]] = {}
    written: dict[Buffer, int] = {}
    leader = -1
    for position, step in enumerate(steps):
        if isinstance(step, Lookup):
            leader = leader if leader > written.get(step.ids.buffer, -1) else position
            groups.setdefault(leader, []).append(position)
        written[step.out.buffer] = position
    return {leader: group for leader, group in groups.items() if len(group) > 1}


class LookupEmitter:
    def __init__(self, scope: Scope, step: Lookup) -> None:
        self.scope, self.code, self.step = scope, scope.code, step
        self.width = step.out.shape[-1]
        self.row_bytes = self.width * step.table.buffer.dtype.itemsize
        self.bags = math.prod(step.out.shape[:-1])
        self.table, self.table_rows = scope.pointers[step.table.buffer], scope.counts[step.table.buffer]
        self.ahead = max(_LINES_AHEAD // math.ceil(self.row_bytes / LINE), 2)
        # Bytes add up in 16-bit lanes, which takes a third of the instructions.
        self.in_halves = self.table.element is S8 and step.mode != "max" and step.weights is None
        self.lanes = scope.target.lanes * (2 if self.in_halves else 1)
        # Ids are numbered in the order in which they are used.
        ragged = step.offsets is not None
        self.end = scope.counts[step.ids.buffer] if ragged else scope.rows * step.ids.size

    def emit(self) -> None:
        scope, code = self.scope, self.code
        span = (scope.target.registers - 4) * self.lanes
        with code.loop(0, scope.rows * self.bags) as bag:
            start, stop = self._span(bag)
            with code.when(bag.eq(0)), code.loop(start, (start + self.ahead).min(self.end)) as position:
                self._prefetch(position)
            if self.width >= span:
                with code.loop(0, self.width - span + 1, span) as column:
                    self._pool(bag, start, stop, column, span)
            if rest := self.width % span:
                self._pool(bag, start, stop, code.constant(self.width - rest), rest)

    def fetch(self) -> None:
        """Only asks for the first rows."""
        bags = self.scope.rows * self.bags
        (start, _), (_, stop) = self._span(self.code.constant(0)), self._span(bags - 1)
        with self.code.loop(start, stop.min(start + 2 * FEW_ROWS)) as position:
            self._prefetch(position)

    def _span(self, bag: Val) -> tuple[Val, Val]:
        """Empty if the offsets are bad."""
        scope, step = self.scope, self.step
        if step.offsets is None:
            return bag * step.ids.shape[-1], (bag + 1) * step.ids.shape[-1]
        offsets, count = scope.pointers[step.offsets.buffer], scope.counts[step.offsets.buffer]
        number = scope.first * self.bags + bag
        weights = self.end if step.weights is None else scope.counts[step.weights.buffer]
        scope.refuse(number >= count, Fault.LENGTH, count, number + 1)
        scope.refuse(weights.ne(self.end), Fault.LENGTH, weights, self.end)
        bounds = [self.code.variable(self.end) for _ in range(2)]
        for following, bound in enumerate(bounds):
            with self.code.when(number + following < count, likely=True):
                bound.set((offsets + number + following).load().to(I64))
        start, stop = (bound.get() for bound in bounds)
        if step.closed != WITHIN:
            scope.refuse(number.eq(0) & start.ne(0), Fault.FIRST_OFFSET, start, 0)
        bad_start = start.outside(self.end + 1)
        bad = bad_start | (stop < start) | (stop > self.end)
        scope.refuse(bad, Fault.OFFSET, bad_start.select(start, stop), self.end)
        if step.closed is True and not ignores_trailing_ids(step):
            scope.refuse((number + 2).eq(count) & stop.ne(self.end), Fault.LAST_OFFSET, stop, self.end)
        bad |= weights.ne(self.end)
        return bad.select(0, start), bad.select(0, stop)

    def _at(self, view: View, position: Val) -> Val:
        if self.step.offsets is not None:
            return (self.scope.pointers[view.buffer] + position).load()
        return self.scope.nth(view, position, len(view.shape)).load()

    def _prefetch(self, position: Val) -> None:
        """Of an id that isn't checked yet: a prefetch never faults."""
        row = (self.table + self._at(self.step.ids, position).to(I64) * self.width).of(I8)
        size = min(self.row_bytes, 16 * LINE)
        straddles = size % LINE and LINE % size
        for offset in (*range(0, size, LINE), *([size - 1] if straddles else [])):
            (row + offset).prefetch(2)

    def _pool(self, bag: Val, start: Val, stop: Val, column: Val, extent: int) -> None:
        scope, code, step = self.scope, self.code, self.step
        pieces = vectors(extent, self.lanes)
        single = step.ids.shape[-1:] == (1,) and step.padding is None
        totals = [code.variable(code.constant(-0.0 if single else 0, F32, width)) for _, width in pieces]
        members = code.variable(0)

        def add_rows(sums: list[Variable], first: Val, last: Val) -> None:
            with code.loop(first, last) as position:
                with code.when(column.eq(0)):
                    self._prefetch((position + self.ahead).min(self.end - 1))
                found = self._at(step.ids, position).to(I64)
                outside = found.outside(self.table_rows)
                scope.refuse(outside, Fault.INDEX, found, self.table_rows)
                with code.when(~outside if step.padding is None else ~outside & found.ne(step.padding), likely=True):
                    row = self.table + found * self.width + column
                    for total, (offset, width) in zip(sums, pieces, strict=True):
                        values = (row + offset).load(width).to(total.get().element)
                        total.set(self._add(total.get(), values, position, members.get()))
                    members.set(members.get() + 1)

        if self.in_halves:
            with code.loop(start, stop, _BYTES_IN_A_HALF) as first:
                halves = [code.variable(code.constant(0, I16, width)) for _, width in pieces]
                add_rows(halves, first, (first + _BYTES_IN_A_HALF).min(stop))
                for total, half in zip(totals, halves, strict=True):
                    total.set(total.get() + half.get().to(F32))
        else:
            add_rows(totals, start, stop)

        def locate(view: View) -> Pointer:
            return scope.nth(view, bag, len(view.shape) - 1) + column * strides(view)[-1]

        cursor = Cursor(scope, locate, -1)
        for total, (offset, width) in zip(totals, pieces, strict=True):
            pooled = total.get() / members.get().max(1).to(F32).splat(width) if step.mode == "mean" else total.get()
            spot = Spot((offset,), width)
            cursor.store(step.out, spot, cursor.evaluate(step.epilogue, spot, pooled))

    def _add(self, total: Val, values: Val, position: Val, members: Val) -> Val:
        if self.step.mode == "max":  # As in eager, a NaN counts only if it comes first.
            return members.eq(0).select(values, total.max(values))
        if self.step.weights is not None:
            return multiply_add(self._at(self.step.weights, position).splat(values.width), values, total)
        return total + values
