"""Writes autocast out as casts. Its rules differ between devices, and meta tensors ignore it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rowforge.core.allowed import name_of
from rowforge.core.trees import leaves
from rowforge.torch_compat import OpOverload, has_autocast_rule

HALVES = (torch.bfloat16, torch.float16)
_NARROWED = {
    *("linear", "matmul", "mm", "bmm", "mv", "addmm", "addmv", "addr", "addbmm", "baddbmm", "einsum", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "conv_tbc"),
    *("convolution", "_convolution", "scaled_dot_product_attention", "linalg_vecdot", "linalg_multi_dot"),
}
_PROMOTED = {
    *("cat", "stack", "index_copy", "index_put", "scatter_add", "addcdiv", "addcmul", "atan2", "bilinear", "cross"),
    *("dot", "vdot", "grid_sampler", "tensordot"),
}


@dataclass(frozen=True)
class Autocast:
    device_type: str
    dtype: torch.dtype


def can_narrow(op: OpOverload) -> bool:
    return name_of(op) in _NARROWED


def can_widen(op: OpOverload) -> bool:
    """On some device, in some release."""
    return name_of(op) == "rms_norm" or any(has_autocast_rule(op, device) for device in ("cpu", "cuda"))


def is_cast(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (*HALVES, torch.float32)


def operand_dtype(op: OpOverload, args: Any, mode: Autocast | None, printed: torch.dtype | None) -> torch.dtype | None:
    """What to cast the operands to. `printed` is the dtype that the dump gives the result, and overrules the lists."""
    dtypes = {leaf.dtype for leaf in leaves(args) if is_cast(leaf)}
    if not dtypes:
        return None
    if can_narrow(op):
        if printed in HALVES and dtypes != {printed}:
            return printed
        return mode.dtype if mode and printed != torch.float32 else None
    if printed == torch.float32:
        return printed if dtypes != {printed} and can_widen(op) else None
    if mode is None or printed is not None or not has_autocast_rule(op, mode.device_type):
        return None
    return None if name_of(op) in _PROMOTED and len(dtypes) == 1 else torch.float32
