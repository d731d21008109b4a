"""Makes each token a row of its own, where a whole sequence wouldn't fit in cache."""

import math
from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.axes import carried_axes
from rowforge.core.graph import Size, family, has_effect, is_static, is_tensor, prune, sizes
from rowforge.core.layouts import is_pinned
from rowforge.core.rowwise import LARGEST_ROW
from rowforge.rewrites.rule import Fixed, Site, replace

aten = torch.ops.aten

_WORTH_IT = (aten.linear, ops.quantized_linear, ops.integer_linear)


def cut_into_tokens(graph: fx.Graph, fixed: Fixed) -> None:
    """`[B, T, ...]` becomes `[B * T, 1, ...]`, on which every operator takes the same arguments."""
    products = [node for node in graph.nodes if family(node) in _WORTH_IT and node not in fixed]
    sequences = {sizes(x)[:2] for node in products for x in (node, node.args[0]) if _is_long(sizes(x))}
    counts = set()
    for node in list(graph.nodes):
        if is_tensor(node) and sizes(node)[:2] in sequences and node not in fixed and (cut := _operands(node, fixed)):
            site = Site(node, node, None)
            with graph.inserting_before(node):
                flat = {x: site.reshape(x, (math.prod(sizes(x)[:2]), 1, *sizes(x)[2:])) for x in cut}
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x, flat=flat: flat.get(x, x))  # type: ignore[misc]
                result = site.call(node.target, *args, **kwargs)
                shape = [_measured(site, extent) for extent in sizes(node)]
                counts.add(sizes(result)[0])
                replace(node, site.call(aten.reshape.default, result, shape))
    graph.output_node().meta["tokens"] = counts
    prune(graph)


def _is_long(shape: tuple[Size, ...]) -> bool:
    if len(shape) < 3 or not is_static(shape[2:]) or 0 in shape:
        return False
    known = [extent for extent in shape if isinstance(extent, int)]
    return len(known) == len(shape) - 2 or 4 * math.prod(shape[1:] if is_static(shape) else known) > LARGEST_ROW


def _operands(node: fx.Node, fixed: Fixed) -> list[fx.Node] | None:
    """Those that have tokens, if the node treats each token by itself and in the same way."""
    shape = sizes(node)
    if has_effect(node) or is_pinned(node) or not is_static(shape[2:]) or 0 in shape:
        return None
    if family(node) in (aten.expand, aten.full) or not all(map(is_tensor, node.all_input_nodes)):
        return None
    if not (carried := carried_axes(node)) or _measurable(node.graph, shape[:2]) is None:
        return None
    cut = [x for x, axes in carried if list(axes[:2]) == [0, 1] and sizes(x)[:2] == shape[:2]]
    others = [(x, axes) for x, axes in carried if x not in cut or list(axes[:2]) != [0, 1]]
    if any(x in cut or (at in (0, 1) and n != 1) for x, axes in others for at, n in zip(axes, sizes(x), strict=True)):
        return None
    return cut if all(x not in fixed and is_static(sizes(x)[2:]) for x in cut) else None


def _measurable(graph: fx.Graph, extents: Any) -> list[tuple[fx.Node, int]] | None:
    """Where the inputs show those of the extents that vary."""
    shown = {n: (x, at) for x in graph.find_nodes(op="placeholder") if is_tensor(x) for at, n in enumerate(sizes(x))}
    varying = [extent for extent in extents if not isinstance(extent, int)]
    return [shown[extent] for extent in varying] if set(varying) <= shown.keys() else None


def _measured(site: Site, extent: Size) -> Any:
    places = _measurable(site.node.graph, [extent])
    return site.call(aten.sym_size.int, *places[0]) if places else extent
