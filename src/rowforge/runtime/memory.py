"""Memory on huge pages, for weights and scratch. With small pages, random lookups mostly wait on page tables."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE_PAGE = 1 << 21


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    region = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(region)) % _HUGE_PAGE
    return torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=start).view(shape)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that holds nothing of the original."""
    if not tensor.is_cpu or type(tensor.data) is not Tensor or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor.detach().clone()
    if not tensor.is_contiguous():
        return tensor.detach().clone()
    return allocate(tensor.shape, tensor.dtype).copy_(tensor.detach())


class Arena:
    """Scratch memory. It belongs to one call at a time, since calls run without the GIL."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = allocate((size,), torch.uint8)
        self.address = self.memory.data_ptr()
        self.words = (ctypes.c_int64 * (size // 8)).from_address(self.address)

    @staticmethod
    def of(size: int) -> "Arena":
        """Append it to `arenas` when the call is over."""
        try:
            arena = arenas.pop()
        except IndexError:
            return Arena(size)
        return arena if arena.size >= size else Arena(size)


arenas: list[Arena] = []
