"""Asks an operator's meta kernel which axes grow together: doubles some, and sees which of the result's double too."""

from collections import defaultdict
from itertools import combinations
from typing import Any

import torch
from torch import fx

from rowforge.readers import nodes
from rowforge.readers.values import aten, blank

_MOST_PROBED = 6
Probed = list[tuple[list[tuple[int, int]], list[tuple[Any, int]]]]  # Of (operand, axis), and of (result, axis).


def probe(node: fx.Node, operands: list[fx.Node]) -> Probed:
    """For each axis, the fewest axes of the same size that must double with it, and the results' axes that then do."""
    by_size = defaultdict(list)
    for index, operand in enumerate(operands):
        for axis, size in enumerate(nodes.shape(operand)):
            if size > 1:
                by_size[size].append((index, axis))
    found = []
    for axes in by_size.values():
        by_place = [[x for x in axes if x[1] == axis] for axis in sorted({x[1] for x in axes})]
        if "backward" in nodes.name(node):  # Their meta kernels check next to nothing.
            trials = by_place
        elif len(axes) <= _MOST_PROBED:
            trials = [list(some) for count in range(1, len(axes) + 1) for some in combinations(axes, count)]
        else:
            trials = [[one] for one in axes] + by_place
        waiting = set(axes)
        for trial in trials:
            if waiting & set(trial) and (follow := _double(node, operands, trial)) is not None:
                found.append((trial, follow))
                waiting -= set(trial)
    return found


def _check_written(node: Any, args: Any, kwargs: Any) -> None:
    """The meta kernels of operators that write into part of a tensor don't check that it fits."""
    name = nodes.name(node).rstrip("_")
    if name in ("select_scatter", "slice_scatter"):
        args[1].expand_as(getattr(aten, name.removesuffix("_scatter"))(args[0], *args[2:], **kwargs))
    elif name == "index_put" and not any(ids is not None and ids.dtype == torch.bool for ids in args[1]):
        args[2].expand_as(aten.index.Tensor(args[0], args[1]))


def _double(node: fx.Node, operands: list[fx.Node], axes: list[tuple[int, int]]) -> list[tuple[Any, int]] | None:
    grown = {
        x: blank(
            [size * (1 + ((index, axis) in axes)) for axis, size in enumerate(nodes.shape(x))], x.meta["val"].dtype
        )
        for index, x in enumerate(operands)
    }
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: grown.get(x, x.meta["val"]))
    try:
        _check_written(node, args, kwargs)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:  # The kernel refuses, in whatever way it likes.
        return None
    printed, follow = node.meta["val"], []
    pairs: Any = (
        enumerate(zip(printed, result, strict=False))
        if isinstance(printed, list | tuple)
        else [(None, (printed, result))]
    )
    for index, (old, new) in pairs:
        for axis, (was, now) in enumerate(zip(getattr(old, "shape", ()), getattr(new, "shape", ()), strict=False)):
            if now == 2 * was > 0:
                follow.append((index, axis))
            elif now != was:
                return None
    return follow
