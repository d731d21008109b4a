"""Memory on huge pages, for weights and scratch. With small pages, random lookups mostly wait on page tables."""

import ctypes
import math
import mmap
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_HUGE_PAGE = 1 << 21


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    # From the allocator, which reuses what a call with live weights frees. A new mapping would fault again.
    room = torch.empty(size + 2 * _HUGE_PAGE, dtype=torch.uint8, device="cpu")
    start = -room.data_ptr() % _HUGE_PAGE
    _madvise(room.data_ptr() + start, size - size % -_HUGE_PAGE, mmap.MADV_HUGEPAGE)
    return torch.from_numpy(room.numpy()[start : start + size]).view(dtype).view(shape)


def _madvise(address: int, size: int, advice: int) -> None:
    """It may fail, as where the kernel has no huge pages, and then small ones do."""
    _libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def snapshot(tensor: Tensor) -> Tensor:
    """A copy that holds nothing of the original."""
    if not _is_large_and_plain(tensor):
        return tensor.detach().clone()
    copy = allocate(tensor.shape, tensor.dtype)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)  # On this thread alone, and without the GIL.
    return copy


def _is_large_and_plain(x: Any) -> bool:
    dense = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided and not x.is_quantized
    return dense and x.nbytes >= _HUGE_PAGE and x.is_contiguous() and not x.is_neg() and not x.is_conj()


class Snapshots(ThreadPoolExecutor):
    """Copies large weights in the background. Gigabytes of tables take as long as the rest of compiling does."""

    def __init__(self, weights: Iterable[Any]) -> None:
        super().__init__(max(torch.get_num_threads() - 1, 1))
        large = {id(weight): weight for weight in weights if _is_large_and_plain(weight)}
        self._pending = {key: self.submit(snapshot, weight) for key, weight in large.items()}
        self._originals = large  # Or their ids could be used again.

    def take(self, weight: Tensor) -> Tensor:
        pending = self._pending.pop(id(weight), None)
        return snapshot(weight) if pending is None or pending.cancel() else pending.result()

    def __exit__(self, *_: object) -> None:
        self.shutdown(cancel_futures=True)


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
