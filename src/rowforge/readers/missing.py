"""Works out the shape of a value that the dump doesn't describe, from an operator that uses it.

A rule takes the operator's annotated result, if there is one, then its arguments. Its answer is a proposal: the
operator is then run on it, and the result is checked against the annotation like any other.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rowforge.readers.values import Slot, is_unknown

TABLE_ROWS = 100_000
BAG_SIZE = 8


@dataclass(frozen=True)
class Proposal:
    slot: Any  # Ignored unless it is still unknown.
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    guess: str = ""  # Set when the use leaves the shape open.


Proposals = Iterator[Proposal]
_RULES: dict[str, Callable[..., Proposals]] = {}


def rule(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def propose(op: str, result: Tensor | None, args: Any, kwargs: Any) -> list[Proposal]:
    home, _, name = op.rpartition(".")
    if home == "torch.nn.functional" and f"functional.{name}" in _RULES:
        name = f"functional.{name}"
    found: list[Proposal] = []
    try:
        for proposal in _RULES[name](result, *args, **kwargs) if name in _RULES else _elementwise(name, result, args):
            if isinstance(proposal.slot, Slot):
                found.append(proposal)
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        pass  # The rule needs a shape that is unknown too.
    return found


def _elementwise(name: str, result: Any, args: Any) -> Proposals:
    packet = getattr(torch.ops.aten, name.replace("truediv", "div"))
    if not any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()):
        return
    operands: list[Any] = [arg for arg in args if isinstance(arg, Tensor | Slot)]
    if len(operands) == 1:
        yield Proposal(operands[0], result.shape)
    else:
        whole = any(isinstance(arg, Tensor) and arg.shape == result.shape for arg in operands)
        for arg in filter(is_unknown, operands):
            shape = result.shape[-1:] if whole and arg.is_weight is not False else result.shape
            yield Proposal(arg, shape, guess="it may have been broadcast")


@rule("alias", "lift_fresh_copy", "lift_fresh", "detach", "clone", "contiguous", "dropout", "softmax", "_softmax")
def _same(result: Any, x: Any, *_: Any, **__: Any) -> Proposals:
    yield Proposal(x, result.shape, result.dtype)


@rule("convert_element_type", "_to_copy", "to", "float", "quantize_per_tensor")
def _cast(result: Any, x: Any, *_: Any, **__: Any) -> Proposals:
    yield Proposal(x, result.shape, torch.float32)


@rule("t")
def _transposed(result: Any, x: Any) -> Proposals:
    yield Proposal(x, result.shape[::-1], result.dtype)


@rule("permute")
def _permuted(result: Any, x: Any, order: Any) -> Proposals:
    yield Proposal(x, tuple(result.shape[order.index(axis)] for axis in range(len(order))), result.dtype)


@rule("unsqueeze")
def _unsqueezed(result: Any, x: Any, dim: int) -> Proposals:
    yield Proposal(x, tuple(size for axis, size in enumerate(result.shape) if axis != dim % result.ndim), result.dtype)


@rule("view", "reshape", "flatten")
def _reshaped(result: Any, x: Any, *_: Any, **__: Any) -> Proposals:
    yield Proposal(x, result.shape, result.dtype, guess="only its number of elements shows")


@rule("linear")
def _linear(result: Any, input: Any, weight: Any, bias: Any = None) -> Proposals:
    width = weight.shape[0] if result is None else result.shape[-1]
    yield Proposal(bias, (width,))
    if is_unknown(input):
        yield Proposal(input, (*result.shape[:-1], weight.shape[1]))
    else:
        yield Proposal(weight, (width, input.shape[-1]))


@rule("_mkl_linear")
def _packed_linear(result: Any, x: Any, _packed: Any, weight: Any, bias: Any, _batch: Any) -> Proposals:
    return _linear(result, x, weight, bias)


@rule("matmul", "mm", "bmm")
def _product(result: Any, a: Any, b: Any) -> Proposals:
    if is_unknown(a):
        yield Proposal(a, (*result.shape[-2 if b.ndim > 2 else 0 : -1], b.shape[-2]))
    elif is_unknown(b):
        yield Proposal(b, (a.shape[-1], result.shape[-1]))


@rule("addmm")
def _biased_product(result: Any, bias: Any, a: Any, b: Any, **_: Any) -> Proposals:
    yield Proposal(bias, (b if result is None else result).shape[-1:])
    yield from _product(result, a, b)


@rule("layer_norm", "native_layer_norm", "rms_norm")
def _normalized(result: Any, input: Any, normalized_shape: Any, *rest: Any, **named: Any) -> Proposals:
    for parameter in (*rest, *named.values()):
        yield Proposal(parameter, tuple(normalized_shape))
    yield Proposal(input, result.shape)


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit_no_training", "group_norm", "instance_norm")
def _channelwise(result: Any, input: Any, *rest: Any, **named: Any) -> Proposals:
    shape = (result if is_unknown(input) else input).shape
    yield Proposal(input, shape)
    for parameter in (*rest, *named.values()):
        yield Proposal(parameter, (shape[1],))


@rule("conv1d", "conv2d", "conv3d", "convolution", "_convolution")
def _convolution(
    result: Any, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Proposals:
    yield Proposal(bias, (result.shape[1],))
    kernel = []
    for size, output, step, margin, gap in zip(x.shape[2:], result.shape[2:], stride, padding, dilation, strict=True):
        widest = (size + 2 * margin - (output - 1) * step - 1) // gap + 1
        kernel.append(widest - 1 if step > 1 and widest % 2 == 0 and widest != step else widest)
    groups = rest[0] if len(rest) == 1 else rest[2]
    guess = "a strided convolution fits several kernel sizes" if max(stride) > 1 else ""
    yield Proposal(weight, (result.shape[1], x.shape[1] // groups, *kernel), guess=guess)


def _table(table: Any, width: int) -> Proposal:
    return Proposal(table, (TABLE_ROWS, width), guess=f"a table is given {TABLE_ROWS:,} rows")


def _bags(ids: Any, offsets: Any, count: int) -> Proposals:
    yield Proposal(offsets, (count,), torch.int64)
    shape = (count, BAG_SIZE) if offsets is None else (count * BAG_SIZE,)
    yield Proposal(ids, shape, torch.int64, guess=f"a bag is given {BAG_SIZE} ids")


@rule("embedding")
def _embedding(result: Any, table: Any, ids: Any, *_: Any, **__: Any) -> Proposals:
    yield _table(table, result.shape[-1])
    yield Proposal(ids, result.shape[:-1], torch.int64)


@rule("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(result: Any, table: Any, ids: Any, offsets: Any = None, *_: Any, **__: Any) -> Proposals:
    yield _table(table, result.shape[-1])
    yield from _bags(ids, offsets, result.shape[0])


@rule("functional.embedding")
def _functional_embedding(result: Any, ids: Any, table: Any, *_: Any, **__: Any) -> Proposals:
    return _embedding(result, table, ids)


@rule("functional.embedding_bag")
def _functional_bag(result: Any, ids: Any, table: Any, offsets: Any = None, *_: Any, **__: Any) -> Proposals:
    return _embedding_bag(result, table, ids, offsets)


@rule("merged_bags")
def _merged_bags(_result: Any, tables: Any, _scales: Any, ids: Any, offsets: Any, dense: Any, *_: Any) -> Proposals:
    for table, table_ids, starts in zip(tables, ids, offsets, strict=True):
        yield _table(table, dense.shape[1])
        yield from _bags(table_ids, starts, dense.shape[0])


@rule("dequantize_per_channel", "quantize_per_channel")
def _channel_scales(_result: Any, x: Any, scales: Any, zeros: Any, axis: int, *_: Any, **__: Any) -> Proposals:
    yield Proposal(scales, (x.shape[axis],), torch.float32)
    yield Proposal(zeros, (x.shape[axis],), torch.int64)
