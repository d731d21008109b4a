"""Attention: narrow heads without a mask run in a kernel of our own, and the rest in the one that PyTorch picked."""

import math

import torch
from torch import Tensor, fx
from triton.tools.tensor_descriptor import TensorDescriptor

from rowforge.core.graph import arguments, family, is_static, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.formulas import HALVES
from rowforge.gpu.indices import power_of_two
from rowforge.gpu.kernels import Kernel
from rowforge.gpu.launch import ALIGNMENT, Context, Parameter, Source
from rowforge.rewrites.rule import Site

aten = torch.ops.aten

_WIDEST_HEAD = 64  # Past it the products take most of the time, and cuDNN schedules them better.
_BLOCK, _STAGES = 64, 3
_LARGEST_WEIGHT = {torch.bfloat16: 2.0**60, torch.float16: 2.0**15}


def _is_attention(site: Site) -> bool:
    return "scaled_dot_product" in str(site.producer.target) and site.index == 0


def narrow_attention_as_attend(site: Site) -> fx.Node | None:
    if not _is_attention(site) or not site.only_first_used:
        return None
    given = arguments(site.producer)
    q, k, v = given["query"], given["key"], given["value"]
    if any(given.get(option) for option in ("attn_bias", "attn_mask", "dropout_p", "is_causal")):
        return None
    if value(q).dtype not in HALVES or value(q).ndim != 4 or not is_static(tail := (*sizes(q)[1:], sizes(k)[2])):
        return None
    (batch, heads, _, width), scale = sizes(q), given["scale"]
    alike = sizes(k) == sizes(v) == (batch, heads, sizes(k)[2], width)
    if not alike or 0 in tail or width > _WIDEST_HEAD or width * value(q).itemsize % ALIGNMENT:
        return None
    result = site.call(ops.attend, q, k, v, width**-0.5 if scale is None else scale)
    return site.call(aten.permute.default, result, [0, 2, 1, 3])


def attend_in_token_order(site: Site) -> None:
    """Attention gives its result the layout of its query. With heads inside tokens, the next product copies nothing."""
    if not _is_attention(site):
        return
    query = site.producer.all_input_nodes[0]
    if value(query).ndim == 4 and family(query) is not aten.permute:
        with site.node.graph.inserting_before(site.producer):
            swapped = site.call(aten.permute.default, query, [0, 2, 1, 3])
            stored = site.call(aten.clone.default, swapped, memory_format=torch.contiguous_format)
            site.producer.update_arg(0, site.call(aten.permute.default, stored, [0, 2, 1, 3]))


class Attention(Kernel):
    """`ops.attend`. Its operands may have any strides, so it reads Q, K and V from within one merged product."""

    def __init__(self, node: fx.Node) -> None:
        q, k, _, scale = arguments(node).values()
        (_, heads, queries, width), keys, dtype = sizes(q), sizes(k)[2], value(q).dtype
        rows, step, lanes = (min(_BLOCK, max(16, power_of_two(extent))) for extent in (queries, keys, width))
        self._tail, self._programs = sizes(node)[1:], heads * (blocks := -(-queries // rows))
        lengths = {"out": rows, "q": rows, "k": step, "v": step}
        parameters = tuple(Parameter(name, dtype, block=(1, 1, length, lanes)) for name, length in lengths.items())
        constants = blocks, heads, keys, scale * math.log2(math.e), _LARGEST_WEIGHT[dtype]
        body = f"attend_block(out, q, k, v, {', '.join(map(repr, constants))})"
        self.source = Source("attention", parameters, (body,), stages=_STAGES)

    def run(self, context: Context, *operands: Tensor) -> Tensor:
        out = context.empty((len(operands[0]), *self._tail), operands[0].dtype)
        if len(out):
            pairs = zip((out.transpose(1, 2), *map(_describable, operands)), self.source.parameters, strict=True)
            described = (TensorDescriptor.from_tensor(x, list(parameter.block)) for x, parameter in pairs)
            self.binary.launch(len(out) * self._programs, *described)
        return out


def _describable(x: Tensor) -> Tensor:
    *strides, last = x.stride()
    if last == 1 and all(n and not n % ALIGNMENT for n in (x.data_ptr(), *(n * x.itemsize for n in strides))):
        return x
    return x.clone(memory_format=torch.contiguous_format)
