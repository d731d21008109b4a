"""The GPU back end's operators. Each definition is plain PyTorch, and the reference for the kernel that replaces it."""

from typing import Any

import torch
from torch import Tensor

from rowforge.core.ops import bag
from rowforge.torch_compat import FakeTensor

FP8 = torch.float8_e4m3fn
FP8_LARGEST = torch.finfo(FP8).max
SMALLEST_SCALE = 2.0**-100


def take(x: Tensor, axis: int, ids: list[Tensor]) -> Tensor:
    """Indexes neighbouring axes of `x`, from `axis` on, with ids that are `checked`."""
    index: list[Any] = [*[slice(None)] * axis, *ids]
    return x[tuple(index)]


def bags(lookups: list[Any]) -> Tensor:
    """Pooled lookups side by side. Each has the arguments of `bag`."""
    return torch.cat([bag(*lookup) for lookup in lookups], dim=1)


def embeddings(tables: list[Tensor], ids: list[Tensor]) -> Tensor:
    """Side by side, for one id a row."""
    return torch.cat([torch.embedding(table, each.flatten()) for table, each in zip(tables, ids, strict=True)], dim=1)


MERGED = bags, embeddings


def mix(weight: Tensor, x: Tensor) -> Tensor:
    """`weight @ x[i]` for every i."""
    return torch.bmm(weight.expand(x.shape[0], -1, -1), x)


def gram(v: Tensor, x: Tensor) -> Tensor:
    return v @ x @ x.mT


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """From three of [batch, heads, length, width] to [batch, length, heads, width]."""
    return (torch.softmax(q.float() @ k.float().mT * scale, -1) @ v.float()).to(q.dtype).transpose(1, 2).contiguous()


def nearest(x: Tensor, weight: Tensor, bias: Tensor, largest: bool) -> Tensor:
    """For each row, which output of a linear layer is the smallest, or the largest."""
    scores = torch.nn.functional.linear(x, weight, bias)
    return scores.argmax(-1) if largest else scores.argmin(-1)


def row_scale(x: Tensor) -> Tensor:
    """What to divide each row by for it to span FP8's range."""
    return (x.float().abs().amax(-1, keepdim=True) / FP8_LARGEST).clamp_min(SMALLEST_SCALE)


def bound_scale(x: Tensor, bound: Tensor) -> Tensor:
    """`row_scale`, without reading `x`, in which no magnitude is above `bound`."""
    return row_scale(bound).expand(*x.shape[:-1], 1).contiguous()


def quantized(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).to(FP8)


def scaled_linear(
    x: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A linear layer on FP8 matrices that have a scale for each row."""
    if x.is_cuda and not isinstance(x, FakeTensor) and len(x):
        return torch.ops.aten._scaled_mm.default(x, weight.T, scale, weight_scale.T, bias, None, dtype, True)
    product = (x.float() * scale) @ (weight.float() * weight_scale).T
    return (product if bias is None else product + bias).to(dtype)
