import subprocess
import sys

SCATTERED = """
import ctypes, mmap

import torch
from llvmlite import binding

import rowforge

link = binding.JITLibraryBuilder.link


def link_among_holes(*args):
    '''The only free pages near the libraries are single ones, and all longer runs are gigabytes away.'''
    gulf, pages = mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE, prot=0), []
    address = lambda page: ctypes.addressof(ctypes.c_char.from_buffer(page))
    while len(pages) < 2 or abs(address(pages[0]) - address(pages[-1])) < len(gulf):
        pages.append(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
    pages[0].close()
    binding.JITLibraryBuilder.link = link
    return link(*args)


binding.JITLibraryBuilder.link = link_among_holes
rowforge.compile(torch.nn.Sequential(torch.nn.Linear(100, 130), torch.nn.GELU()).eval(), (torch.randn(4, 100),))
"""


def test_code_reaches_its_constants_however_memory_is_scattered():
    run = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
