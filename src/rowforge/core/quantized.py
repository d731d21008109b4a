"""PT2E's quantize and dequantize operators, written out as rounding, clamping and casts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
    steps = torch.round(_cast(x) * (1.0 / scale))
    return _cast((steps if _is_zero(zero) else steps + zero).clamp(low, high), dtype)


def dequantize(x: Tensor, scale: Any, zero: Any, *_range: Any, out_dtype: torch.dtype | None = None) -> Tensor:
    steps = _cast(x) if _is_zero(zero) else _cast(x) - zero
    return _cast(steps * scale, out_dtype or torch.float32)


def quantize_channels(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, *limits: Any) -> Tensor:
    return quantize(x, *_along(axis, x, scales, zeros), *limits)


def dequantize_channels(x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_range: Any, **to: Any) -> Tensor:
    return dequantize(x, *_along(axis, x, scales, zeros), **to)


def _cast(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """`to` would be recorded as it is, where these run below the dispatcher's decompositions."""
    return x if x.dtype == dtype else torch.ops.aten._to_copy.default(x, dtype=dtype)


def _is_zero(zero: Any) -> bool:
    return not isinstance(zero, Tensor) and not zero


def _along(axis: int, x: Tensor, *vectors: Tensor | None) -> list[Any]:
    return [None if v is None else v.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) for v in vectors]


PLAIN: dict[str, Callable[..., Tensor]] = {
    "quantized_decomposed.quantize_per_tensor": quantize,
    "quantized_decomposed.dequantize_per_tensor": dequantize,
    "quantized_decomposed.quantize_per_channel": quantize_channels,
    "quantized_decomposed.dequantize_per_channel": dequantize_channels,
}


def plain_form(target: Any) -> Callable[..., Tensor] | None:
    packet = getattr(target, "overloadpacket", None)
    return None if packet is None else PLAIN.get(str(packet))
