"""rowforge's own operators, each defined in plain PyTorch so that a graph runs eagerly after every pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rowforge.core.errors import OutOfRange
from rowforge.torch_compat import FakeTensor

DEEPEST = 1 << 16  # A sum of this many products of bytes fits in an int32.
RUNS = {8: 1, 7: 4}  # By the bits of a quantized input: how many pairs of its products fit in 16 bits.
SMALLEST_STEP = 1e-36
HEAP_SHARE = 64  # ATen's `topk` uses a heap when it keeps at most one value in so many.

WITHIN = "within"  # For `closed`: the offsets end with the last bag's end, and may leave out ids at either end.


def bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    padding: int | None,
    closed: bool | str,
) -> Tensor:
    """Pools rows of `table`. Without `offsets` a bag is the last axis of `ids`; `closed` offsets end with the total."""
    if offsets is not None and closed == WITHIN:
        if isinstance(offsets, FakeTensor):
            return table.new_empty((offsets.shape[0] - 1, table.shape[1]))
        part = slice(int(offsets[0]), int(offsets[-1]))
        return bag(
            table, ids[part], offsets - offsets[0], None if weights is None else weights[part], mode, padding, True
        )
    if offsets is not None:
        return functional.embedding_bag(
            ids,
            table,
            offsets,
            mode=mode,
            per_sample_weights=weights,
            include_last_offset=bool(closed),
            padding_idx=padding,
        )
    weights = None if weights is None else weights.reshape(-1, ids.shape[-1])
    pooled = functional.embedding_bag(
        ids.reshape(-1, ids.shape[-1]), table, mode=mode, per_sample_weights=weights, padding_idx=padding
    )
    return pooled.reshape(*ids.shape[:-1], table.shape[1])


def integer_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The exact int32 product of int8 or uint8 values with an int8 weight that is at most `DEEPEST` wide."""
    return functional.linear(x.double(), weight.double()).int()


def steps(bits: int) -> int:
    """Across a quantized row. One to spare lets zero fall on a step."""
    return 2**bits - 2


def quantized_linear(x: Tensor, weight: Tensor, bits: int) -> Tensor:
    """Rounds each row of `x` to 8 or 7 bits, with a scale of its own, for a product with an int8 weight.

    A row that isn't finite gives NaN. The weight has to be so small that every other pair of products, `RUNS[bits]`
    pairs at a time, adds up within 16 bits. CPUs without VNNI then multiply bytes directly, and never saturate.
    """
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = (high / steps(bits) - low / steps(bits)).clamp(min=SMALLEST_STEP)
    return functional.linear((x / step).round(), weight.float()) * step


def checked(ids: Tensor, limit: int, wraps: bool, label: str) -> Tensor:
    """`ids` as int64 in [0, limit). If it `wraps`, a negative id counts from the end."""
    ids = ids.long()
    ids = torch.where(ids < 0, ids + limit, ids) if wraps else ids
    if not isinstance(ids, FakeTensor) and bool(((ids < 0) | (ids >= limit)).any()):
        raise OutOfRange(f"{label}: an index is out of range for an axis of {limit}.")
    return ids


def best(x: Tensor, dim: int, count: int, largest: bool, stable: bool) -> Tensor:
    """Where the best values are, best first. Equals stay in order if `stable`, or else come as from ATen's heap."""
    if stable:
        return x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, count).contiguous()
    return x.topk(count, dim, largest).indices


def attend(query: Tensor, keys: Tensor, values: Tensor, biases: Tensor | None, lengths: Any, scale: float) -> Tensor:
    """Attention on tokens. `query` is [tokens, 1, heads, depth], and the others have a line for each key.

    `lengths` is how many queries and how many keys a sequence has.
    """
    heads, width = values.shape[1:]
    if isinstance(query, FakeTensor):
        return query.new_empty((query.shape[0], 1, heads, width))
    parts = (query[:, 0], lengths[0]), (keys, lengths[1]), (values, lengths[1])
    q, k, v = (x.unflatten(0, (len(x) // length, length)).transpose(1, 2) for x, length in parts)
    mask = None if biases is None else biases.unflatten(0, (len(k), lengths[1])).mT.unsqueeze(2)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(0, 1)[:, None]
