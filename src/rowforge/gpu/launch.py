"""Compiles a generated kernel for fixed argument types, so that no size or address can make a call compile."""

import hashlib
import linecache
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import ASTSource

from rowforge.gpu import maths
from rowforge.gpu.attention_kernels import attend_block
from rowforge.gpu.lookup_kernels import check, fetch, pool
from rowforge.gpu.search import search

ALIGNMENT = 16
_TENSORS = {Tensor, torch.nn.Parameter}  # Triton itself takes any other kind, more slowly.
_loading = threading.Lock()  # compute-sanitizer crashes when many threads load code at once.
_CALLED = (
    pool,
    fetch,
    check,
    search,
    attend_block,
    maths.sigmoid,
    maths.rough_sigmoid,
    maths.tanh,
    maths.largest,
    maths.gelu,
    maths.near,
    maths.wave,
    maths.rough_wave,
)
_POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.bool: "*u1",
    torch.int64: "*i64",
    torch.int8: "*i8",
    torch.int32: "*i32",
}


class Context(Protocol):
    """What a call lends to its kernels."""

    @property
    def fault(self) -> Tensor: ...

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


class Parameter(NamedTuple):
    """A pointer to `dtype`, or without one an integer. With a `block`, a descriptor that moves such blocks."""

    name: str
    dtype: torch.dtype | None = None
    aligned: bool = True
    block: tuple[int, ...] = ()

    @property
    def type(self) -> str:
        if self.dtype is None:
            return "i64"
        return f"tensordesc<{_POINTERS[self.dtype][1:]}{list(self.block)}>" if self.block else _POINTERS[self.dtype]


@dataclass(frozen=True)
class Source:
    name: str
    parameters: tuple[Parameter, ...]
    lines: tuple[str, ...]
    warps: int = 4
    stages: int = 1

    def __str__(self) -> str:
        header = f"def {self.name}({', '.join(parameter.name for parameter in self.parameters)}):"
        return "\n    ".join([header, *self.lines]) + "\n"


def compile_for(source: Source, target: Any = None) -> Any:
    """By default for the current device."""
    signature = {each.name: each.type for each in source.parameters}
    aligned = [index for index, each in enumerate(source.parameters) if each.aligned and each.type.startswith("*")]
    hints = {(index,): [["tt.divisibility", ALIGNMENT]] for index in aligned}
    options = {"num_warps": source.warps, "num_stages": source.stages}
    return triton.compile(ASTSource(triton.JITFunction(_define(source)), signature, {}, hints), target, options)


class Binary:
    def __init__(self, source: Source, device: torch.device) -> None:
        self._interpreted = device.type == "cpu"
        if self._interpreted:
            self._kernel, self._dtypes = triton.jit(_define(source)), [each.dtype for each in source.parameters]
            return
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # Gives this thread the device's context.
            self._kernel = compile_for(source)
            with _loading:
                self._kernel[1, 1, 1]  # Loads the code, and builds its launcher.
        self._stream = partial(triton.runtime.driver.active.get_current_stream, device.index)

    def launch(self, programs: int, *arguments: Any) -> None:
        if programs and self._interpreted:
            # The interpreter would take its types from the arguments, and so hide what compiled code gets wrong.
            assert [getattr(getattr(x, "base", x), "dtype", None) for x in arguments] == self._dtypes
            self._kernel[programs, 1, 1](*arguments)
        elif programs:  # With addresses, since Triton would ask the driver about each tensor.
            numbers = [x.data_ptr() if type(x) in _TENSORS else x for x in arguments]
            self._kernel[programs, 1, 1](*numbers, stream=self._stream())


@cache
def binary(source: Source, device: torch.device) -> Binary:
    return Binary(source, device)


def dense(x: Tensor) -> Tensor:
    """`x` as kernels take it to be: contiguous and aligned."""
    if x.is_contiguous() and not x.data_ptr() % ALIGNMENT:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _define(source: Source) -> Any:
    """Triton reads a function's text through `inspect`, which looks in the line cache."""
    text = str(source)
    file = f"<rowforge {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": tl} | {function.__name__: function for function in _CALLED}
    exec(compile(text, file, "exec"), scope)
    return scope[source.name]
