"""One trace of a model: its graph, its weights, and the sizes for which it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from rowforge.core.graph import Size, is_tensor, outputs, size, sizes, value
from rowforge.core.rowwise import guess_batch
from rowforge.runtime.sizes import Sizes
from rowforge.torch_compat import TreeSpec, assumptions, python_source, storage_id


@dataclass(frozen=True)
class Attempt:
    """The shape of each tensor of the example, and its axes that may vary. Tracing never looks at values."""

    shapes: Sequence[Sequence[int]]
    axes: Sequence[Sequence[int]] = ()
    dynamic_shapes: Any = None  # The user's, in place of `axes`.
    strict: bool = False
    as_many_to_a_row: bool = False  # Flat ids have to be as in the example, although the model would take any number.

    def backends(self) -> Any:
        """Tracing an LSTM picks oneDNN's kernel even for an empty batch, on which it kills the process."""
        empty = any(0 in shape for shape in self.shapes)
        return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None) if empty else nullcontext()


class Traced(ABC):
    def __init__(self, attempt: Attempt, graph: fx.Graph, inputs: list[fx.Node], returns: TreeSpec) -> None:
        self.attempt, self.graph, self.inputs, self.returns = attempt, graph, inputs, returns
        if attempt.dynamic_shapes is None:
            self._tie_related_axes()
        self.hints: dict[Any, int] = {}
        self.origins: dict[Any, tuple[int, int]] = {}  # The input and axis that give each symbol its value.
        for index, x in enumerate(inputs):
            for axis, extent in enumerate(sizes(x)):
                if len(free := getattr(extent, "free_symbols", ())) == 1 and (symbol := min(free)) not in self.hints:
                    self.hints[symbol], self.origins[symbol] = solve(extent, attempt.shapes[index][axis]), (index, axis)

    @abstractmethod
    def normalized(self, labels: Sequence[str], prefix: str) -> tuple[fx.Graph, dict[str, Any]]:
        """Constants have the same names in every trace, but not the same values, so they get a prefix."""

    @abstractmethod
    def agrees_with(self, other: Any, values: Mapping[Any, int]) -> bool:
        """Whether this graph, with its symbols at `values`, is the other one, which is of the same class."""

    @property
    def batch(self) -> Size | None:
        return guess_batch([sizes(x) for x in self.inputs], [sizes(x) for x in outputs(self.graph) if is_tensor(x)])

    @property
    def has_free_multiple(self) -> bool:
        """Whether one size has to be some multiple of another, as with flat ids that are viewed as `[batch, -1]`."""
        conditions = assumptions(value(self.inputs[0]).fake_mode, set(self.hints)) if len(self.hints) > 1 else []
        return any(len(c.free_symbols) == 2 and "Mod" in str(c) for c in conditions)

    def shapes_at(self, values: Mapping[Any, int]) -> list[tuple[int, ...]]:
        known = {**self.hints, **values}
        return [tuple(int(sympy.sympify(extent).subs(known)) for extent in sizes(x)) for x in self.inputs]

    def sizes(self) -> Sizes:
        return Sizes(
            tuple(tuple(map(python_source, sizes(x))) for x in self.inputs),
            tuple(map(python_source, assumptions(value(self.inputs[0]).fake_mode, set(self.hints)))),
            {str(symbol): hint for symbol, hint in self.hints.items()},
        )

    def _tie_related_axes(self) -> None:
        """`gather` asks only that one batch be no longer than the other. If they are equal here, they are one."""
        extents = {size(extent): extent for x in self.inputs for extent in value(x).shape}
        given = {
            e: n
            for x, shape in zip(self.inputs, self.attempt.shapes, strict=True)
            for e, n in zip(sizes(x), shape, strict=True)
        }
        symbols = {extent for extent in extents if isinstance(extent, sympy.Symbol)}
        for condition in assumptions(value(self.inputs[0]).fake_mode, symbols):
            if isinstance(condition, sympy.Le | sympy.Ge) and set(condition.args) <= symbols:
                first, second = condition.args
                if given[first] == given[second]:
                    bool(extents[first] == extents[second])  # Asking records it.


class Spelling:
    """Writes sizes so that two traces can be compared: some symbols have values, and the rest are numbered in order."""

    def __init__(self, values: Mapping[Any, int]) -> None:
        self._given, self._symbols = len(values), dict(values)
        self._spelled: dict[Any, str] = {}

    def __call__(self, extent: Any) -> str:
        extent = size(extent) if isinstance(extent, torch.SymInt) else extent
        if not isinstance(extent, sympy.Basic):
            return str(extent)
        if extent not in self._spelled:
            for symbol in sorted(extent.free_symbols - self._symbols.keys(), key=str):
                self._symbols[symbol] = sympy.Symbol(f"n{len(self._symbols) - self._given}")
            self._spelled[extent] = str(extent.xreplace(self._symbols))
        return self._spelled[extent]


def in_state(model: nn.Module) -> Callable[[Any], bool]:
    """Whether `refresh` answers for a weight. It refuses if a state_dict has it under no name, as with a view."""
    storages = {storage_id(x) for x in model.state_dict(keep_vars=True).values() if isinstance(x, Tensor)}
    return lambda x: isinstance(x, nn.Parameter) or (isinstance(x, Tensor) and storage_id(x) in storages)


def solve(extent: Any, given: int) -> int:
    """The value of the one symbol in a linear `extent`."""
    (symbol,) = extent.free_symbols
    base, next_up = (int(extent.subs(symbol, n)) for n in (0, 1))
    return (given - base) // (next_up - base or 1)
