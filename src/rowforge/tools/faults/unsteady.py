"""The values that two right compilers may disagree on: random numbers, and what jumps at a near-tie."""

import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, fx

from rowforge.core.graph import is_pointwise, is_random, is_tensor, value
from rowforge.readers import nodes
from rowforge.readers.nodes import maker
from rowforge.tools.static import substitute

_CONTESTS = ("argmax", "argmin", "max", "min")  # Of equal values, these promise the first.
_ORDERS = ("sort", "argsort", "topk", "kthvalue", "median")
_STEPS = ("round", "floor", "ceil", "trunc", "sign")
_CASTS = ("_to_copy", "to", "convert_element_type")
_DRAWS, _DEVIATIONS, _SLACK, _ENOUGH = 16, 8, 0.02, 64


def is_drawn(node: fx.Node) -> bool:
    made = maker(node)
    return is_tensor(node) and is_random(made) and nodes.arguments(made).get("train") is not False


def is_unwritten(node: fx.Node) -> bool:
    return "empty" in nodes.name(node).split("_")


def is_choice(node: fx.Node) -> bool:
    """Indices that are picked by comparing real numbers."""
    made = maker(node)
    picks = nodes.name(made) in (*_CONTESTS, *_ORDERS) and is_tensor(node) and not value(node).is_floating_point()
    return picks and bool(real_operands(node))


def is_jump(node: fx.Node) -> bool:
    if node.op != "call_function" or not is_tensor(node) or is_drawn(node) or not real_operands(node):
        return False
    pointwise = nodes.name(node) in _CASTS or is_pointwise(node)
    return is_choice(node) or nodes.name(node) in _STEPS or (pointwise and not value(node).is_floating_point())


def real_operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in maker(node).all_input_nodes if is_tensor(x) and value(x).is_floating_point()]


def in_range(node: fx.Node, ours: Tensor, own: Tensor) -> Tensor:
    """A wrong index must not make eager fail."""
    if is_choice(node):
        operand, dim = value(real_operands(node)[0]), nodes.arguments(maker(node)).get("dim")
        return ours.clamp(0, (operand.numel() if dim is None or not operand.ndim else operand.shape[dim]) - 1)
    counts = is_jump(node) and own.numel() and not own.is_floating_point() and own.dtype is not torch.bool
    return ours.clamp(own.min(), own.max()) if counts else ours


def within_reach(node: fx.Node, ours: Tensor, exact: Mapping[str, Tensor], doubt: Callable[[str], Tensor]) -> Tensor:
    """Where a jump gives `ours` for some operands that are within `doubt` of the exact ones."""
    right, operands = exact[node.name], [x.name for x in real_operands(node)]
    if is_choice(node):
        dim = nodes.arguments(maker(node)).get("dim")

        def at(values: Tensor, index: Tensor) -> Tensor:
            if dim is None or not values.ndim:
                return values.flatten()[index]
            return values.gather(dim, index if index.ndim == values.ndim else index.unsqueeze(dim)).view_as(index)

        x, slack, picked = exact[operands[0]], doubt(operands[0]), in_range(node, ours, right)
        gap = (at(x, picked) - at(x, right)).abs().masked_fill(at(x, picked) == at(x, right), 0)
        reach = at(slack, picked) + at(slack, right)
        near = gap < reach if nodes.name(maker(node)) in _CONTESTS else gap <= reach
        return (ours == right) | (near & (picked == ours))
    ends = [right]
    for signs in itertools.product((-1, 1), repeat=len(operands)):
        moved = {name: exact[name] + sign * doubt(name) for name, sign in zip(operands, signs, strict=True)}
        ends.append(_apply(node, {**exact, **moved}, ours.device).to(right.dtype))
    low, high = torch.stack(ends).aminmax(dim=0)
    return ((low <= ours) & (ours <= high)) | (ours.isnan() & right.isnan())


def unlikely(node: fx.Node, ours: Tensor, eager: Mapping[str, Tensor]) -> str:
    """Why PyTorch wouldn't have drawn `ours`, if so. It is set against the spread of several draws."""
    if ours.numel() < _ENOUGH:
        return ""

    def moments(x: Tensor) -> Tensor:
        return torch.stack([x.double().mean(), x.double().square().mean().sqrt()])

    drawn, found = torch.stack([moments(_apply(node, eager, ours.device)) for _ in range(_DRAWS)]), moments(ours)
    usual = drawn.mean(0)
    if not usual.isfinite().all() or ((found - usual).abs() <= _DEVIATIONS * drawn.std(0) + _SLACK * usual[1]).all():
        return ""
    return "has a mean of {:.3g} and an RMS of {:.3g}, where PyTorch draws {:.3g} and {:.3g}".format(*found, *usual)


def _apply(node: fx.Node, values: Mapping[str, Tensor], device: torch.device) -> Tensor:
    def operand(x: fx.Node) -> Tensor:
        return values[x.name].clone() if is_tensor(x) else _apply(x, values, device)

    args, kwargs = substitute((node.args, node.kwargs), operand, device)
    return node.target(*args, **kwargs)  # type: ignore[operator]
