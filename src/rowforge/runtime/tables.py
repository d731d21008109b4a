"""Stores an embedding table in int8 or bfloat16."""

import torch
from torch import Tensor

from rowforge.rewrites.precision import DTYPES, scales_of
from rowforge.runtime.memory import allocate

_PIECE = 1 << 18  # Values at a time, so that no second float copy of a table ever exists.


def narrow_table(name: str, table: Tensor, precision: str) -> dict[str, Tensor]:
    """In int8 each column has a step, which keeps a row whole in its cache lines. No value is clipped."""
    table, dtype = table.detach(), DTYPES[precision]
    narrow = allocate(table.shape, dtype) if table.is_cpu else torch.empty_like(table, dtype=dtype)
    if dtype is not torch.int8:
        return {name: narrow.copy_(table)}
    rows = max(_PIECE // table.shape[1], 1)
    largest = torch.stack([piece.abs().amax(0) for piece in table.split(rows)]).amax(0)
    steps = (largest.float() / 127).clamp(min=torch.finfo(torch.float32).tiny)
    for piece, place in zip(table.split(rows), narrow.split(rows), strict=True):
        place.copy_((piece / steps).round_())
    return {name: narrow, scales_of(name): steps}
