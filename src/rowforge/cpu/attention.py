"""Emits an `Attention`. Each lane is a query, so keys and values need no turning and softmax never crosses a vector.

Keys come a run at a time, and what has been summed so far is scaled down whenever a run raises the highest score.
"""

import math
from collections.abc import Callable

from rowforge.cpu.code import F32, Pointer, Val, Variable
from rowforge.cpu.expressions import Scope, strides, vectors
from rowforge.cpu.maths import exp_of_negative, multiply_add
from rowforge.cpu.target import Target
from rowforge.rows.ir import Attention, View
from rowforge.rows.layout import LINE

_RUN = 64  # Keys.
_ACROSS = 3  # Vectors of queries in a tile.
_TILES = 12  # That share each run while it is in cache.


def queries_together(target: Target) -> int:
    """So many share one pass over the keys."""
    return _TILES * _ACROSS * target.lanes


def workspace_bytes(target: Target, step: Attention) -> int:
    across, depths = _ACROSS * target.lanes, step.query.shape[-1] + step.out.shape[-1]
    return 4 * (_TILES * across * (depths + 2) + _RUN * (across + depths + 1))


class AttentionEmitter:
    def __init__(self, scope: Scope, step: Attention) -> None:
        self.scope, self.code, self.step, self.lanes = scope, scope.code, step, scope.target.lanes
        (self.heads, self.depth), self.width = step.query.shape, step.out.shape[-1]
        self.across, self.down = _ACROSS * self.lanes, scope.target.registers // 4
        # A tile has a line of lanes for each element of its queries and results, its highest scores, and their sums.
        self.lines = self.depth + self.width + 2
        self.tiles = scope.workspace.of(F32)
        self.scores = self.tiles + _TILES * self.lines * self.across
        self.keys = self.scores + _RUN * self.across
        self.values = self.keys + _RUN * self.depth
        self.biases = self.values + _RUN * self.width

    def emit(self) -> None:
        scope, code, step = self.scope, self.code, self.step
        done = code.variable(0)
        with code.repeat(lambda: done.get() < scope.rows):
            start = done.get()
            sequence, place = (scope.first + start) // step.queries, (scope.first + start) % step.queries
            count = (scope.rows - start).min(step.queries - place).min(queries_together(scope.target))
            with code.loop(0, self.heads) as head:
                self._begin(start, count, head)
                with code.loop(0, step.length, _RUN) as key:
                    self._run(sequence * step.length + key, (step.length - key).min(_RUN), count, head)
                self._finish(start, count, head)
            done.set(start + count)

    def _element(self, view: View, row: Val, head: Val, at: Val) -> Pointer:
        by_row, by_head, by_element = strides(view)
        return self.scope.pointers[view.buffer] + (row * by_row + head * by_head + at * by_element)

    def _lane(self, query: Val) -> Pointer:
        return self.tiles + (query // self.across * (self.lines * self.across) + query % self.across)

    def _begin(self, start: Val, count: Val, head: Val) -> None:
        """Spare lanes repeat the last query."""
        code = self.code
        with code.loop(0, (count + (self.lanes - 1)) // self.lanes * self.lanes) as query:
            lane = self._lane(query)
            with code.loop(0, self.depth) as at:
                element = self._element(self.step.query, start + query.min(count - 1), head, at).load()
                (lane + at * self.across).store(element * self.step.scale)
        with code.loop(0, count, self.lanes) as query, code.loop(self.depth, self.lines) as at:
            first = at.eq(self.lines - 2).select(code.constant(-math.inf, F32), 0)
            (self._lane(query) + at * self.across).store(first.splat(self.lanes))

    def _finish(self, start: Val, count: Val, head: Val) -> None:
        with self.code.loop(0, count) as query:
            lane = self._lane(query)
            total = (lane + (self.lines - 1) * self.across).load()
            share = total.eq(0).select(0, 1 / total)
            with self.code.loop(0, self.width) as at:
                result = (lane + (at + self.depth) * self.across).load() * share
                self._element(self.step.out, start + query, head, at).store(result)

    def _run(self, first: Val, keys: Val, count: Val, head: Val) -> None:
        """Keys lie far apart, where they would crowd a few sets of the cache, so they are copied together."""
        code, step = self.code, self.step
        filled = (keys + (self.down - 1)) // self.down * self.down
        tables = (step.keys, self.keys, self.depth), (step.values, self.values, self.width)
        with code.loop(0, filled) as key:
            entry = first + key.min(keys - 1)
            for view, copy, size in tables:
                source = self.scope.pointers[view.buffer] + (entry * self.heads + head) * size
                for offset, width in vectors(size, self.lanes):
                    (copy + key * size + offset).store((source + offset).load(width))
            bias = code.constant(0, F32)
            if step.biases:
                bias = (self.scope.pointers[step.biases.buffer] + (entry * self.heads + head)).load()
            (self.biases + key).store((key < keys).select(bias, -math.inf))

        def fetch_next(key: Val) -> None:
            for view, _, size in tables:
                source = self.scope.pointers[view.buffer] + ((first + _RUN + key) * self.heads + head) * size
                for offset in range(0, size, LINE // 4):
                    (source + offset).prefetch(2)

        with code.loop(0, count, self.across) as query:
            used = ((count - query + (self.lanes - 1)) // self.lanes).min(_ACROSS)
            for across in range(1, _ACROSS + 1):
                with code.when(used.eq(across)):
                    self._tile(self._lane(query), across, keys, filled, fetch_next)

    def _tile(self, tile: Pointer, across: int, keys: Val, filled: Val, fetch_next: Callable[[Val], None]) -> None:
        code = self.code
        highest_at, total_at = (tile + (self.lines - back) * self.across for back in (2, 1))
        with code.loop(0, filled, self.down) as key:
            sums = [[code.variable(self._zero()) for _ in range(across)] for _ in range(self.down)]
            self._multiply(sums, tile, self.keys + key * self.depth, self.depth, (self.depth, 1))
            for row, line in enumerate(sums):
                bias = (self.biases + key + row).load().splat(self.lanes)
                self._store(self.scores + (key + row) * self.across, [total.get() + bias for total in line])
        before = self._load(highest_at, across)
        highest = list(map(code.variable, before))
        with code.loop(0, keys) as key:
            for top, score in zip(highest, self._load(self.scores + key * self.across, across), strict=True):
                top.set(top.get().max(score))
        self._store(highest_at, [top.get() for top in highest])
        bases = [top.get().eq(-math.inf).select(0, top.get()) for top in highest]
        fades = [exp_of_negative(old - base) for old, base in zip(before, bases, strict=True)]
        totals = [code.variable(self._zero()) for _ in range(across)]
        with code.loop(0, keys) as key:
            fetch_next(key)
            scores = self.scores + key * self.across
            weights = [exp_of_negative(x - base) for x, base in zip(self._load(scores, across), bases, strict=True)]
            self._store(scores, weights)
            for total, weight in zip(totals, weights, strict=True):
                total.set(total.get() + weight)
        self._fade_into(total_at, fades, totals)

        def weigh(at: Val, down: int) -> None:
            sums = [[code.variable(self._zero()) for _ in range(across)] for _ in range(down)]
            self._multiply(sums, self.scores, self.values + at, keys, (1, self.width))
            for row, line in enumerate(sums):
                self._fade_into(tile + (at + (self.depth + row)) * self.across, fades, line)

        whole = self.width // self.down * self.down
        with code.loop(0, whole, self.down) as at:
            weigh(at, self.down)
        if self.width > whole:
            weigh(code.constant(whole), self.width - whole)

    def _multiply(
        self, sums: list[list[Variable]], lines: Pointer, factors: Pointer, depth: Val | int, steps: tuple[int, int]
    ) -> None:
        """sums[r] += factors[r, k] * lines[k], where `steps` are the strides of `factors`."""
        with self.code.loop(0, depth) as k:
            line = self._load(lines + k * self.across, len(sums[0]))
            for row, totals in enumerate(sums):
                factor = (factors + k * steps[1] + row * steps[0]).load().splat(self.lanes)
                for total, x in zip(totals, line, strict=True):
                    total.set(multiply_add(factor, x, total.get()))

    def _fade_into(self, line: Pointer, fades: list[Val], terms: list[Variable]) -> None:
        parts = zip(self._load(line, len(fades)), fades, terms, strict=True)
        self._store(line, [multiply_add(old, fade, term.get()) for old, fade, term in parts])

    def _zero(self) -> Val:
        return self.code.constant(0, F32, self.lanes)

    def _load(self, line: Pointer, across: int) -> list[Val]:
        return [(line + v * self.lanes).load(self.lanes) for v in range(across)]

    def _store(self, line: Pointer, parts: list[Val]) -> None:
        for v, part in enumerate(parts):
            (line + v * self.lanes).store(part)
