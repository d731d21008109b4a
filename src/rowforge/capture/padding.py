"""nn.TransformerEncoder zeroes padded positions, on a path through nested tensors that no trace takes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def zeroing_padding(model: nn.Module) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                _hook(module, hooks)
        yield


def _hook(encoder: nn.TransformerEncoder, hooks: ExitStack) -> None:
    inside: list[None] = []  # A model may also call the layers itself.

    def zero(_: nn.Module, args: Any, given: dict[str, Any], output: Tensor) -> Tensor:
        if not inside or given.get("src_key_padding_mask") is None or given.get("src_mask") is not None:
            return output
        if output.ndim != 3 or not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled("cuda"):
            return output
        padded = given["src_key_padding_mask"] != 0
        if getattr(encoder, "mask_check", True):  # It takes that path only if all the batch's padding is at the ends.
            padded = padded & ~(padded[:, :-1] & ~padded[:, 1:]).any()
        return output.masked_fill(padded[..., None], 0)

    hooks.enter_context(encoder.register_forward_pre_hook(lambda *_: inside.append(None)))
    hooks.enter_context(encoder.register_forward_hook(lambda *_: inside.clear()))
    hooks.enter_context(encoder.layers[-1].register_forward_hook(zero, with_kwargs=True))
