"""The Triton kernels of backward passes, as operators that Inductor calls."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import custom_op

from rowforge.gpu.indices import power_of_two

_SEGMENT_TILE = 4096
_MOST_AT_ONCE = 64  # Rows of a segment.
_PROGRAMS = 512  # A few for each multiprocessor.


@triton.jit
def sum_segment(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    depth: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    segment = (tl.program_id(0) // blocks).to(tl.int64)
    column = (tl.program_id(0) % blocks) * lanes + tl.arange(0, lanes)
    at, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    total = tl.zeros([depth, lanes], tl.float32)
    while at < end:
        place = at + tl.arange(0, depth)
        row = tl.load(order + place, mask=place < end, other=0)
        wanted = (place < end)[:, None] & (column < width)[None, :]
        total += tl.load(x + row[:, None] * stride + column[None, :], mask=wanted, other=0).to(tl.float32)
        at += depth
    tl.store(out + segment * width + column, tl.sum(total, 0), mask=column < width)


@triton.jit
def sum_products(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    batch: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    width: tl.constexpr,
    each: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    deep: tl.constexpr,
) -> None:
    """A program takes one tile of `each` products. Neighbours take the same products, and so share the L2 cache."""
    across: tl.constexpr = (columns + wide - 1) // wide
    steps: tl.constexpr = (width + deep - 1) // deep
    row = (tl.program_id(0) // across) * tall + tl.arange(0, tall)[:, None]
    column = (tl.program_id(0) % across) * wide + tl.arange(0, wide)[None, :]
    share = tl.program_id(1).to(tl.int64)
    total = tl.zeros([tall, wide], tl.float32)
    for step in range(each * steps):
        item = share * each + step // steps
        k = (step % steps) * deep + tl.arange(0, deep)
        inside = (k < width) & (item < batch)
        a = tl.load(left + item * (rows * width) + (row * width + k[None, :]), (row < rows) & inside[None, :], 0)
        b = tl.load(
            right + item * (columns * width) + (column * width + k[:, None]), (column < columns) & inside[:, None], 0
        )
        total = tl.dot(a, b, total)
    tl.store(out + share * (rows * columns) + row * columns + column, total, mask=(row < rows) & (column < columns))


@custom_op("rowforge::segments", mutates_args=())
def segments(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The places of `ids` in sorted order, and where each of `count` values starts among them, with the end."""
    ids, order = torch.where(ids < 0, ids + count, ids).sort(stable=True)
    return order, torch.searchsorted(ids, torch.arange(count + 1, dtype=ids.dtype, device=ids.device))


@segments.register_fake
def _(ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape, dtype=torch.int64), ids.new_empty(count + 1, dtype=torch.int64)


@custom_op("rowforge::segment_sums", mutates_args=())
def segment_sums(x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    """`zeros.index_add(0, ids, x)`, for a matrix and the `segments` of `ids`. It needs no zeros and no atomics."""
    out = _for_segments(x, order, starts)
    if out.numel():
        count, width = out.shape
        depth = min(_MOST_AT_ONCE, power_of_two(max(1, len(x) // count // 2)))
        lanes = min(_SEGMENT_TILE // max(depth, 2), power_of_two(width))
        blocks, x = triton.cdiv(width, lanes), x if x.stride(1) == 1 else x.contiguous()
        with torch.cuda.device_of(x):
            sum_segment[count * blocks,](out, x, order, starts, width, x.stride(0), blocks, depth, lanes)
    return out


@segment_sums.register_fake
def _for_segments(x: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    return x.new_empty(starts.shape[0] - 1, x.shape[1])


@custom_op("rowforge::summed_products", mutates_args=())
def summed_products(left: Tensor, right: Tensor) -> Tensor:
    """`(left @ right.mT).sum(0)` in float32. Neither is transposed in memory, and the products aren't stored."""
    (batch, rows, width), columns = left.shape, right.shape[1]
    tall, wide, deep = (min(max(16, power_of_two(n)), most) for n, most in ((rows, 128), (columns, 128), (width, 64)))
    tiles = triton.cdiv(rows, tall) * triton.cdiv(columns, wide)
    each = power_of_two(max(1, batch * tiles // (2 * _PROGRAMS)))
    out = left.new_empty(triton.cdiv(batch, each), rows, columns, dtype=torch.float32)
    if out.numel():
        sizes, warps = (batch, rows, columns, width, each, tall, wide, deep), 8 if tall * wide > 8192 else 4
        with torch.cuda.device_of(left):
            launch = sum_products[tiles, len(out)]
            launch(out, left.contiguous(), right.contiguous(), *sizes, num_warps=warps, num_stages=3)
    return out.sum(0)


@summed_products.register_fake
def _(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[1], right.shape[1], dtype=torch.float32)


@custom_op("rowforge::weight_gradient", mutates_args=())
def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient.T @ x` from 16 bits into float32, which saves the pass that would widen it."""
    if x.is_cuda and len(x):
        return torch.mm(gradient.T, x, out_dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return gradient.float().T @ x.float()


@weight_gradient.register_fake
def _(gradient: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(gradient.shape[1], x.shape[1], dtype=torch.float32)
