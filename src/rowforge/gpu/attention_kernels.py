"""The Triton functions for `ops.attend`.

With narrow heads, softmax costs as much as the products. So scores are shifted by the largest of one block of them,
not by a running maximum, and nothing is ever rescaled. A query whose sum then grows too large is done again.
"""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _block(source: tl.tensor, batch: tl.tensor, head: tl.tensor, first: tl.tensor) -> tl.tensor:
    return source.load([batch, head, first, 0]).reshape(source.block_shape[2], source.block_shape[3])


@triton.jit
def _sweep(
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    least: tl.tensor,
    keys: tl.constexpr,
    scale: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weighted sum of the values, and the sum of the weights. The shift is no less than `least`."""
    step: tl.constexpr = k.block_shape[2]
    whole: tl.constexpr = (keys - 1) // step * step
    last: tl.constexpr = max(keys - step, 0)  # This block overlaps the one before it, to be full of real keys.
    key = last + tl.arange(0, step)[None, :]
    scores = tl.where(key < keys, tl.dot(queries, _block(k, batch, head, last).T) * scale, -float("inf"))
    shift = tl.maximum(least, tl.max(scores, 1))
    weights = tl.where(key >= whole, tl.exp2(scores - shift[:, None]), 0.0)
    totals, result = weights, tl.dot(weights.to(queries.dtype), _block(v, batch, head, last))
    for first in range(0, whole, step):
        weights = tl.exp2(tl.dot(queries, _block(k, batch, head, first).T) * scale - shift[:, None])
        totals += weights
        result = tl.dot(weights.to(queries.dtype), _block(v, batch, head, first), result)
    return result, tl.sum(totals, 1)


@triton.jit
def attend_block(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    blocks: tl.constexpr,
    heads: tl.constexpr,
    keys: tl.constexpr,
    scale: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    """Arguments describe [batch, heads, length, width]. `scale` is for base 2, and no weight may pass `largest`."""
    rows: tl.constexpr = q.block_shape[2]
    program = tl.program_id(0)
    batch, head, start = program // (blocks * heads), program // blocks % heads, program % blocks * rows
    queries, least = _block(q, batch, head, start), tl.full([rows], _LOWEST, tl.float32)
    result, total = _sweep(queries, k, v, batch, head, least, keys, scale)
    if tl.max(total) > largest:
        for first in tl.range(0, keys, k.block_shape[2], num_stages=1):
            scores = tl.dot(queries, _block(k, batch, head, first).T) * scale
            real = first + tl.arange(0, k.block_shape[2])[None, :] < keys
            least = tl.maximum(least, tl.max(tl.where(real, scores, _LOWEST), 1))
        # The other queries get the same shift as before, and so the same bits.
        result, total = _sweep(queries, k, v, batch, head, tl.where(total > largest, least, _LOWEST), keys, scale)
    result = (result * (1.0 / total)[:, None]).to(queries.dtype)
    out.store([batch, head, start, 0], result.reshape(1, 1, rows, out.block_shape[3]))
