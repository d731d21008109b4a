"""Lowers the operators that move, reduce, multiply or look up."""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.axes import indexed_position, reduced_axes
from rowforge.core.errors import Unsupported
from rowforge.core.graph import family, label, sizes, value
from rowforge.core.rowwise import NARROWEST_PRODUCT
from rowforge.rows.builder import Value
from rowforge.rows.ir import NARROW, Apply, Checked, Lookup, Map, Pick, Product, Put, Role, Sum, Top, View
from rowforge.rows.lowering import Lowering, lowers
from rowforge.rows.matmul import dots, is_better_unpacked

aten = torch.ops.aten


@lowers(aten.reshape)
def _reshape(row: Lowering, x: fx.Node, _: Any) -> Value:
    return row.read(x).reshape(row.shape)


@lowers(aten.permute, aten.slice.Tensor, aten.select.int)
def _view(row: Lowering, x: fx.Node, *args: Any) -> Value:
    if 0 in row.shape:
        raise Unsupported("its result is empty")
    target: Any = row.node.target
    source = row.read(x)
    if family(row.node) is aten.permute and row.fits_an_epilogue(source):
        source = source.stored()
    return source.moved(lambda meta: target(meta, *args))


@lowers(aten.unfold.default)
def _unfold(row: Lowering, x: fx.Node, *args: int) -> Value:
    """Stored, since windows overlap."""
    return row.read(x).stored().moved(lambda meta: meta.unfold(*args))


@lowers(aten.cat)
def _cat(row: Lowering, parts: list[fx.Node], dim: int) -> Value:
    out, start = row.scratch(row.shape, row.dtype), 0
    for part in (row.read(x, row.dtype) for x in parts):
        row.steps.append(Map(_narrow(out, dim, start, part.shape[dim]), part.expr))
        start += part.shape[dim]
    return row.load(out)


def _narrow(view: View, dim: int, start: int, length: int) -> View:
    return view.moved(lambda x: x.narrow(dim, start, length))


def _mean(x: Value, axes: list[int], correction: float = 0) -> Value:
    return x.reduce("add", axes) / max(math.prod(x.shape[axis] for axis in axes) - correction, 0)


def _centred(x: Value, axes: list[int]) -> Value:
    """The mean is taken of distances from the first value, so that equal values give exactly zero, as in ATen."""
    x = x.stored()
    first = x.moved(lambda meta: meta[tuple(slice(1 if axis in axes else None) for axis in range(meta.ndim))])
    distances = x - first
    return (distances - _mean(distances, axes)).stored()


@lowers(aten.sum.dim_IntList, aten.amax, aten.amin)
def _reduce(row: Lowering, x: fx.Node, dims: Any, *_: Any) -> Value:
    op = {aten.sum: "add", aten.amax: "maximum", aten.amin: "minimum"}[family(row.node)]
    terms = row.read(x, row.dtype)
    terms = terms.to(torch.int32) if row.dtype is torch.bool else terms
    return terms.reduce(op, reduced_axes(x, dims)).reshape(row.shape)


@lowers(aten.prod.dim_int)
def _multiply_along(row: Lowering, x: fx.Node, dim: int, *_: Any) -> Value:
    row.require_floats()
    return row.read(x, row.dtype).reduce("mul", reduced_axes(x, dim)).reshape(row.shape)


@lowers(aten.mean.dim)
def _average(row: Lowering, x: fx.Node, dims: Any, *_: Any) -> Value:
    return _mean(row.read(x, row.dtype), reduced_axes(x, dims)).reshape(row.shape)


@lowers(aten.var.correction)
def _variance(row: Lowering, x: fx.Node, dims: Any, correction: float | None, _: bool) -> Value:
    row.require_floats()
    centred = _centred(row.read(x), axes := reduced_axes(x, dims))
    return _mean(centred * centred, axes, 1 if correction is None else correction).reshape(row.shape)


@lowers(aten.linalg_vector_norm)
def _norm(row: Lowering, x: fx.Node, order: float, dims: Any, *_: Any) -> Value:
    terms, axes = row.read(x, row.dtype), reduced_axes(x, dims)
    if order == 2:
        return (terms * terms).reduce("add", axes).apply("sqrt").reshape(row.shape)
    if order not in (1, math.inf):
        raise Unsupported("there is native code only for the 1-, 2- and infinity norms")
    return terms.apply("abs").reduce("add" if order == 1 else "maximum", axes).reshape(row.shape)


@lowers(aten._softmax, aten._log_softmax)
def _softmax(row: Lowering, x: fx.Node, dim: int, _: bool) -> Value:
    row.require_floats()
    scores, axes = row.read(x, row.dtype).for_two_passes(), reduced_axes(x, dim)
    shifted = scores - scores.reduce("maximum", axes)
    if family(row.node) is aten._log_softmax:
        return shifted - shifted.apply("exp").reduce("add", axes).apply("log")
    weights = shifted.apply("exp_of_negative").stored()
    return weights * (1 / weights.reduce("add", axes))


@lowers(aten.layer_norm)
def _layer_norm(row: Lowering, x: fx.Node, shape: list[int], gain: Any, bias: Any, eps: float, _: bool) -> Value:
    centred = _centred(row.read(x), axes := reduced_axes(x, range(-len(shape), 0)))
    normal = centred * (1 / (_mean(centred * centred, axes) + eps).apply("sqrt"))
    normal = normal * row.read(gain) if gain else normal
    return normal + row.read(bias) if bias else normal


@lowers(ops.best)
def _best(row: Lowering, x: fx.Node, dim: int, count: int, largest: bool, stable: bool) -> Value:
    source = row.read(x).stored().moved(lambda meta: meta.movedim(dim, -1))
    out = row.scratch((*source.shape[:-1], count), row.dtype)
    row.steps.append(Top(out, source.view(), largest, stable))
    return row.load(out).moved(lambda meta: meta.movedim(-1, dim))


@lowers(aten.bmm.default)
def _bmm(row: Lowering, left: fx.Node, right: fx.Node) -> Value:
    row.require_floats()
    return dots(row.read(left), row.read(right).moved(lambda x: x.mT))


@lowers(aten.linear.default)
def _linear(row: Lowering, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> Value:
    row.require_floats()
    source = row.read(x)
    match source.expr:
        case Apply("cast", (Apply("cast", (unrounded,), torch.bfloat16),)) if _is_packed(row, weight):
            if value(weight).dtype is torch.bfloat16 and unrounded.dtype is torch.float32:
                source = replace(source, expr=unrounded)  # The product rounds it anyway.
    product = _product(row, source, weight)
    return product + row.read(bias) if bias else product


@lowers(ops.integer_linear)
def _integer_linear(row: Lowering, x: fx.Node, weight: fx.Node) -> Value:
    return _product(row, row.read(x), weight)


@lowers(ops.quantized_linear)
def _quantized_linear(row: Lowering, x: fx.Node, weight: fx.Node, bits: int) -> Value:
    if not _is_packed(row, weight):
        raise Unsupported("its weight isn't packed")
    return _product(row, row.read(x), weight, bits)


def _is_packed(row: Lowering, weight: fx.Node) -> bool:
    return row.pack and weight in row.analysis.constants and sizes(weight)[0] >= NARROWEST_PRODUCT


def _product(row: Lowering, source: Value, weight: fx.Node, bits: int | None = None) -> Value:
    plain = value(weight).dtype is torch.float32
    if not _is_packed(row, weight) or (plain and is_better_unpacked(source, sizes(weight)[0])):
        return dots(source if len(source.shape) > 1 else source.moved(lambda x: x[None]), row.read(weight)).reshape(
            row.shape
        )
    out = row.scratch(row.shape, row.dtype)
    row.steps.append(Product(out, source.expr, row.whole(weight, Role.WEIGHT), Sum(row.dtype), bits))
    return row.load(out)


@lowers(aten.embedding)
def _embedding(row: Lowering, table: fx.Node, ids: fx.Node, *_: Any) -> Value:
    if not row.dtype.is_floating_point and table in row.analysis.constants:
        return _index(row, table, [ids], wraps=False)
    singles = row.read(ids).view().moved(lambda x: x.unsqueeze(-1))
    return _look_up(row, table, singles, labels=(label(ids), ""))


@lowers(aten.index_select)
def _index_select(row: Lowering, table: fx.Node, dim: int, ids: fx.Node) -> Value:
    if not row.shape or dim % len(row.shape):
        raise Unsupported("there is native code for it only on the first axis")
    return _embedding(row, table, ids)


@lowers(ops.bag)
def _bag(row: Lowering, table: fx.Node, ids: fx.Node, offsets: Any, weights: Any, *options: Any) -> Value:
    read = row.stream if offsets else lambda x: row.read(x).view()
    labels = label(ids), label(offsets) if offsets else ""
    return _look_up(
        row, table, read(ids), offsets and read(offsets), weights and read(weights), *options, labels=labels
    )


def _look_up(row: Lowering, table: fx.Node, *args: Any, labels: tuple[str, str]) -> Value:
    row.require_floats()
    if family(table) is aten._to_copy and value(narrow := table.all_input_nodes[0]).dtype in NARROW:
        table = narrow if value(narrow).is_cpu else table  # Only the rows that are read get widened.
    entries = row.whole(table, Role.TABLE)
    out = row.scratch((*row.shape[: len(row.shape) + 1 - value(table).ndim], entries.shape[1]), row.dtype)
    row.steps.append(replace(Lookup(out, entries, *args), labels=labels))
    return row.load(out).reshape(row.shape)


@lowers(ops.checked)
def _checked(row: Lowering, ids: fx.Node, limit: int, wraps: bool, name: str) -> Value:
    assert not wraps
    position = row.read(ids, torch.int64)
    return replace(position, expr=Checked(position.expr, limit, name)).stored()  # Or a slice would check only a part.


@lowers(aten.gather)
def _gather(row: Lowering, x: fx.Node, dim: int, index: fx.Node, _: bool) -> Value:
    source = row.read(x).view()
    return _pick(row, _anywhere_along(source, dim, row.shape), [_step(row, source, dim, index)])


@lowers(aten.scatter.src, aten.scatter.value)
def _scatter(row: Lowering, x: fx.Node, dim: int, index: fx.Node, values: Any) -> Value:
    result = row.read(x).expand(row.shape).copied()
    offset = _step(row, result, dim, index)
    put = row.read(values, value(row.node).dtype)
    if put.shape not in ((), offset.shape):
        raise Unsupported("there is native code for it only with a value for each index")
    row.steps.append(
        Put(_anywhere_along(result, dim, offset.shape), offset.view(), put.expand(offset.shape).expr, result)
    )
    return row.load(result)


def _anywhere_along(view: View, dim: int, shape: tuple[int, ...]) -> View:
    if not shape or len(shape) != len(view.shape):
        raise Unsupported("there is no native code for it on a single number")
    strides = list(view.strides)
    strides[dim] = 0
    return View(view.buffer, view.offset, shape, tuple(strides))


@lowers(aten.index.Tensor)
def _index(row: Lowering, x: fx.Node, indices: list[fx.Node | None], wraps: bool = True) -> Value:
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(value(index).dtype is torch.bool for index in used.values()):
        raise Unsupported("the size of its result depends on a mask")
    source, start = row.read(x).view(), indexed_position(indices)
    strides = [stride for axis, stride in enumerate(source.strides) if axis not in used]
    after = [1] * (len(strides) - start)
    strides[start:start] = [0] * (len(row.shape) - len(strides))
    steps = [_step(row, source, axis, index, wraps=wraps) for axis, index in used.items()]
    base = View(source.buffer, source.offset, row.shape, tuple(strides))
    return _pick(row, base, [step.reshape([*step.shape, *after]) for step in steps])


def _step(row: Lowering, source: View, axis: int, index: fx.Node, *, wraps: bool = False) -> Value:
    """How far `index` moves along an axis, in elements."""
    position, extent = row.read(index, torch.int64), source.shape[axis]
    if wraps:
        position = (position + extent).where((position < 0).apply("bitwise_and", position > -extent - 1), position)
    return replace(position, expr=Checked(position.expr, extent, label(index))) * source.strides[axis]


def _pick(row: Lowering, base: View, steps: list[Value]) -> Value:
    offset = reduce(Value.__add__, steps).expand(base.shape)
    picked = Value(row, Pick(base, offset.expr), base.shape)
    # Whole runs are as quick to read where they lie, and their offsets have been checked as they were stored.
    in_runs = isinstance(offset.expr, View) and base.strides[-1:] == (1,) and offset.expr.strides[-1] == 0
    return picked if in_runs else picked.stored()
