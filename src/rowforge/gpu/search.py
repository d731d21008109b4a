"""The Triton function for `ops.nearest`."""

import triton
import triton.language as tl

TF32_BITS = -1 << 13
_TF32_BITS = tl.constexpr(TF32_BITS)


@triton.jit
def search(
    out: tl.tensor,
    x: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    codes: tl.constexpr,
    depth: tl.constexpr,
    lanes: tl.constexpr,
    block: tl.constexpr,
    step: tl.constexpr,
    shares: tl.constexpr,
    sign: tl.constexpr,
) -> None:
    """For each row and share of the codes, stores the best score above its code, as an integer in the same order.

    The weight is `high + low`. As in PyTorch, the first of equal scores wins, and NaN beats any number.
    """
    length: tl.constexpr = (codes + shares * step - 1) // (shares * step) * step
    row, share = (tl.program_id(0) // shares).to(tl.int64) * block + tl.arange(0, block), tl.program_id(0) % shares
    k, lane = tl.arange(0, lanes)[None, :], tl.arange(0, step)
    points = tl.load(x + row[:, None] * depth + k, mask=(row[:, None] < rows) & (k < depth), other=0)
    finite = tl.where(tl.abs(points) < float("inf"), points, 0.0)  # An infinity enters one of the products only.
    rough = (finite.to(tl.int32, bitcast=True) & _TF32_BITS).to(tl.float32, bitcast=True)
    coarse, fine = rough + (points - finite), finite - rough
    best = tl.full([block, step], float("inf"), tl.float32)
    place = tl.zeros([block, step], tl.int32)
    for first in range(0, length, step):
        code = share * length + first + lane
        if shares * length > codes:  # The last code stands in for those past the end, and can only tie with itself.
            code = tl.minimum(code, codes - 1)
        at = code[:, None] * depth + k
        tile = tl.load(high + at, mask=k < depth, other=0).T
        # Three TF32 products together are as accurate as one in float32.
        scores = tl.dot(coarse, tile, tl.dot(fine, tile, tl.dot(rough, tl.load(low + at, mask=k < depth, other=0).T)))
        scores = scores * sign + tl.load(bias + code)[None, :] * sign
        better = ~(scores >= best) & (best == best)
        best, place = tl.where(better, scores, best), tl.where(better, first, place)
    bits = tl.where(best == 0.0, 0, best.to(tl.int32, bitcast=True))
    order = tl.where(best == best, bits ^ (bits >> 31 & 0x7FFFFFFF), -0x7FFFFFFF).to(tl.int64)
    found = tl.minimum(share * length + place + lane[None, :], codes - 1)
    tl.store(out + row * shares + share, tl.min((order << 32) + found, 1), mask=row < rows)
