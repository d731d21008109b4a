"""Emits a `Top`. The best so far are a heap in the step's output, with the worst of them at its root.

An entry is one word: a key that orders as its value does, above the complement of its position.
"""

from typing import Any

from rowforge.cpu.code import I32, I64, Code, Pointer, Val
from rowforge.cpu.expressions import Cursor, Scope, Spot
from rowforge.rows.ir import Top

_POSITION = 2**32 - 1
_LARGEST_KEY = 2**31 - 1
_VECTORS = 4  # To a branch, in the search for what beats the root.


class TopEmitter:
    def __init__(self, scope: Scope, step: Top) -> None:
        self.scope, self.code, self.step = scope, scope.code, step
        self.count, self.extent = step.out.shape[-1], step.source.shape[-1]
        self.ignored = 0 if step.stable else 32  # The low bits that take no part in comparisons.

    def emit(self) -> None:
        scope, code, step, count = self.scope, self.code, self.step, self.count
        with code.loop(0, scope.rows * (step.out.size // count)) as line:
            self.heap, self.source = (scope.nth(view, line, len(view.shape) - 1) for view in (step.out, step.source))
            with code.loop(0, count) as at:
                (self.heap + at).store(self._entry(at))
            with code.loop(0, count // 2) as back:
                parent = count // 2 - 1 - back
                self._sink((self.heap + parent).load(), parent, count)
            self._scan()
            with code.loop(0, count) as back:
                last = count - 1 - back
                worst = self.heap.load()
                self._sink((self.heap + last).load(), 0, last)
                (self.heap + last).store(_position(worst))

    def _scan(self) -> None:
        code, span = self.code, _VECTORS * self.scope.target.lanes
        bar, rest = code.variable(self._root()), (self.extent - self.count) % span

        def offer(start: Val, width: int) -> None:
            values, least = self._load(start, width), bar.get().splat(width)
            left = code.variable((~(values <= least if self.step.largest else values >= least)).lane_bits())
            with code.repeat(lambda: left.get().ne(0)):
                entry = self._entry(start + left.get().lowest_bit())
                left.set(left.get() & (left.get() - 1))
                with code.when(entry >> self.ignored > self.heap.load() >> self.ignored):
                    self._sink(entry, 0, self.count)
                    bar.set(self._root())

        with code.loop(self.count, self.extent - rest, span) as start:
            offer(start, span)
        if rest:
            offer(code.constant(self.extent - rest), rest)

    def _load(self, start: Val, width: int = 1) -> Val:
        view = self.step.source
        return Cursor(self.scope, lambda _: self.source + start * view.strides[-1], -1).load(view, Spot((0,), width))

    def _root(self) -> Val:
        return self._load(_position(self.heap.load()))

    def _entry(self, position: Val) -> Val:
        """As in ATen, the two zeros are equal, and so are all NaNs, which are above any number."""
        x = self._load(position) + 0
        bits = x.bits_as(I32)
        key = x.ne(x).select(_LARGEST_KEY, bits ^ (bits >> 31 & _LARGEST_KEY))
        return (key if self.step.largest else ~key).to(I64) << 32 | position ^ _POSITION

    def _sink(self, entry: Val, hole: Val | int, size: Val | int) -> None:
        self.code.call(_sink(self.code.module, self.ignored), self.heap, entry, hole, size)


def _position(entry: Val) -> Val:
    return ~entry & _POSITION


def _sink(module: Any, ignored: int) -> Any:
    """(heap, entry, hole, size). Equals go where ATen's heap puts them: to the right, and as far down as they can."""
    if found := module.globals.get(name := f"sink{ignored}"):
        return found
    code = Code(module, name, [[I64], I64, I64, I64])
    heap: Pointer
    heap, entry, start, size = code.parameters
    hole, end = code.variable(start), code.variable(size)
    with code.repeat(lambda: 2 * hole.get() + 1 < end.get()):
        left = 2 * hole.get() + 1
        right = (left + 1).min(size - 1)
        first, second = (heap + left).load(), (heap + right).load()
        goes_left = second >> ignored > first >> ignored
        child = goes_left.select(first, second)
        with code.when(stops := child >> ignored > entry >> ignored):
            end.set(code.constant(0))
        with code.when(~stops):
            (heap + hole.get()).store(child)
            hole.set(goes_left.select(left, right))
    (heap + hole.get()).store(entry)
    return code.finish()
