"""The layout of an int8 or bfloat16 weight, and the kernel that multiplies a chunk of rows into some strips of it.

A word is 32 bits of values that are neighbours in depth, and a line is 16 words. A strip is the columns of one tile,
stored word by word of the depth. Rows are laid out by tile, then by line, so that both are read straight through.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rowforge.cpu.code import I8, I16, I32, I64, VOID, Code, Pointer, Val
from rowforge.cpu.dots import Dot
from rowforge.cpu.target import Target
from rowforge.rows.layout import LINE, round_up
from rowforge.runtime.memory import allocate

WORDS = LINE // 4
_TILE_ROWS = 16  # Of an AMX register. Each is a line.
_PANEL = 128  # Columns that go through the epilogue together.
_BLOCK_BYTES = 1 << 15  # Of a strip, that all rows use while it is in the first-level cache. Half that before AVX-512.


@dataclass(frozen=True)
class Strips:
    """A packed weight starts with the sum of each column, in float32, which is what a zero point multiplies."""

    target: Target
    dot: Dot
    columns: int
    depth: int
    chunk: int = 128  # Rows that share each block of weights.

    @cached_property
    def across(self) -> int:
        """The vectors in a strip."""
        vectors = math.ceil(self.columns / self.target.lanes)
        widest = 2 if not self.dot.add else 4 if self.dot.run > 1 else self.target.registers // 8
        return min(range(widest, 1, -1), key=lambda count: round_up(vectors, count)) if vectors > 1 else 1

    @property
    def down(self) -> int:
        """The rows in a tile."""
        if self.dot.run > 1:
            return 1  # Registers don't hold both the 16-bit and the 32-bit sums of more.
        free = self.target.registers - self.across - 1 - self.dot.spare
        return min(free // self.across, 12) if self.dot.add else 2 * _TILE_ROWS

    @property
    def strip(self) -> int:
        return self.across * self.target.lanes

    @property
    def width(self) -> int:
        return _PANEL // self.strip * self.strip

    @property
    def lines(self) -> int:
        return math.ceil(self.depth / (WORDS * self.dot.group))

    @property
    def header(self) -> int:
        return round_up(4 * round_up(self.columns, self.strip), LINE)

    @property
    def column_bytes(self) -> int:
        return self.lines * WORDS * self.dot.group * self.dot.weight.width // 8

    def pack(self, weight: Tensor) -> Tensor:
        columns, group = round_up(self.columns, self.strip), self.dot.group
        padded = functional.pad(weight, (0, self.lines * WORDS * group - self.depth, 0, columns - self.columns))
        packed = allocate((self.header + padded.nbytes,), torch.uint8)
        packed[: 4 * columns].view(torch.float32).copy_(padded.sum(1, dtype=torch.float32))
        words = padded.reshape(columns // self.strip, self.strip, -1, group).transpose(1, 2)
        packed[self.header :].view(weight.dtype).view(words.shape).copy_(words)
        return packed

    def place(self, row: Val, line: Val | int) -> Val:
        """Where a line of a row is laid out, in bytes."""
        return ((row // self.down * self.lines + line) * self.down + row % self.down) * LINE


def strip_kernel(module: Any, strips: Strips) -> Any:
    """(sums, laid-out rows, weights, rows, lines, columns). The sums of a row are `strips.width` apart."""
    name = f"{strips.dot.name}{strips.across}"
    return module.globals.get(name) or (_Vectors if strips.dot.add else _Tiles)(module, name, strips).emit()


class _Kernel:
    def __init__(self, module: Any, name: str, strips: Strips) -> None:
        self.code = Code(module, name, [[strips.dot.total], [I8], [I8], I64, I64, I64])
        self.strips, self.dot, self.lanes = strips, strips.dot, strips.target.lanes
        self.line_bytes = strips.strip * strips.column_bytes // strips.lines

    def emit(self) -> Any:
        code, strips = self.code, self.strips
        sums, source, weights, rows, lines, columns = code.parameters
        room = _BLOCK_BYTES * strips.target.lanes // WORDS
        blocks = (lines * self.line_bytes + (room - 1)) // room
        self.ahead, self.lines = code.variable(0), lines
        with self._ready(), code.loop(0, columns, strips.strip) as column, code.loop(0, blocks) as block:
            first = block * lines // blocks
            self.count, self.resumes = (block + 1) * lines // blocks - first, block > 0
            self.block = weights + (column // strips.strip * lines + first) * self.line_bytes
            self.ahead.set(self.count * self.line_bytes)
            with code.loop(0, rows, strips.down) as row:
                values = source + (row * lines + first * strips.down) * LINE
                self._rows(sums + row * strips.width + column, values, rows - row)
        return code.finish()

    @contextmanager
    def _lines(self, values: Pointer) -> Iterator[tuple[Pointer, Pointer]]:
        """Goes through the block, and fetches so much of the next that a whole chunk of rows fetches it all."""
        quota = math.ceil(self.line_bytes / LINE / (self.strips.chunk // self.strips.down))
        with self.code.loop(0, self.count) as line:
            for index in range(quota):
                (self.block + self.ahead.get() + index * LINE).prefetch(2)
            self.ahead.set(self.ahead.get() + quota * LINE)
            if self.strips.down == 1:  # One row's part of a block is too short for the hardware's prefetcher.
                (values + (line + self.lines) * LINE).prefetch(1)
            yield values + line * (self.strips.down * LINE), self.block + line * self.line_bytes

    @contextmanager
    def _ready(self) -> Iterator[None]:
        yield

    def _rows(self, sums: Pointer, values: Pointer, left: Val) -> None:
        raise NotImplementedError


class _Vectors(_Kernel):
    def _rows(self, sums: Pointer, values: Pointer, left: Val) -> None:
        down = self.strips.down
        with self.code.when(left >= down):
            self._tile(sums, values, down)
        with self.code.when(left < down), self.code.loop(0, left) as row:
            self._tile(sums + row * self.strips.width, values + row * LINE, 1)

    def _tile(self, sums: Pointer, values: Pointer, rows: int) -> None:
        code, dot, lanes, across = self.code, self.dot, self.lanes, self.strips.across
        assert dot.add
        tile = {(r, v): code.variable(code.constant(0, dot.total, lanes)) for r in range(rows) for v in range(across)}
        with self._lines(values) as (line, block), code.loop(0, WORDS, dot.run) as word:
            start, size = block.of(dot.weight) + word * (across * lanes * dot.group), lanes * dot.group
            for r in range(rows):
                partial = [code.constant(0, I16, 2 * lanes) if dot.widen else tile[r, v].get() for v in range(across)]
                for w in range(dot.run):
                    repeated = (line.of(I32) + word + (r * WORDS + w)).load().splat(lanes)
                    for v in range(across):
                        weights = (start + (w * across + v) * size).load(size).to(dot.source).bits_as(I32)
                        partial[v] = dot.add(partial[v], repeated, weights)
                for v, added in enumerate(partial):
                    tile[r, v].set(tile[r, v].get() + dot.widen(added) if dot.widen else added)
        places = {(r, v): sums + r * self.strips.width + v * lanes for r, v in tile}
        with code.when(self.resumes):
            for key, total in tile.items():
                total.set(total.get() + places[key].load(lanes))
        for key, total in tile.items():
            places[key].store(total.get())


class _Tiles(_Kernel):
    """AMX. Registers 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 weights. Rows past the last are never read back."""

    @contextmanager
    def _ready(self) -> Iterator[None]:
        code = self.code
        palette, widths, heights = [1, *[0] * 15], [LINE, 0] * 8 + [0] * 16, [_TILE_ROWS] * 8 + [0] * 8
        shapes = code.local(I8, LINE)
        shapes.store(code.join([code.constant(byte, I8) for byte in (*palette, *widths, *heights)]))
        self._do("ldtilecfg", shapes)
        yield
        self._do("tilerelease")

    def _rows(self, sums: Pointer, values: Pointer, left: Val) -> None:
        with self.code.when(left > _TILE_ROWS):
            self._tile(sums, values, 2)
        with self.code.when(left <= _TILE_ROWS):
            self._tile(sums, values, 1)

    def _tile(self, sums: Pointer, values: Pointer, down: int) -> None:
        code, across, width = self.code, self.strips.across, self.strips.width
        places = {2 * r + v: sums + r * _TILE_ROWS * width + v * WORDS for r in range(down) for v in range(across)}
        with code.when(self.resumes):
            for register, place in places.items():
                self._do("tileloadd64", register, place, code.constant(4 * width))
        with code.when(~self.resumes):
            for register in places:
                self._do("tilezero", register)
        with self._lines(values) as (line, block):
            for r in range(down):
                self._do("tileloaddt164", 4 + r, line + r * _TILE_ROWS * LINE, code.constant(LINE))
                for v in range(across):
                    if r == 0:
                        self._do("tileloadd64", 6 + v, block + v * LINE, code.constant(across * LINE))
                    self._do(self.dot.name, 2 * r + v, 4 + r, 6 + v)
        for register, place in places.items():
            self._do("tilestored64", register, place, code.constant(4 * width))

    def _do(self, name: str, *args: int | Val | Pointer) -> None:
        """An integer is the number of a register."""
        self.code.intrinsic(
            f"x86.{name}", VOID, *(self.code.constant(x, I8) if isinstance(x, int) else x for x in args)
        )
