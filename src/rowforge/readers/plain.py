"""Plain equivalents of the operators that belong to one vendor, one device or one compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rowforge.core import quantized
from rowforge.core.quantized import dequantize, dequantize_channels, quantize
from rowforge.readers.attention import KERNELS
from rowforge.readers.inductor import PRIMITIVES
from rowforge.readers.values import aten

# A parameter that starts with _ goes unused, so its value may be lost.
PLAIN: dict[str, Callable[..., Any]] = {
    **KERNELS,
    **PRIMITIVES,
    **quantized.PLAIN,
    "mkl._mkl_linear": lambda x, _packed, weight, bias, _batch: functional.linear(x, weight, bias),
    "mkl._mkl_reorder_linear_weight": lambda weight, *_: weight,
    "mkldnn._reorder_linear_weight": lambda weight, *_: weight,
    "mkldnn._reorder_convolution_weight": lambda weight, *_: weight,
    "onednn.qconv_prepack": lambda weight, *_: weight,
    "onednn.qlinear_prepack": lambda weight, *_: weight.t(),
}
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "none": lambda x: x,
    "swish": functional.silu,
    **{name: getattr(functional, name) for name in ("relu", "leaky_relu", "hardtanh", "hardswish", "hardsigmoid")},
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
_COMBINATIONS: dict[str, Any] = {
    "add": torch.add,
    "sum": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
}


def plain(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        PLAIN.update(dict.fromkeys(names, function))
        return function

    return register


@plain("aten.cudnn_batch_norm")
def cudnn_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *aten.native_batch_norm.default(x, *rest), x.new_empty(0, dtype=torch.uint8)


def _activate(x: Tensor, name: str | None, scalars: list[Any], algorithm: str | None) -> Tensor:
    if name == "gelu":
        return functional.gelu(x, approximate=algorithm or "none")
    return _ACTIVATIONS[name or "none"](x, *scalars)


@plain("mkldnn._linear_pointwise")
def fused_linear(x: Tensor, *rest: Any) -> Tensor:
    if len(rest) == 4:
        other, weight, bias, combination = rest
        return _COMBINATIONS[combination](functional.linear(x, weight, bias), other)
    weight, bias, *activation = rest
    return _activate(functional.linear(x, weight, bias), *activation)


@plain("mkldnn._convolution_pointwise")
def fused_convolution(x: Tensor, *rest: Any) -> Tensor:
    other, rest = (rest[0], rest[1:]) if len(rest) == 12 else (None, rest)
    weight, bias, padding, stride, dilation, groups, *tail = rest
    y = torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    if other is not None:
        combination, alpha, *tail = tail
        y = _COMBINATIONS[combination](y, other if alpha is None else other * alpha)
    return _activate(y, *tail)


@plain("mkldnn._convolution_pointwise_")
def fused_convolution_into(other: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return other.copy_(fused_convolution(x, other, *rest))


@plain("onednn.qlinear_pointwise")
def quantized_linear(
    x: Tensor, scale: Any, zero: Any, packed: Tensor, scales: Tensor, zeros: Any, *rest: Any
) -> Tensor:
    other, (bias, *tail) = (rest[0], rest[1:]) if len(rest) == 12 else (None, rest)
    y = dequantize(x, scale, zero) @ dequantize_channels(packed, scales, zeros, 1)
    return _finish(y if bias is None else y + bias, other, x.dtype, *tail)


@plain("onednn.qconv_pointwise", "onednn.qconv2d_pointwise")
def quantized_convolution(
    x: Tensor, scale: Any, zero: Any, weight: Tensor, scales: Tensor, zeros: Any, *rest: Any
) -> Tensor:
    other, (bias, stride, padding, dilation, groups, *tail) = (rest[0], rest[1:]) if len(rest) == 16 else (None, rest)
    real = dequantize(x, scale, zero), dequantize_channels(weight, scales, zeros, 0)
    y = torch.convolution(*real, bias, stride, padding, dilation, False, [0] * len(stride), groups)
    return _finish(y, other, x.dtype, *tail)


def _finish(y: Tensor, other: Any, usual: torch.dtype, scale: float, zero: int, dtype: Any, *tail: Any) -> Tensor:
    """What oneDNN fuses after a quantized product: a second operand, an activation and requantization."""
    if other is not None:
        y = _COMBINATIONS[tail[2]](y, other if other.is_floating_point() else dequantize(other, tail[0], tail[1]))
    y, dtype = _activate(y, *tail[-3:]), dtype or usual
    if dtype.is_floating_point:
        return y if y.dtype == dtype else y.to(dtype)
    return quantize(y, scale, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)


@plain("ipex.merged_bags")
def merged_bags(
    tables: list[Tensor], scales: list[Tensor], ids: list[Tensor], offsets: list[Tensor], dense: Tensor, *output: Any
) -> Tensor:
    scale, zero = output
    # Sums of int8 are exact in float32, so each table's scale applies after pooling.
    pooled = [
        functional.embedding_bag(table_ids, table.float(), starts, mode="sum") * table_scale
        for table, table_scale, table_ids, starts in zip(tables, scales, ids, offsets, strict=True)
    ]
    return quantize(torch.cat([dense, *pooled], 1), scale, zero, -128, 127, torch.int8)
