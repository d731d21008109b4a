"""Launches the kernels that read ids: the lookups of many tables at once, and the check before any other gather."""

from collections.abc import Iterable

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadArgument, OutOfRange
from rowforge.core.graph import arguments, label, sizes, value
from rowforge.gpu.faults import Faults
from rowforge.gpu.indices import power_of_two
from rowforge.gpu.kernels import Kernel
from rowforge.gpu.launch import Context, Parameter, Source, dense

MOST_TABLES = 64  # In one launch. A kernel's arguments have to fit in 4 KiB.
WIDEST_TABLE = 8192
_CHECK_BLOCK = 1024
_POOL_TILE = 512  # Values that a warp asks for at once. More costs registers, and so bags in flight.
_FAULT = Parameter("fault", torch.int64, aligned=False)


class Check(Kernel):
    """`ops.checked`. A bad id is reported and replaced by 0, so that the kernels after it may trust their ids."""

    def __init__(self, ids: fx.Node, wraps: bool, name: str, faults: Faults) -> None:
        self._name = name
        self._site = faults.site(f"{name}: index", "is out of range.")
        pointers = Parameter("out", torch.int64), _FAULT, Parameter("ids", value(ids).dtype, aligned=False)
        body = f"check(out, fault, ids, count, limit, site, {wraps}, {_CHECK_BLOCK})"
        self.source = Source("checked", (*pointers, *map(Parameter, ("count", "limit", "site"))), (body,))

    def run(self, context: Context, ids: Tensor, limit: int) -> Tensor:
        count = ids.numel()
        if count and not limit:
            raise OutOfRange(f"{self._name}: every index is out of range for an axis of 0.")
        out = context.empty(ids.shape, torch.int64)
        self.binary.launch(-(-count // _CHECK_BLOCK), out, context.fault, ids.contiguous(), count, limit, self._site)
        return out


class Tables(Kernel):
    """A program takes one of several tables, which all have the same width."""

    operands: list[fx.Node]


def _choose(number: int, parameters: Iterable[str], numbers: dict[str, int]) -> list[str]:
    """Lines that give plain names to what belongs to one table, if it is the program's."""
    choice = [f"{name} = {name}{number}" for name in parameters]
    choice += [f"{name} = tl.full([], {given}, tl.int64)" for name, given in numbers.items()]
    return [f"if which == {number}:", *(f"    {line}" for line in choice)] if number else choice


def _site(faults: Faults, table: fx.Node, ids: fx.Node) -> int:
    return faults.site(f"{label(ids)}: id", f"is out of range for a table of {sizes(table)[0]} rows.")


class Embeddings(Tables):
    """`ops.embeddings`. Ids are read where they lie, since they are often the columns of one matrix."""

    def __init__(self, node: fx.Node, faults: Faults) -> None:
        tables, ids = arguments(node).values()
        width, self._tables, self._dtype = sizes(tables[0])[1], len(tables), value(node).dtype
        self._width, lanes, self.operands = sizes(node)[1], power_of_two(width), [*tables, *ids]
        self._depth = min(128, max(1, 4 * _POOL_TILE // lanes))
        lines = [f"which = tl.program_id(0) % {self._tables}"]
        for number, (table, each) in enumerate(zip(tables, ids, strict=True)):
            numbers = {"limit": sizes(table)[0], "site": _site(faults, table, each)}
            lines += _choose(number, ("table", "ids", "stride"), numbers)
        lines += [
            f"first = (tl.program_id(0) // {self._tables}).to(tl.int64) * {self._depth}",
            f"fetch(out + which * {width}, fault, site, first, rows, table, limit, ids, stride, "
            f"{self._width}, {width}, {lanes}, {self._depth})",
        ]
        kinds = ("table", self._dtype), ("ids", value(ids[0]).dtype), ("stride", None)
        own = [Parameter(f"{kind}{n}", dtype, kind == "table") for kind, dtype in kinds for n in range(self._tables)]
        self.source = Source(
            "embeddings", (Parameter("out", self._dtype), _FAULT, Parameter("rows"), *own), tuple(lines)
        )

    def run(self, context: Context, *operands: Tensor) -> Tensor:
        tables, ids = operands[: self._tables], operands[self._tables :]
        out = context.empty((rows := len(ids[0]), self._width), self._dtype)
        programs, strides = -(-rows // self._depth) * self._tables, [each.stride(0) for each in ids]
        self.binary.launch(programs, out, context.fault, rows, *map(dense, tables), *ids, *strides)
        return out


class Bags(Tables):
    """`ops.bags`, for lookups that differ only in their tables, padding and data."""

    def __init__(self, node: fx.Node, faults: Faults) -> None:
        lookups: list = node.args[0]  # type: ignore[assignment]
        table, _, offsets, weights, mode, _, closed = lookups[0]
        width, self._tables, self._dtype = sizes(table)[1], len(lookups), value(node).dtype
        self._width, lanes = sizes(node)[1], power_of_two(width)
        depth, warps = min(32, max(1, _POOL_TILE // lanes)), min(16, max(1, lanes // _POOL_TILE))
        kinds = ["table", "ids", *(["offsets"] if offsets else []), *(["weights"] if weights else [])]
        columns = [[lookup[("table", "ids", "offsets", "weights").index(kind)] for lookup in lookups] for kind in kinds]
        self.operands = [operand for column in columns for operand in column]
        self._weighted = [label(lookup[1]) for lookup in lookups if weights]
        lines = [f"which = tl.program_id(0) % {self._tables}"]
        for number, (table, ids, offsets, _, _, padding, _) in enumerate(lookups):
            rows, site = sizes(table)[0], _site(faults, table, ids)
            faults.site(f"{label(offsets or ids)}: offset", f"is out of order, or doesn't fit the ids of {label(ids)}.")
            numbers = {"limit": rows, "padding": -1 if padding is None else padding % rows, "site": site}
            lines += _choose(number, (*kinds, "count"), numbers)
        optional = ", ".join(kind if kind in kinds else "None" for kind in ("offsets", "weights"))
        lines += [
            f"bag = (tl.program_id(0) // {self._tables}).to(tl.int64)",
            f"pool(out + bag * {self._width} + which * {width}, fault, site, bag, bags, table, limit, padding, ids, "
            f"count, {optional}, {width}, {lanes}, {depth}, {int(closed)}, {mode == 'mean'})",
        ]
        pointers = [
            Parameter(f"{kind}{number}", value(operand).dtype, aligned=kind == "table")
            for kind, column in zip(kinds, columns, strict=True)
            for number, operand in enumerate(column)
        ]
        counts = [Parameter(f"count{number}") for number in range(self._tables)]
        parameters = Parameter("out", self._dtype), _FAULT, Parameter("bags"), *pointers, *counts
        self.source = Source("bags", parameters, tuple(lines), warps)

    def run(self, context: Context, bags: int, *operands: Tensor) -> Tensor:
        tables = self._tables
        data = [x.contiguous() for x in operands[tables:]]
        counts = [ids.numel() for ids in data[:tables]]
        for name, count, weights in zip(self._weighted, counts, data[-tables:], strict=False):
            if weights.numel() != count:
                raise BadArgument(f"The weights for {name} have {weights.numel()} entries, and need {count}.")
        out = context.empty((bags, self._width), self._dtype)
        self.binary.launch(bags * tables, out, context.fault, bags, *map(dense, operands[:tables]), *data, *counts)
        return out
