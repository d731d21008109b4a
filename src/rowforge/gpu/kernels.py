"""The kernels for floats: any mix of pointwise, moving and row-reducing operators; V X Xᵀ; the nearest code."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, fx

from rowforge.core.graph import arguments, family, sizes, value
from rowforge.gpu.expressions import MustCut, Writer
from rowforge.gpu.formulas import FLOATS
from rowforge.gpu.indices import Atom, Index, conjunction, flatten, power_of_two, unflatten
from rowforge.gpu.launch import Binary, Context, Parameter, Source, binary, dense

aten = torch.ops.aten

_TILE = 4096  # Values for one program, where rows are short enough.
_VALUES_PER_WARP = 1024
_SEARCH_BLOCK = 64
_GRAM_STEP = 64
_GRAM_WARPS = 4
_GRAM_STAGES = 3


class Kernel:
    source: Source
    binary: Binary

    def load(self, device: torch.device) -> None:
        self.binary = binary(self.source, device)


class Generated(Kernel):
    """Computes `results` from `operands`. A program takes `block` of `rows_each * n` rows."""

    def __init__(
        self, name: str, results: Sequence[fx.Node], writer: Writer, rows_each: int, block: int, warps: int, stages: int
    ) -> None:
        self.operands, self.computed = list(writer.operands), list(writer.computed)
        self._kinds = [(sizes(result)[1:], value(result).dtype) for result in results]
        self._rows_each, self._block = rows_each, block
        parameters = (
            *(Parameter(f"out{index}", dtype) for index, (_, dtype) in enumerate(self._kinds)),
            *(Parameter(name, value(node).dtype) for node, name in writer.operands.items()),
            Parameter("rows"),
        )
        self.source = Source(name, parameters, tuple(writer.lines), warps, stages)

    def run(self, context: Context, n: int, *operands: Tensor) -> list[Tensor]:
        results = [context.empty((n, *tail), dtype) for tail, dtype in self._kinds]
        rows = n * self._rows_each
        self.binary.launch(-(-rows // self._block), *results, *map(dense, operands), rows)
        return results


class Nearest(Kernel):
    """`ops.nearest`."""

    def __init__(self, node: fx.Node) -> None:
        _, weight, _, largest = arguments(node).values()
        codes, depth = sizes(weight)
        pointers = Parameter("out", torch.int64), *(Parameter(name, torch.float32) for name in ("x", "weight", "bias"))
        constants = codes, depth, max(16, power_of_two(depth)), _SEARCH_BLOCK, -1.0 if largest else 1.0
        body = f"search(out, x, weight, bias, rows, {', '.join(map(str, constants))})"
        self.source = Source("nearest", (*pointers, Parameter("rows")), (body,), stages=2)

    def run(self, context: Context, *operands: Tensor) -> Tensor:
        out = context.empty((rows := len(operands[0]),), torch.int64)
        self.binary.launch(-(-rows // _SEARCH_BLOCK), out, *map(dense, operands), rows)
        return out


def rowwise(results: Sequence[fx.Node], is_stored: Callable[[fx.Node], bool]) -> Generated:
    """Each program takes whole rows of the last axis, so a norm reads its input once.

    Results have the shape of the first, or one value for each of its rows.
    """
    cuts: frozenset[int] = frozenset()
    block = inner = 0
    while True:
        try:
            writer = _rows(results, Writer(is_stored, cuts), block, inner)
        except MustCut as more:
            cuts |= set(more.columns)
            continue
        if block:
            break
        # How many rows a program takes depends on the widest that it turned out to reduce.
        block, rows = max(1, min(_TILE // power_of_two(writer.widest), 256)), math.prod(sizes(results[0])[1:-1])
        inner = rows if block > 1 and (rows % block == 0 or rows > 8 * block) else 0
    warps = min(16, max(4, power_of_two(block * writer.widest // _VALUES_PER_WARP)))
    if inner:
        return Generated("rowwise", results, writer, -(-inner // block), 1, warps, 1)
    return Generated("rowwise", results, writer, rows, block, warps, 1)


def _rows(results: Sequence[fx.Node], writer: Writer, block: int, inner: int) -> Writer:
    """With `inner`, a program stays within one index of the first axis, which saves 64-bit divisions for each row."""
    shape, down = sizes(results[0]), f"tl.arange(0, {block})[:, None]"
    if inner:
        tiles = -(-inner // block)
        writer.line(f"outer = (tl.program_id(0) // {tiles}).to(tl.int64) + tl.zeros([1, 1], tl.int64)")
        writer.line(f"row = tl.program_id(0) % {tiles} * {block} + {down}")
        row = Index.of(Atom("row", inner, frozenset([f"row < {inner}"] if inner % block else [])))
        lead = (Index.of(Atom("outer", None)), *unflatten(row, shape[1:-1]))
    else:
        writer.line(f"row = tl.program_id(0).to(tl.int64) * {block} + {down}")
        lead = unflatten(Index.of(Atom("row", None, frozenset(["row < rows"]))), shape[:-1] or shape)
    for place in [lead] if len(shape) == 1 else ((*lead, column) for column in writer.columns(shape[-1])):
        for number, result in enumerate(results):
            if sizes(result) == shape:
                writer.store(f"out{number}", flatten(place, shape), writer.value(result, place))
    for number, result in enumerate(results):
        if sizes(result) != shape:
            writer.store(f"out{number}", flatten(lead, shape[:-1]), writer.value(result, (*lead, Index())))
    return writer


def gram(node: fx.Node, is_stored: Callable[[fx.Node], bool]) -> Generated:
    """A program takes one X, and its second pass finds X in the L2 cache. Parts of X are read where they lie."""
    v, x = arguments(node).values()
    (_, rank, count), width, dtype = sizes(v), sizes(x)[2], FLOATS[value(x).dtype]
    edges = [0, count]
    if family(x) is aten.cat and arguments(x)["dim"] % 3 == 1 and not is_stored(x):
        edges = [0, *accumulate(sizes(part)[1] for part in arguments(x)["tensors"])]
    writer = Writer(is_stored, None)

    def axis(extent: int, lanes: int, across: bool, first: str = "") -> Index:
        name = writer.let(f"{first}tl.arange(0, {lanes})[{'None, :' if across else ':, None'}]")
        return Index.of(Atom(name, extent, frozenset([f"{name} < {extent}"] if extent % lanes else []), across))

    def tile(operand: fx.Node, down: Index, along: Index, shape: tuple[int, int]) -> str:
        result = writer.value(operand, (batch, down, along))
        masks = down.masks | along.masks
        if raw := writer.unwidened(result, masks):
            result = raw
        elif masks:
            result = f"tl.where({conjunction(masks)}, {result}, 0.0)"
        return writer.let(f"tl.broadcast_to({result}, {shape}).to({dtype})")

    tall, wide = max(16, power_of_two(rank)), max(16, power_of_two(width))
    batch = Index.of(Atom(writer.let("tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)"), None))
    ranks, features = axis(rank, tall, False), axis(width, wide, True)
    writer.line(f"total = tl.zeros([{tall}, {wide}], tl.float32)")
    for second in (False, True):
        # Backwards the second time, since what was read last is the likeliest to be in cache.
        for start, end in list(pairwise(edges))[:: -1 if second else 1]:
            steps = -(-(end - start) // _GRAM_STEP)
            with writer.block(f"for step in range({steps}):"):
                first = f"({steps - 1} - step) * {_GRAM_STEP} + " if second else f"step * {_GRAM_STEP} + "
                down, along = (axis(end - start, _GRAM_STEP, across, first) + start for across in (False, True))
                part = tile(x, down, features, (_GRAM_STEP, wide))
                if second:
                    product = f"tl.dot(total.to({dtype}), tl.trans({part}))"
                    writer.store("out0", flatten((batch, ranks, along), sizes(node)), product)
                else:
                    writer.line(f"total = tl.dot({tile(v, ranks, along, (tall, _GRAM_STEP))}, {part}, total)")
    return Generated("gram", [node], writer, 1, 1, _GRAM_WARPS, _GRAM_STAGES)
