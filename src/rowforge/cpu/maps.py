"""Emits a `Map`: a nest of loops with one axis in vectors, and, where it reduces, a tile of sums in registers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import torch

from rowforge.cpu.code import F32, Pointer, Val, fold_lanes, share
from rowforge.cpu.expressions import ELEMENTS, OPERATIONS, Cursor, Scope, Spot, scatters, strides, vectors
from rowforge.cpu.maths import LONG, multiply_add
from rowforge.rows.ir import Apply, Map, Pick, View, substitute, views, walk

_WIDE_BYTES = 1 << 15
_TALLEST = 8
_LONGEST_CHAIN = 128  # Additions to one sum. A longer run also adds up its own rounding errors.

Strip = Sequence[tuple[int, int]]  # The offsets and widths handled at once along one axis.
Position = dict[int, tuple[Val, Strip]]  # By axis; axis 0 is the rows.


def wide_axis(step: Map) -> int | None:
    """The axis along which a reduction goes through a large matrix that all rows share, as an unpacked product does."""
    for view in views(step.value) if step.reduce else ():
        kept = [axis for axis, stride in enumerate(view.strides) if stride and step.out.strides[axis]]
        if not view.buffer.per_row and kept and 4 * _reach(view) >= _WIDE_BYTES:
            return kept[-1] + 1
    return None


def _reach(view: View) -> int:
    return math.prod(extent for extent, stride in zip(view.shape, view.strides, strict=True) if stride)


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
        self.width = self._width()
        self.wide = wide_axis(step)
        kept = [axis for axis in (0, *self.extents) if axis not in self.folded]
        self.unroll = self._tile(kept) if step.reduce else {}
        # A large matrix is read once, while the rows go round, unless each of those is a large matrix too.
        turned = self.axis not in self.folded and any(
            view.buffer.per_row and strides(view)[self.axis] and 16 * _reach(view) > _WIDE_BYTES
            for view in views(step.value)
        )
        first = 0 if turned else self.wide
        self.kept = sorted(kept, key=lambda axis: (axis != first, axis == self.axis))

    def emit(self) -> None:
        self._nest(self.kept, {}, self._reduce if self.step.reduce else self._assign)

    def _cost(self, axis: int) -> float:
        """Instructions for each element, roughly, with `axis` in vectors."""
        width = min(self.extents[axis], self.scope.target.lanes)
        out, *read = (1 if strides(view)[axis] in (0, 1) else 2 * width for view in views(self.step))
        read += [2 * width for part in walk(self.step) if isinstance(part, Pick) and scatters(part, axis)]
        terms = math.prod(self.extents[folded] for folded in self.folded)
        finish = 6 if axis in self.folded else out / width
        return (sum(read) + 1) / width + finish / terms

    def _width(self) -> int:
        """A long formula waits on its own results. LLVM splits a wider vector into several that take turns."""
        lanes, extent = self.scope.target.lanes, self.extents[self.axis]
        if self.step.reduce or not any(getattr(part, "op", None) in LONG for part in walk(self.step)):
            return lanes
        fitting = (lanes * n for n in (4, 3, 2) if extent >= lanes * n and -extent % (lanes * n) < extent / 6)
        return next(fitting, lanes)

    def _tile(self, kept: list[int]) -> dict[int, int]:
        """Independent sums hide latency, and in a product each load serves a line of the tile."""
        first, *others = sorted(kept, key=lambda axis: (axis != self.axis, -axis))
        tile = {first: self._even(first, 4)}
        if others:
            factors = self.step.value.args if isinstance(self.step.value, Apply) else ()
            is_product = bool(factors) and all(isinstance(x, View) for x in factors)
            moving = [view for view in views(factors) if strides(view)[first]]
            second = next((axis for axis in others if not any(strides(view)[axis] for view in moving)), others[0])
            sums = self.scope.target.registers * 3 // 4 if is_product else 4
            tile[second] = self._even(second, min(sums // tile[first], _TALLEST if second else 4))
        return tile

    def _even(self, axis: int, most: int) -> int:
        """The size of a tile, such that the last one isn't much smaller."""
        count = math.ceil(self.extents[axis] / self._lanes(axis)) if axis else most
        return math.ceil(count / math.ceil(count / most))

    def _lanes(self, axis: int) -> int:
        return self.width if axis == self.axis else 1

    def _nest(self, axes: Sequence[int], position: Position, body: Callable[[Position], None]) -> None:
        if not axes:
            body(position)
            return
        axis, code = axes[0], self.code
        span = self.unroll.get(axis, 1) * self._lanes(axis)

        def inside(start: Val, count: int) -> None:
            self._nest(axes[1:], position | {axis: (start, self._strip(axis, count))}, body)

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

    def _strip(self, axis: int, count: int) -> Strip:
        """A last vector steps back to be full where it can: doing elements again is cheaper than piecing one up."""
        lanes = self._lanes(axis)
        if axis and axis not in self.folded and self.extents[axis] >= lanes:
            return [(min(offset, count - lanes), lanes) for offset in range(0, count, lanes)]
        return vectors(count, lanes)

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
        *outer, inner = sorted(self.folded, key=lambda axis: axis == self.axis)
        terms = math.prod(math.ceil(self.extents[axis] / self._lanes(axis)) for axis in self.folded)
        in_chains = step.reduce == "add" and step.out.dtype is torch.float32 and terms > _LONGEST_CHAIN
        totals = [self.code.variable(start) for start in starts] if in_chains else sums

        def accumulate(at: Position) -> None:
            cursor = self._cursor(at)
            for partial, spot in zip(sums, self._spots(at), strict=True):
                total = partial.get()
                fused = step.reduce == "add" and isinstance(step.value, Apply) and step.value.op == "mul"
                if fused and total.element == F32 and spot.width == total.width:
                    assert isinstance(step.value, Apply)
                    a, b = (cursor.evaluate(factor, spot) for factor in step.value.args)
                    partial.set(multiply_add(a, b, total))
                    continue
                term = cursor.evaluate(step.value, spot)
                term = term if term.width == total.width else term.shuffle(range(total.width), identity)
                partial.set(combine(total, term))

        def chains(at: Position) -> None:
            lanes = self._lanes(inner)
            end, rest = self.extents[inner] // lanes * lanes, self.extents[inner] % lanes
            if rest:
                accumulate(at | {inner: (self.code.constant(end), [(0, rest)])})
            with self.code.loop(0, max(end, 1), _LONGEST_CHAIN * lanes) as low:
                with self.code.loop(low, (low + _LONGEST_CHAIN * lanes).min(end), lanes) as index:
                    accumulate(at | {inner: (index, [(0, lanes)])})
                for total, partial, start in zip(totals, sums, starts, strict=True):
                    total.set(total.get() + partial.get())
                    partial.set(start)

        self._nest(outer if in_chains else [*outer, inner], position, chains if in_chains else accumulate)
        results = [total.get() for total in totals]
        results, cursor = fold_lanes(results, combine) if self.axis in self.folded else results, self._cursor(position)
        for spot, result in zip(spots, results, strict=True):
            cursor.store(step.out, spot, result)


def _identity(step: Map) -> float:
    if step.reduce in ("add", "mul"):
        return int(step.reduce == "mul")
    dtype = step.out.dtype
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if step.reduce == "maximum" else high
