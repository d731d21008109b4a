"""Reads annotations such as `f32[s0, 64][64, 1]cuda:0`."""

import re
from typing import Any

import torch

from rowforge.readers import devices
from rowforge.readers.listing import Annotation, NumberType, Size, TensorType
from rowforge.readers.text import Line, split_commas

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "c64": torch.complex64,
    "c128": torch.complex128,
    "i64": torch.int64,
    "i32": torch.int32,
    "i16": torch.int16,
    "i8": torch.int8,
    "u64": torch.uint64,
    "u32": torch.uint32,
    "u16": torch.uint16,
    "u8": torch.uint8,
    "b8": torch.bool,
}
_SHORT_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_TENSOR = re.compile(r"(\w+) ?\[([^][]*)\](?:\[([^][]*)\])?([\w:]*)")


def parse(line: Line) -> Annotation:
    """None for what says nothing about a value, such as `torch.Tensor`."""
    text = line.text.strip("\"' ")
    if text.startswith("Sym(") and text.endswith(")"):
        return NumberType(text[4:-1])
    match = _TENSOR.fullmatch(text)
    if not match or match[1] not in DTYPES:
        return None
    strides = None if match[3] is None else sizes(Line(line.number, match[3]))
    return TensorType(DTYPES[match[1]], sizes(Line(line.number, match[2])), strides, devices.parse(match[4]))


def sizes(line: Line) -> tuple[Size, ...]:
    return tuple(int(size) if re.fullmatch(r"[0-9]{1,18}", size) else size for size in split_commas(line))


def describe(dtype: Any, shape: Any) -> str:
    return f"{_SHORT_NAMES.get(dtype, dtype)}{list(shape)}"
