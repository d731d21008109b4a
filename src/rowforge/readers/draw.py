"""Draws stand-in values. It needs PyTorch alone, because scripts carry a copy of it."""

import random

import torch


def stand_in(
    name: str,
    seed: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    kind: str = "normal",
    mean: float = 0.0,
    spread: float = 1.0,
    limit: int = 0,
    strides: tuple[int, ...] | None = None,
) -> torch.Tensor:
    """The values depend on the name and the seed alone. `limit` is a table's rows, or the number of ids in all bags."""
    generator = torch.Generator().manual_seed(random.Random(f"{seed} {name}").getrandbits(32))
    if kind == "ids":
        values = torch.randint(max(limit, 1), shape, generator=generator)
    elif kind in ("offsets", "offsets with end"):
        bags = max(shape[-1] - (kind != "offsets"), 1)
        shift = (torch.rand(shape, generator=generator, dtype=torch.float64) - 0.5) / 2
        values = ((torch.arange(shape[-1]) + shift) * limit / bags).round().clamp(0, limit)
        values[..., :1], values[..., bags:] = 0, limit
    elif kind == "mask":
        values = torch.randint(2, shape, generator=generator)
        if shape and shape[-1] > 1:  # Whichever value hides a position, no row is all hidden.
            values[..., 0], values[..., -1] = 1, 0
    elif kind == "positive":
        values = torch.empty(shape).uniform_(0.5 * spread, 1.5 * spread, generator=generator)
    else:
        values = torch.empty(shape).normal_(mean, spread, generator=generator)
        if dtype in (torch.int8, torch.uint8):
            values.round_().clamp_(-127 if dtype == torch.int8 else 0, torch.iinfo(dtype).max)
    values = values.to(dtype)
    if strides is None:
        return values
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    spaced = values.flatten().repeat(-(-span // values.numel())).as_strided(shape, strides)
    return spaced if 0 in strides or span < values.numel() else spaced.copy_(values)
