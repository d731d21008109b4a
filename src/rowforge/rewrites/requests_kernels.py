"""Moves to the requests those of ATen's kernels that the row analysis has no rule for, such as an LSTM's."""

import operator
from typing import Any

from torch import fx

from rowforge.core.graph import arguments, is_tensor, operator_name, sizes
from rowforge.core.rowwise import Rows
from rowforge.rewrites.requests_values import Values

_ALONG_DIM = ("sort", "topk", "max", "min", "median", "prod", "cumprod", "cummax", "cummin", "flip")
_BATCH_FIRST = (
    *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d", "_fused_rms_norm"),
    *("_transformer_encoder_layer_fwd", "_native_multi_head_attention"),
)


def _batch_axis(node: fx.Node) -> int | None:
    """The axis of its arguments and results along which the kernel treats slices apart."""
    name, given = operator_name(node).removeprefix("aten.").partition(".")[0], arguments(node)
    if name in ("mkldnn_rnn_layer", "lstm_layer"):
        return 1
    x: Any = next(iter(given.values()), None)
    if not is_tensor(x) or (rank := len(sizes(x))) < 2:
        return None
    dims = given.get("dim", given.get("dims"))
    if name in _ALONG_DIM and dims not in (None, []):
        return 0 if all(dim % rank for dim in ([dims] if isinstance(dims, int) else dims)) else None
    known = name in _BATCH_FIRST or name.startswith("_scaled_dot_product_")
    return 0 if known and len(given.get("normalized_shape", ())) < rank else None


def hoist_kernel(values: Values, node: fx.Node) -> bool:
    """Also takes the nodes that pick one of such a kernel's results."""
    analysis, picks = values.analysis, node.target is operator.getitem
    kernel = node.all_input_nodes[0] if picks else node
    if (axis := _batch_axis(kernel)) is None:
        return False

    def is_in_rows(x: fx.Node) -> bool:
        return analysis.rows.get(x) == Rows(analysis.batch, axis) and sizes(x)[axis] == analysis.batch

    if is_tensor(node) and not is_in_rows(node):
        return False
    if picks:
        if kernel in values.kernels:
            values.once[node] = values.parts.call(operator.getitem, values.kernels[kernel], node.args[1])
        return kernel in values.kernels
    batched = [x for x in node.all_input_nodes if not values.is_for_all_rows(x)]
    if not all(x in values.once and is_in_rows(x) for x in batched) or values.uniform.issuperset(batched):
        return False
    if isinstance(analysis.batch, int):  # A constant might then have the batch in it.
        return False
    result = values.again(node, lambda x: values.once[x] if x in batched else values.whole(x))
    (values.once if is_tensor(node) else values.kernels)[node] = result
    return True
