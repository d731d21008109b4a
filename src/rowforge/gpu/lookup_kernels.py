"""The Triton functions that read ids. No id is used as an address before it has been compared with its limit."""

import triton
import triton.language as tl

from rowforge.gpu import faults

_SITES = tl.constexpr(faults.SITES)
_LARGEST = tl.constexpr(faults.LARGEST)


@triton.jit
def report(fault: tl.tensor, site: tl.tensor, found: tl.tensor, wrong: tl.tensor) -> None:
    word = tl.minimum(tl.maximum(found, -_LARGEST), _LARGEST) * _SITES + site
    tl.store(fault + tl.zeros_like(word), word, mask=wrong)


@triton.jit
def check(
    out: tl.tensor,
    fault: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    site: tl.tensor,
    wraps: tl.constexpr,
    block: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    given = tl.load(ids + at, mask=at < count, other=0).to(tl.int64)
    found = given
    if wraps:
        found = tl.where(given < 0, given + limit, given)
    wrong = (found < 0) | (found >= limit)
    report(fault, site, given, wrong & (at < count))
    tl.store(out + at, tl.where(wrong, 0, found), mask=at < count)


@triton.jit
def fetch(
    out: tl.tensor,
    fault: tl.tensor,
    site: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    limit: tl.tensor,
    ids: tl.tensor,
    stride: tl.tensor,
    pitch: tl.constexpr,
    width: tl.constexpr,
    lanes: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Looks up one id for each of `depth` rows, whose results are `pitch` apart."""
    row, column = first + tl.arange(0, depth)[:, None], tl.arange(0, lanes)[None, :]
    found = tl.load(ids + row * stride, mask=row < rows, other=0).to(tl.int64)
    valid = (found >= 0) & (found < limit)
    report(fault, site, found, ~valid)
    values = tl.load(table + found * width + column, mask=valid & (column < width), other=0)
    tl.store(out + row * pitch + column, values, mask=(row < rows) & (column < width))


@triton.jit
def pool(
    out: tl.tensor,
    fault: tl.tensor,
    site: tl.tensor,
    bag: tl.tensor,
    bags: tl.tensor,
    table: tl.tensor,
    limit: tl.tensor,
    padding: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    width: tl.constexpr,
    lanes: tl.constexpr,
    depth: tl.constexpr,
    closed: tl.constexpr,
    mean: tl.constexpr,
) -> None:
    """Pools one bag, `depth` ids at a time. A bad id is reported as `site`, and a bad offset as the next."""
    if offsets is None:
        length = count // bags
        start = bag * length
    else:
        start = tl.load(offsets + bag).to(tl.int64)
        bounded = bag + 1 < bags + closed
        end = tl.where(bounded, tl.load(offsets + bag + 1, mask=bounded, other=0).to(tl.int64), count)
        bad_start = (start < 0) | (start > count) | ((bag == 0) & (start != 0))
        bad_end = (end < start) | (end > count) | ((bag + 1 == bags) & (end != count))
        report(fault, site + 1, tl.where(bad_start, start, end), bad_start | bad_end)
        length = tl.where(bad_start | bad_end, 0, end - start)
    step, column = tl.arange(0, depth)[:, None], tl.arange(0, lanes)[None, :]
    total = tl.zeros([depth, lanes], tl.float32)
    pooled = tl.zeros([depth, 1], tl.int32)
    stray = tl.zeros([depth, 1], tl.int64)
    # Ids are read a step ahead, so that a step waits for memory once and not twice.
    ahead = tl.load(ids + start + step, mask=step < length, other=0).to(tl.int64)
    first = length * 0
    while first < length:
        found, at = ahead, first + step
        ahead = tl.load(ids + start + at + depth, mask=at + depth < length, other=0).to(tl.int64)
        valid = (found >= 0) & (found < limit)
        stray = tl.where(valid, stray, found)
        used = (at < length) & valid & (found != padding)
        rows = tl.load(table + found * width + column, mask=used & (column < width), other=0).to(tl.float32)
        if weights is not None:
            rows *= tl.load(weights + start + at, mask=used, other=0).to(tl.float32)
        total += rows
        pooled += used.to(tl.int32)
        first += depth
    report(fault, site, stray, stray != 0)
    result = tl.sum(total, 0, keep_dims=True)
    if mean:
        result /= tl.maximum(tl.sum(pooled), 1).to(tl.float32)
    tl.store(out + column, result, mask=column < width)
