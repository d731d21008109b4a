"""Finds the batch axes of an example, and captures as many graphs as it takes to cover every batch size."""

import ast
import inspect
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from rowforge.capture.export import Attempt, Exported, solve
from rowforge.core.errors import BadInput, CaptureError, RowforgeError
from rowforge.core.graph import weights
from rowforge.core.rowwise import guess_batch
from rowforge.runtime.captured import Captured, Variant
from rowforge.runtime.sizes import Sizes, parse
from rowforge.runtime.structure import Structure, skeleton
from rowforge.torch_compat import python_source, tree_leaves

_MOST_VARIANTS = 8
_GROWN = 5  # Export fixes any size of 1, so a batch of one is captured at this size.


def capture(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, dynamic_shapes: Any
) -> Captured:
    """`result` is what the model returns on the example. The weights are still the model's own."""
    return _Capture(model, args, kwargs).run(result, dynamic_shapes)


class _Capture:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        named = dict(zip(_parameter_names(model, len(args)), args, strict=True))
        self.structure = Structure(skeleton(named), skeleton(kwargs))
        self.shapes = _shapes((args, kwargs))
        if not self.shapes:
            raise BadInput("The example has no tensor. Pass the model's arguments as a tuple: (dense, ids).")
        self.variants: list[Variant] = []
        self.weights: dict[str, Any] = {}
        self.notes: list[str] = []

    def run(self, result: Any, dynamic_shapes: Any) -> Captured:
        main = self._main(guess_batch(self.shapes, _shapes(result)), dynamic_shapes)
        self._add(main)
        if len(getattr(main.batch, "free_symbols", ())) == 1:
            self._cover(main, everywhere=dynamic_shapes is None)
        elif dynamic_shapes is None:
            self.notes.append("The model's code fixes its batch size, so every call has to use the example's.")
        if not self._covers(self.shapes):
            self._add(self._export(Attempt(self.shapes)))
        state = self.model.state_dict().keys()
        kept = tuple(name for name in self.weights if name in state)
        return Captured(self.structure, tuple(self.variants), self.weights, kept, tuple(self.notes))

    def _export(self, attempt: Attempt) -> Exported:
        try:
            return Exported(self.model, self.args, self.kwargs, attempt)
        except Exception as error:  # Tracing runs the user's code, which may raise anything.
            cause = str(error).strip().partition("\n")[0]
            raise CaptureError(
                f"torch.export can't capture the model as one graph{_place(error)}: {cause}\n"
                'torch.compile(model, backend="rowforge") compiles the pieces on either side of that.'
            ) from error

    def _main(self, batch: int | None, dynamic_shapes: Any) -> Exported:
        """The first attempt that leaves the batch free, or else the example as it is."""
        if dynamic_shapes is not None:
            return self._export(Attempt(self.shapes, dynamic_shapes=dynamic_shapes))
        fixed = None
        for attempt in self._attempts(batch) if batch is not None else ():
            if attempt.strict and fixed is None:
                break
            try:
                exported = self._export(attempt)
            except CaptureError:
                continue
            if not isinstance(exported.batch, int | None):
                return exported
            fixed = fixed or exported
        return fixed if fixed and fixed.attempt.shapes == self.shapes else self._export(Attempt(self.shapes))

    def _attempts(self, batch: int) -> Iterator[Attempt]:
        matching = [[axis for axis, extent in enumerate(shape) if extent == batch] for shape in self.shapes]
        # An input without the batch in it may be jagged ids, offsets with their total, or a request's features.
        first = [axes[:1] or [0][: len(shape)] for axes, shape in zip(matching, self.shapes, strict=True)]
        every = [axes or one for axes, one in zip(matching, first, strict=True)]
        for choice in [first] if first == every else [first, every]:
            yield Attempt(self._grown(batch, choice), choice)
        # `len(x)` fixes a size unless Dynamo traces it. A graph module has no such Python in it.
        if not any(isinstance(module, fx.GraphModule) for module in self.model.modules()):
            yield Attempt(self._grown(batch, first), first, strict=True)

    def _grown(self, batch: int, choice: list[list[int]]) -> list[tuple[int, ...]]:
        def grow(extent: int, rank: int) -> int:
            if batch < 2 and (extent == batch or (extent == batch + 1 and rank == 1)):
                return extent - batch + _GROWN
            return _GROWN if extent < 2 and rank == 1 else extent

        return [
            tuple(grow(extent, len(shape)) if axis in axes else extent for axis, extent in enumerate(shape))
            for shape, axes in zip(self.shapes, choice, strict=True)
        ]

    def _cover(self, main: Exported, *, everywhere: bool) -> None:
        """Export assumes a batch of at least 2, and keeps one side of each branch on its size."""
        batch: Any = main.batch
        (symbol,) = batch.free_symbols
        general = self.variants[0]
        not_one = (f"{python_source(batch)} != 1", *general.sizes.conditions)
        self.variants[0] = replace(general, sizes=replace(general.sizes, conditions=not_one))
        axes = [[axis for axis, extent in enumerate(shape) if not extent.isdecimal()] for shape in general.sizes.shapes]
        tried: set[int] = set()
        while len(self.variants) < _MOST_VARIANTS:
            edges = {edge for variant in self.variants for edge in _edges(variant.sizes)} if everywhere else {1}
            if not (untried := sorted(edges - tried, key=lambda rows: (rows != 1, rows))):
                break
            tried.add(rows := untried[0])
            shapes = general.sizes.at({str(symbol): solve(batch, rows)})
            if self._covers(shapes):
                continue
            try:
                exported = self._export(Attempt(shapes, axes, strict=main.attempt.strict))
                if rows == 1 and main.agrees_with(exported, {symbol: solve(batch, rows)}):
                    self.variants.append(replace(general, sizes=exported.sizes()))
                else:
                    self._add(exported)
            except RowforgeError:
                self.notes.append(f"The model can't be captured for a batch of {rows}, so such a call is refused.")

    def _covers(self, shapes: Sequence[Sequence[int]]) -> bool:
        tensors = [torch.empty(tuple(shape), device="meta") for shape in shapes]
        return any(variant.sizes.misfit(tensors) is None for variant in self.variants)

    def _add(self, exported: Exported) -> None:
        graph, found = exported.normalized(self.structure.labels, f"constant{len(self.variants)}.")
        for node in weights(graph):
            if node.users:
                self.weights[node.meta["weight"]] = found[node.meta["weight"]]
            else:
                graph.erase_node(node)
        self.variants.append(Variant(exported.sizes(), graph, exported.program.call_spec.out_spec))


def _edges(sizes: Sizes) -> set[int]:
    """The batch sizes at which a condition may flip."""
    parts = (part for condition in sizes.conditions for part in ast.walk(parse(condition)))
    numbers = {1, 2, *(int(part.value) for part in parts if isinstance(part, ast.Constant))}  # type: ignore[arg-type]
    return {rows for number in numbers for rows in (number - 1, number, number + 1) if 0 <= rows < 2**20}


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _parameter_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"argument {index}" for index in range(count)]


def _place(error: BaseException) -> str:
    """The innermost line of the traceback that isn't torch's or ours."""
    frames = traceback.walk_tb(error.__traceback__)
    theirs = [at for at in frames if at[0].f_globals.get("__name__", "").split(".")[0] not in ("torch", "rowforge")]
    return f", at {theirs[-1][0].f_code.co_filename}:{theirs[-1][1]}" if theirs else ""
