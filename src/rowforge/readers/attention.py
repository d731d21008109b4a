"""The attention kernels of particular devices, as plain attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rowforge.readers.values import Lost

_BOOKKEEPING = (Lost("an attention kernel's private state"),) * 7


def _scores(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = q.float() @ _heads_of(q, k).float().mT * _scale(q, scale)
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if bias is None else scores + bias


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _heads_of(q: Tensor, shared: Tensor) -> Tensor:
    return shared if shared.shape[1] == q.shape[1] else shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Any, p: float, causal: bool, scale: Any) -> tuple[Any, ...]:
    output = functional.scaled_dot_product_attention(q, _heads_of(q, k), _heads_of(q, v), bias, p, causal, scale=scale)
    # The kernels lay their output out with the heads inside the positions, and later views count on it.
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    return output, _scores(q, k, bias, causal, scale).logsumexp(-1), *_BOOKKEEPING


def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any, p: float, causal: bool, scale: Any
) -> tuple[Any, ...]:
    weights = _scores(q, k, bias, causal, scale).softmax(-1)
    kept = functional.dropout(torch.ones_like(weights), p) if p else 1.0
    by_weight = grad.float() @ _heads_of(q, v).float().mT * kept
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
    by_q = by_score @ _heads_of(q, k).float() * _scale(q, scale)
    by_k = by_score.mT @ q.float() * _scale(q, scale)
    by_v = (weights * kept).mT @ grad.float()
    by_k, by_v = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (by_k, by_v))
    return *(x.to(q.dtype) for x in (by_q, by_k, by_v)), None if bias is None else by_score.to(bias.dtype)


# A parameter that starts with _ goes unused, so its value may be lost.


def flash(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, _debug: bool = False,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _attend(q, k, v, attn_mask, dropout_p, is_causal, scale)


def cudnn(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, _with_sums: bool, dropout_p: float = 0.0,
    is_causal: bool = False, _debug: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _attend(q, k, v, bias, dropout_p, is_causal, scale)


def efficient(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    output, sums, *rest = cudnn(*args, **kwargs)
    return output, functional.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf), *rest


def flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _output: Any, _sums: Any, _q_starts: Any, _k_starts: Any,
    _longest_q: Any, _longest_k: Any, dropout_p: float, is_causal: bool, _seed: Any, _offset: Any,
    *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _gradients(grad, q, k, v, None, dropout_p, is_causal, scale)


def cpu_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _output: Any, _sums: Any, dropout_p: float, is_causal: bool,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _gradients(grad, q, k, v, attn_mask, dropout_p, is_causal, scale)


def efficient_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, _output: Any, _sums: Any, _seed: Any,
    _offset: Any, dropout_p: float, _wanted: Any, is_causal: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _gradients(grad, q, k, v, bias, dropout_p, is_causal, scale)


def cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _output: Any, _sums: Any, _seed: Any, _offset: Any,
    bias: Tensor | None, _q_starts: Any, _k_starts: Any, _longest_q: Any, _longest_k: Any, dropout_p: float,
    is_causal: bool, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    return _gradients(grad, q, k, v, bias, dropout_p, is_causal, scale)


KERNELS: dict[str, Any] = {
    "aten._scaled_dot_product_flash_attention": flash,
    "aten._scaled_dot_product_flash_attention_for_cpu": flash,
    "aten._scaled_dot_product_efficient_attention": efficient,
    "aten._scaled_dot_product_cudnn_attention": cudnn,
    "aten._scaled_dot_product_flash_attention_backward": flash_backward,
    "aten._scaled_dot_product_flash_attention_for_cpu_backward": cpu_backward,
    "aten._scaled_dot_product_efficient_attention_backward": efficient_backward,
    "aten._scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}
