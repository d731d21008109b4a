"""A product of values that a graph dequantizes is done on the integers, with the graph's own scales."""

from typing import Any, NamedTuple

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.graph import arguments, family, is_tensor, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, rewrite

aten = torch.ops.aten


class _Dequantized(NamedTuple):
    """(integers - zero) * scale. The last two are numbers, or tensors that broadcast."""

    integers: fx.Node
    zero: Any
    scale: Any


@rewrite(Fidelity.REASSOCIATES, aten.linear.default)
def multiply_before_dequantizing(site: Site, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node | None:
    """sum((a - y) * (b - z)) == sum(a * b) - y * sum(b) - z * sum(a - y)."""
    depth = sizes(weight)[-1]
    if not value(x).is_cpu or value(x).dtype is not torch.float32 or not isinstance(depth, int) or depth > ops.DEEPEST:
        return None
    if not (right := _dequantized(site, weight)) or not (left := _dequantized(site, x)):
        return None
    terms = (left.zero, left.scale, right.zero, right.scale)
    if value(right.integers).dtype is not torch.int8 or any(is_tensor(t) and sizes(t)[-1:] not in _ONE for t in terms):
        return None

    def floats(node: fx.Node) -> fx.Node:
        return site.call(aten._to_copy.default, node, dtype=torch.float32)

    def by_column(term: Any) -> Any:
        return floats(site.call(aten.reshape.default, term, [-1])) if is_tensor(term) else term

    def less(total: fx.Node, sums: fx.Node, zero: Any) -> fx.Node:
        return site.call(aten.sub.Tensor, total, site.call(aten.mul.Tensor, sums, zero))

    y = floats(site.call(ops.integer_linear, left.integers, right.integers))
    if left.zero:
        y = less(y, site.call(aten.sum.dim_IntList, floats(right.integers), [-1]), left.zero)
    if right.zero:
        steps = site.call(aten.sub.Tensor, floats(left.integers), left.zero)
        y = less(y, site.call(aten.sum.dim_IntList, steps, [-1], True), by_column(right.zero))
    y = site.call(aten.mul.Tensor, site.call(aten.mul.Tensor, y, by_column(right.scale)), left.scale)
    return site.call(aten.add.Tensor, y, bias) if bias else y


_ONE = ((), (1,))  # The last axis of a term that is the same all along a row.


def _dequantized(site: Site, x: fx.Node) -> _Dequantized | None:
    if family(x) in (aten.reshape, aten.permute):
        return _moved(site, x)
    if family(x) is aten._to_copy and value(x.all_input_nodes[0]).dtype is torch.float64:
        x = x.all_input_nodes[0]  # Scales by channel are often float64.
    if x.target is not aten.mul.Tensor:
        return None
    steps, scale = arguments(x).values()
    zero: Any = 0
    if is_tensor(steps) and steps.target is aten.sub.Tensor and arguments(steps)["alpha"] == 1:
        steps, zero, _ = arguments(steps).values()
    if family(steps) is not aten._to_copy or value(steps).dtype is not torch.float32 or sizes(steps) != sizes(x):
        return None
    integers = steps.all_input_nodes[0]
    is_bytes = value(integers).dtype in (torch.int8, torch.uint8) and value(integers).is_cpu
    return _Dequantized(integers, zero, scale) if is_bytes else None


def _moved(site: Site, x: fx.Node) -> _Dequantized | None:
    source, how = arguments(x).values()
    if not (found := _dequantized(site, source)):
        return None
    target: Any = x.target
    varying = [term for term in found[1:] if is_tensor(term) and sizes(term)]
    if varying and family(x) is aten.reshape:
        return None

    def move(term: Any) -> Any:
        if term not in varying:
            return term
        ranked = site.call(aten.reshape.default, term, [*[1] * (len(how) - len(sizes(term))), *value(term).shape])
        return site.call(target, ranked, how)

    return _Dequantized(site.call(target, found.integers, how), move(found.zero), move(found.scale))
