"""The Triton function for `ops.nearest`."""

import triton
import triton.language as tl


@triton.jit
def search(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    codes: tl.constexpr,
    depth: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    sign: tl.constexpr,
) -> None:
    """As in PyTorch, the first of equal scores wins, and NaN beats any number."""
    row = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    k, step = tl.arange(0, lanes)[None, :], tl.arange(0, block)
    points = tl.load(x + row[:, None] * depth + k, mask=(row[:, None] < rows) & (k < depth), other=0)
    best = tl.full([block, block], float("inf"), tl.float32)
    place = tl.zeros([block, block], tl.int32)
    for first in range(0, codes, block):
        code = first + step
        tile = tl.load(weight + code[:, None] * depth + k, mask=(code[:, None] < codes) & (k < depth), other=0)
        # Three TF32 products together are as accurate as one in float32.
        scores = tl.dot(points, tl.trans(tile), input_precision="tf32x3")
        scores = (scores + tl.load(bias + code, mask=code < codes, other=0)[None, :]) * sign
        better = (code[None, :] < codes) & ~(scores >= best) & (best == best)
        best, place = tl.where(better, scores, best), tl.where(better, code[None, :], place)
    nan = best != best
    any_nan = tl.max(nan.to(tl.int32), 1, keep_dims=True) > 0
    wins = tl.where(any_nan, nan, best == tl.min(best, 1, keep_dims=True))
    tl.store(out + row, tl.min(tl.where(wins, place, codes), 1), mask=row < rows)
