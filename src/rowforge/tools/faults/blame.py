"""Names the rewrite behind a fault of rowforge's own, by running the graph eagerly after ever more of them."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor, fx

from rowforge import rewrites
from rowforge.capture.variants import capture
from rowforge.core.accuracy import Inputs
from rowforge.rewrites.rule import ECONOMIES, OPTIMIZATIONS, REWRITES, Rewrite
from rowforge.runtime.executable import unstaged
from rowforge.runtime.model import CompiledModel
from rowforge.tools.faults.backends import Backend, Compiled
from rowforge.tools.faults.locate import Fault, Search

_MOST_REWRITES = 1024


@dataclass(frozen=True, kw_only=True)
class Rewriting(Backend):
    """rowforge with only its first `allowed` rewrites, and no code generation."""

    allowed: int
    latest: Path  # Gets the name of each rewrite before it runs, since it may not return.

    def compile_model(self, model: fx.GraphModule, batches: Sequence[Inputs]) -> Compiled:
        inputs = batches[0]
        captured = capture(model, inputs, {}, model(*map(Tensor.clone, inputs)), None, ordered=False)
        with self._rationed():
            return CompiledModel(captured, unstaged)

    @contextmanager
    def _rationed(self) -> Iterator[None]:
        """Both the rewrites of one node and the passes over a whole graph."""
        fired = 0

        def counted(apply: Callable[..., Any], refusal: Any, changed: Callable[[Any], bool]) -> Callable[..., Any]:
            def attempt(*arguments: Any) -> Any:
                nonlocal fired
                if fired >= self.allowed:
                    return refusal
                self.latest.write_text(f"{apply.__module__}.{apply.__name__}")
                result = apply(*arguments)
                fired += changed(result)
                return result

            return attempt

        def rationed(rule: Rewrite) -> Rewrite:
            return replace(rule, apply=counted(rule.apply, None, lambda result: result is not None))

        passes = {
            name: counted(function, [], lambda result: result is None or bool(result))
            for name, function in inspect.getmembers(rewrites, inspect.isfunction)
            if function.__module__.startswith(f"{rewrites.__name__}.") and function.__module__ != Rewrite.__module__
        }
        with ExitStack() as stack:
            stack.enter_context(patch.dict(vars(rewrites), passes))
            for rules in (REWRITES, OPTIMIZATIONS, ECONOMIES):
                stack.enter_context(patch.dict(rules, {op: list(map(rationed, found)) for op, found in rules.items()}))
            yield


def blame(search: Search, fault: Fault) -> tuple[str | None, str]:
    """The rewrite at fault, if any, and a sentence about it."""
    latest, backend = search.trials.folder / "rewrite", search.trials.backend

    def fails(allowed: int) -> bool:
        rationed = Rewriting(backend.name, backend.options, allowed=allowed, latest=latest)
        return search.repeats(fault.case, fault.failure, rationed) is not None

    if not fails(_MOST_REWRITES):
        return None, "No rewrite is at fault: the rewritten graph is right in eager, so look at the device's back end."
    passing, failing = -1, 0
    while failing < _MOST_REWRITES and not fails(failing):
        passing, failing = failing, 2 * failing or 1
    if not failing:
        return None, "No rewrite is at fault: it fails without any, so look at capture."
    name = latest.read_text()
    while failing - passing > 1:
        if fails(middle := (passing + failing) // 2):
            failing, name = middle, latest.read_text()
        else:
            passing = middle
    return name, f"The rewrite at fault is {name}."
