"""Lowers the relatives of softmax, in which every score may be minus infinity."""

import math
from typing import Any

import torch
from torch import fx

from rowforge.core.axes import reduced_axes
from rowforge.rows.builder import Value
from rowforge.rows.lowering import Lowering, lowers

aten = torch.ops.aten


@lowers(aten._safe_softmax)
def _safe_softmax(row: Lowering, x: fx.Node, dim: int, _: Any) -> Value:
    scores, axes = row.read(x, row.dtype).stored(), reduced_axes(x, dim)
    top = scores.reduce("maximum", axes)
    weights = (scores - top.where(top.apply("ne", -math.inf), 0)).apply("exp").stored()
    total = weights.reduce("add", axes)
    return weights * (1 / total).where(total.apply("ne", 0), 0)


@lowers(aten.logsumexp)
def _logsumexp(row: Lowering, x: fx.Node, dims: list[int], _: bool) -> Value:
    scores, axes = row.read(x, row.dtype).stored(), reduced_axes(x, dims)
    top = scores.reduce("maximum", axes)
    top = top.where(top.apply("abs").apply("ne", math.inf), 0).stored()
    return ((scores - top).apply("exp").reduce("add", axes).apply("log") + top).reshape(row.shape)
