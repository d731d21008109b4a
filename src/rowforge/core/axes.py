"""Where each operator carries the axes of its arguments.

A rule lists every tensor argument with, for each of its axes, the axis of the result that it becomes, or None
where the operator looks along it. Slices along an axis that is carried don't interact.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.graph import arguments, family, is_pointwise, is_tensor, sizes, value

aten = torch.ops.aten

Carried = list[tuple[fx.Node, Sequence[int | None]]]
Rule = Callable[..., Carried | None]
_RULES: dict[Any, Rule] = {}


def carried_axes(node: fx.Node) -> Carried | None:
    """None if there is no rule."""
    return _RULES.get(family(node), _broadcast)(node, *arguments(node).values()) if has_rule(node) else None


def has_rule(node: fx.Node) -> bool:
    return family(node) in _RULES or is_pointwise(node)


def reduced_axes(x: fx.Node, dims: int | Sequence[int] | None) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(_rank(x))
    return sorted(dim % _rank(x) for dim in dims) if _rank(x) else []


def indexed_position(indices: Sequence[Any]) -> int:
    """Where advanced indexing puts the axes of its indices: in place if they are adjacent, or else first."""
    used = [axis for axis, index in enumerate(indices) if index is not None]
    return used[0] if used[-1] - used[0] == len(used) - 1 else 0


def _rule(*operators: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _rank(x: fx.Node) -> int:
    return value(x).ndim


def _except(x: fx.Node, along: Iterable[int], *, kept: bool = True) -> list[int | None]:
    along = {axis % max(_rank(x), 1) for axis in along}
    gone = () if kept else along
    return [None if axis in along else axis - sum(other < axis for other in gone) for axis in range(_rank(x))]


def _whole(*tensors: Any) -> Carried:
    return [(x, [None] * _rank(x)) for x in tensors if is_tensor(x)]


@_rule(aten.expand, aten._to_copy, aten._prelu_kernel, aten.masked_fill, aten.floor_divide, aten.hardswish)
@_rule(aten.threshold, aten.mish, aten.celu, ops.checked)
@_rule(aten.full, aten.full_like, aten.zeros_like, aten.ones_like, aten.leaky_relu, aten.hardsigmoid, aten.softplus)
def _broadcast(node: fx.Node, *args: Any) -> Carried:
    return [(x, range(_rank(node) - _rank(x), _rank(node))) for x in args if is_tensor(x)]


@_rule(aten.permute)
def _permute(node: fx.Node, x: fx.Node, dims: list[int]) -> Carried:
    order = [dim % _rank(x) for dim in dims]
    return [(x, [order.index(axis) for axis in range(_rank(x))])]


@_rule(aten.slice, aten._softmax, aten._log_softmax, aten._safe_softmax, aten.cumsum, aten.unfold, ops.best)
def _along(node: fx.Node, x: fx.Node, dim: int, *_: Any) -> Carried:
    return [(x, _except(x, [dim]))]


@_rule(aten.select)
def _select(node: fx.Node, x: fx.Node, dim: int, index: int) -> Carried:
    return [(x, _except(x, [dim], kept=False))]


@_rule(aten.cat)
def _cat(node: fx.Node, parts: list[fx.Node], dim: int) -> Carried:
    return [(x, _except(x, [dim])) for x in parts]


@_rule(aten.sum, aten.mean, aten.amax, aten.amin, aten.var, aten.linalg_vector_norm)
@_rule(aten.argmax, aten.argmin, aten.any, aten.all, aten.logsumexp, aten.std, aten.prod)
def _reduce(node: fx.Node, x: fx.Node, *_: Any) -> Carried:
    along = reduced_axes(x, arguments(node).get("dim"))
    return [(x, _except(x, along, kept=_rank(node) == _rank(x)))]


@_rule(aten.layer_norm)
def _layer_norm(node: fx.Node, x: fx.Node, shape: list[int], *others: Any) -> Carried:
    return [(x, _except(x, range(-len(shape), 0))), *_whole(*others)]


@_rule(aten.linear, ops.integer_linear, ops.quantized_linear)
def _linear(node: fx.Node, x: fx.Node, weight: fx.Node, bias: Any = None) -> Carried:
    return [(x, _except(x, [-1])), *_whole(weight, bias)]


@_rule(aten.convolution)
def _convolution(node: fx.Node, x: fx.Node, weight: fx.Node, bias: fx.Node | None, *_: Any) -> Carried:
    return [(x, _except(x, range(1, _rank(x)))), *_whole(weight, bias)]


@_rule(ops.attend)
def _attend(node: fx.Node, query: fx.Node, *_: Any) -> Carried:
    return [(query, [0, None, None, None])]


@_rule(aten.bmm)
def _bmm(node: fx.Node, left: fx.Node, right: fx.Node) -> Carried:
    return [(left, [0, 1, None]), (right, [0, None, 2])]


@_rule(aten.embedding)
def _embedding(node: fx.Node, table: fx.Node, ids: fx.Node, *_: Any) -> Carried:
    """Here and below, a table isn't listed: it is complete before any row looks into it, whatever made it."""
    return [(ids, range(_rank(ids)))]


@_rule(aten.index_select)
def _index_select(node: fx.Node, table: fx.Node, dim: int, ids: fx.Node) -> Carried | None:
    return _embedding(node, table, ids) if _rank(table) and dim % _rank(table) == 0 else None


@_rule(ops.bag)
def _bag(node: fx.Node, table: fx.Node, ids: fx.Node, offsets: None, weights: fx.Node | None, *_: Any) -> Carried:
    return [(x, _except(x, [-1])) for x in (ids, weights) if x]


@_rule(aten.gather)
def _gather(node: fx.Node, x: fx.Node, dim: int, index: fx.Node, *_: Any) -> Carried | None:
    axes = _except(x, [dim])
    whole = all(axis is None or sizes(x)[axis] == sizes(index)[axis] for axis in axes)
    return [(x, axes), (index, range(_rank(index)))] if whole else None


@_rule(aten.scatter)
def _scatter(node: fx.Node, x: fx.Node, dim: int, index: fx.Node, source: Any, *_: Any) -> Carried | None:
    if not _rank(x) or _rank(index) != _rank(x) or (is_tensor(source) and sizes(source) != sizes(index)):
        return None
    return _gather(node, x, dim, index) and [(y, _except(x, [dim])) for y in (x, index, source) if is_tensor(y)]


@_rule(aten.index)
def _index(node: fx.Node, x: fx.Node, indices: list[fx.Node | None]) -> Carried | None:
    used = [index for index in indices if index is not None]
    if any(value(index).dtype in (torch.bool, torch.uint8) for index in used):
        return None
    start = indexed_position(indices)
    end = start + max(map(_rank, used))
    rest = _except(x, [axis for axis, index in enumerate(indices) if index is not None], kept=False)
    moved = [axis if axis is None or axis < start else axis + end - start for axis in rest]
    return [(x, moved), *((index, range(end - _rank(index), end)) for index in used)]
