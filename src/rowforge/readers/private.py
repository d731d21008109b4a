"""The private parts of PyTorch that the readers use."""

from typing import Any

import torch
from torch._ops import OpOverloadPacket

from rowforge.torch_compat import OpOverload

__all__ = ["OpOverloadPacket"]

# Where PyTorch's printers say that built-in tensor functions live.
BUILT_IN_FUNCTIONS = {
    "torch._C._nn": torch._C._nn,
    "torch._C._linalg": torch._C._linalg,  # type: ignore[attr-defined]
    "torch._C._fft": torch._C._fft,  # type: ignore[attr-defined]
    "torch._C._special": torch._C._special,  # type: ignore[attr-defined]
    "torch._VF": torch._C._VariableFunctions,
    "torch._VariableFunctionsClass": torch._C._VariableFunctions,
}


def is_dispatched(op: OpOverload) -> bool:
    """False for TorchScript's own built-ins, which print, save files and work on strings."""
    return torch._C._dispatch_has_kernel(op.name())


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device_type.upper()}")


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def unrecorded() -> Any:
    """Operators inside this context reach no dispatch mode."""
    return torch._C._DisableTorchDispatch()


def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for products in a half-precision dtype."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()
