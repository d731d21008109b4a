"""The Triton functions that read ids. No id is used as an address before it has been compared with its limit."""

import triton
import triton.language as tl

from rowforge.gpu import faults

_SITES = tl.constexpr(faults.SITES)
_LARGEST = tl.constexpr(faults.LARGEST)
_IN_FLIGHT = tl.constexpr(8)  # Rows of each bag that are asked for before the first is waited for.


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
    stride: tl.constexpr,
    closed: tl.constexpr,
    mean: tl.constexpr,
) -> None:
    """Pools a column of bags. A bad id is reported as `site`, and a bad offset as the next."""
    live = bag < bags
    if offsets is None:
        start = bag * (count // bags)
        end = start + count // bags
    else:
        start = tl.load(offsets + bag, mask=live, other=0).to(tl.int64)
        bounded = live & (bag + 1 < bags + closed)
        end = tl.where(bounded, tl.load(offsets + bag + 1, mask=bounded, other=0).to(tl.int64), count)
        bad_start = (start < 0) | (start > count) | ((bag == 0) & (start != 0))
        bad_end = (end < start) | (end > count) | ((bag + 1 == bags) & (end != count))
        report(fault, site + 1, tl.where(bad_start, start, end), live & (bad_start | bad_end))
        live = live & ~(bad_start | bad_end)
    length = tl.where(live, end - start, 0)
    column = tl.arange(0, lanes)[None, :]
    total = tl.zeros([bag.shape[0], lanes], tl.float32)
    pooled = tl.zeros_like(bag)
    stray = tl.zeros_like(bag)
    longest = tl.max(length)
    first = longest * 0
    while first < longest:
        for step in tl.static_range(_IN_FLIGHT):
            within = first + step < length
            found = tl.load(ids + start + first + step, mask=within, other=0).to(tl.int64)
            valid = (found >= 0) & (found < limit)
            stray = tl.where(valid, stray, found)
            used = within & valid & (found != padding)
            row = tl.load(table + found * width + column, mask=used & (column < width), other=0).to(tl.float32)
            if weights is not None:
                row *= tl.load(weights + start + first + step, mask=used, other=0).to(tl.float32)
            total += row
            pooled += used.to(tl.int64)
        first += _IN_FLIGHT
    report(fault, site, stray, stray != 0)
    if mean:
        total /= tl.maximum(pooled, 1).to(tl.float32)
    tl.store(out + bag * stride + column, total, mask=(bag < bags) & (column < width))
