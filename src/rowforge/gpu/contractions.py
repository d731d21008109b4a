"""Kernels for small products, in which a program takes one index of the batch: V X Xᵀ, and W X."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import fx

from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.expressions import Writer
from rowforge.gpu.formulas import FLOATS, HALVES
from rowforge.gpu.indices import Atom, Index, Place, conjunction, flatten, power_of_two
from rowforge.gpu.kernels import Generated

aten = torch.ops.aten

_STEP, _WARPS, _STAGES = 64, 4, 3
_LARGEST_MIX = 256, 64, 256  # Rows of the result, depth and width. A deeper one is bound by arithmetic.


def is_small_mix(node: fx.Node) -> bool:
    if node.target is not ops.mix or value(node).dtype not in HALVES:
        return False
    shape = *sizes(node.all_input_nodes[0]), sizes(node)[2]
    return is_static(shape) and all(map(int.__le__, shape, _LARGEST_MIX))


class _Tiles(Writer):
    def __init__(self, is_stored: Callable[[fx.Node], bool]) -> None:
        super().__init__(is_stored, None)
        self.batch = Index.of(Atom(self.let("tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)"), None))

    def axis(self, extent: int, lanes: int, across: bool, first: str = "") -> Index:
        name = self.let(f"{first}tl.arange(0, {lanes})[{'None, :' if across else ':, None'}]")
        return Index.of(Atom(name, extent, frozenset([f"{name} < {extent}"] if extent % lanes else []), across))

    def tile(self, operand: fx.Node, place: Place, shape: tuple[int, int]) -> str:
        """In its own type, and zero past its edges."""
        result, masks = self.value(operand, place), place[-2].masks | place[-1].masks
        if raw := self.unwidened(result, masks):
            result = raw
        elif masks:
            result = f"tl.where({conjunction(masks)}, {result}, 0.0)"
        return self.let(f"tl.broadcast_to({result}, {shape}).to({FLOATS[value(operand).dtype]})")


def _lanes(extent: int) -> int:
    return max(16, power_of_two(extent))


def mix(node: fx.Node, is_stored: Callable[[fx.Node], bool]) -> Generated:
    """X is computed where it is multiplied, and never stored."""
    weight, x = arguments(node).values()
    (rows, depth), width, writer = sizes(weight), sizes(x)[2], _Tiles(is_stored)
    deep, wide = _lanes(depth), _lanes(width)
    features = writer.axis(width, wide, True)
    whole = writer.tile(x, (writer.batch, writer.axis(depth, deep, False), features), (deep, wide))
    for start in range(0, rows, _STEP):
        count = min(_STEP, rows - start)
        down = writer.axis(count, tall := _lanes(count), False) + start
        part = writer.tile(weight, (down, writer.axis(depth, deep, True)), (tall, deep))
        writer.store("out0", flatten((writer.batch, down, features), sizes(node)), f"tl.dot({part}, {whole})")
    return Generated("mix", [node], writer, 1, 1, _WARPS, 1)


def gram(node: fx.Node, is_stored: Callable[[fx.Node], bool]) -> Generated:
    """The second pass finds some of X in the L2 cache. Parts of X are read where they lie."""
    v, x = arguments(node).values()
    (_, rank, count), width, writer = sizes(v), sizes(x)[2], _Tiles(is_stored)
    edges = [0, count]
    if family(x) is aten.cat and arguments(x)["dim"] % 3 == 1 and not is_stored(x):
        edges = [0, *accumulate(sizes(part)[1] for part in arguments(x)["tensors"])]
    tall, wide, batch = _lanes(rank), _lanes(width), writer.batch
    step = _STEP // 2 if math.gcd(_STEP, *edges) == _STEP // 2 else _STEP  # So that no step is half empty.
    ranks, features = writer.axis(rank, tall, False), writer.axis(width, wide, True)
    writer.line(f"total = tl.zeros([{tall}, {wide}], tl.float32)")
    for second in (False, True):
        # Backwards the second time, since what was read last is the likeliest to be in cache.
        for start, end in list(pairwise(edges))[:: -1 if second else 1]:
            steps = -(-(end - start) // step)
            with writer.block(f"for step in range({steps}):"):
                first = f"({steps - 1} - step) * {step} + " if second else f"step * {step} + "
                down, along = (writer.axis(end - start, step, across, first) + start for across in (False, True))
                part = writer.tile(x, (batch, down, features), (step, wide))
                if second:
                    product = f"tl.dot(total.to({part}.dtype), tl.trans({part}))"
                    writer.store("out0", flatten((batch, ranks, along), sizes(node)), product)
                else:
                    writer.line(f"total = tl.dot({writer.tile(v, (batch, ranks, along), (tall, step))}, {part}, total)")
    return Generated("gram", [node], writer, 1, 1, _WARPS, _STAGES)
