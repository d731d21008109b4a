"""Every product with a weight becomes `linear`, however it was spelled."""

from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, family, is_view, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, rewrite

aten = torch.ops.aten


def _is_weight(x: fx.Node) -> bool:
    while is_view(x) or family(x) in (aten._to_copy, aten.clone):
        x = x.all_input_nodes[0]
    return "weight" in x.meta


def _linear(site: Site, x: fx.Node, matrix: fx.Node, bias: fx.Node | None = None) -> fx.Node:
    return site.call(aten.linear.default, x, site.call(aten.permute.default, matrix, [1, 0]), bias)


@rewrite(Fidelity.EXACT, aten.mm.default)
def mm_as_linear(site: Site, x: fx.Node, matrix: fx.Node) -> fx.Node:
    if _is_weight(x) and not _is_weight(matrix):
        product = site.call(aten.linear.default, site.call(aten.permute.default, matrix, [1, 0]), x)
        return site.call(aten.permute.default, product, [1, 0])
    return _linear(site, x, matrix)


@rewrite(Fidelity.EXACT, aten.addmm.default)
def addmm_as_linear(site: Site, bias: fx.Node, x: fx.Node, matrix: fx.Node, beta: Any, alpha: Any) -> fx.Node | None:
    if beta != 1 or alpha != 1:
        return None
    if sizes(bias) == sizes(matrix)[1:]:
        return _linear(site, x, matrix, bias)
    exact = value(x).dtype is torch.float32  # A narrower type would be rounded twice.
    return site.call(aten.add.Tensor, _linear(site, x, matrix), bias) if exact else None


@rewrite(Fidelity.REASSOCIATES, aten.mv.default)
def mv_as_linear(site: Site, x: fx.Node, vector: fx.Node) -> fx.Node:
    column = site.call(aten.linear.default, x, site.call(aten.unsqueeze.default, vector, 0))
    return site.call(aten.squeeze.dim, column, 1)


def _repeated_matrix(site: Site, x: fx.Node) -> fx.Node | None:
    """The one matrix that `x` holds in every slice, which is how matmul broadcasts a weight."""
    matrix = sizes(x)[1:]
    if sizes(x)[0] == 1 and _is_weight(x):
        return site.call(aten.select.int, x, 0, 0)
    if family(x) is aten.reshape and sizes(source := arguments(x)["self"])[-2:] == matrix:
        x = source
    if family(x) is not aten.expand:
        return None
    source = arguments(x)["self"]
    if sizes(source)[-2:] != matrix or any(extent != 1 for extent in sizes(source)[:-2]):
        return None
    for _ in sizes(source)[:-2]:
        source = site.call(aten.select.int, source, 0, 0)
    return source


@rewrite(Fidelity.REASSOCIATES, aten.bmm.default)
def broadcast_bmm_as_linear(site: Site, left: fx.Node, right: fx.Node) -> fx.Node | None:
    if matrix := _repeated_matrix(site, right):
        return _linear(site, left, matrix)
    if matrix := _repeated_matrix(site, left):
        product = site.call(aten.linear.default, site.call(aten.permute.default, right, [0, 2, 1]), matrix)
        return site.call(aten.permute.default, product, [0, 2, 1])
    return None
