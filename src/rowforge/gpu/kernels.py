"""The kernels for floats: any mix of pointwise, moving and row-reducing operators, and the nearest code."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from rowforge.core.graph import arguments, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.expressions import MustCut, Writer
from rowforge.gpu.indices import Atom, Index, flatten, power_of_two, unflatten
from rowforge.gpu.launch import Binary, Context, Parameter, Source, binary, dense
from rowforge.gpu.search import TF32_BITS

aten = torch.ops.aten

_TILE = 4096  # Values for one program, where rows are short enough.
_VALUES_PER_WARP = 1024
_SEARCH_SHARES = 4  # Programs that split the codes, since the rows alone may not fill the GPU.
_LOOP_WARPS = 16
_WARP = 32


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
        floats = (Parameter(name, torch.float32) for name in ("x", "high", "low", "bias"))
        lanes = max(16, power_of_two(depth))
        self._block, step, warps = (128, 64, 8) if lanes <= 32 else (64, 32, 4)  # What fits in shared memory.
        self._shares = min(_SEARCH_SHARES, -(-codes // step))
        constants = codes, depth, lanes, self._block, step, self._shares, -1.0 if largest else 1.0
        body = f"search(out, x, high, low, bias, rows, {', '.join(map(str, constants))})"
        parameters = Parameter("out", torch.int64), *floats, Parameter("rows")
        self.source = Source("nearest", parameters, (body,), warps, 3 if lanes <= 32 else 2)

    def run(self, context: Context, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        high = (weight.view(torch.int32) & TF32_BITS).view(torch.float32)
        bests, programs = x.new_empty((len(x), self._shares), dtype=torch.int64), -(-len(x) // self._block)
        self.binary.launch(programs * self._shares, bests, *map(dense, (x, high, weight - high, bias)), len(x))
        return torch.bitwise_and(bests.amin(1), 2**32 - 1, out=context.empty((len(x),), torch.int64))


def rowwise(results: Sequence[fx.Node], is_stored: Callable[[fx.Node], bool]) -> Generated:
    """Each program takes whole rows of the last axis, so a norm reads its input once.

    Results have the shape of the first, or one value for each of its rows.
    """
    cuts: frozenset[int] = frozenset()
    block, inner, rough = 0, 0, any(value(result).dtype is ops.FP8 for result in results)
    while True:
        try:
            writer = _rows(results, Writer(is_stored, cuts, math.prod(sizes(results[0])[:-1]), rough), block, inner)
        except MustCut as more:
            cuts |= set(more.columns)
            continue
        if block:
            break
        # How many rows a program takes depends on the widest that it turned out to reduce.
        block, rows = max(1, min(_TILE // power_of_two(writer.widest), 256)), math.prod(sizes(results[0])[1:-1])
        # Values of an odd row go one to a thread, and warps that shared the row would meet for every reduction.
        alone = writer.reduces and writer.widest % 4 > 0 and _WARP < writer.widest < _VALUES_PER_WARP // 4
        block //= 4 if alone else 1
        inner = rows if block > 1 and (rows % block == 0 or rows > 8 * block) else 0
    narrow = 2 if rough else 1  # In FP8 a thread needs twice as many values to fill a store.
    warps = 1 if alone else min(16, max(4 // narrow, power_of_two(block * writer.widest // _VALUES_PER_WARP)))
    if writer.looped:  # So that few rows are in flight, and a second pass finds its own in cache.
        warps = _LOOP_WARPS // narrow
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
