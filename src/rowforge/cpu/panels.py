"""The layout of a packed weight, and the kernel that multiplies a chunk of rows into one panel of it.

A panel is a few vectors of output columns, stored line by line of the depth. `DEPTH` lines at a time sit in the
first-level cache while every row of the chunk uses them, in one of two ways: dense tiles of several rows, or one
row at a time, skipping its zeros. Both add the same products in the same order, so they give the same bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rowforge.cpu.code import F32, I64, Code, Pointer, Val, Variable
from rowforge.cpu.expressions import ELEMENTS
from rowforge.cpu.maths import multiply_add
from rowforge.cpu.target import Target
from rowforge.rows.layout import LINE

DEPTH = 64  # The bits in a mask.
_LINES_A_PAGE = 4096 // LINE
_FEW_ROWS = 10
_UNROLL = 4


@dataclass(frozen=True)
class Panels:
    target: Target
    columns: int
    dtype: torch.dtype

    @property
    def chunk(self) -> int:
        return self.target.chunk

    @property
    def header(self) -> int:
        """The values before the panels. The first is finite only if all the weights are."""
        return LINE // self.dtype.itemsize

    @property
    def width(self) -> int:
        return self.target.panel * self.target.lanes

    def vectors(self, columns: int) -> int:
        """Across a panel of so many columns, padded so that dense tiles divide it."""
        vectors = -(-columns // self.target.lanes)
        return vectors + (vectors > 1 and _tile_vectors(self.target, vectors) == 1)


def _tile_vectors(target: Target, vectors: int) -> int:
    return max(count for count in range(1, target.tile + 1) if vectors % count == 0)


def skipping_can_pay(vectors: int) -> bool:
    return vectors >= 4


def panel_kernel(module: Any, target: Target, vectors: int, dtype: torch.dtype) -> Any:
    """(sums, source, masks, weights, rows, depth, non-zeros). Source and masks are by block of depth, then by row."""
    name = f"panel{vectors}x{dtype.itemsize}"
    return module.globals.get(name) or _Kernel(module, name, target, vectors, dtype).emit()


class _Kernel:
    def __init__(self, module: Any, name: str, target: Target, vectors: int, dtype: torch.dtype) -> None:
        self.code = Code(module, name, [[F32], [F32], [I64], [ELEMENTS[dtype]], I64, I64, I64])
        self.cache_line = LINE // dtype.itemsize
        self.lanes, self.vectors, self.width = target.lanes, vectors, vectors * target.lanes
        self.across = _tile_vectors(target, vectors)
        self.down = min(8, (target.registers - 1 - self.across) // self.across)

    def emit(self) -> Any:
        code = self.code
        sums, source, masks, weights, rows, depth, non_zeros = code.parameters
        blocks = (depth + (DEPTH - 1)) // DEPTH
        # In half cycles: a row by itself waits on its sums if it has under eight, and pays to start and stop.
        alone = non_zeros * max(self.vectors + 2, 8) + rows * blocks * 48
        tiled = (alone < rows * depth * self.vectors).select(0, rows // self.down * self.down)
        visits = tiled // self.down * (self.vectors // self.across) + rows - tiled
        lines = DEPTH * self.width // self.cache_line
        # A few rows skip many lines and are soon done, so they fetch only one line a page, for its address.
        many = rows > _FEW_ROWS
        self.quota = (many.select(lines, -(-lines // _LINES_A_PAGE)) + visits - 1) // visits
        self.stride = many.select(self.cache_line, self.cache_line * _LINES_A_PAGE)
        with code.loop(0, rows * self.width, self.lanes) as at:
            (sums + at).store(code.constant(0, F32, self.lanes))
        with code.loop(0, blocks) as block:
            panel, values = weights + block * (DEPTH * self.width), source + block * rows * DEPTH
            self.next, self.fetched = panel + DEPTH * self.width, code.variable(0)
            extent = (depth - block * DEPTH).min(DEPTH)
            for lines_of_panel in self._widened(panel, extent, many):
                with code.loop(0, tiled, self.down) as row, code.loop(0, self.width, self.across * self.lanes) as n:
                    self._tile(sums + row * self.width + n, values + row * DEPTH, lines_of_panel + n, extent)
                with code.loop(tiled, rows) as row:
                    mask = (masks + block * rows + row).load()
                    self._row(sums + row * self.width, values + row * DEPTH, lines_of_panel, mask)
        return code.finish()

    def _widened(self, block: Pointer, depth: Val, many: Val) -> Iterator[Pointer]:
        """A branch each for bfloat16 weights: a few rows widen what they read, and many share one widened copy."""
        code = self.code
        if block.element == F32:
            yield block
            return
        with code.when(~many):
            yield block
        with code.when(many):
            copy = code.local(F32, DEPTH * self.width)
            with code.loop(0, depth * self.width, self.lanes) as at:
                (copy + at).store((block + at).load(self.lanes))
            yield copy

    def _tile(self, sums: Pointer, values: Pointer, panel: Pointer, depth: Val) -> None:
        self._fetch_ahead()
        tile = [self._zeros(self.across) for _ in range(self.down)]
        with self.code.loop(0, depth) as k:
            weights = self._line(panel + k * self.width, self.across)
            for row, partial in enumerate(tile):
                self._multiply_add(partial, (values + k + row * DEPTH).load(), weights)
        for row, partial in enumerate(tile):
            self._add_to(sums + row * self.width, partial)

    def _row(self, sums: Pointer, values: Pointer, panel: Pointer, mask: Val) -> None:
        self._fetch_ahead()
        partial, left = self._zeros(self.vectors), self.code.variable(mask)

        def next_non_zero() -> None:
            k = left.get().lowest_bit()
            left.set(left.get() & (left.get() - 1))
            weights = self._line((panel + k * self.width).in_register(), self.vectors)
            self._multiply_add(partial, (values + k).load(), weights)

        # No branch on the count can be predicted. Taken early and on a count, they resolve behind other work.
        with self.code.loop(0, mask.intrinsic("ctpop") % _UNROLL):
            next_non_zero()
        with self.code.loop(0, mask.intrinsic("ctpop") // _UNROLL):
            for _ in range(_UNROLL):
                next_non_zero()
        self._add_to(sums, partial)

    def _fetch_ahead(self) -> None:
        """A share of the next block of weights, so that all of it has arrived when its turn comes."""
        start = self.fetched.get()
        self.fetched.set(start + self.quota)
        with self.code.loop(start, start + self.quota) as line:
            (self.next + line * self.stride).prefetch(2)

    def _zeros(self, count: int) -> list[Variable]:
        return [self.code.variable(self.code.constant(0, F32, self.lanes)) for _ in range(count)]

    def _line(self, line: Pointer, count: int) -> list[Val]:
        return [(line + v * self.lanes).load(self.lanes) for v in range(count)]

    def _multiply_add(self, partial: list[Variable], value: Val, weights: list[Val]) -> None:
        repeated = value.splat(self.lanes)
        for total, weight in zip(partial, weights, strict=True):
            total.set(multiply_add(repeated, weight, total.get()))

    def _add_to(self, sums: Pointer, partial: list[Variable]) -> None:
        for v, total in enumerate(partial):
            address = sums + v * self.lanes
            address.store(address.load(self.lanes) + total.get())
