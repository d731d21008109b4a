"""The row program. Its steps run in order on each row, and only a `Put` writes an element a second time.

Reshapes, slices and concatenations are not steps: they are the offsets and strides of views.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, TypeVar

import torch

# These exist in memory only: a view widens what it reads, and narrows what is written through it.
NARROW = {torch.bfloat16: torch.float32, torch.int8: torch.int32, torch.uint8: torch.int32}
DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool, *NARROW)


def wide(dtype: torch.dtype) -> torch.dtype:
    return NARROW.get(dtype, dtype)


class Role(Enum):
    SCRATCH = "scratch"
    INPUT = "input"
    OUTPUT = "output"
    SHARED = "shared"  # The same for every row.
    WEIGHT = "weight"  # A product's matrix, which the back end may lay out as it likes.
    TABLE = "table"  # Unless it is fixed, only a call knows how many entries it has.
    STREAM = "stream"  # Flat ids, offsets or weights of bags. Only a call knows its length.


@dataclass(frozen=True)
class Buffer:
    number: int
    role: Role
    dtype: torch.dtype
    shape: tuple[int, ...]  # Of one row, if it has rows.
    fixed: bool = False  # It depends on weights alone.

    @property
    def per_row(self) -> bool:
        return self.role in (Role.SCRATCH, Role.INPUT, Role.OUTPUT)

    @property
    def measured(self) -> bool:
        """Whether each call has to say how large it is."""
        return self.role is Role.STREAM or (self.role is Role.TABLE and not self.fixed)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def batch_shape(self, rows: int) -> tuple[int, ...]:
        """An output's rows lie one after the other along its first axis. Only a batch of one has outputs with none."""
        return (rows * self.shape[0], *self.shape[1:]) if self.shape else ()

    def view(self) -> "View":
        return View(self, 0, self.shape, tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))))


@dataclass(frozen=True)
class View:
    """Strided elements of a buffer. Of a stream, it has no shape, and `offset` picks one line of a matrix."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return wide(self.buffer.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return self._meta().is_contiguous()

    @property
    def whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.size == self.buffer.size and self.contiguous

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "View":
        """Applies one of PyTorch's view operations. A reshape that needs a copy raises RuntimeError."""
        moved = move(self._meta())
        strides = tuple(stride if extent > 1 else 0 for extent, stride in zip(moved.shape, moved.stride(), strict=True))
        return View(self.buffer, self.offset + int(moved.storage_offset()), tuple(moved.shape), strides)

    def _meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, device="meta")


@dataclass(frozen=True)
class Literal:
    value: float | int | bool
    dtype: torch.dtype


@dataclass(frozen=True)
class Apply:
    """`op` is named after the PyTorch function that defines it, or is "cast" or "exp_of_negative"."""

    op: str
    args: tuple["Expr", ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Checked:
    """An index that is known to be in [0, extent) from here on, because the call fails otherwise."""

    index: "Expr"
    extent: int
    label: str = field(repr=False, compare=False)
    dtype: torch.dtype = torch.int64


@dataclass(frozen=True)
class Pick:
    """The element that lies `offset` further on than `base` says."""

    base: View
    offset: "Expr"

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype


@dataclass(frozen=True)
class Sum:
    """In the epilogue of a product or a lookup, the sum itself."""

    dtype: torch.dtype = torch.float32


Expr = View | Literal | Apply | Checked | Pick | Sum


@dataclass(frozen=True)
class Map:
    """out = value, with all views of one shape. With `reduce`, the axes on which `out` has no stride are folded."""

    out: View
    value: Expr
    reduce: str | None = None  # "add", "mul", "maximum" or "minimum"


@dataclass(frozen=True)
class Product:
    """out[..., n] = epilogue(sum over k of source[..., k] * weight[n, k]).

    Against a bfloat16 weight the source is rounded to bfloat16. Against an int8 weight it is quantized to `bits`, as
    in `ops.quantized_linear`; without `bits` it is a view of bytes already, and the sum is an exact int32.
    """

    out: View
    source: Expr
    weight: View
    epilogue: Expr
    bits: int | None = None


@dataclass(frozen=True)
class Lookup:
    """out[..., :] pools rows of `table`: those in ids[..., :], or, with `offsets`, those in a span of a stream."""

    out: View
    table: View
    ids: View
    offsets: View | None = None
    weights: View | None = None
    mode: str = "sum"
    padding: int | None = None
    closed: bool | str = False
    epilogue: Expr = field(default_factory=Sum)
    labels: tuple[str, str] = field(default=("", ""), repr=False, compare=False)  # Of the ids and the offsets.


@dataclass(frozen=True)
class Attention:
    """A row is one query, [heads, depth]. Each `queries` rows attend to their own `length` entries of the tables."""

    out: View
    query: View
    keys: View
    values: View
    biases: View | None  # Added to the scores: one for each key and head.
    queries: int
    length: int
    scale: float


@dataclass(frozen=True)
class Top:
    """out[..., :] is `ops.best` of source[..., :]."""

    out: View
    source: View
    largest: bool
    stable: bool


@dataclass(frozen=True)
class Put:
    """In order, each value goes `offset` further on than `out` says. `old` is all of that buffer, already written."""

    out: View
    offset: View
    value: Expr
    old: View


Step = Map | Product | Lookup | Attention | Top | Put


@dataclass(frozen=True)
class Program:
    operands: tuple[Buffer, ...]  # The fixed ones come first.
    outputs: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    timed: bool = False  # For profiles: each step adds the cycles that it took to a counter.

    @property
    def copies(self) -> int:
        """How many steps only move data."""
        return sum(is_copy(step) for step in self.steps)


def is_copy(step: Step) -> bool:
    moves = isinstance(step, Map) and not step.reduce and isinstance(step.value, View)
    return moves and len({view.buffer.dtype for view in views(step)}) == 1


Tree = TypeVar("Tree")
_BRANCHES = (Apply, Checked, Pick, Map, Product, Lookup, Attention, Top, Put)


def walk(tree: Any) -> Iterator[Any]:
    """A step or expression, and all that it holds."""
    if isinstance(tree, tuple):
        for item in tree:
            yield from walk(item)
    elif isinstance(tree, Expr | Step):
        yield tree
        if isinstance(tree, _BRANCHES):
            yield from walk(tuple(vars(tree).values()))


def views(tree: Any) -> list[View]:
    """A step's `out` comes first."""
    return [part for part in walk(tree) if isinstance(part, View)]


def substitute(tree: Tree, change: Callable[[Any], Any], kind: type = View) -> Tree:
    """Replaces each leaf of the given kind."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple):
        return tuple(substitute(item, change, kind) for item in tree)  # type: ignore[return-value]
    if isinstance(tree, _BRANCHES):
        return replace(tree, **{f.name: substitute(getattr(tree, f.name), change, kind) for f in fields(tree)})
    return tree
