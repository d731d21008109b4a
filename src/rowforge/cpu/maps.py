"""Emits a `Map`: a nest of loops with one axis in vectors, and, where it reduces, a tile of sums in registers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import torch

from rowforge.cpu.code import F32, Pointer, Val, share
from rowforge.cpu.expressions import ELEMENTS, OPERATIONS, Cursor, Scope, Spot, strides, vectors
from rowforge.cpu.maths import multiply_add
from rowforge.rows.ir import Apply, Map, View, substitute, views

_WIDE_BYTES = 1 << 15
_LONGEST_CHAIN = 256  # Additions to one sum. A longer run also adds up its own rounding errors.

Strip = Sequence[tuple[int, int]]  # The offsets and widths handled at once along one axis.
Position = dict[int, tuple[Val, Strip]]  # By axis; axis 0 is the rows.


def wide_axis(step: Map) -> int | None:
    """The axis along which a reduction goes through a large matrix that all rows share, as an unpacked product does."""
    for view in views(step.value) if step.reduce else ():
        axes = [axis for axis, stride in enumerate(view.strides) if stride]
        kept = [axis for axis in axes if step.out.strides[axis]]
        if not view.buffer.per_row and kept and 4 * math.prod(view.shape[axis] for axis in axes) >= _WIDE_BYTES:
            return kept[-1] + 1
    return None


def coalesce(step: Map) -> Map:
    """Joins neighbouring axes that every view runs through as one."""
    found = views(step)
    groups: list[list[int]] = []
    for axis, extent in enumerate(step.out.shape):
        if extent == 1:
            continue
        if groups and all(view.strides[groups[-1][-1]] == view.strides[axis] * extent for view in found):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    shape = tuple(math.prod(step.out.shape[axis] for axis in group) for group in groups) or (1,)
    return substitute(
        step,
        lambda view: replace(view, shape=shape, strides=tuple(view.strides[group[-1]] for group in groups) or (0,)),
    )


class MapEmitter:
    def __init__(self, scope: Scope, step: Map) -> None:
        self.scope, self.code, self.step = scope, scope.code, step
        self.extents = dict(enumerate(step.out.shape, 1))
        self.folded = [axis for axis in self.extents if step.reduce and not strides(step.out)[axis]]
        self.axis = min(reversed(self.extents), key=self._cost)
        self.wide = wide_axis(step)
        kept = [axis for axis in (0, *self.extents) if axis not in self.folded]
        self.unroll = self._tile(kept) if step.reduce else {}
        # A large matrix is read once, while the rows, which are in cache, go round.
        self.kept = sorted(kept, key=lambda axis: (axis != self.wide, axis == self.axis))

    def emit(self) -> None:
        self._nest(self.kept, {}, self._reduce if self.step.reduce else self._assign)

    def _cost(self, axis: int) -> float:
        """Instructions for each element, roughly, with `axis` in vectors."""
        width = min(self.extents[axis], self.scope.target.lanes)
        out, *read = (1 if strides(view)[axis] in (0, 1) else 2 * width for view in views(self.step))
        terms = math.prod(self.extents[folded] for folded in self.folded)
        finish = 6 if axis in self.folded else out / width
        return (sum(read) + 1) / width + finish / terms

    def _tile(self, kept: list[int]) -> dict[int, int]:
        """Independent sums hide latency, and in a product each load serves a line of the tile."""
        tile = {}
        is_product = isinstance(self.step.value, Apply) and all(isinstance(x, View) for x in self.step.value.args)
        for axis, most in zip(kept[::-1], (4, self.scope.target.registers // 8 + 1 if is_product else 1), strict=False):
            count = math.ceil(self.extents[axis] / self._lanes(axis)) if axis else most
            tile[axis] = math.ceil(count / math.ceil(count / most))
        return tile

    def _lanes(self, axis: int) -> int:
        return self.scope.target.lanes if axis == self.axis else 1

    def _nest(self, axes: Sequence[int], position: Position, body: Callable[[Position], None]) -> None:
        if not axes:
            body(position)
            return
        axis, code = axes[0], self.code
        span = self.unroll.get(axis, 1) * self._lanes(axis)

        def inside(start: Val, count: int) -> None:
            self._nest(axes[1:], position | {axis: (start, vectors(count, self._lanes(axis)))}, body)

        if axis == 0:
            tiled = self.scope.rows // span * span
            with code.loop(0, tiled, span) as row:
                inside(row, span)
            if span > 1:
                with code.loop(tiled, self.scope.rows) as row:
                    inside(row, 1)
            return
        strips, rest = divmod(self.extents[axis], span)
        split = axis == self.wide
        if strips:
            low, high = share(strips, self.scope.part, self.scope.parts) if split else (0, strips)
            with code.loop(low * span, high * span, span) as start:
                inside(start, span)
        if rest:
            with code.when(self.scope.part.eq(0) if split else code.constant(0).eq(0)):
                inside(code.constant(strips * span), rest)

    def _cursor(self, position: Position) -> Cursor:
        def locate(view: View) -> Pointer:
            moves = [start * strides(view)[axis] for axis, (start, _) in position.items() if strides(view)[axis]]
            return self.scope.pointers[view.buffer] + sum(moves, self.code.constant(0))

        return Cursor(self.scope, locate, self.axis)

    def _spots(self, position: Position) -> list[Spot]:
        """The shortest strip varies fastest, so that its loads are the ones kept in registers."""
        axes = sorted(position, key=lambda axis: -self.unroll.get(axis, 0))
        spots = []
        for choice in product(*(position[axis][1] for axis in axes)):
            chosen = dict(zip(axes, choice, strict=True))
            offsets = tuple(chosen.get(axis, (0, 1))[0] for axis in (0, *self.extents))
            spots.append(Spot(offsets, chosen.get(self.axis, (0, 1))[1]))
        return spots

    def _assign(self, position: Position) -> None:
        cursor = self._cursor(position)
        for spot in self._spots(position):
            cursor.store(self.step.out, spot, cursor.evaluate(self.step.value, spot))

    def _reduce(self, position: Position) -> None:
        step, spots = self.step, self._spots(position)
        combine, identity = OPERATIONS[str(step.reduce)], _identity(step)
        across = 1 << (min(self.extents[self.axis], self.scope.target.lanes) - 1).bit_length()
        starts = [
            self.code.constant(identity, ELEMENTS[step.out.dtype], across if self.axis in self.folded else spot.width)
            for spot in spots
        ]
        sums = [self.code.variable(start) for start in starts]
        terms = math.prod(math.ceil(self.extents[axis] / self._lanes(axis)) for axis in self.folded)
        compensated = step.reduce == "add" and step.out.dtype is torch.float32 and terms > _LONGEST_CHAIN
        lost = [self.code.variable(start) for start in starts] if compensated else []

        def accumulate(inner: Position) -> None:
            cursor = self._cursor(inner)
            for index, spot in enumerate(self._spots(inner)):
                total = sums[index].get()
                fused = step.reduce == "add" and isinstance(step.value, Apply) and step.value.op == "mul"
                if fused and not compensated and total.element == F32 and spot.width == total.width:
                    assert isinstance(step.value, Apply)
                    a, b = (cursor.evaluate(factor, spot) for factor in step.value.args)
                    sums[index].set(multiply_add(a, b, total))
                    continue
                term = cursor.evaluate(step.value, spot)
                term = term if term.width == total.width else term.shuffle(range(total.width), identity)
                sums[index].set(combine(total, term))
                if compensated:
                    lost[index].set(lost[index].get() + (term - (sums[index].get() - total)))

        self._nest(sorted(self.folded, key=lambda axis: axis == self.axis), position, accumulate)
        cursor = self._cursor(position)
        for index, spot in enumerate(spots):
            total = sums[index].get()
            if compensated:  # With an infinite sum, what was lost is NaN.
                total = (total.intrinsic("fabs") < math.inf).select(total + lost[index].get(), total)
            while total.width > spot.width:
                half = total.width // 2
                total = combine(total.shuffle(range(half)), total.shuffle(range(half, total.width)))
            cursor.store(step.out, spot, total)


def _identity(step: Map) -> float:
    if step.reduce == "add":
        return 0
    dtype = step.out.dtype
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if step.reduce == "maximum" else high
