"""The primitives that Inductor puts into its graphs, as plain ATen."""

from typing import Any

import torch
from torch import Tensor

from rowforge.readers.values import META, aten


def iota(length: int, *, start: int, step: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return torch.arange(start, start + length * step, step, dtype=dtype, device=META)


def random(size: list[int], _seed: Any, mode: str, **_: Any) -> Tensor:
    return torch.rand(size, device=META) if mode == "rand" else torch.randn(size, device=META)


def softmax_statistics(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    top = x.amax(dim, keepdim=True)
    return top, (x - top).exp().sum(dim, keepdim=True)


def _within(x: Tensor, indices: list[Any]) -> list[Any]:
    return [ids if ids is None else ids.clamp(-size, size - 1) for ids, size in zip(indices, x.shape, strict=False)]


def masked_index(x: Tensor, mask: Tensor, indices: list[Any], fill: Any) -> Tensor:
    return aten.index.Tensor(x, _within(x, indices)).masked_fill(~mask, fill)


def masked_accumulate(x: Tensor, mask: Tensor, indices: list[Any], values: Tensor) -> Tensor:
    return aten.index_put.default(x, _within(x, indices), torch.where(mask, values, 0), True)


def _window_starts(pooled: Tensor, axis: int, stride: list[int], padding: list[int]) -> Tensor:
    """Where each window begins along `axis`, which counts from the end."""
    starts = torch.arange(pooled.shape[axis], device=META) * stride[axis] - padding[axis]
    return starts.reshape(-1, *[1] * (-axis - 1))


def pool_with_offsets(x: Tensor, kernel: list[int], *options: Any) -> tuple[Tensor, Tensor]:
    """Max pooling that says where each maximum lies in its window, not in the whole input."""
    stride, padding, dilation, _ = options
    pool = aten.max_pool2d_with_indices if len(kernel) == 2 else aten.max_pool3d_with_indices
    values, rest = pool.default(x, kernel, *options)
    offsets, place = torch.zeros_like(rest), 1
    for axis in range(-1, -len(kernel) - 1, -1):
        position, rest = rest % x.shape[axis], rest // x.shape[axis]
        offsets = offsets + (position - _window_starts(values, axis, stride, padding)) // dilation[axis] * place
        place *= kernel[axis]
    return values, aten._to_copy.default(offsets, dtype=torch.int8)


def offsets_to_indices(offsets: Tensor, kernel: list[int], sizes: list[int], *options: list[int]) -> Any:
    stride, padding, dilation = options
    rest = offsets.long()
    indices, place = torch.zeros_like(rest), 1
    for axis in range(-1, -len(kernel) - 1, -1):
        step, rest = rest % kernel[axis], rest // kernel[axis]
        position = _window_starts(offsets, axis, stride, padding) + step * dilation[axis]
        indices = indices + position.clamp(0, sizes[axis] - 1) * place  # A stand-in may point into the padding.
        place *= sizes[axis]
    return indices


PRIMITIVES: dict[str, Any] = {
    "aten._unsafe_view": aten.reshape.default,
    "aten._unsafe_index": aten.index.Tensor,
    "aten._unsafe_index_put": aten.index_put.default,
    "aten._unsafe_masked_index": masked_index,
    "aten._unsafe_masked_index_put_accumulate": masked_accumulate,
    "prims._unsafe_index_put_": aten.index_put_.default,
    "prims._low_memory_max_pool_with_offsets": pool_with_offsets,
    "prims._low_memory_max_pool_offsets_to_indices": offsets_to_indices,
    "prims.iota": iota,
    "prims.fma": lambda a, b, c: a * b + c,
    "prims.prepare_softmax_online": softmax_statistics,
    "prims.convert_element_type": lambda x, dtype: aten._to_copy.default(x, dtype=dtype),
    "prims.device_put": lambda x, *_, **__: x,
    "prims.inductor_force_stride_order": lambda x, _strides: x,
    "prims.inductor_seeds": lambda count, _device: torch.zeros(count, dtype=torch.int64, device=META),
    "prims.inductor_seed": lambda _device: torch.zeros((), dtype=torch.int64, device=META),
    "prims.inductor_lookup_seed": lambda seeds, index: seeds[index],
    "prims.inductor_random": random,
    "prims.inductor_randint": lambda low, high, size, _seed: torch.randint(low, high, size, device=META),
}
