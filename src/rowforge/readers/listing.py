"""What every dialect is read into: named arguments, a list of calls, and what the text says about each value."""

from dataclasses import dataclass, field
from typing import Any

import torch

from rowforge.core.errors import BadInput

MAX_STEPS = 250_000
MAX_OPERANDS = 100_000

Size = int | str  # A string is an expression in symbolic sizes.


class BadLine(BadInput):
    """A fault at one line of a dump. `read` adds the file's name."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Incomplete(BadLine):
    """The graph is well formed, but too much of it was never printed."""


@dataclass(frozen=True)
class Ref:
    name: str


@dataclass(frozen=True)
class Attribute:
    """Something that the printed module held: a constant, a nested graph or a layer."""

    name: str


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype | None
    shape: tuple[Size, ...] | None
    strides: tuple[Size, ...] | None = None
    device: torch.device | None = None


@dataclass(frozen=True)
class NumberType:
    value: Size


Annotation = TensorType | NumberType | None


@dataclass
class Argument:
    name: str
    line: int
    annotation: Annotation = None
    values: Any = None  # Nested lists, where the text prints them.


@dataclass(frozen=True)
class Step:
    """`name = op(*args, **kwargs)`. `op` is a dotted path as printed, `Tensor.method`, `alias` or `call`."""

    line: int
    name: str
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    annotation: Annotation = None


@dataclass
class Listing:
    line: int
    form: str
    arguments: list[Argument] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    result: Any = None
    last_line: int = 0
    cut_off: bool = False  # The signature is incomplete, so an undefined name is an argument.
    constants: dict[str, Argument] = field(default_factory=dict)
    bodies: dict[str, "Listing"] = field(default_factory=dict)
    layers: dict[str, Step] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    signature: dict[str, str | None] = field(default_factory=dict)  # Names in the state dict; None for an input.
    ranges: dict[str, tuple[int, float]] = field(default_factory=dict)
    autocast: bool = False
    notes: list[str] = field(default_factory=list)


def check_extent(value: Any, line: int) -> None:
    """Tuples that hold each other can stand for far more values than the text has characters."""
    pending, count = [value], 0
    while pending:
        if isinstance(item := pending.pop(), list | tuple | dict | slice):
            members: Any = item.values() if isinstance(item, dict) else item
            members = (item.start, item.stop, item.step) if isinstance(item, slice) else members
            count += len(members)
            if count > MAX_OPERANDS:
                raise BadLine(line, f"an operator may take at most {MAX_OPERANDS:,} values.")
            pending += members


def few(names: list[str], shown: int = 4) -> str:
    """A list of names short enough for a note."""
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(name if len(name) <= 60 else f"...{name[-57:]}" for name in names[:shown]) + rest
