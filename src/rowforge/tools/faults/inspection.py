"""Says which of a back end's values are wrong, where the accuracy check only says that the result is.

The graph is run in float64, again with a rounding error added to every result, and as it is. The last two show how much
error to expect of each value. All three go on from the back end's own random numbers and its side of each near-tie.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.accuracy import FLOOR, MULTIPLE
from rowforge.core.graph import is_tensor, mutates, outputs, value, view_chain
from rowforge.core.widen import WideRun
from rowforge.readers import annotations
from rowforge.readers.nodes import maker
from rowforge.tools.faults import unsteady
from rowforge.tools.faults.case import Case, Values
from rowforge.tools.faults.trials import Failure

_SWAMPED = 0.5  # Where rounding would excuse an error of this share, it excuses anything.


@dataclass
class Inspection:
    wrong: list[Failure] = field(default_factory=list)  # In the order of the graph.
    excused: dict[str, str] = field(default_factory=dict)  # By node: "random numbers" or "near-ties".
    swamped: set[str] = field(default_factory=set)  # Values that differ, but that rounding alone would ruin.
    error: float = 0.0  # The worst that is left, as a share of a value's largest element.
    noise: float = 0.0  # The worst that rounding explains.
    notes: dict[str, str] = field(default_factory=dict)


def inspect(case: Case, watched: Sequence[str], results: list[list[Any]], bound: float = 0) -> Inspection:
    """`results` has for each call the case's outputs and then the `watched` values. `bound` is a lossy precision's."""
    found, returned = Inspection(), [node.name for node in outputs(case.graph)]
    for batch, values in enumerate(results):
        if len(values) != len(returned) + len(watched):
            message = f"comes among {len(values)} outputs, where the graph has {len(returned) + len(watched)}"
            found.wrong = [Failure("wrong", message, batch, returned[-1], math.inf)]
        else:
            named = list(zip([*returned, *watched], values, strict=True))
            _Call(case, batch, dict(named[len(returned) :]), named[: len(returned)], bound).judge(found)
        if found.wrong:
            break
    return found


class _Call:
    """Values are kept under their nodes' names. An output that may differ from its node's value is under `#0` or so."""

    def __init__(self, case: Case, batch: int, watched: Values, ends: list[tuple[str, Any]], bound: float) -> None:
        self.case, self.batch, self.bound = case, batch, bound
        self.ours, self.ends = dict(watched), {}
        for at, (name, x) in enumerate(ends):
            if case.writes or self.ours.setdefault(name, x) is not x:
                self.ends[f"#{at}"] = name, x
        self.jumps = {node.name for node in case.graph.nodes if unsteady.is_jump(node)}
        seen = [case.nodes[name] for name in self.ours]
        self.free = {x.name for x in seen if x.name in self.jumps or unsteady.is_drawn(x) or unsteady.is_unwritten(x)}
        operands = {x.name for name in self.free for x in maker(case.nodes[name]).all_input_nodes if is_tensor(x)}
        self.wanted = {*self.ours, *self.jumps, *operands}
        taken = {x: self.ours[x] for x in self.free if _type(self.ours[x]) == _type(value(case.nodes[x]))}
        self.exact = self._run(taken, wide=True)
        taken = {name: self.exact[name] for name in self.jumps} | taken  # A tie that flips here isn't rounding.
        self.eager, self.rounded = self._run(taken), self._run(taken, wide=True, jitter=True)

    def judge(self, found: Inspection) -> None:
        checks = {name: (name, self.ours[name]) for name in self.case.nodes if name in self.ours} | self.ends
        for key, (name, ours) in checks.items():
            eager, excess = self.eager[key], math.inf
            if _type(ours) != _type(eager):
                message = f"is {_type(ours)} where PyTorch's is {_type(eager)}"
            elif ours.device != eager.device:
                message = f"is on {ours.device} where PyTorch's is on {eager.device}"
            elif key in self.free:
                message = self._free(self.case.nodes[name], ours, found)
            else:
                excess, message = self._excess(key, name, ours, found)
            if message:
                found.wrong.append(Failure("wrong", message, self.batch, name, excess))

    def _free(self, node: fx.Node, ours: Tensor, found: Inspection) -> str:
        if node.name not in self.jumps:
            found.excused[node.name] = "random numbers"
            return unsteady.unlikely(node, ours, self.eager) if unsteady.is_drawn(node) else ""
        reached = (ours == self.eager[node.name]) | unsteady.within_reach(node, ours, self.exact, self._doubt)
        if (ours != self.exact[node.name]).any() or (ours != self.eager[node.name]).any():
            found.excused[node.name] = "near-ties"
            ours_off, eager_off = (int((x != self.exact[node.name]).sum()) for x in (ours, self.eager[node.name]))
            found.notes[node.name] = (
                f"At near-ties, {node.name} differs from the float64 run in {ours_off:,} of {ours.numel():,} places, "
                f"and PyTorch's own in {eager_off:,}."
            )
        missed = int((~reached).sum())
        return f"differs in {missed:,} of {ours.numel():,} places, where there is no near-tie" if missed else ""

    def _excess(self, key: str, name: str, ours: Tensor, found: Inspection) -> tuple[float, str]:
        exact, eager = self.exact[key], self.eager[key]
        differs = (ours != eager) & (ours != exact) & ~(ours.isnan() & (eager.isnan() | exact.isnan()))
        if not differs.any():
            return 0, ""
        if not (ours.is_floating_point() or ours.is_complex()):
            return math.inf, f"differs in {int(differs.sum()):,} of {ours.numel():,} places"
        scale = float(_finite(exact.abs()).max()) or 1.0
        error, noise = float((ours - exact).abs()[differs].max()) / scale, float(self._noise(key).max()) / scale
        if not math.isfinite(error):
            return math.inf, "and PyTorch's differ in which values are finite"
        found.error, found.noise = max(found.error, error), max(found.noise, noise)
        allowed = max(MULTIPLE * noise + FLOOR, self.bound)
        if allowed > _SWAMPED:
            found.swamped.add(name)
        message = f"is off by {error:.2g} of its largest value, where rounding explains {noise:.2g}"
        return error / allowed, message * (error > allowed)

    def _noise(self, key: str) -> Tensor:
        return torch.maximum(*(_finite((run[key] - self.exact[key]).abs()) for run in (self.eager, self.rounded)))

    def _doubt(self, name: str) -> Tensor:
        """For each element. One that no run rounds, such as an input or a ReLU's zero, is in no doubt."""
        noise, size = self._noise(name), _finite(self.exact[name].abs())
        inexact = noise > 0
        usual = noise[inexact].median() if inexact.any() else 0
        return (MULTIPLE * (noise + 2 * usual) + FLOOR * size) * inexact + self.bound * size.max()

    def _run(self, taken: Values, *, wide: bool = False, jitter: bool = False) -> Values:
        found: Values = {}
        steps = {x: torch.finfo(value(x).dtype).eps for x in self.case.graph.nodes if jitter and _rounds(x)}

        def after(node: fx.Node, result: Any) -> Any:
            if node in steps:
                result = _replaced(node, result, _jittered(result, steps[node]))
            if node.name in self.wanted:
                found[node.name] = result.clone()
            if node.name in taken:
                result = _replaced(node, result, unsteady.in_range(node, taken[node.name].to(result.device), result))
            return result

        model = partial(self.case.run, after=after)
        torch.manual_seed(0)
        ends = (WideRun(model) if wide else model)(self.case.batches[self.batch])
        return found | {f"#{at}": x for at, x in enumerate(ends)}


def _type(x: Any) -> str:
    return annotations.describe(x.dtype, x.shape) if isinstance(x, Tensor) else str(x)


def _rounds(node: fx.Node) -> bool:
    computed = node.op == "call_function" and len(view_chain(node)) == 1
    return computed and is_tensor(node) and value(node).is_floating_point()


def _jittered(x: Tensor, step: float) -> Tensor:
    return torch.where(x == x.round(), x, x * (1 + step * (torch.rand_like(x) - 0.5)))


def _replaced(node: fx.Node, result: Tensor, values: Tensor) -> Tensor:
    """In the same layout, and in the same memory if the operator writes in place."""
    return (result if mutates(node) else torch.empty_like(result)).copy_(values)


def _finite(x: Tensor) -> Tensor:
    return x.double().nan_to_num(0, 0, 0)
