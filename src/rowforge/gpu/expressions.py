"""Writes the Triton that computes a node at a place, from the stored values beneath it.

Views, concatenations and gathers only change the place, so they cost no memory traffic of their own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import accumulate, pairwise
from string import Formatter
from typing import Any, NamedTuple

import torch
from torch import fx

from rowforge.core.graph import Size, arguments, family, quotient, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.formulas import FLOATS, FOLDS, FORMULAS, VIEWS, formula, literal, rough_formula
from rowforge.gpu.indices import Atom, Index, Place, conjunction, flatten, power_of_two, unflatten

aten = torch.ops.aten

_DEEPEST = 100
_MOST_LINES = 3000
_SMALLEST_RUN = 128
_WIDEST_HELD = 8192
_WIDEST_REPEATED = 64  # A reduction that each of several rows needs is otherwise stored.
_STEP = 4096


class _Fold(NamedTuple):
    """Triton for a value's term, for a lane that has none, for two tiles, for a tile's rows, and for the result."""

    term: str
    nothing: str
    pair: str
    row: str
    last: str = "{}"


_SUM = _Fold("{}", "0.0", "{} + {}", "tl.sum({}, 1, keep_dims=True)")
_LARGEST = _Fold("{}", literal(-math.inf), FORMULAS[aten.maximum].format(self="{}", other="{}"), "largest({})")
_SCALE = f"tl.maximum({{}} / {ops.FP8_LARGEST}, {ops.SMALLEST_SCALE})"
_FOLDS = {
    aten.sum: _SUM,
    aten.mean: _SUM._replace(last="({}) * {!r}"),
    aten.amax: _LARGEST,
    aten.amin: _LARGEST._replace(term="-{}", last="-{}"),
    ops.row_scale: _Fold("tl.abs({})", "0.0", "tl.maximum({}, {})", "tl.max({}, 1, keep_dims=True)", _SCALE),
}


class MustStore(Exception):
    """This node can't be computed where it is used. Store it, and try again."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node


class MustCut(Exception):
    """A run of columns straddles parts of a concatenation. Cut the row at these columns, and try again."""

    def __init__(self, columns: Sequence[int]) -> None:
        self.columns = columns


class Writer:
    """The body of one kernel. Floats are float32 in it, rounded only by a cast or a store."""

    def __init__(
        self, is_stored: Callable[[fx.Node], bool], cuts: frozenset[int] | None, rows: Size = 1, rough: bool = False
    ) -> None:
        """`cuts` is None in a kernel that doesn't hold whole rows, and so can't reduce them. `rough` is for FP8."""
        self.lines: list[str] = []
        self.operands: dict[fx.Node, str] = {}
        self.computed: dict[fx.Node, None] = {}
        self.widest = 1
        self.looped = self.reduces = False
        self._is_stored, self._cuts, self._rows, self._rough = is_stored, cuts, rows, rough
        self._names: dict[str, str] = {}
        self._values: dict[tuple[fx.Node, Place], str] = {}
        self._loads: dict[str, tuple[str, frozenset[str]]] = {}
        self._indent = self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._indent + text)

    def let(self, expression: str) -> str:
        if expression not in self._names:
            self._names[expression] = f"v{len(self.lines)}"
            self.line(f"{self._names[expression]} = {expression}")
        return self._names[expression]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        outer = dict(self._names), dict(self._values)
        self._indent += 1
        yield
        self._indent -= 1
        self._names, self._values = outer

    def columns(self, width: int) -> Iterator[Index]:
        """A row as runs of columns. Triton's tiles are powers of two, so 4608 is 4096 and 512, not 8192.

        A row too wide for registers is taken in a loop, and read again from cache for each pass. Its first run is
        outside of the loop, so that all that doesn't depend on the column is computed there.
        """
        looped = width > _WIDEST_HELD
        self.widest, self.looped = max(self.widest, _STEP if looped else width), self.looped or looped
        for start, end in pairwise(sorted({0, width, *(cut for cut in self._cuts or () if cut < width)})):
            if looped and (steps := (end - start) // _STEP) > 1:
                yield (first := self._run(start, _STEP, _STEP))
                with self.block(f"for step{(number := len(self.lines))} in range({steps - 1}):"):
                    name = self.let(f"step{number} * {_STEP} + {first.terms[0][0].text}")
                    yield Index.of(Atom(name, (steps - 1) * _STEP, across=True, start=start + _STEP)) + (start + _STEP)
                start += steps * _STEP
            while start < end:
                lanes = power_of_two(end - start)
                if (lanes > _SMALLEST_RUN and end - start <= lanes * 3 // 4) or (looped and lanes > _STEP):
                    lanes //= 2
                yield self._run(start, length := min(lanes, end - start), lanes)
                start += length

    def _run(self, start: int, length: int, lanes: int) -> Index:
        name = self.let(f"tl.arange(0, {lanes})[None, :]")
        masks = frozenset([f"{name} < {length}"] if length < lanes else [])
        return Index.of(Atom(name, length, masks, across=True, start=start)) + start

    def unwidened(self, name: str, masks: frozenset[str]) -> str | None:
        """The load that `name` is a mere widening of, if it is zero outside `masks`. Triton can prefetch for it."""
        raw, applied = self._loads.get(name, (None, masks))
        return raw if masks <= applied else None

    def store(self, pointer: str, address: Index, result: str) -> None:
        mask = f", mask={conjunction(address.masks)}" if address.masks else ""
        self.line(f"tl.store({pointer} + ({address}), {result}{mask})")

    def value(self, node: fx.Node, place: Place) -> str:
        if (node, place) not in self._values:
            self._values[node, place] = self._load(node, place) if self._is_stored(node) else self._compute(node, place)
        return self._values[node, place]

    def _load(self, node: fx.Node, place: Place) -> str:
        pointer = self.operands.setdefault(node, f"in{len(self.operands)}")
        address = flatten(place, sizes(node))
        offset = str(address) if address.terms else f"tl.full([1, 1], {address}, tl.int64)"
        mask = f", mask={conjunction(address.masks)}, other=0" if address.masks else ""
        raw = self.let(f"tl.load({pointer} + ({offset}){mask})")
        if value(node).dtype not in FLOATS:
            return raw
        self._loads[name := self.let(f"{raw}.to(tl.float32)")] = raw, address.masks
        return name

    def _compute(self, node: fx.Node, place: Place) -> str:
        kind, given = family(node), arguments(node)
        if kind not in VIEWS and self._depth and (self._depth > _DEEPEST or len(self.lines) > _MOST_LINES):
            raise MustStore(node)
        self.computed[node] = None
        self._depth += 1
        if kind in VIEWS or kind is aten.clone:
            result = self.value(given["self"], _beneath(node, place))
        elif kind is ops.take:
            result = self._take(node, place, *node.args)
        elif kind is aten.cat:
            result = self._cat(given["tensors"], given["dim"] % len(place), place)
        elif kind is ops.row_scale:
            result = self.let(self._reduce(node, given["0"], place[:-1]))
        elif node.target in FOLDS:
            result = self._rounded(node, self._reduce(node, given["self"], place[:-1]))
        elif kind is aten.full:
            result = self._rounded(node, f"tl.full([1, 1], {literal(given['fill_value'])}, tl.float32)")
        else:
            text = rough_formula(node) if self._rough else formula(node) or ""
            names = dict.fromkeys(name for _, name, _, _ in Formatter().parse(text) if name)
            numbers = {name: self._number(given[name], place) for name in names}
            if kind in (aten.sin, aten.cos):  # Apart, for the two to share.
                numbers["self"] = self.let(f"near({numbers['self']})")
            result = self._rounded(node, text.format(*map(numbers.get, given), **numbers))
        self._depth -= 1
        return result

    def _rounded(self, node: fx.Node, expression: str) -> str:
        """Only a cast rounds. Conversions are slow enough to hold a kernel back from the speed of memory."""
        dtype = value(node).dtype
        if dtype is torch.int8:
            return self.let(f"({expression}).to(tl.int8)")
        if dtype is torch.float32 or self._rough or family(node) not in (aten._to_copy, aten.full):
            return self.let(expression)
        return self.let(f"({expression}).to({FLOATS[dtype]}).to(tl.float32)")

    def _number(self, operand: Any, place: Place) -> str:
        if not isinstance(operand, fx.Node):
            return self.let(f"tl.full([1, 1], {literal(operand)}, tl.float32)")
        result = self.value(operand, _broadcast(operand, place))
        return result if value(operand).dtype in FLOATS else self.let(f"{result}.to(tl.float32)")

    def _take(self, node: fx.Node, place: Place, x: Any, axis: Any, ids: Any) -> str:
        end = axis + value(node).ndim - value(x).ndim + len(ids)
        found = []
        for each, extent in zip(ids, sizes(x)[axis:], strict=False):
            at = _broadcast(each, place[axis:end])
            masks = frozenset(mask for index in at for mask in index.masks)
            name = self.value(each, at)
            # Adding the place gives the id the shape of its masks, even where the ids are one value repeated.
            name = self.let(" + ".join([name, *(f"({index}) * 0" for index in at if index.terms)]))
            bound = extent if isinstance(extent, int) else None
            found.append(Index.of(Atom(name, bound, masks, any(index.across for index in at))))
        return self.value(x, (*place[:axis], *found, *place[end:]))

    def _cat(self, parts: list[fx.Node], axis: int, place: Place) -> str:
        index = place[axis]
        edges = [0, *accumulate(sizes(part)[axis] for part in parts)]
        reached = [
            (part, start, end)
            for part, (start, end) in zip(parts, pairwise(edges), strict=True)
            if end > index.offset and start < (index.bound or end)
        ]
        if len(reached) == 1:
            return self.value(reached[0][0], (*place[:axis], index + -reached[0][1], *place[axis + 1 :]))
        (atom, factor), *others = index.terms
        if atom.start is not None and factor == 1 and not others:
            raise MustCut([atom.start + start - index.offset for _, start, _ in reached[1:]])
        result = ""
        for part, start, end in reached:
            name = self.let(f"{index} - {start}")
            inside = self.let(f"({name} >= 0) & ({name} < {end - start})")
            within = Index.of(Atom(name, end - start, index.masks | {inside}, index.across))
            chosen = self.value(part, (*place[:axis], within, *place[axis + 1 :]))
            result = self.let(f"tl.where({inside}, {chosen}, {result})") if result else chosen
        return result

    def _reduce(self, node: fx.Node, x: fx.Node, row: Place) -> str:
        if self._cuts is None or any(index.across for index in row):
            raise MustStore(node)
        width, fold = sizes(x)[-1], _FOLDS[family(node)]
        if width > _WIDEST_REPEATED and (quotient(self._rows, math.prod(sizes(x)[:-1])) or 1) > 1:
            raise MustStore(node)
        self.reduces = True
        totals: dict[int, str] = {}  # By the size of the tile.
        for column in self.columns(width):
            ((atom, _),) = column.terms
            term = fold.term.format(self.value(x, (*row, column)))
            terms = f"tl.where({atom.text} < {atom.bound}, {term}, {fold.nothing})"
            lanes = min(power_of_two(atom.bound or 1), _STEP if width > _WIDEST_HELD else _WIDEST_HELD)
            if lanes not in totals:
                totals[lanes] = f"total{len(self.lines)}"
                self.line(f"{totals[lanes]} = {terms}")
            else:
                self.line(f"{totals[lanes]} = {fold.pair.format(totals[lanes], terms)}")
        return fold.last.format(reduce(fold.pair.format, map(fold.row.format, totals.values())), 1 / width)


def _broadcast(x: fx.Node, place: Place) -> Place:
    shape = sizes(x)
    pairs = zip(place[len(place) - len(shape) :], shape, strict=True)
    return tuple(Index() if extent == 1 else index for index, extent in pairs)


def _beneath(view: fx.Node, place: Place) -> Place:
    """The place in a view's source that `place` stands for."""
    kind, given = family(view), arguments(view)
    shape = sizes(given["self"])
    if kind is aten.reshape:
        return unflatten(flatten(place, sizes(view)), shape)
    if kind is aten.permute:
        order = [axis % len(shape) for axis in given["dims"]]
        return tuple(place[order.index(axis)] for axis in range(len(shape)))
    if kind in (aten.expand, aten.clone):
        return _broadcast(given["self"], place)
    axis = given["dim"] % len(shape)
    if kind is aten.select:
        return (*place[:axis], Index(offset=given["index"] % shape[axis]), *place[axis:])
    start, _, step = slice(given["start"], given["end"], given["step"]).indices(shape[axis])
    return (*place[:axis], place[axis] * step + start, *place[axis + 1 :])
