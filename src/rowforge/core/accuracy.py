"""The one check that decides whether a result is right, for `compile`, the commands and the tests alike."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rowforge.core.errors import BadInput
from rowforge.core.widen import WideRun
from rowforge.torch_compat import tensors_of, tree_flatten, tree_leaves, tree_map_only

MULTIPLE = 4  # Of eager's own error.
FLOOR = 32 * torch.finfo(torch.float32).eps  # On top of it, since eager's can be zero by luck.
_ENOUGH_VALUES = 16  # With fewer, eager's error is too much a matter of luck.
_VARIATIONS = 8
_JUMP = 0.01  # More than rounding explains.
_ALIKE = 1e-4
_ADRIFT = 0.125  # Eager is then no guide to what error to expect.
# How near a near-tie is, and the share of an output that such ties may excuse: in float32, and in 16 bits.
_TIES = FLOOR, 0.01
_HALF_TIES = 4 * torch.finfo(torch.bfloat16).eps, 0.25
# At a lossy precision: the error allowed, and the share of an output that may jump if an integer output changes.
BOUNDS = {"bf16": (0.0625, 0.25), "int8": (0.25, 0.25), "fp8": (0.25, 0.25)}

Inputs = tuple[Any, ...]


@dataclass(frozen=True)
class Verdict:
    """Errors are the worst difference from the float64 run, as a fraction of that output's largest value."""

    passed: bool
    error: float
    eager_error: float
    reason: str = ""
    wrong: bool = False  # A check can also fail by showing nothing either way.


class Reference:
    """What `model` gives on `batches`, as it is and in float64. Too few batches are made up with variations."""

    def __init__(self, model: Callable[..., Any], batches: Iterable[Inputs], precision: str = "exact") -> None:
        self._bound, self._jumps = BOUNDS.get(precision, (0.0, 0.0))
        self.model, self.wide = model, WideRun(model)
        self.batches = list(batches)
        if not self.batches or not all(isinstance(batch, tuple | list) for batch in self.batches):
            raise BadInput("The check takes one or more batches, each a tuple of the model's arguments.")
        self.eager = [run_apart(model, batch) for batch in self.batches]
        # Integers such as lengths may have to stay positive, or as they are.
        varied = [_vary, _vary_above_zero, _vary_floats]
        for step in range(1, _VARIATIONS):
            if len(self.batches) > 1 and sum(map(Tensor.numel, _numbers(self.eager))) >= _ENOUGH_VALUES:
                break
            while varied:
                batch = tree_map_only(Tensor, partial(varied[0], step), self.batches[0])
                try:
                    self.eager.append(run_apart(model, batch))
                    self.batches.append(batch)
                    break
                except Exception:  # The model may reject made-up data in any way that it likes.
                    varied.pop(0)

    @cached_property
    def exact(self) -> list[Tensor]:
        return _columns([run_apart(self.wide, batch) for batch in self.batches])

    def judge(self, candidate: Callable[..., Any]) -> Verdict:
        exacts = self.exact  # First, since that run takes the most memory.
        results = [run_apart(candidate, batch) for batch in self.batches]
        if difference := self._unlike(results):
            return Verdict(False, math.inf, 0.0, difference, wrong=True)
        outputs = _columns(results)
        del results
        pairs = zip(outputs, exacts, strict=True)
        jumps = self._jumps and any(not (x.is_floating_point() or torch.equal(x, exact)) for x, exact in pairs)
        verdicts = [self._compare(index, output, self._jumps * jumps) for index, output in enumerate(outputs)]
        error = max((verdict.error for verdict in verdicts), default=0.0)
        eager_error = max((verdict.eager_error for verdict in verdicts), default=0.0)
        failed = sorted((verdict for verdict in verdicts if not verdict.passed), key=lambda verdict: not verdict.wrong)
        reason = failed[0].reason if failed else self._blind_spot()
        return Verdict(not reason, error, eager_error, reason, any(verdict.wrong for verdict in failed))

    def screen(self, candidate: Callable[..., Any]) -> Verdict:
        """Judges the first batch. What is within `FLOOR` of eager can't be wrong, which saves the float64 run."""
        results = [run_apart(candidate, self.batches[0])]
        if self._unlike(results) or (error := _distance(results, self.eager[:1])) > FLOOR:
            del results
            return self.judge(candidate)
        reason = self._blind_spot()
        return Verdict(not reason, error, 0.0, reason)

    def gives_the_same(self, batch: Inputs) -> bool:
        """Whether the model gives on `batch` just what it gave on the first."""
        try:
            return _distance([run_apart(self.model, batch)], self.eager[:1]) == 0
        except Exception:
            return False

    def _blind_spot(self) -> str:
        """Why agreement on these batches would show nothing, if so."""
        if not all(output.isfinite().all() for output in _columns(self.eager)):
            return "PyTorch's own result isn't finite"
        first, *others = sorted(map(_numbers, self.eager), key=lambda outputs: -sum(map(Tensor.numel, outputs)))
        if not any(_changed(a, b) for other in others for a, b in zip(first, other, strict=True)):
            return "no output changes with the inputs"
        return ""

    def _unlike(self, results: list[Any]) -> str:
        for result, expected in zip(results, self.eager, strict=False):
            (leaves, structure), (expected_leaves, expected_structure) = tree_flatten(result), tree_flatten(expected)
            if structure != expected_structure:
                return "the outputs are nested differently from PyTorch's"
            for index, (ours, eager) in enumerate(zip(leaves, expected_leaves, strict=True)):
                if _kind(ours) != _kind(eager):
                    return f"output {index} is {_kind(ours)} where PyTorch's is {_kind(eager)}"
        return ""

    def _compare(self, index: int, ours: Tensor, jumps: float) -> Verdict:
        exact, eager = self.exact[index], _columns(self.eager, index)[0]
        # Where eager itself overflows or picks the other side of a tie, doing the same is right.
        same = (ours == eager) | (ours.isnan() & eager.isnan())
        excused = same & ~eager.isfinite() if ours.is_floating_point() else same
        errors = _errors(ours, exact).masked_fill(excused, 0)
        own = _errors(eager, exact).nan_to_num(posinf=0) * ours.is_floating_point()
        eager_error = _worst(own.masked_fill(self._ties(index, _JUMP), 0) if _worst(own) > _ADRIFT else own)
        if eager_error > _ADRIFT:
            return self._compare_adrift(index, _worst(errors), _worst(_errors(ours, eager)), eager_error)
        allowed = max(MULTIPLE * eager_error + FLOOR, self._bound)
        if jumps and (errors > allowed).sum() <= jumps * errors.numel():
            errors = errors.masked_fill((errors > allowed) & errors.isfinite(), 0)
        if 0 < (errors > allowed).sum() <= max(1, self._tie_limits[1] * errors.numel()):
            errors = errors.masked_fill(self._ties(index, min(allowed, _JUMP)), 0)
        error = _worst(errors)
        reason = f"output {index} is off by {error:.2g} of its largest value, and PyTorch's own by {eager_error:.2g}"
        if not ours.is_floating_point() and error:
            reason = f"{int(errors.sum()):,} of the {errors.numel():,} integers in output {index} differ from PyTorch's"
        return Verdict(error <= allowed, error, eager_error, reason, error > allowed)

    def _compare_adrift(self, index: int, error: float, from_eager: float, eager_error: float) -> Verdict:
        """A multiple of so large an error would let anything pass."""
        if from_eager <= _ALIKE:
            return Verdict(True, from_eager, eager_error)
        reason = f"PyTorch's own output {index} is off by {eager_error:.2g} of its largest value from its float64 run"
        if error > _ALIKE:
            return Verdict(False, error, eager_error, reason)
        return Verdict(False, from_eager, eager_error, f"{reason}, and the result is unlike PyTorch's", wrong=True)

    @property
    def _tie_limits(self) -> tuple[float, float]:
        return _HALF_TIES if self.wide.half_precision else _TIES

    def _ties(self, index: int, jump: float) -> Tensor:
        """A value that jumps when a rounding error is added before an argmin or the like was at a near-tie."""
        up, down = (_errors(nudged[index], self.exact[index]) for nudged in self._nudged)
        ties = (up > jump) | (down > jump)
        widths = {x.shape[-1] if x.ndim > 1 else 1 for x in (_numbers(result)[index] for result in self.eager)}
        if len(widths) > 1 or not self.exact[index].is_floating_point():
            return ties
        # A tie that picks another vector changes nearly all of it, and any value that stays does so by chance.
        lines = ties.view(-1, widths.pop())
        return (lines | (lines.float().mean(1, keepdim=True) > 0.75)).flatten()

    @cached_property
    def _nudged(self) -> list[list[Tensor]]:
        runs = (WideRun(self.model, sign * self._tie_limits[0]) for sign in (1, -1))
        return [_columns([run_apart(run, batch) for batch in self.batches]) for run in runs]


def _distance(results: list[Any], others: list[Any]) -> float:
    return max((_worst(_errors(a, b)) for a, b in zip(_columns(results), _columns(others), strict=True)), default=0.0)


def run_apart(function: Callable[..., Any], batch: Inputs) -> Any:
    """On copies, since a model may write to its inputs, and a candidate may reuse the memory of its outputs."""
    gpus = {x.device for x in tensors_of(batch) if x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu.index] for gpu in gpus)):
            generator.manual_seed(0)
        return tree_map_only(Tensor, Tensor.clone, function(*tree_map_only(Tensor, Tensor.clone, batch)))


def _vary_floats(step: int, x: Tensor) -> Tensor:
    return x * (1 - step / _VARIATIONS) if x.is_floating_point() else x


def _vary(step: int, x: Tensor) -> Tensor:
    """Moves values toward zero, which keeps ids in range. What may be offsets has to stay as it is."""
    if x.is_floating_point() or x.dtype is torch.bool or x.ndim == 0 or x.numel() == 0:
        return _vary_floats(step, x)
    offsets = bool((x[..., 0] == 0).all() and (x.diff() >= 0).all())
    return x if offsets else x // (step + 1)


def _vary_above_zero(step: int, x: Tensor) -> Tensor:
    varied = _vary(step, x)
    return varied.where(varied != 0, x)


def _numbers(result: Any) -> list[Tensor]:
    return [torch.as_tensor(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor | int | float)]


def _columns(results: list[Any], only: int | None = None) -> list[Tensor]:
    """Each output's values over all batches."""
    outputs = list(zip(*map(_numbers, results), strict=True))
    return [torch.cat([x.flatten() for x in output]) for output in (outputs if only is None else [outputs[only]])]


def _kind(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)} on {leaf.device}"
    return type(leaf).__name__ if isinstance(leaf, int | float) else repr(leaf)


def _changed(a: Tensor, b: Tensor) -> bool:
    count = min(a.numel(), b.numel())
    return not torch.equal(a.flatten()[:count], b.flatten()[:count])


def _errors(values: Tensor, exact: Tensor) -> Tensor:
    if values.shape != exact.shape:
        return torch.full(values.shape, math.inf, device=values.device)
    if not values.is_floating_point():
        return (values != exact).double()
    scale = _worst(exact.abs().nan_to_num(0, 0, 0)) or 1.0
    errors = ((values.double() - exact) / scale).abs().nan_to_num(math.inf, math.inf)
    return errors.masked_fill((values == exact) | (values.isnan() & exact.isnan()), 0)


def _worst(errors: Tensor) -> float:
    return float(errors.max()) if errors.numel() else 0.0
