"""A compiled model's weights, all that is folded from them, and the two ways to change them while it serves."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadArgument, BadInput, OutOfRange
from rowforge.core.graph import derived_from, family, is_tensor, value, weights
from rowforge.rewrites.precision import scales_of
from rowforge.runtime.captured import Captured
from rowforge.runtime.executable import Executable
from rowforge.runtime.memory import snapshot
from rowforge.runtime.tables import narrow_table

aten = torch.ops.aten


@dataclass(frozen=True)
class State:
    """All that depends on the weights. A call reads one reference to it, so it never sees a mix."""

    weights: dict[str, Any]
    constants: dict[Executable, tuple[Any, ...]]


class Weights:
    state: State

    def __init__(self, graphs: Sequence[fx.Graph], staged: Mapping[Executable, fx.Graph], borrowed: set[str]) -> None:
        """`borrowed` tables stay the model's own."""
        self._executables, self._borrowed = list(staged), borrowed
        self._parked = _only_cast_on_a_gpu(graphs)
        self._folded = {name for graph in staged.values() for name in _folded(graph)}
        self._open()
        _all.add(self)

    def _open(self) -> None:
        self.changing = threading.Lock()
        self._calls: list[None] = []  # One for each call in flight. It costs less than a lock does.
        self._writing = False

    def run(self, executable: Executable, tensors: Sequence[Tensor]) -> Sequence[Any]:
        calls = self._calls
        while True:
            calls.append(None)
            try:
                if not self._writing:
                    return executable.run(self.state.constants[executable], *tensors)
            finally:
                calls.pop()
            with self.changing:
                pass

    def take(self, tensors: Mapping[str, Any], take: Callable[[Tensor], Tensor], narrow: dict[str, Tensor]) -> None:
        """Adds or replaces weights. `take` makes one this model's own, which those in `narrow` already are."""

        def keep(name: str, x: Any) -> Any:
            if not isinstance(x, Tensor) or name in narrow:
                return x
            return x.detach() if name in self._borrowed and x.is_contiguous() else take(x)

        # From the end, to meet any copying in the background half way.
        owned = {name: keep(name, x) for name, x in reversed(list(tensors.items()))} | narrow
        owned = self.state.weights | owned if hasattr(self, "state") else owned
        memo: dict[Any, Any] = {}
        placed = owned | {name: owned[name].to(device) for name, device in self._parked.items()}
        constants = {executable: executable.fold(placed, memo) for executable in self._executables}
        self.state = State(owned | {name: owned[name].cpu() for name in self._parked}, constants)

    def update_rows(self, name: str, ids: Any, values: Any) -> None:
        with self.changing, torch.inference_mode():
            table, steps = self.state.weights[name], self.state.weights.get(scales_of(name))
            ids, values = _rows(name, table, ids, values)
            if table.dtype is torch.int8 and steps is not None:
                if not values.isfinite().all():
                    raise BadArgument(f"{name} is in int8, which has no NaN or infinity. Its rows are as they were.")
                if ((counts := (values / steps).round()).abs() > 127).any():  # The steps have to grow.
                    wide = (table * steps).index_copy_(0, ids, values.float())
                    self.take({}, snapshot, narrow_table(name, wide, "int8"))
                    return
                values = counts
            values = values.to(table.dtype)
            if name in self._folded and name not in self._borrowed:
                self.take({}, snapshot, {name: snapshot(table).index_copy_(0, ids, values)})
                return
            with self._alone(table.device):
                table.index_copy_(0, ids, values)
                if name in self._folded:
                    self.take({}, snapshot, {})

    @contextmanager
    def _alone(self, device: torch.device) -> Iterator[None]:
        """Calls in flight end first, and new ones wait."""
        self._writing = True
        try:
            while self._calls:
                time.sleep(5e-5)
            _finish(device)
            yield
            _finish(device)
        finally:
            self._writing = False


def _forget_other_threads() -> None:
    for each in _all:
        each._open()


_all: weakref.WeakSet[Weights] = weakref.WeakSet()
os.register_at_fork(after_in_child=_forget_other_threads)


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _rows(name: str, table: Tensor, ids: Any, values: Any) -> tuple[Tensor, Tensor]:
    """Of several rows for one id, the last counts."""
    try:
        ids, values = (torch.as_tensor(x, device=table.device) for x in (ids, values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadArgument(f"update_rows takes tensors, arrays or lists of numbers: {error}") from None
    if ids.ndim != 1 or (len(ids) and ids.dtype not in (torch.int64, torch.int32)):
        raise BadArgument(f"The ids have to be a list of integers, not {ids.dtype} {list(ids.shape)}.")
    if values.shape != (len(ids), *table.shape[1:]):
        raise BadArgument(
            f"For {name}, the values need shape {[len(ids), *table.shape[1:]]}, not {list(values.shape)}."
        )
    if (outside := (ids < 0) | (ids >= len(table))).any():
        raise OutOfRange(f"{name} has {len(table):,} rows, and none is {int(ids[outside][0])}. They are as they were.")
    distinct, which = ids.long().unique(return_inverse=True)
    last = torch.zeros_like(distinct).scatter_reduce_(0, which, torch.arange(len(ids), device=ids.device), "amax")
    return distinct, values[last]


def table_named(name: Any, graphs: Iterable[fx.Graph], captured: Captured) -> str:
    """By its key in a state_dict, or its module's name. Rewrites may have turned its lookups into anything."""
    nodes = [node for graph in graphs for node in weights(graph)]
    tables = sorted(
        {node.meta["weight"] for node in nodes if is_tensor(node) and value(node).ndim == 2}.intersection(
            captured.state
        )
    )
    keys = [captured.ties.get(key, key) for key in (str(name), f"{name}.weight")]
    if found := [table for table in tables if table in keys]:
        return found[0]
    raise BadInput(f"The model has no table {name!r:.80}. Its matrices are: {', '.join(tables) or 'none':.400}.")


def _folded(staged: fx.Graph) -> Iterator[str]:
    """The weights from which something is computed ahead of the calls. To bind a kernel only notes an address."""
    constants = derived_from(staged, weights(staged))
    for node in weights(staged):
        if any(user in constants and getattr(user.target, "__name__", "") != "bind" for user in node.users):
            yield node.meta["weight"]


def _only_cast_on_a_gpu(graphs: Iterable[fx.Graph]) -> dict[str, torch.device]:
    """Calls read the cast copies of these weights. The originals serve `save` alone, and can wait in host memory."""
    nodes = [node for graph in graphs for node in weights(graph) if is_tensor(node) and value(node).is_cuda]
    read = {node.meta["weight"] for node in nodes if any(family(user) is not aten._to_copy for user in node.users)}
    return {node.meta["weight"]: value(node).device for node in nodes if node.meta["weight"] not in read}
