"""The GPU back end's operators. Each definition is plain PyTorch, and the reference for the kernel that replaces it."""

from typing import Any

import torch
from torch import Tensor

from rowforge.core.errors import OutOfRange
from rowforge.core.ops import bag
from rowforge.torch_compat import FakeTensor


def checked(ids: Tensor, limit: int, wraps: bool, label: str) -> Tensor:
    """`ids` as int64 in [0, limit). If it `wraps`, a negative id counts from the end."""
    ids = ids.long()
    ids = torch.where(ids < 0, ids + limit, ids) if wraps else ids
    if not isinstance(ids, FakeTensor) and bool(((ids < 0) | (ids >= limit)).any()):
        raise OutOfRange(f"{label}: an index is out of range for an axis of {limit}.")
    return ids


def take(x: Tensor, axis: int, ids: list[Tensor]) -> Tensor:
    """Indexes neighbouring axes of `x`, from `axis` on, with ids that are `checked`."""
    return x[(*[slice(None)] * axis, *ids)]


def bags(lookups: list[Any]) -> Tensor:
    """Pooled lookups side by side. Each has the arguments of `bag`."""
    return torch.cat([bag(*lookup) for lookup in lookups], dim=1)


def mix(weight: Tensor, x: Tensor) -> Tensor:
    """`weight @ x[i]` for every i. Columns of `weight` beyond those needed are there only to align its rows."""
    return torch.bmm(weight[:, : x.shape[1]].expand(x.shape[0], -1, -1), x)


def gram(v: Tensor, x: Tensor) -> Tensor:
    return v @ x @ x.mT
