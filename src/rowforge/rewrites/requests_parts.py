"""A value of which a part belongs to the request, and the graph code that takes it apart and puts it together.

Shapes here are those of one row, as the row analysis gives them. The rows lie along the first axis.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import Size, call, quotient, sizes, value

aten = torch.ops.aten

_MOST_SLICES = 32  # More runs than this are gathered by index.


@dataclass(frozen=True)
class Split:
    """Element i of a row is element `places[i]` of its request's `shared`, or if negative `~places[i]` of its `own`."""

    shared: fx.Node
    own: fx.Node
    places: Tensor

    @classmethod
    def in_order(cls, shared: fx.Node, own: fx.Node, shape: Sequence[int], axis: int, mask: Tensor) -> "Split":
        """The parts are the slices along `axis` where `mask` is true, and where it is false."""
        spread = mask.view(-1, *[1] * (len(shape) - axis - 1)).expand(tuple(shape)).flatten()
        return cls(shared, own, torch.where(spread, spread.cumsum(0) - 1, -(~spread).cumsum(0)).view(tuple(shape)))

    def mask(self, axis: int) -> Tensor:
        """Which slices along `axis` belong to the request entirely."""
        return (self.places >= 0).movedim(axis, 0).reshape(self.places.shape[axis], -1).all(1)

    def divides_along(self, axis: int) -> bool:
        """Whether each slice along `axis` is all the request's or all the row's."""
        return int(self.mask(axis).sum()) * self.places.select(axis, 0).numel() == int((self.places >= 0).sum())

    def sliced(self, axis: int, positions: Tensor) -> "Split":
        return Split(self.shared, self.own, self.places.index_select(axis, positions))


def where(mask: Tensor) -> Tensor:
    return mask.nonzero().flatten()


def numbered(shape: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(tuple(shape))


class Parts:
    """Adds nodes to the end of a graph that has two batches: the requests and the rows."""

    def __init__(self, request_of_each_row: fx.Node, requests: Size) -> None:
        self.graph, self.index = request_of_each_row.graph, request_of_each_row
        self.requests, self.rows = requests, sizes(request_of_each_row)[0]
        self._made: dict[tuple[Any, str], fx.Node] = {}

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        key = target, repr((args, kwargs))
        if key not in self._made:
            self._made[key] = call(self.graph, target, *args, **kwargs)
        return self._made[key]

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if value(x).dtype is dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def cat(self, parts: list[fx.Node], axis: int) -> fx.Node:
        return parts[0] if len(parts) == 1 else self.call(aten.cat.default, parts, axis)

    def row_shape(self, x: fx.Node) -> tuple[int, ...]:
        first, *rest = sizes(x)
        return next(filter(None, (quotient(first, batch) for batch in (self.requests, self.rows)))), *rest

    def reshape(self, x: fx.Node, shape: Sequence[int]) -> fx.Node:
        return x if self.row_shape(x) == tuple(shape) else self.call(aten.reshape.default, x, [-1, *shape[1:]])

    def for_each_row(self, x: fx.Node) -> fx.Node:
        """From a value of the requests."""
        if (shape := self.row_shape(x))[0] > 1:
            return self.reshape(self.for_each_row(self.reshape(x, (1, *shape))), shape)
        if value(x).dtype is torch.bool:  # Native lookups are of floats.
            return self.cast(self.for_each_row(self.cast(x, torch.float32)), torch.bool)
        return self.call(aten.index_select.default, x, 0, self.index)

    def pick(self, x: fx.Node, axis: int, positions: Tensor) -> fx.Node:
        """`index_select` on an axis that has no rows in it, by slices if a few will do."""
        listed = positions.tolist()
        starts = [0, *(where(positions.diff() != 1) + 1).tolist()]
        if len(starts) > _MOST_SLICES or (len(starts) > 2 and "weight" in x.meta):
            return self.call(aten.index_select.default, x, axis, self.call(constant, listed, value(x).device))
        spans = [(listed[start], listed[end - 1] + 1) for start, end in zip(starts, [*starts[1:], 0], strict=True)]
        return self.cat([self._slice(x, axis, *span) for span in spans], axis)

    def elements(self, x: fx.Node, places: Tensor) -> fx.Node:
        """The elements at `places` in each row of `x`: whole slices along one of its axes, if they are that."""
        shape, flat = self.row_shape(x), places.flatten()
        shape = shape if shape[0] == 1 else (1, *shape)
        for axis in range(1, len(shape)):
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            if len(flat) % (before * after) == 0:
                positions = flat.view(before, -1, after)[0, :, 0] // after % shape[axis]
                if torch.equal(numbered(shape).index_select(axis, positions).flatten(), flat):
                    return self.reshape(self.pick(self.reshape(x, shape), axis, positions), places.shape)
        return self.reshape(self.pick(self.reshape(x, (1, math.prod(shape))), 1, flat), places.shape)

    def of_requests(self, split: Split) -> fx.Node:
        """All of `split` has to be shared."""
        return self.elements(split.shared, split.places)

    def of_rows(self, split: Split) -> fx.Node:
        shape = split.places.shape
        if (split.places < 0).all():
            return self.elements(split.own, ~split.places)
        if (split.places >= 0).all():
            return self.for_each_row(self.of_requests(split))
        axis = next(filter(split.divides_along, range(len(shape))), None)
        if not axis:
            places = split.places.reshape(1, -1) if axis is None else split.places[None]
            return self.reshape(self.of_rows(Split(split.shared, split.own, places)), shape)
        mask = split.mask(axis)
        parts = {side: self.of_rows(split.sliced(axis, where(mask == side))) for side in (True, False)}
        return self._interleave(parts, axis, mask)

    def _interleave(self, parts: dict[bool, fx.Node], axis: int, mask: Tensor) -> fx.Node:
        runs = [(side, len(list(run))) for side, run in groupby(mask.tolist())]
        if len(runs) > _MOST_SLICES:
            order = torch.cat([where(mask), where(~mask)]).argsort()
            return self.pick(self.cat([parts[True], parts[False]], axis), axis, order)
        used, slices = dict.fromkeys(parts, 0), []
        for side, length in runs:
            slices.append(self._slice(parts[side], axis, used[side], used[side] + length))
            used[side] += length
        return self.cat(slices, axis)

    def _slice(self, x: fx.Node, axis: int, start: int, end: int) -> fx.Node:
        return x if end - start == sizes(x)[axis] else self.call(aten.slice.Tensor, x, axis, start, end)


def constant(positions: list[int], device: torch.device) -> Tensor:
    """As a node it has no inputs, so it is folded with the weights."""
    return torch.tensor(positions, device=device)
