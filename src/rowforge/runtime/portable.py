"""What a file's kernels become when it is loaded: on another device, and for those that would trust the file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import call, sizes, value
from rowforge.rewrites.recurrent import lstm_layer
from rowforge.torch_compat import OpOverload, named_arguments

aten = torch.ops.aten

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
