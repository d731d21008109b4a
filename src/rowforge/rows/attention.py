"""Lowers attention, and the relatives of softmax in which every score may be minus infinity."""

import math
from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.axes import reduced_axes
from rowforge.core.errors import Unsupported
from rowforge.core.graph import sizes
from rowforge.core.rowwise import MIXES, Rows
from rowforge.rows.builder import Value
from rowforge.rows.ir import Attention, Role
from rowforge.rows.lowering import Lowering, lowers

aten = torch.ops.aten


@lowers(ops.attend)
def _attend(row: Lowering, query: fx.Node, keys: fx.Node, values: fx.Node, biases: Any, *options: Any) -> Value:
    (queries, length), scale = options
    if row.analysis.rows[row.node] != Rows(sizes(query)[0]):
        raise Unsupported(MIXES)
    out, source = row.scratch(row.shape[2:], row.dtype), row.read(query).moved(lambda x: x[0, 0]).view()
    tables = row.whole(keys, Role.TABLE), row.whole(values, Role.TABLE), biases and row.whole(biases, Role.TABLE)
    row.steps.append(Attention(out, source, *tables, queries, length, scale))
    return row.load(out).reshape(row.shape)


@lowers(aten._safe_softmax)
def _safe_softmax(row: Lowering, x: fx.Node, dim: int, _: Any) -> Value:
    scores, axes = row.read(x, row.dtype).for_two_passes(), reduced_axes(x, dim)
    top = scores.reduce("maximum", axes)
    weights = (scores - top.where(top.apply("ne", -math.inf), 0)).apply("exp_of_negative").stored()
    total = weights.reduce("add", axes)
    return weights * (1 / total).where(total.apply("ne", 0), 0)


@lowers(aten.logsumexp)
def _logsumexp(row: Lowering, x: fx.Node, dims: list[int], _: bool) -> Value:
    scores, axes = row.read(x, row.dtype).stored(), reduced_axes(x, dims)
    top = scores.reduce("maximum", axes)
    top = top.where(top.apply("abs").apply("ne", math.inf), 0).stored()
    return ((scores - top).apply("exp").reduce("add", axes).apply("log") + top).reshape(row.shape)
