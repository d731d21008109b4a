"""Finds the batch axes of an example, and captures as many graphs as it takes to cover every batch size."""

import ast
import inspect
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from typing import Any

from torch import Tensor, fx, nn

from rowforge.capture.batch_norm import normalizing_any_rows
from rowforge.capture.einsum import ordering_by_example
from rowforge.capture.export import Exported
from rowforge.capture.normalize import refuse_changing_weights
from rowforge.capture.padding import zeroing_padding
from rowforge.capture.recorded import Recorded
from rowforge.capture.recorder import Unrecordable
from rowforge.capture.traced import Attempt, Traced, in_state, solve
from rowforge.core.errors import BadInput, CaptureError
from rowforge.core.graph import building, is_static, is_tensor, sizes, weights
from rowforge.core.rowwise import guess_batch
from rowforge.runtime.captured import Captured, Variant
from rowforge.runtime.sizes import Sizes, parse
from rowforge.runtime.structure import Structure, skeleton
from rowforge.torch_compat import FakeTensor, quiet_tracing, tensors_of

_TRACERS = Recorded, Exported  # The first is several times faster, and the second takes more.
_MOST_VARIANTS = 8
_LADDER = {round(2 * 1.05**step) for step in range(270)}  # Batch sizes, to a million.
_LONGEST_LOOP = 10  # Times the main graph. Past this, more counts of chunks would take too long to compile.
_GROWN = 5  # Tracing fixes any size of 1, so a batch of one is captured at this size.


@building()
def capture(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    dynamic_shapes: Any,
    *,
    ordered: bool = False,
) -> Captured:
    """`result` is what the model returns on the example. The weights are still the model's own."""
    return _Capture(model, args, kwargs, ordered).run(result, dynamic_shapes)


@contextmanager
def capturing() -> Iterator[None]:
    try:
        with quiet_tracing():
            yield
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        cause = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            cause = "the Python code there depends on the values in a tensor."
        raise CaptureError(
            f"torch.export can't capture the model as one graph{_place(error)}: {cause}\n"
            'torch.compile(model, backend="rowforge") compiles the pieces on either side of that.'
        ) from error


@contextmanager
def _leaving_no_fakes(model: nn.Module) -> Iterator[None]:
    """In a helper object on which the model notes a result. Tracers restore only its modules, dicts and lists."""
    helpers = (x for module in model.modules() for x in vars(module).values() if not isinstance(x, Tensor | type))
    saved = [(held, dict(held)) for x in helpers if (held := getattr(x, "__dict__", None)) is not None]
    try:
        yield
    finally:
        for held, old in saved:
            for name, new in list(held.items()):
                if new is not old.get(name) and any(isinstance(x, FakeTensor) for x in tensors_of(new)):
                    held[name] = old.get(name)


class _Capture:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], ordered: bool) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        named = dict(zip(_parameter_names(model, len(args)), args, strict=True))
        self.structure = Structure(skeleton(named), skeleton(kwargs), ordered=ordered)
        self.shapes = _shapes((args, kwargs))
        if not self.shapes:
            raise BadInput("The example has no tensor. Pass the model's arguments as a tuple: (dense, ids).")
        self.variants: list[Variant] = []
        self.weights: dict[str, Any] = {}
        self.notes: list[str] = []
        # Wrappers and hooks can make a weight's key differ from its path among the modules.
        self.state = {key: x for key, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
        self.keys = {id(weight): key for key, weight in reversed(self.state.items())}
        self.is_state = in_state(model)
        self.excluded: set[tuple[int, int, int]] = set()  # (input, axis, extent) for which a graph has to be its own.

    def run(self, result: Any, dynamic_shapes: Any) -> Captured:
        main = self._main(guess_batch(self.shapes, _shapes(result)), dynamic_shapes)
        if isinstance(main, Recorded) and main.has_free_multiple:
            self._cover_usual(main)
        self._add(main)
        if main.hints:
            self._cover_small(main)
        if dynamic_shapes is None and len(getattr(main.batch, "free_symbols", ())) == 1:
            self._cover_branches(main)
        elif dynamic_shapes is None:
            self.notes.append("The model's code fixes its batch size, so every call has to use the example's.")
        if not self._covers(self.shapes):
            self._add(self._trace(Attempt(self.shapes)))
        state = tuple(name for name, weight in self.weights.items() if self.is_state(weight))
        ties = {key: first for key, x in self.state.items() if (first := self.keys[id(x)]) != key}
        return Captured(self.structure, tuple(self.variants), self.weights, state, tuple(self.notes), ties=ties)

    def _trace(self, attempt: Attempt, tracers: Sequence[Any] = _TRACERS) -> Traced:
        try:
            with (
                capturing(),
                zeroing_padding(self.model),
                ordering_by_example(),
                normalizing_any_rows(self.model),
                _leaving_no_fakes(self.model),
            ):
                return tracers[0](self.model, self.args, self.kwargs, attempt)
        except CaptureError:
            if len(tracers) == 1:
                raise
        return self._trace(attempt, tracers[1:])

    def _main(self, batch: int | None, dynamic_shapes: Any) -> Traced:
        """The first attempt that leaves the batch free, or else the example as it is."""
        if dynamic_shapes is not None:
            return self._trace(Attempt(self.shapes, dynamic_shapes=dynamic_shapes), [Exported])
        fixed = None
        for tracer, attempt in product(_TRACERS, self._attempts(batch) if batch is not None else ()):
            if attempt.strict and (fixed is None or tracer is Recorded):
                continue
            try:
                traced = self._trace(attempt, [tracer])
            except CaptureError:
                continue
            if not isinstance(traced.batch, int | None):
                return self._with_leading_axes(traced)
            fixed = fixed or traced
        return fixed if fixed and fixed.attempt.shapes == self.shapes else self._trace(Attempt(self.shapes))

    def _with_leading_axes(self, traced: Traced) -> Traced:
        """An axis that turned out to be fixed only happened to be as long as the batch, so the first may be free."""
        pairs = zip(traced.inputs, traced.attempt.axes, strict=True)
        axes = [[0] if chosen and is_static(sizes(x)) else chosen for x, chosen in pairs]
        if axes != traced.attempt.axes:
            with suppress(CaptureError):
                again = self._trace(replace(traced.attempt, axes=axes), [type(traced)])
                return traced if isinstance(again.batch, int | None) else again
        return traced

    def _attempts(self, batch: int) -> Iterator[Attempt]:
        matching = [[axis for axis, extent in enumerate(shape) if extent == batch] for shape in self.shapes]
        # An input without the batch in it may be jagged ids, offsets with their total, or a request's features.
        first = [axes[:1] or [0][: len(shape)] for axes, shape in zip(matching, self.shapes, strict=True)]
        last = [axes[-1:] or one for axes, one in zip(matching, first, strict=True)]
        size = batch if batch > 1 else _GROWN
        for choice in [first] if first == last else [first, last]:
            yield Attempt(self._grown(batch, size, choice), choice)
        # A flat input may have so many lengths or offsets for each row.
        for extra in (0, 1) if batch == 1 and any(len(shape) == 1 and shape[0] > 2 for shape in self.shapes) else ():
            pairs = zip(self.shapes, self._grown(batch, size, first), strict=True)
            shapes = [((s[0] - extra) * size + extra,) if len(s) == 1 and s[0] > 2 else grown for s, grown in pairs]
            yield Attempt(shapes, first)
        # Tracing can fix a size because it happens to equal a width.
        yield Attempt(self._grown(batch, 2 * size + 1, first), first)
        # `len(x)` fixes a size unless Dynamo traces it. A graph module has no such Python in it.
        if not any(isinstance(module, fx.GraphModule) for module in self.model.modules()):
            yield Attempt(self._grown(batch, size, first), first, strict=True)

    def _grown(self, batch: int, size: int, choice: list[list[int]]) -> list[tuple[int, ...]]:
        def grow(extent: int, rank: int) -> int:
            if extent == batch or (extent == batch + 1 and rank == 1):
                return extent - batch + size
            return _GROWN if extent < 2 and rank == 1 else extent

        return [
            tuple(grow(extent, len(shape)) if axis in axes else extent for axis, extent in enumerate(shape))
            for shape, axes in zip(self.shapes, choice, strict=True)
        ]

    def _cover_usual(self, main: Traced) -> None:
        """Only rows of a known size can be native, so as many flat ids to a row as the example has get graphs too."""
        with suppress(CaptureError):
            usual = self._trace(replace(main.attempt, as_many_to_a_row=True), [Recorded])
            if 0 < len(usual.hints) < len(main.hints):
                self._add(usual)
                self._cover_small(usual)
        self.excluded.clear()

    def _cover_small(self, main: Traced) -> None:
        """Tracing assumes that no size is 0 or 1, so a branch on that leaves no trace. Most models have none."""
        batch = getattr(main.batch, "free_symbols", ())
        found: list[Traced] = []
        for extent in (1, 0):
            symbols = sorted(main.hints, key=lambda symbol: symbol not in batch)
            found += self._bisect(main, [(s, solve(main.batch, extent) if s in batch else extent) for s in symbols])
        self.variants[-1] = replace(self.variants[-1], sizes=self._narrowed(main))
        for traced in found:
            if len(self.variants) < _MOST_VARIANTS and not self._covers(traced.attempt.shapes):
                self._add(traced)

    def _bisect(self, main: Traced, values: list[tuple[Any, int]]) -> list[Traced]:
        """Excludes from the main graph those of `values` at which it is wrong, and returns graphs for them."""
        traced, shapes = self._probe(main, dict(values), dict(values)), main.shapes_at(dict(values))
        if (
            type(traced) is type(main)
            and not _empties_a_chosen_kernel(self.variants[-1].graph, dict(values))
            and main.agrees_with(traced, dict(values))
        ):
            return []
        # The batch comes first, and is the likeliest cause.
        batch_first = len(values) > 1 and values[0][0] in getattr(main.batch, "free_symbols", ())
        before, half = len(self.excluded), 1 if batch_first else len(values) // 2
        found = [*self._bisect(main, values[:half]), *self._bisect(main, values[half:])] if half else []
        if len(self.excluded) == before:
            self.excluded |= {(at, axis, shapes[at][axis]) for at, axis in (main.origins[s] for s, _ in values)}
        return [*found, traced] if traced else found

    def _cover_branches(self, main: Traced) -> None:
        """Tracing keeps one side of each branch on the batch size, and records the condition."""
        batch: Any = main.batch
        (symbol,) = batch.free_symbols
        tried = {n for n in (0, 1) if (*main.origins[symbol], n) in self.excluded}
        first = main.sizes()
        ladder = _LADDER if first.conditions else set()  # The edges of `ceil(rows / 128) == 2` aren't written in it.
        while len(self.variants) < _MOST_VARIANTS:
            edges = {edge for variant in self.variants for edge in _edges(variant.sizes)}
            for rows in [*sorted(edges - tried), *sorted(ladder - edges - tried)]:
                tried.add(rows)
                if not self._covers(first.at({str(symbol): (found := solve(batch, rows))})):
                    if traced := self._probe(main, {symbol: found}):
                        self._add(traced)
                    if traced and len(traced.graph.nodes) > _LONGEST_LOOP * len(main.graph.nodes):
                        ladder = set()
                    if not traced and rows not in edges:  # It may refuse any number of them, and each takes a trace.
                        ladder = set()
                    break
            else:
                break
        if len(self.variants) == _MOST_VARIANTS:
            self.notes.append(
                f"The model's code depends on its sizes in {_MOST_VARIANTS} ways or more, and calls that fit none of "
                'the graphs captured are refused. torch.compile(model, backend="rowforge") compiles as sizes come.'
            )

    def _probe(self, main: Traced, values: dict[Any, int], fixed: Iterable[Any] = ()) -> Traced | None:
        """None if the model rejects those sizes, as calls with them will then be rejected."""
        axes = [
            [axis for axis, extent in enumerate(sizes(x)) if getattr(extent, "free_symbols", set()).difference(fixed)]
            for x in main.inputs
        ]
        attempt = Attempt(main.shapes_at(values), axes, strict=main.attempt.strict)
        for tracer in _TRACERS[_TRACERS.index(type(main)) :]:
            try:
                return self._trace(attempt, [tracer])
            except CaptureError as error:
                if not isinstance(error.__cause__, Unrecordable):
                    break
        return None

    def _narrowed(self, traced: Traced) -> Sizes:
        found = traced.sizes()
        extents = [(found.shapes[index][axis], extent) for index, axis, extent in sorted(self.excluded)]
        conditions = [f"{formula} != {extent}" for formula, extent in extents if not formula.isdecimal()]
        return replace(found, conditions=(*conditions, *found.conditions))

    def _covers(self, shapes: Sequence[Sequence[int]]) -> bool:
        tensors: Any = [SimpleNamespace(shape=shape) for shape in shapes]
        return any(variant.sizes.misfit(tensors) is None for variant in self.variants)

    def _add(self, traced: Traced) -> None:
        graph, found = traced.normalized(self.structure.labels, f"constant{len(self.variants)}.")
        refuse_changing_weights(graph)
        for node in weights(graph):
            if not node.users:
                graph.erase_node(node)
                continue
            weight = found[node.meta["weight"]]
            node.meta["weight"] = self.keys.get(id(weight), node.meta["weight"])
            self.weights[node.meta["weight"]] = weight
        self.variants.append(Variant(self._narrowed(traced), graph, traced.returns))


def _empties_a_chosen_kernel(graph: fx.Graph, values: dict[Any, int]) -> bool:
    """Such a kernel is picked, below what export records, only for tensors that aren't empty."""
    kernels = [node for node in graph.nodes if re.search("mkldnn|cudnn|miopen|_scaled_dot_product", str(node.target))]
    extents = {extent for node in kernels for x in node.all_input_nodes if is_tensor(x) for extent in sizes(x)}
    return any(not isinstance(extent, int) and extent.subs(values) == 0 for extent in extents)


def _edges(sizes: Sizes) -> set[int]:
    """The batch sizes at which a condition may flip."""
    parts = (part for condition in sizes.conditions for part in ast.walk(parse(condition)))
    numbers = {1, 2, *(int(part.value) for part in parts if isinstance(part, ast.Constant))}  # type: ignore[arg-type]
    return {rows for number in numbers for rows in (number - 1, number, number + 1) if 0 <= rows < 2**20}


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [tuple(x.shape) for x in tensors_of(tree)]


def _parameter_names(model: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else f"argument {index}" for index in range(count)]


def _place(error: BaseException) -> str:
    """The innermost line of the traceback that isn't torch's or ours."""
    frames = traceback.walk_tb(error.__traceback__)
    theirs = [at for at in frames if at[0].f_globals.get("__name__", "").split(".")[0] not in ("torch", "rowforge")]
    return f", at {theirs[-1][0].f_code.co_filename}:{theirs[-1][1]}" if theirs else ""
