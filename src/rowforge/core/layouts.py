"""Keeps what strides and aliasing mean, although rewrites and native code lay values out as they like.

Tracing chose some kernels for the strides that it saw, and callers may rely on the strides of a result. So such
nodes remember their arguments' layouts, and get them back just before they run.
"""

from collections import Counter
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from rowforge.core.axes import has_rule
from rowforge.core.graph import depends_on_layout, family, is_tensor, mutates, outputs, size, value, view_chain
from rowforge.torch_compat import OpOverload, tree_flatten, tree_leaves, tree_unflatten

aten = torch.ops.aten

_ANY_LAYOUT = {aten.reshape, aten.t, aten.transpose, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach}
_ANY_LAYOUT |= {aten.mm, aten.addmm, aten.stack, aten.split, aten.split_with_sizes, aten.unbind, aten.sym_size}
_ANY_LAYOUT |= {aten.max_pool2d_with_indices, aten.avg_pool2d, aten._adaptive_avg_pool2d}


def remember_layouts(graph: fx.Graph) -> None:
    """Also pins the views through which results share memory with each other or an input: they stay as they are."""
    if "layouts" in graph.output_node().meta:
        return
    chains = [view_chain(x) for x in outputs(graph) if is_tensor(x)]
    roots = Counter(chain[-1] for chain in chains)
    for *views, root in chains:
        for view in views if roots[root] > 1 or "argument" in root.meta else ():
            view.meta["pinned"] = True
    everything = depends_on_layout(graph)
    for node in graph.nodes:
        if node.op == "output" or (not mutates(node) and (everything or is_pinned(node) or needs_layout(node))):
            node.meta["layouts"] = [_layout(value(x)) if is_tensor(x) else None for x in tree_leaves(node.args)]
            if "_scaled_dot_product" in str(node.target):  # Its kernels take any other strides.
                node.meta["layouts"][:3] = ["lines"] * 3


def is_pinned(node: fx.Node) -> bool:
    return "pinned" in node.meta


def needs_layout(node: fx.Node) -> bool:
    known = has_rule(node) or family(node) in _ANY_LAYOUT or node.target is aten.view.default
    return isinstance(node.target, OpOverload) and not known


def restore_layouts(graph: fx.Graph) -> list[fx.Node]:
    """Returns the nodes that it adds."""
    added: dict[tuple[fx.Node, Any], fx.Node] = {}
    for node in [node for node in graph.nodes if "layouts" in node.meta]:
        leaves, nesting = tree_flatten(node.args)
        for position, (x, order) in enumerate(zip(leaves, node.meta["layouts"], strict=True)):
            if order is not None and not is_pinned(x):
                if (x, order) not in added:
                    with graph.inserting_before(node):
                        added[x, order] = graph.call_function(laid_out, (x, order))
                    added[x, order].meta["val"] = value(x)
                leaves[position] = added[x, order]
        node.args = tree_unflatten(leaves, nesting)
    return list(added.values())


def laid_out(x: Tensor, order: tuple[int, ...] | str) -> Tensor:
    """`order` is the axes from the outermost in memory, "contiguous", or "lines" for a last axis of stride 1."""
    if order == "contiguous":
        return x.contiguous()
    if isinstance(order, str):
        return x if x.stride(-1) == 1 else x.contiguous()
    if (ordered := x.permute(order)).is_contiguous():
        return x
    return ordered.contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def _layout(fake: Tensor) -> tuple[int, ...] | str | None:
    if fake.layout != torch.strided:
        return None
    shape, strides = list(map(_typical, fake.shape)), list(map(_typical, fake.stride()))
    order = sorted(range(fake.ndim), key=lambda axis: -strides[axis])
    typical = torch.empty_strided(shape, strides, device="meta")
    if typical.is_contiguous():
        return "contiguous"
    return tuple(order) if typical.permute(order).is_contiguous() else "lines" if strides[-1] == 1 else None


def _typical(extent: Any) -> int:
    expression = size(extent)
    if isinstance(expression, int):
        return expression
    return max(int(expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Integer(5040)))), 0)
