"""One spelling for each way of moving data: reshape, permute, slice, select, expand, cat and full."""

import sys
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import (
    arguments,
    call,
    family,
    inputs,
    is_returned,
    is_static,
    is_tensor,
    seen_through_views,
    size,
    sizes,
    value,
)
from rowforge.core.layouts import needs_layout
from rowforge.rewrites.rule import Fidelity, Site, rewrite

aten = torch.ops.aten

HEADS_FIRST = [0, 2, 1, 3]  # From [batch, length, heads, width], and back.


def shape_of(site: Site, x: fx.Node) -> list[Any]:
    return [
        extent if isinstance(extent, int) else site.call(aten.sym_size.int, x, axis)
        for axis, extent in enumerate(sizes(x))
    ]


def cast(x: fx.Node, dtype: torch.dtype) -> fx.Node:
    return x if value(x).dtype is dtype else call(x.graph, aten._to_copy.default, x, dtype=dtype)


def is_native_float(x: fx.Node) -> bool:
    return value(x).dtype is torch.float32 or (value(x).dtype is torch.bfloat16 and value(x).is_cpu)


def padded(site: Site, x: fx.Node, axis: int, before: int, after: int, fill: float = 0) -> fx.Node:
    def filler(extent: int) -> list[fx.Node]:
        shape = shape_of(site, x)
        shape[axis] = extent
        return [site.call(aten.full.default, shape, fill, dtype=value(x).dtype, device=value(x).device)]

    parts = [*(filler(before) if before else []), x, *(filler(after) if after else [])]
    return site.call(aten.cat.default, parts, axis) if len(parts) > 1 else x


def padded_all_round(site: Site, x: fx.Node, pads: list[Any], fill: Any) -> fx.Node | None:
    """`aten.constant_pad_nd` as concatenations, if it only adds, and by fixed amounts."""
    if not is_static(pads) or min(pads, default=0) < 0 or not any(pads):
        return None
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        x = padded(site, x, -1 - axis, before, after, fill)
    return x


@rewrite(Fidelity.EXACT, aten.sym_size.int)
def read_sizes_from_inputs(site: Site, x: fx.Node, dim: int) -> Any:
    """So that no value has to exist only to be measured."""
    extent = size(value(site.node))
    if isinstance(extent, int):
        return extent
    sources = [source for source in inputs(site.node.graph) if is_tensor(source) and extent in sizes(source)]
    if sources and x.op != "placeholder":
        return site.call(aten.sym_size.int, sources[0], sizes(sources[0]).index(extent))
    return None


@rewrite(Fidelity.EXACT, aten.alias, aten.detach, aten.lift_fresh)
def drop_alias(site: Site, x: fx.Node) -> fx.Node:
    return x


@rewrite(Fidelity.EXACT, aten.clone, aten.lift_fresh_copy)
def drop_clone(site: Site, x: fx.Node, *_: Any) -> fx.Node | None:
    writes = site.node.graph.find_nodes(op="call_function", target=aten.copy_.default)
    return None if writes or is_returned(site.node) or any(map(needs_layout, seen_through_views(site.node))) else x


@rewrite(Fidelity.EXACT, aten._to_copy)
def drop_idle_cast(site: Site, x: fx.Node, *_: Any) -> fx.Node | None:
    before, after = value(x), value(site.node)
    same = (before.dtype, before.device, before.layout) == (after.dtype, after.device, after.layout)
    return site.call(aten.clone.default, x) if same else None


@rewrite(Fidelity.EXACT, aten.view.default)
def view_as_reshape(site: Site, x: fx.Node, shape: list[Any]) -> fx.Node:
    """A view would fail if its input's layout changed."""
    return site.call(aten.reshape.default, x, shape)


@rewrite(Fidelity.EXACT, aten.unsqueeze.default, aten.squeeze)
def squeeze_as_reshape(site: Site, x: fx.Node, *_: Any) -> fx.Node:
    varying = iter([extent for extent in shape_of(site, x) if isinstance(extent, fx.Node)])
    shape = [extent if isinstance(extent, int) else next(varying) for extent in sizes(site.node)]
    return site.call(aten.reshape.default, x, shape)


@rewrite(Fidelity.EXACT, aten.reshape, aten.expand)
def drop_idle_reshape(site: Site, x: fx.Node, *_: Any) -> fx.Node | None:
    return x if sizes(x) == sizes(site.node) else None


@rewrite(Fidelity.EXACT, aten.reshape)
def merge_reshapes(site: Site, x: fx.Node, shape: list[Any]) -> fx.Node | None:
    return site.call(aten.reshape.default, x.args[0], shape) if family(x) is aten.reshape else None


@rewrite(Fidelity.EXACT, aten.t.default, aten.transpose.int)
def transpose_as_permute(site: Site, x: fx.Node, first: int = 0, second: int = -1) -> fx.Node:
    order = list(range(value(x).ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return site.call(aten.permute.default, x, order)


@rewrite(Fidelity.EXACT, aten.permute)
def merge_permutes(site: Site, x: fx.Node, order: list[int]) -> fx.Node | None:
    if [axis % len(order) for axis in order] == list(range(len(order))):
        return x
    if family(x) is not aten.permute:
        return None
    source, inner = arguments(x).values()
    return site.call(aten.permute.default, source, [inner[axis] for axis in order])


@rewrite(Fidelity.EXACT, aten.slice.Tensor)
def drop_whole_slice(site: Site, x: fx.Node, dim: int, start: Any, end: Any, step: Any) -> fx.Node | None:
    whole = start in (0, None) and end in (sys.maxsize, None) and step == 1
    return x if whole or sizes(x) == sizes(site.node) else None


@rewrite(Fidelity.EXACT, aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def split_as_slices(site: Site, x: fx.Node, _: Any, dim: int) -> fx.Node | None:
    assert site.index is not None
    if len(value(site.producer)) == 1:
        return x
    ends = [size(part.shape[dim]) for part in value(site.producer)[: site.index + 1]]
    return site.call(aten.slice.Tensor, x, dim, sum(ends[:-1]), sum(ends)) if is_static(ends) else None


@rewrite(Fidelity.EXACT, aten.unbind.int)
def unbind_as_selects(site: Site, x: fx.Node, dim: int) -> fx.Node:
    return site.call(aten.select.int, x, dim, site.index)


@rewrite(Fidelity.EXACT, aten.stack.default)
def stack_as_cat(site: Site, parts: list[fx.Node], dim: int) -> fx.Node:
    return site.call(aten.cat.default, [site.call(aten.unsqueeze.default, part, dim) for part in parts], dim)


@rewrite(Fidelity.EXACT, aten.cat.default)
def drop_empty_parts(site: Site, parts: list[fx.Node], dim: int) -> fx.Node | None:
    kept = [part for part in parts if sizes(part) != (0,) and sizes(part)[dim] != 0]
    typed = any(value(part).dtype == value(site.node).dtype for part in kept)
    return site.call(aten.cat.default, kept, dim) if typed and len(kept) < len(parts) else None


@rewrite(Fidelity.EXACT, aten.index_select.default)
def index_select_as_gather(site: Site, x: fx.Node, dim: int, index: fx.Node) -> fx.Node | None:
    """Leaves the first axis, where it is a lookup."""
    rank = value(x).ndim
    if rank < 2 or dim % rank == 0 or value(index).ndim != 1 or value(index).dtype != torch.int64:
        return None
    shape = shape_of(site, x)
    shape[dim] = shape_of(site, index)[0]
    index = site.call(aten.reshape.default, index, [shape[dim], *[1] * (rank - 1 - dim % rank)])
    return site.call(aten.gather.default, x, dim, site.call(aten.expand.default, index, shape))


_FILLS = {aten.zeros: 0, aten.ones: 1, aten.new_zeros: 0, aten.new_ones: 1, aten.new_full: None}


@rewrite(Fidelity.EXACT, *_FILLS)
def fill_as_full(site: Site, *_: Any) -> fx.Node:
    given, like = arguments(site.node), value(site.node)
    fill = given.get("fill_value", _FILLS[family(site.node)])
    return site.call(aten.full.default, given["size"], fill, dtype=like.dtype, device=like.device)
