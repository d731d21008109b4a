"""Memory beside pages that can't be touched, so that a stray read or write kills the process."""

import ctypes
import mmap
from itertools import cycle

import torch

from rowforge.cpu.kernel import Cpu, NativeKernel

_mprotect = ctypes.CDLL(None).mprotect


def against_a_wall(tensor, *, after):
    if not tensor.numel():
        return tensor
    pages = -(-tensor.nbytes // mmap.PAGESIZE)
    region = mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for page in (0, pages + 1):
        assert _mprotect(ctypes.c_void_p(base + page * mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    offset = (pages + 1) * mmap.PAGESIZE - tensor.nbytes if after else mmap.PAGESIZE
    copy = torch.frombuffer(region, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return copy.view(tensor.shape).copy_(tensor)


class Walled(Cpu):
    """Its kernels' weights, inputs and outputs end at a wall, but on every third call the last two start at one."""

    def kernel(self, program):
        return _Kernel(program, self.target, self.threads)


class _Kernel(NativeKernel):
    def __init__(self, *args):
        super().__init__(*args)
        self._sides = cycle((True, True, False))

    def bind(self, *fixed):
        return super().bind(*(against_a_wall(x, after=True) for x in fixed))

    def run(self, bound, rows, *varying):
        self._after = next(self._sides)
        return super().run(bound, rows, *(against_a_wall(x, after=self._after) for x in varying))

    def _outputs_for(self, rows):
        return [lambda make=make: against_a_wall(make(), after=self._after) for make in super()._outputs_for(rows)]
