"""Respells a graph in the operators that the GPU's kernels take: norms as arithmetic, and every gather as `take`."""

import operator
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from rowforge.core import ops as core_ops
from rowforge.core.axes import reduced_axes
from rowforge.core.graph import arguments, call, family, is_static, is_tensor, prune, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.formulas import FLOATS, WIDEST
from rowforge.gpu.lookups import label
from rowforge.rewrites.rule import Site, replace
from rowforge.rewrites.shapes import shape_of

aten = torch.ops.aten

Rule = Callable[[Site], fx.Node | None]
_IDS = (torch.int64, torch.int32)
_WIDEST_TABLE = 8192
_MOST_TABLES = 64  # A kernel's arguments have to fit in 4 KiB.


def apply(graph: fx.Graph, *rules: Rule) -> None:
    """Tries each rule on every node once."""
    for rule in rules:
        for node in list(graph.nodes):
            if node.op == "call_function" and node.users and is_tensor(node):
                site = Site(node, *node.args) if node.target is operator.getitem else Site(node, node, None)
                with graph.inserting_before(node):
                    replacement = rule(site)
                if replacement is not None:
                    replace(node, replacement)
        prune(graph)


def cast(site: Site, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    return x if value(x).dtype is dtype else site.call(aten._to_copy.default, x, dtype=dtype)


def is_cast(node: fx.Node) -> bool:
    return family(node) is aten._to_copy and value(node).device == value(node.all_input_nodes[0]).device


def _has_short_rows(x: fx.Node) -> bool:
    shape = sizes(x)
    return value(x).dtype in FLOATS and len(shape) > 1 and is_static(shape[1:]) and 0 < shape[-1] <= WIDEST


def _mean(site: Site, x: fx.Node) -> fx.Node:
    return site.call(aten.mean.dim, x, [-1], True)


def _mean_square(site: Site, x: fx.Node) -> fx.Node:
    return _mean(site, site.call(aten.mul.Tensor, x, x))


def norm_as_arithmetic(site: Site) -> fx.Node | None:
    kind, given = family(site.producer), arguments(site.producer)
    if kind not in (aten._fused_rms_norm, aten.layer_norm) or site.index:
        return None
    if len(given["normalized_shape"]) != 1 or not _has_short_rows(given["input"]):
        return None
    x = cast(site, given["input"], torch.float32)
    if kind is aten.layer_norm:
        x = site.call(aten.sub.Tensor, x, _mean(site, x))
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    scale = site.call(aten.rsqrt.default, site.call(aten.add.Tensor, _mean_square(site, x), eps))
    x = site.call(aten.mul.Tensor, x, scale)
    x = site.call(aten.mul.Tensor, x, given["weight"]) if given["weight"] else x
    x = site.call(aten.add.Tensor, x, given["bias"]) if given.get("bias") else x
    return cast(site, x, value(site.node).dtype)


def variance_as_arithmetic(site: Site) -> fx.Node | None:
    if site.producer.target not in (aten.var_mean.correction, aten.var.correction):
        return None
    x, dims, correction, keep = arguments(site.producer).values()
    if not _has_short_rows(x) or reduced_axes(x, dims) != [value(x).ndim - 1] or correction != 0 or not keep:
        return None
    x = cast(site, x, torch.float32)
    mean = _mean(site, x)
    result = mean if site.index else _mean_square(site, site.call(aten.sub.Tensor, x, mean))
    return cast(site, result, value(site.node).dtype)


def padded(site: Site, x: fx.Node, axis: int, before: int, after: int, fill: float = 0) -> fx.Node:
    def filler(extent: int) -> list[fx.Node]:
        shape = shape_of(site, x)
        shape[axis] = extent
        return [site.call(aten.full.default, shape, fill, dtype=value(x).dtype, device=value(x).device)]

    parts = [*(filler(before) if before else []), x, *(filler(after) if after else [])]
    return site.call(aten.cat.default, parts, axis) if len(parts) > 1 else x


def pad_as_cat(site: Site) -> fx.Node | None:
    if family(site.node) is not aten.constant_pad_nd:
        return None
    x, pads, fill = arguments(site.node).values()
    if value(x).dtype not in FLOATS or not is_static(pads) or min(pads, default=0) < 0 or not any(pads):
        return None
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        x = padded(site, x, -1 - axis, before, after, fill)
    return x


def gather_as_take(site: Site) -> fx.Node | None:
    kind, given = family(site.node), arguments(site.node)
    if kind is aten.embedding:
        x, axis, ids = given["weight"], 0, [given["indices"]]
    elif kind is aten.index_select and value(given["index"]).ndim == 1 and value(given["self"]).ndim:
        x, axis, ids = given["self"], given["dim"] % value(given["self"]).ndim, [given["index"]]
    elif site.node.target is aten.index.Tensor:
        axes = [axis for axis, index in enumerate(given["indices"]) if index]
        x, axis, ids = given["self"], axes[0], given["indices"][axes[0] : axes[-1] + 1]
    else:
        return None
    if not all(each and value(each).dtype in _IDS and value(each).device == value(x).device for each in ids):
        return None
    pairs = zip(ids, shape_of(site, x)[axis:], strict=False)
    ids = [site.call(ops.checked, each, limit, kind is aten.index, label(each)) for each, limit in pairs]
    return site.call(ops.take, x, axis, ids)


def cast_before_viewing(site: Site) -> fx.Node | None:
    """Autocast narrows X and Xᵀ apart, and a weight after it is repeated for every row."""
    if not is_cast(site.node) or family(x := site.node.all_input_nodes[0]) not in (aten.permute, aten.expand):
        return None
    return site.call(family(x).default, cast(site, x.all_input_nodes[0], value(site.node).dtype), *x.args[1:])


def join_neighbouring_slices(site: Site) -> fx.Node | None:
    if site.node.target is not aten.cat.default:
        return None
    parts, axis = arguments(site.node).values()
    joined = [parts[0]]
    for part in parts[1:]:
        last = joined[-1]
        slices = all(x.target is aten.slice.Tensor and len(x.args) == 4 and is_static(x.args[1:]) for x in (last, part))
        touch = slices and part.args[:3] == (last.args[0], axis, last.args[3]) and last.args[1] == axis
        if touch and 0 <= last.args[2] <= last.args[3] <= part.args[3]:
            joined[-1] = site.call(aten.slice.Tensor, *last.args[:3], part.args[3])
        else:
            joined.append(part)
    if len(joined) == len(parts):
        return None
    return site.call(aten.cat.default, joined, axis) if len(joined) > 1 else joined[0]


def attend_in_token_order(site: Site) -> None:
    """Attention gives its result the layout of its query. With heads inside tokens, the next product copies nothing."""
    if "scaled_dot_product" not in str(site.producer.target) or site.index != 0:
        return
    query = site.producer.all_input_nodes[0]
    if value(query).ndim == 4 and family(query) is not aten.permute:
        with site.node.graph.inserting_before(site.producer):
            swapped = site.call(aten.permute.default, query, [0, 2, 1, 3])
            stored = site.call(aten.clone.default, swapped, memory_format=torch.contiguous_format)
            site.producer.update_arg(0, site.call(aten.permute.default, stored, [0, 2, 1, 3]))


def merge_bags(graph: fx.Graph, device: torch.device) -> None:
    """Lookups of one kind become one launch, which writes them side by side."""
    groups: dict[Any, list[list[fx.Node]]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is not core_ops.bag or value(node).ndim != 2 or value(node).device != device:
            continue
        table, ids, offsets, weights, mode, _, closed = node.args
        if mode == "max" or value(table).dtype not in FLOATS or not is_static(sizes(table)) or 0 in sizes(table):
            continue
        if sizes(table)[1] > _WIDEST_TABLE:
            continue
        kind = sizes(node), mode, closed, *(x and value(x).dtype for x in (table, ids, offsets, weights))
        runs = groups[kind]
        # The launch takes the place of the last lookup, so no earlier one may have been used by then.
        if not runs or len(runs[-1]) == _MOST_TABLES or any(not node < user for x in runs[-1] for user in x.users):
            runs.append([])
        runs[-1].append(node)
    for run in (run for runs in groups.values() for run in runs):
        width, add = sizes(run[0])[1], partial(call, graph)
        with graph.inserting_before(run[-1]):
            merged = add(ops.bags, [list(node.args) for node in run])
            parts = [add(aten.slice.Tensor, merged, 1, at * width, (at + 1) * width) for at in range(len(run))]
        for node, part in zip(run, parts, strict=True):
            replace(node, part)
