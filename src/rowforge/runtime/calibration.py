"""Chooses each layer's precision and scales, by running the model on the user's data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from rowforge.core import ops
from rowforge.core.accuracy import run_apart
from rowforge.core.errors import BadInput
from rowforge.core.graph import arguments, copy, family, inputs, prune, value
from rowforge.core.widen import rows_used
from rowforge.rewrites.precision import DTYPES, Choice, narrowed, products, scales_of
from rowforge.rewrites.rule import replace
from rowforge.runtime.cpus import gains_from_seven_bits
from rowforge.runtime.executable import Executable, unstaged
from rowforge.runtime.tables import narrow_table
from rowforge.torch_compat import tensors_of

aten = torch.ops.aten

# The error allowed, against the spread of an output over the rows, both as root mean squares. Noise of this size on a
# score costs about 0.05% of its AUC.
BUDGET = 0.05
_MOST_ROWS = 16_384
_TRIAL_ROWS = 1024
_PRIOR_WEIGHT = 4  # In values. An input that was seldom seen is taken to be like the others.
_FAINTEST = 1 / 16  # Of the usual input. Raising one further would let it swamp a row where it is large after all.
_HIGHER = dict(pairwise(DTYPES))

Call = tuple[fx.Graph, Sequence[Tensor]]  # A variant, and inputs that fit it.


class Calibration:
    def __init__(self, calls: Iterable[Call], tensors: Mapping[str, Any]) -> None:
        self._weights = tensors
        self._surveys: dict[str, _Survey] = {}
        self._narrow: dict[tuple[str, str], dict[str, Tensor]] = {}
        self._effects: dict[frozenset[tuple[str, str]], float] = {}
        self._trials: list[Call] = []
        results, rows, surveying = [], 0, cache(lambda graph: _runner(self._surveyed(graph), tensors))
        for number, (graph, given) in enumerate(calls):
            _refuse_non_finite(number, graph, given)
            try:
                outputs = surveying(graph)(given)
            except (IndexError, RuntimeError) as error:
                raise BadInput(f"The model fails on calibration batch {number}: {error}") from error
            if not all(x.isfinite().all() for x in outputs):
                raise BadInput(f"The model's own result on calibration batch {number} isn't finite.")
            if rows < _TRIAL_ROWS:
                self._trials.append((graph, given))
                results.append(outputs)
            if (rows := rows + max((len(x) for x in outputs if x.ndim), default=1)) >= _MOST_ROWS:
                break
        if not rows:
            raise BadInput("The calibration data is empty. Pass some batches of real inputs, a thousand rows or so.")
        self._exact = [_lines(output) for output in zip(*results, strict=True)]
        if not any(map(_varies, self._exact)):
            raise BadInput("The model gives one result on all the calibration data. Pass rows that differ.")

    def choose(self, tables: Iterable[str]) -> tuple[dict[str, str], list[str]]:
        """All in int8, but for the layers that do the most harm, while the harm is too much. Also returns notes."""
        choice = dict.fromkeys(sorted(tables), "int8")
        choice |= dict.fromkeys(self._surveys, "int7" if gains_from_seven_bits() else "int8")
        notes = {}
        while choice and self.effect(choice) > BUDGET:
            worst = max(choice.items(), key=lambda layer: self.effect(dict([layer])))
            name, precision = worst
            if precision != "int7":
                harm = f"in {precision} it alone moves the results by {self.effect(dict([worst])):.1%} of their spread"
                notes[name] = f"{name} is kept in {_HIGHER.get(precision, 'its own precision')}: {harm}."
            del choice[name]
            choice |= {name: _HIGHER[precision]} if precision in _HIGHER else {}
        total = f"On the calibration data, narrowing moves the results by {self.effect(choice):.1%} of their spread."
        return choice, [*notes.values(), total]

    def tensors(self, choice: Choice) -> dict[str, Tensor]:
        """The weights that `choice` adds or replaces."""
        for layer in choice.items() - self._narrow.keys():
            name, precision = layer
            if name in self._weights:
                self._narrow[layer] = narrow_table(name, self._weights[name], precision)
            elif precision != "bf16" and name not in self._surveys:
                raise BadInput(f"No calibration batch reaches {name}. Use batches of the sizes that compile was given.")
            else:
                self._narrow[layer] = {scales_of(name): self._surveys[name].scales()} if precision != "bf16" else {}
        return {name: x for layer in choice.items() for name, x in self._narrow[layer].items()}

    def effect(self, choice: Choice) -> float:
        """On the output that suffers most. For an integer output it is the share of values that change."""
        key = frozenset(choice.items())
        if key not in self._effects:
            tensors = {**self._weights, **self.tensors(choice)}
            narrow = cache(lambda graph: _runner(narrowed(graph, choice), tensors))
            try:
                results = [narrow(graph)(given) for graph, given in self._trials]
                outputs = map(_lines, zip(*results, strict=True))
                self._effects[key] = max(map(_harm, outputs, self._exact))
            except (IndexError, RuntimeError):  # A layer whose result is used as an id, or sets a size.
                self._effects[key] = math.inf
        return self._effects[key]

    def _surveyed(self, graph: fx.Graph) -> fx.Graph:
        graph = copy(graph)
        for node, name in products(graph).items():
            with graph.inserting_before(node):
                x, weight, _ = arguments(node).values()
                node.update_arg(0, graph.call_function(_observer(self._surveys, name), (x, weight)))
        return graph


class _Survey:
    """How large a product's inputs are. Means over the non-zeros are little moved by a rare large value."""

    def __init__(self, weight: Tensor) -> None:
        relative = weight.float() / weight.abs().amax(1, keepdim=True)
        self.weighs = relative.nan_to_num(0).square().mean(0).sqrt()
        self.total, self.count = torch.zeros_like(self.weighs), torch.zeros_like(self.weighs)

    def add(self, x: Tensor) -> None:
        sizes = x.float().abs().nan_to_num(0, 0).reshape(-1, x.shape[-1])
        self.total += sizes.sum(0)
        self.count += sizes.count_nonzero(0)

    def scales(self) -> Tensor:
        """They even out the inputs, half way, and the weights take the other half (SmoothQuant, arXiv 2211.10438)."""
        usual = (self.total / self.count).nanmedian()
        size = ((self.total + _PRIOR_WEIGHT * usual) / (self.count + _PRIOR_WEIGHT) / usual).clamp(min=_FAINTEST)
        weighs = (self.weighs / self.weighs.mean()).clamp(min=1e-6)
        return (weighs / size).sqrt().nan_to_num(1, 1).clamp(min=1e-12)


def _observer(surveys: dict[str, _Survey], name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def observe(x: Tensor, weight: Tensor) -> Tensor:
        if name not in surveys:
            surveys[name] = _Survey(weight)
        surveys[name].add(x)
        return x

    return observe


def _refuse_non_finite(number: int, graph: fx.Graph, given: Sequence[Tensor]) -> None:
    for node, x in zip(inputs(graph), given, strict=True):
        if not x.isfinite().all():
            raise BadInput(f"{node.meta['argument']} has a NaN or an infinity in calibration batch {number}.")


def _runner(graph: fx.Graph, tensors: Mapping[str, Any]) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """Runs it in PyTorch. The weights are folded once, since the data may come in a thousand batches of one row."""
    graph = (staged := unstaged(graph)).graph
    for lookup, narrow in ((ops.bag, _bag_of_narrow_rows), (aten.embedding.default, _narrow_rows)):
        for node in graph.find_nodes(op="call_function", target=lookup):
            if family(cast := node.all_input_nodes[0]) is aten._to_copy and value(cast).dtype is torch.float32:
                with graph.inserting_before(node):
                    replace(node, graph.call_function(narrow, (cast.args[0], *node.args[1:])))
    prune(graph)
    executable = Executable(staged)
    run = partial(executable.run, executable.fold(tensors, {}))
    return lambda given: tensors_of(run_apart(run, tuple(given)))


def _narrow_rows(table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    """Here and below, widening a whole table would take far longer than the rest of a trial."""
    return functional.embedding(ids, table).float()


def _bag_of_narrow_rows(table: Tensor, ids: Tensor, offsets: Any, weights: Any, *options: Any) -> Tensor:
    mode, padding, closed = options
    rows, ids, padding = rows_used(table, ids, padding, once=True)
    return ops.bag(rows.float(), ids, offsets, weights, mode, padding, closed)


def _varies(lines: Tensor) -> bool:
    """By more than rounding, which ATen's products do differently in the last rows of a batch."""
    lines = lines.double()
    return bool(((lines - lines[:1]).abs() > 1e-6 * (lines.abs() + lines.abs().median())).any())


def _lines(batches: Sequence[Tensor]) -> Tensor:
    """One output over all batches, a line for each row where the rows are alike."""
    alike = len({x.shape[1:] for x in batches}) == 1 and batches[0].ndim > 0
    return torch.cat([x if alike else x.flatten() for x in batches])


def _harm(found: Tensor, exact: Tensor) -> float:
    if not exact.is_floating_point():
        return float((found != exact).sum() / max(exact.numel(), 1))
    exact, found = exact.float(), found.float()
    spread = (exact - exact.mean(0)).norm() or exact.norm() or 1
    return float(((found - exact).norm() / spread).nan_to_num(math.inf, math.inf))
