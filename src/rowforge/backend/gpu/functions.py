"""What a GPU's training graph calls in place of its products and gathers. AOTAutograd traces through all of it.

Padding and merging are written in differentiable operators, so the backward pass is padded and merged too.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from rowforge.backend.gpu import kernels

ALIGNED = 8  # Values in 16 bytes.
LARGE_WEIGHT = 1 << 21  # Below this, widening a gradient costs less than a call from Python.


def aligned(x: Tensor, dtype: torch.dtype, axis: int) -> Tensor:
    """As a concatenation, so that Inductor lets the kernel that makes `x` write straight into it."""
    shape = list(x.shape)
    if not shape[axis] % ALIGNED:
        return x.to(dtype)
    shape[axis] = -shape[axis] % (2 * ALIGNED)
    return torch.cat([x.to(dtype), x.new_zeros(shape, dtype=dtype)], axis)


def _joined(weights: Sequence[Tensor], depth: int) -> Tensor:
    joined = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
    pads = 0, depth - joined.shape[1], 0, -joined.shape[0] % ALIGNED
    return F.pad(joined, pads) if any(pads) else joined


def _parted(result: Tensor, weights: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Copies, which the model may view and write to as it did before. Inductor never makes them."""
    extents = [weight.shape[0] for weight in weights]
    spare = result.shape[axis] - sum(extents)
    if len(extents) == 1 and not spare:
        return [result]
    parts = result.split([*extents, spare] if spare else extents, axis)
    return [part.clone(memory_format=torch.contiguous_format) for part in parts[: len(extents)]]


def linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """Linear layers of one `aligned` input. Either all have a bias, or none."""
    weight, bias = _joined(weights, x.shape[-1]), None
    if biases:
        bias = F.pad(torch.cat(list(biases)), (0, len(weight) - sum(map(len, biases)))).to(x.dtype)
    if weight.requires_grad and weight.dtype is torch.float32 and weight.numel() >= LARGE_WEIGHT:
        result = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], len(weight)).clone()
    else:
        result = F.linear(x, weight.to(x.dtype), bias)
    return _parted(result, weights, -1)


def mixes(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`weight @ x` for each weight. Autograd would transpose `x` in memory, and each gradient back."""
    return _parted(_Mix.apply(_joined(weights, x.shape[1]), x), weights, 1)


def from_mix(mixed: Tensor, bias: Tensor | None) -> Tensor:
    """For a mix that was written as a linear layer on the transposed input."""
    return (mixed.mT if bias is None else mixed.mT + bias.to(mixed.dtype)).clone(memory_format=torch.contiguous_format)


def gram(v: Tensor, parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
    """`v @ x @ x.mT`, where `x` joins the first `counts` rows of its `aligned` parts and is never made."""
    rank, dtype = v.shape[1], parts[0].dtype
    columns = [
        F.pad(piece.to(dtype), (0, part.shape[1] - count, 0, -rank % ALIGNED)).contiguous()
        for piece, part, count in zip(v.split(list(counts), 2), parts, counts, strict=True)
    ]
    results = _Gram.apply(*columns, *parts)
    return torch.cat([result[:, :rank, :count] for result, count in zip(results, counts, strict=True)], 2)


def gather(x: Tensor, ids: Tensor) -> Tensor:
    return _Gather.apply(x, ids)


class _Linear(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, narrow := weight.to(x.dtype))
        return F.linear(x, narrow, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, narrow), (of_x, _, of_bias) = context.saved_tensors, context.needs_input_grad
        return (
            gradient @ narrow if of_x else None,
            kernels.weight_gradient(gradient, x),
            gradient.sum(0) if of_bias else None,
        )


class _Mix(Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, x: Tensor) -> Tensor:
        context.save_for_backward(narrow := weight.to(x.dtype), x)
        return torch.bmm(narrow.expand(x.shape[0], -1, -1), x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        (narrow, x), (of_weight, of_x) = context.saved_tensors, context.needs_input_grad
        return (
            kernels.summed_products(gradient, x) if of_weight else None,
            torch.bmm(narrow.T.expand(x.shape[0], -1, -1), gradient) if of_x else None,
        )


def _summed(lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    first, *others = map(torch.bmm, lefts, rights)
    return sum(others, first)


class _Gram(Function):
    @staticmethod
    def forward(context: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        columns, parts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        context.save_for_backward(inner := _summed(columns, parts), *operands)
        return tuple(torch.bmm(inner, part.mT) for part in parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """X is used twice. One product gives the sum of its two gradients, so that only one is ever stored."""
        inner, *operands = context.saved_tensors
        columns, parts = operands[: len(gradients)], operands[len(gradients) :]
        of_inner = _summed(gradients, parts)
        both = torch.cat([of_inner, inner], 1)
        of_parts = [torch.bmm(torch.cat(pair, 1).mT, both) for pair in zip(columns, gradients, strict=True)]
        return *(torch.bmm(of_inner, part.mT) for part in parts), *of_parts


class _Gather(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, ids: Tensor) -> Tensor:
        context.save_for_backward(ids)
        context.shape = x.shape
        return x[ids]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        """Gathers by the same ids sort them once, since the partitioner merges equal calls."""
        order, starts = kernels.segments(*context.saved_tensors, context.shape[0])
        return kernels.segment_sums(gradient.flatten(1), order, starts).view(context.shape), None
