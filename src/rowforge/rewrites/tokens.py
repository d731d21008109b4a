"""Makes each token a row of its own, where a whole sequence wouldn't fit in cache."""

import math

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.axes import carried_axes
from rowforge.core.graph import Size, arguments, family, has_effect, inputs, is_static, is_tensor, prune, sizes, value
from rowforge.core.layouts import is_pinned
from rowforge.core.rowwise import LARGEST_ROW
from rowforge.rewrites.rule import Fixed, Site, replace
from rowforge.rewrites.shapes import HEADS_FIRST

aten = torch.ops.aten

_FEWEST_QUERIES = 16  # Native attention has a query in each lane.


def cut_into_tokens(graph: fx.Graph, fixed: Fixed) -> None:
    """`[B, T, ...]` becomes `[B * T, 1, ...]`, on which every operator takes the same arguments."""
    products = [node for node in graph.nodes if family(node) is aten.linear and node not in fixed]
    sequences = {sizes(x)[:2] for node in products for x in (node, node.args[0]) if _is_long(sizes(x))}
    attentions = graph.find_nodes(op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default)
    sequences |= {(sizes(x)[0], sizes(x)[2]) for node in attentions for x in node.args[:3]}
    shown = {n: (x, axis) for x in inputs(graph) if is_tensor(x) for axis, n in enumerate(sizes(x))}
    sequences = {pair for pair in sequences if all(n in shown or isinstance(n, int) for n in pair)}
    sequences = {(batch, length) for batch, length in sequences if batch != 0 and length not in (0, 1)}
    counts = graph.output_node().meta["tokens"] = set()

    def restored(site: Site, tokens: fx.Node, leading: tuple[Size, ...]) -> fx.Node:
        counts.add(sizes(tokens)[0])
        extents = [n if isinstance(n, int) else site.call(aten.sym_size.int, *shown[n]) for n in leading]
        return site.call(aten.reshape.default, tokens, [*extents, *sizes(tokens)[2:]])

    for node in list(graph.nodes) if sequences else ():
        if not is_tensor(node) or node in fixed or is_pinned(node):
            continue
        site, shape = Site.at(node), sizes(node)
        with graph.inserting_before(node):
            if site.producer in attentions:
                if (leading := shape[:3:2]) in sequences and (tokens := _attend(site)):
                    replace(node, site.call(aten.permute.default, restored(site, tokens, leading), HEADS_FIRST))
            elif _is_turned(node) and _is_turned(node.args[0]):
                replace(node, node.args[0].args[0])
            elif shape[:2] in sequences and (cut := _operands(node, fixed)):
                flat = {x: _flat(site, x) for x in cut}
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x, flat=flat: flat.get(x, x))  # type: ignore[misc]
                replace(node, restored(site, site.call(node.target, *args, **kwargs), shape[:2]))
    prune(graph)


def _is_turned(x: fx.Node) -> bool:
    return family(x) is aten.permute and x.args[1] == HEADS_FIRST


def _flat(site: Site, x: fx.Node) -> fx.Node:
    return site.reshape(x, (math.prod(sizes(x)[:2]), 1, *sizes(x)[2:]))


def _attend(site: Site) -> fx.Node | None:
    """Unless it has a mask that differs from query to query."""
    q, k, v, dropout, causal, mask, scale = arguments(site.producer).values()
    batch, heads, queries, depth = sizes(q)
    if not site.only_first_used or dropout or causal or value(q).dtype is not torch.float32:
        return None
    if any(sizes(x)[:2] != (batch, heads) or not is_static(sizes(x)[1:]) or 0 in sizes(x) for x in (q, k, v)):
        return None
    if mask and family(mask) is aten.clone:
        mask = mask.args[0]
    if mask and family(mask) is aten.expand and sizes(mask.args[0])[:1] == (batch,):
        mask = mask.args[0]
    if queries < _FEWEST_QUERIES or (mask and (sizes(mask)[::2] != (batch, 1) or sizes(mask)[3:] != sizes(k)[2:3])):
        return None

    def by_token(x: fx.Node) -> fx.Node:
        return _flat(site, x.all_input_nodes[0] if _is_turned(x) else site.call(aten.permute.default, x, HEADS_FIRST))

    keys, values = (site.reshape(by_token(x), (batch * sizes(x)[2], heads, sizes(x)[3])) for x in (k, v))
    if mask:
        mask = site.call(aten.permute.default, site.call(aten.expand.default, mask, [-1, heads, -1, -1]), [0, 3, 1, 2])
        mask = site.reshape(mask, sizes(keys)[:2])
    lengths = queries, sizes(k)[2]
    return site.call(ops.attend, by_token(q), keys, values, mask, lengths, depth**-0.5 if scale is None else scale)


def _is_long(shape: tuple[Size, ...]) -> bool:
    if len(shape) < 3 or not is_static(shape[2:]) or 0 in shape:
        return False
    known = [extent for extent in shape if isinstance(extent, int)]
    return len(known) == len(shape) - 2 or 4 * math.prod(shape[1:] if is_static(shape) else known) > LARGEST_ROW


def _operands(node: fx.Node, fixed: Fixed) -> list[fx.Node] | None:
    """Those that have tokens, if the node treats each token by itself and in the same way."""
    shape = sizes(node)
    if has_effect(node) or not is_static(shape[2:]) or 0 in shape:
        return None
    if family(node) in (aten.expand, aten.full, aten.bmm) or not all(map(is_tensor, node.all_input_nodes)):
        return None
    if not (carried := carried_axes(node)):
        return None
    cut = [x for x, axes in carried if list(axes[:2]) == [0, 1] and sizes(x)[:2] == shape[:2]]
    others = [(x, axes) for x, axes in carried if x not in cut or list(axes[:2]) != [0, 1]]
    if any(x in cut or (at in (0, 1) and n != 1) for x, axes in others for at, n in zip(axes, sizes(x), strict=True)):
        return None
    return cut if all(x not in fixed and is_static(sizes(x)[2:]) for x in cut) else None
