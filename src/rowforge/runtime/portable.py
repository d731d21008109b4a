"""What a file's kernels become when it is loaded: on another device, and for those that would trust the file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import call, sizes, value
from rowforge.torch_compat import OpOverload, named_arguments

aten = torch.ops.aten

_LSTM = 2  # oneDNN's number for it.


def lstm_layer(
    x: Tensor, w_input: Tensor, w_state: Tensor, b_input: Tensor, b_state: Tensor, h: Tensor, c: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """`aten.mkldnn_rnn_layer` on any device, and only for tensors whose sizes agree."""
    reverse, lengths, mode, width, _, biased, *_ = options
    weights = [w_input, w_state, *([b_input, b_state] if biased else [])]
    expected = [(4 * width, x.shape[-1]), (4 * width, width), (4 * width,), (4 * width,)]
    agree = all(weight.shape == shape for weight, shape in zip(weights, expected, strict=False))
    agree = agree and x.ndim == 3 and x.numel() > 0 and h.shape == c.shape == (1, x.shape[1], width)
    if mode != _LSTM or lengths or not agree:
        raise ValueError("the sizes of an LSTM's tensors don't agree.")
    y, *last = torch.lstm(x.flip(0) if reverse else x, (h, c), weights, biased, 1, 0.0, False, False, False)
    last = [state.reshape(h.shape) for state in last]  # Without oneDNN, shape inference gives them an axis too many.
    return y.flip(0) if reverse else y, *last, x.new_empty(0, dtype=torch.uint8)


# A file names the kernel, and its checked form runs.
CHECKED: dict[str, Callable[..., Any]] = {
    "aten._unsafe_index.Tensor": aten.index.Tensor,
    "aten.mkldnn_rnn_layer.default": lstm_layer,
}


def moved(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds a node that was captured on another kind of device. A kernel's results may come as a list of nodes."""
    if target is aten.view.default:  # Kernels lay their results out differently.
        return call(graph, aten.reshape.default, *args, **kwargs)
    if target is aten.cudnn_batch_norm.default:
        return call(graph, aten.native_batch_norm.default, *args, **kwargs)
    if not (isinstance(target, OpOverload) and str(target).startswith("aten._scaled_dot_product_")):
        return call(graph, target, *args, **kwargs)
    given = named_arguments(target, args, kwargs)
    q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask") or given.get("attn_bias")
    options = {"attn_mask": mask, "scale": given["scale"]}
    if value(q).is_cpu and sizes(q)[1::2] == sizes(v)[1::2]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
        return call(graph, kernel, q, k, v, given["dropout_p"], given["is_causal"], **options)
    options |= {
        "dropout_p": given["dropout_p"],
        "is_causal": given["is_causal"],
        "enable_gqa": sizes(q)[1] != sizes(k)[1],
    }
    return [call(graph, aten.scaled_dot_product_attention.default, q, k, v, **options)]
