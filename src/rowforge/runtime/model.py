"""The callable that `compile` and `load` return."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from rowforge.core.accuracy import Inputs, Reference, Verdict
from rowforge.core.errors import BadArgument, BadInput, CheckFailed
from rowforge.core.graph import is_tensor, value, weights
from rowforge.rewrites import optimize, simplify
from rowforge.rewrites.precision import narrowed, tables
from rowforge.rewrites.requests import savings, share_requests
from rowforge.runtime import saved
from rowforge.runtime.calibration import Call
from rowforge.runtime.captured import Captured
from rowforge.runtime.executable import Executable, Staged
from rowforge.runtime.familiar import Familiar
from rowforge.runtime.memory import snapshot
from rowforge.runtime.plan import Plan
from rowforge.runtime.precision import Narrowing, check_calibration, choose, renew
from rowforge.runtime.requests import Requests
from rowforge.runtime.sizes import complaint
from rowforge.runtime.structure import Structure
from rowforge.runtime.weights import State, Weights, table_named
from rowforge.torch_compat import tree_map_only, tree_unflatten


class CompiledModel:
    def __init__(
        self,
        captured: Captured,
        stage: Callable[[fx.Graph], Staged],
        take: Callable[[Tensor], Tensor] = snapshot,
        *,
        copy_tables: bool = True,
        features: Any = None,
        calibration: Iterable[Inputs] = (),
    ) -> None:
        """`take` makes a captured weight this model's own."""
        self.features, self.precision = features, captured.precision
        self._captured = replace(captured, weights={})
        self._flatten = captured.structure.flatten
        self._requests = captured.shared and Requests(captured.shared, captured.structure.labels)
        sizes = [self._requests.sizes(x.sizes) if self._requests else x.sizes for x in captured.variants]
        graphs, self._sharing_notes = _rewritten(captured)
        self._plain = [(fitting.misfit, graph) for fitting, graph in zip(sizes, graphs, strict=True)]
        borrowed = set() if copy_tables else tables(graphs)
        narrow = _narrowing(captured, graphs, borrowed, self._calls(calibration))
        self._captured = replace(self._captured, layers=narrow.layers, notes=(*captured.notes, *narrow.notes))
        graphs = [narrowed(graph, narrow.layers) for graph in graphs]
        staged = {Executable(result): result.graph for result in map(stage, graphs)}
        self._executables = list(staged)
        self._routes = [
            (fitting.misfit, executable, None if variant.returns.is_leaf() else variant.returns)
            for variant, fitting, executable in zip(captured.variants, sizes, self._executables, strict=True)
        ]
        self._familiar = None if self._requests else Familiar.where_it_pays(captured.structure)
        self._weights = Weights(graphs, staged, borrowed)
        self._weights.take(captured.weights, take, narrow.weights)

    @property
    def structure(self) -> Structure:
        """How its arguments nest."""
        return self._captured.structure

    @property
    def _state(self) -> State:
        return self._weights.state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._familiar and (route := self._familiar.route(tensors := self._familiar.flatten(args, kwargs))):
            return self._follow(tensors, *route)
        tensors = self._flatten(args, kwargs)
        return self._run(self._requests.arrange(tensors) if self._requests else tensors)

    def grouped(self, request_of_each_row: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Scores several requests at once. Shared inputs have a row for each, and the rows may come in any order."""
        if not self._requests:
            raise BadArgument("grouped() needs a model that was compiled with shared=.")
        return self._run(self._requests.grouped(request_of_each_row, self._flatten(args, kwargs)))

    def _run(self, tensors: list[Tensor]) -> Any:
        for misfit, executable, returns in self._routes:
            if misfit(tensors) is None:
                if self._familiar:
                    self._familiar.note(tensors, (executable, returns))
                return self._follow(tensors, executable, returns)
        raise self._complaint(tensors)

    def _follow(self, tensors: list[Tensor], executable: Executable, returns: Any) -> Any:
        results = self._weights.run(executable, tensors)
        return results[0] if returns is None else tree_unflatten(results, returns)

    def _complaint(self, tensors: list[Tensor]) -> BadArgument:
        free = [len(variant.sizes.hints) for variant in self._captured.variants]
        # Any before the freest variant only speed up a part of what that takes.
        misfits = [misfit(tensors) for misfit, _ in self._plain[free.index(max(free)) :]]
        # A variant for a special size is the one that the caller meant only if the first axis is right for it.
        nearest = max(filter(None, misfits), key=lambda misfit: misfit[0][1] or (0, 0))
        problem = complaint(nearest, (self._requests or self._captured.structure).labels, tensors)
        return BadArgument(" ".join([problem, *(note for note in self._captured.notes if "size" in note)]))

    def explain(self) -> Plan:
        """How the model runs: print it. Its `fallback_ops` are what ATen still runs, each with the reason."""
        pairs = zip(self._executables, self._captured.variants, strict=True)
        plans = [executable.plan for executable, variant in pairs if not variant.empty]
        notes = [*self._captured.notes, *self._sharing_notes]
        return Plan.of(plans or [self._executables[0].plan], notes)

    def check(self, model: Callable[..., Any], batches: Iterable[tuple[Any, ...]]) -> Verdict:
        """Compares with eager PyTorch on `batches`, each a tuple of arguments, and raises CheckFailed unless it agrees.

        The values of any keyword arguments come last in each tuple, in the example's order. Shared inputs may have one
        row, or be on every row.
        """
        verdict = self.reference(model, batches).judge(by_position(self, list(self.structure.kwargs)))
        if not verdict.passed:
            raise CheckFailed(f"The check {'failed' if verdict.wrong else 'shows nothing'}: {verdict.reason}.")
        return verdict

    def reference(self, model: Callable[..., Any], batches: Iterable[Inputs]) -> Reference:
        """What `check` compares with."""
        names = list(self.structure.kwargs)
        batches = (self._repeated(batch) if isinstance(batch, tuple | list) else batch for batch in batches)
        return Reference(by_position(model, names), batches, self.precision)

    def refresh(self, state_dict: Mapping[str, Tensor], calibration: Iterable[Inputs] | None = None) -> None:
        """Swaps in new weights without compiling. A call in flight sees the old ones or the new, never a mix."""
        check_calibration(self.precision, calibration)
        if not isinstance(state_dict, Mapping):
            raise BadInput(f"refresh takes a state_dict, not a {type(state_dict).__name__}: pass model.state_dict().")
        with self._weights.changing:
            current = self._state.weights
            dtypes = {x.meta["weight"]: value(x).dtype for _, g in self._plain for x in weights(g) if is_tensor(x)}
            for name in self._captured.state:
                new, old = state_dict.get(name), current[name]
                if not isinstance(new, Tensor):
                    raise BadInput(f"The state_dict has no tensor {name}. The weights are as they were.")
                if (new.shape, new.dtype) != (old.shape, dtype := dtypes.get(name, old.dtype)):
                    raise BadInput(
                        f"{name} is {new.dtype} {list(new.shape)} in the state_dict, but the model was compiled for "
                        f"{dtype} {list(old.shape)}. The weights are as they were."
                    )
            fresh = {name: state_dict[name].to(current[name].device) for name in self._captured.state}
            layers = self._captured.layers or {}
            narrow = renew(self.precision, layers, current | fresh, self._calls(calibration or ()))
            self._weights.take(fresh, snapshot, narrow)

    def update_rows(self, table: str, ids: Any, values: Any) -> None:
        """Replaces rows of an embedding table, named as its module is. A call sees all of the new rows or none."""
        graphs = [graph for _, graph in self._plain]
        self._weights.update_rows(table_named(table, graphs, self._captured), ids, values)

    def save(self, path: str | os.PathLike[str], features: Any = None) -> None:
        """Writes a `.rowforge` file, whole or not at all. `features` is any JSON value, which `load` gives back."""
        with self._weights.changing:
            captured = replace(self._captured, weights=self._state.weights)
            saved.write(Path(path), captured, self.features if features is None else features)

    def note(self, text: str) -> None:
        self._captured = replace(self._captured, notes=(*self._captured.notes, text))

    def _tensors(self, batch: Inputs) -> list[Tensor]:
        keywords = list(self.structure.kwargs)
        return by_position(lambda *args, **kwargs: self._flatten(args, kwargs), keywords)(*batch)

    def _repeated(self, batch: Inputs) -> Any:
        if not self._requests:
            return batch
        given = self._tensors(batch)
        repeated = dict(zip(map(id, given), self._requests.repeated(given), strict=True))
        return tree_map_only(Tensor, lambda x: repeated[id(x)], batch)

    def _calls(self, calibration: Iterable[Inputs]) -> Iterator[Call]:
        for number, batch in enumerate(calibration):
            if not isinstance(batch, tuple | list):
                raise BadInput(f"Each calibration batch is a tuple of arguments, not a {type(batch).__name__}.")
            try:
                tensors = self._requests.arrange(self._tensors(batch)) if self._requests else self._tensors(batch)
                if not (fitting := [graph for misfit, graph in self._plain if misfit(tensors) is None]):
                    raise self._complaint(tensors)
            except BadArgument as error:
                raise BadInput(f"In calibration batch {number}: {error}") from error
            yield fitting[0], tensors


def _rewritten(captured: Captured) -> tuple[list[fx.Graph], list[str]]:
    """Each variant after all the rewrites but the lossy ones, and a note on what sharing saves."""
    graphs, notes = [simplify(variant.graph) for variant in captured.variants], []
    if captured.shared:
        fixed = {name: x for name, x in captured.weights.items() if name not in captured.state}
        graphs = [simplify(share_requests(optimize(graph, merge=False), captured.shared, fixed)) for graph in graphs]
        notes.append(savings(graphs[0]))
    return list(map(optimize, graphs)), notes


def _narrowing(captured: Captured, graphs: list[fx.Graph], borrowed: set[str], calls: Iterable[Call]) -> Narrowing:
    """A file brings its choice along. bf16 takes every product, whatever this device has merged and named."""
    if captured.layers is not None:
        found = choose("bf16", graphs, captured.weights, set(), calls).layers if captured.precision == "bf16" else {}
        return Narrowing({**captured.layers, **found}, {})
    own = tables(graphs).intersection(captured.state) - borrowed
    return choose(captured.precision, graphs, captured.weights, own, calls)


def by_position(function: Callable[..., Any], keywords: list[str]) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        split = len(values) - len(keywords)
        return function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))

    return call
