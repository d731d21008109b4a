"""Brings a call's tensors to the form that a graph with shared inputs takes: see `rewrites.requests`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rowforge.core.errors import BadArgument, OutOfRange
from rowforge.rewrites.requests import Bags, Shared
from rowforge.runtime.sizes import Sizes

INDEX = "request_of_each_row"


class Requests:
    def __init__(self, shared: Shared, labels: Sequence[str]) -> None:
        self.shared = shared
        self.labels = [*labels, *(labels[at] for at, _ in shared.columns), INDEX]
        self._counted = [(at, 0) for at in shared.inputs] + [(bags.offsets, int(bags.closed)) for bags in shared.bags]
        self._columns = [(at, torch.tensor(columns, device="cpu")) for at, columns in shared.columns]

    def sizes(self, sizes: Sizes) -> Sizes:
        """From those of the model's own inputs."""
        requests = f"s{max((int(symbol[1:]) for symbol in sizes.hints), default=0) + 1}"
        shapes, (at, axis, excess) = list(sizes.shapes), self.shared.rows
        rows = f"{shapes[at][axis]} - {excess}" if excess else shapes[at][axis]
        for at, excess in self._counted:
            shapes[at] = (f"{requests} + {excess}" if excess else requests, *shapes[at][1:])
        shapes += [(requests, str(len(columns)), *shapes[at][2:]) for at, columns in self.shared.columns]
        return replace(sizes, shapes=(*shapes, (rows,)), hints={**sizes.hints, requests: 2})

    def arrange(self, tensors: list[Tensor]) -> list[Tensor]:
        """For a plain call. If shared inputs come on every row, each run of equal rows is a request."""
        rows, requests = self._rows(tensors), self._requests(tensors)
        index = torch.zeros(rows, dtype=torch.int64, device=tensors[self.shared.rows[0]].device)
        packed = self._packed(tensors, rows)
        if requests in (1, None) and rows and all(torch.equal(x, x[:1].expand_as(x)) for x in packed):
            return [*tensors, *(x[:1] for x in packed), index]
        if requests not in (1, None, rows):
            raise BadArgument(
                f"{self.labels[self._counted[0][0]]} is shared, and has {requests} requests for {rows} rows. Pass one, "
                f"or say whose each row is: grouped({INDEX}, ...)."
            )
        tensors = self.repeated(tensors)
        starts = torch.ones_like(index, dtype=torch.bool)
        starts[1:] = False
        for _, changes in self.changes(tensors):
            starts[1:] |= changes
        firsts = starts.nonzero().flatten()
        return [*self._chosen(tensors, firsts), *(x[firsts] for x in packed), starts.cumsum(0) - 1]

    def grouped(self, index: Any, tensors: list[Tensor]) -> list[Tensor]:
        rows, requests, device = self._rows(tensors), self._requests(tensors), tensors[self.shared.rows[0]].device
        if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32) or index.shape != (rows,):
            found = f"{index.dtype} {list(index.shape)}" if isinstance(index, Tensor) else f"a {type(index).__name__}"
            raise BadArgument(f"{INDEX} has to be an int64 tensor with a value for each of {rows} rows, not {found}.")
        index = index.to(device, torch.int64)
        if not self._columns:
            return [*tensors, index]  # The lookups check it.
        if requests is None:
            names, index = index.unique(return_inverse=True)
            requests = len(names)
        elif ((index < 0) | (index >= requests)).any():
            raise OutOfRange(f"{INDEX} has to be from 0 to {requests - 1}, since there are {requests} requests.")
        samples = index.new_zeros(requests).scatter_(0, index, torch.arange(rows, device=device))
        packed = []
        for (at, _), x in zip(self._columns, self._packed(tensors, rows), strict=True):
            packed.append(x[samples] if rows else x.new_zeros(requests, *x.shape[1:]))
            if (differs := _differs(x, packed[-1][index])).any():
                row = int(differs.nonzero()[0])
                raise BadArgument(
                    f"Rows {row} and {int(samples[index[row]])} of {self.labels[at]} have the same request, "
                    "but differ in its shared columns."
                )
        return [*tensors, *packed, index]

    def repeated(self, tensors: list[Tensor]) -> list[Tensor]:
        """As the model takes them: one request is repeated on every row."""
        if self._requests(tensors) != 1:
            return tensors
        return self._chosen(tensors, tensors[self._counted[0][0]].new_zeros(self._rows(tensors), dtype=torch.int64))

    def changes(self, tensors: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """For each shared input that is given on every row: its name, and whether each row differs from the last."""
        whole = [(at, tensors[at]) for at in self.shared.inputs]
        packed = zip(dict(self._columns), self._packed(tensors, self._rows(tensors)), strict=True)
        for at, x in (*whole, *packed):
            yield self.labels[at], _differs(x[1:], x[:-1])
        for bags in self.shared.bags:
            starts, lengths = self._spans(tensors, bags)
            bag_of_each, places = _members(starts, lengths)
            for at in bags.flat:
                earlier = (places - lengths[bag_of_each]).clamp(min=0)
                differing = bag_of_each[_differs(tensors[at][places], tensors[at][earlier])]
                differs = torch.zeros_like(lengths, dtype=torch.bool).index_fill_(0, differing, True)
                yield self.labels[at], differs[1:] | (lengths[1:] != lengths[:-1])

    def _rows(self, tensors: list[Tensor]) -> int:
        at, axis, excess = self.shared.rows
        return max(tensors[at].shape[axis] - excess, 0)

    def _requests(self, tensors: list[Tensor]) -> int | None:
        """None if only columns are shared."""
        counts = [tensors[at].shape[0] - excess for at, excess in self._counted]
        if len(set(counts)) > 1:
            odd = next(at for at, count in enumerate(counts) if count != counts[0])
            first, other = (self.labels[self._counted[at][0]] for at in (0, odd))
            raise BadArgument(f"{first} has {counts[0]} requests and {other} has {counts[odd]}, but both are shared.")
        return counts[0] if counts else None

    def _packed(self, tensors: list[Tensor], rows: int) -> list[Tensor]:
        for at, columns in self.shared.columns:
            if len(tensors[at]) != rows or tensors[at].shape[1] <= max(columns):
                raise BadArgument(
                    f"{self.labels[at]} has shape {list(tensors[at].shape)}, but needs {rows} rows and the example's "
                    "columns. A packed matrix has its shared columns on every row."
                )
        return [tensors[at].index_select(1, columns.to(tensors[at].device)) for at, columns in self._columns]

    def _chosen(self, tensors: list[Tensor], requests: Tensor) -> list[Tensor]:
        """The same call with those requests."""
        chosen = list(tensors)
        for at in self.shared.inputs:
            chosen[at] = tensors[at].index_select(0, requests)
        for bags in self.shared.bags:
            starts, lengths = (x[requests] for x in self._spans(tensors, bags))
            _, places = _members(starts, lengths)
            for at in bags.flat:
                chosen[at] = tensors[at][places]
            offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).to(tensors[bags.offsets].dtype)
            chosen[bags.offsets] = offsets if bags.closed else offsets[:-1]
        return chosen

    def _spans(self, tensors: list[Tensor], bags: Bags) -> tuple[Tensor, Tensor]:
        offsets, total = tensors[bags.offsets].long(), min(len(tensors[at]) for at in bags.flat)
        bounds = torch.cat([offsets, offsets.new_full((1,), total)])
        if (bounds.diff() < 0).any() or (len(offsets) and offsets[0] != 0):
            raise OutOfRange(f"{self.labels[bags.offsets]} has to rise from 0 to at most {total}, the number of ids.")
        lengths = (offsets if bags.closed else bounds).diff()
        return offsets[: len(lengths)], lengths


def _members(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each id of these bags: its bag, and its place among the flat ids."""
    bag_of_each = torch.repeat_interleave(lengths)
    shifts = starts - (lengths.cumsum(0) - lengths)
    return bag_of_each, torch.arange(len(bag_of_each), device=starts.device) + shifts[bag_of_each]


def _differs(a: Tensor, b: Tensor) -> Tensor:
    """For each row. A NaN equals a NaN here."""
    differs = (a != b) & ~(a.isnan() & b.isnan()) if a.is_floating_point() else a != b
    return differs.flatten(1).any(1) if differs.ndim > 1 else differs
