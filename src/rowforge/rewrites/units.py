"""Takes axes of one out of the way, so that work on `[B, 1, n]`, `[B, n, 1]` and `[B, n]` looks alike."""

import math
from itertools import compress
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import Size, family, is_static, is_tensor, sizes, value
from rowforge.rewrites.rule import Fidelity, Site, economy, is_simple

aten = torch.ops.aten

_WORTH_TURNING = 8


def _solid(shape: tuple[Size, ...]) -> tuple[Size, ...]:
    return tuple(extent for extent in shape if extent != 1)


def _staying(shape: tuple[Size, ...]) -> list[bool]:
    """A batch that is fixed at one keeps its axis."""
    return [extent != 1 or (axis == 0 and is_static(shape)) for axis, extent in enumerate(shape)]


@economy(Fidelity.EXACT, aten.permute)
def idle_permute_as_reshape(site: Site, x: fx.Node, order: list[int]) -> fx.Node | None:
    moved = [axis % len(order) for axis in order if sizes(x)[axis] != 1]
    return site.reshape(x, sizes(site.node)) if moved == sorted(moved) and is_simple(sizes(x)) else None


@economy(Fidelity.EXACT, torch.Tag.pointwise)
def squeeze_pointwise(site: Site, *_: Any) -> fx.Node | None:
    node, shape = site.node, sizes(site.node)
    if site.index is not None or family(node) is aten.clone or all(stays := _staying(shape)) or not is_simple(shape):
        return None

    def squeezed(x: fx.Node) -> fx.Node:
        if not is_tensor(x) or not sizes(x):
            return x
        kept = list(compress(sizes(x), stays[-len(sizes(x)) :]))
        return site.reshape(x, kept or [1])  # With no axis at all, it would be promoted like a number.

    args: Any = fx.map_arg((node.args, node.kwargs), squeezed)
    return site.reshape(site.call(node.target, *args[0], **args[1]), shape)  # type: ignore[arg-type]


@economy(Fidelity.EXACT, aten.linear.default)
def linear_in_its_sources_shape(site: Site, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node | None:
    """Tracing flattens the leading axes for each product, which hides what they were."""
    forms = x.all_input_nodes[:1] if family(x) is aten.reshape else []
    forms = [form for form in forms if sizes(form)[-1:] == sizes(x)[-1:]]
    if not forms and family(x) is aten.reshape and family(user := next(iter(site.node.users))) is aten.reshape:
        forms = [user] if sizes(user)[-1:] == sizes(site.node)[-1:] and len(site.node.users) == 1 else []
    leading, depth = sizes([*forms, x][0])[:-1], sizes(x)[-1]
    shape = (*(list(compress(leading, _staying(leading))) or [1]), depth)
    known = is_simple(shape) or (family(x) is aten.reshape and shape == sizes(x.all_input_nodes[0]))
    if shape == sizes(x) or not known or not is_simple(sizes(site.node)) or not is_static(sizes(weight)):
        return None
    return site.reshape(site.call(aten.linear.default, site.reshape(x, shape), weight, bias), sizes(site.node))


@economy(Fidelity.EXACT, aten.cat.default)
def stack_as_flat_cat(site: Site, parts: list[fx.Node], dim: int) -> fx.Node | None:
    """A stack on the last axis would be written an element at a time, so it is made the other way and turned."""
    shape, axis = sizes(site.node), dim % value(site.node).ndim
    if not is_simple(shape) or not is_static(shape[axis:]) or any(sizes(x)[axis : axis + 1] != (1,) for x in parts):
        return None
    if shape[axis + 1 :] and len(_solid(shape[axis + 1 :])) <= 1:
        flat = [site.reshape(x, (*shape[:axis], math.prod(shape[axis + 1 :]))) for x in parts]
        return site.reshape(site.call(aten.cat.default, flat, axis), shape)
    if axis == len(shape) - 1 > 1 and is_static(shape[-2:]) and shape[-2] >= _WORTH_TURNING and len(parts) > 1:
        flat = [site.reshape(x, shape[:-1]) for x in parts]
        stack = site.reshape(site.call(aten.cat.default, flat, axis - 1), (*shape[:-2], len(parts), shape[-2]))
        return site.call(aten.permute.default, stack, [*range(axis - 1), axis, axis - 1])
    return None


@economy(Fidelity.EXACT, aten.slice.Tensor, aten.select.int)
def field_as_flat_slice(site: Site, x: fx.Node, dim: int, start: Any, *_: Any) -> fx.Node | None:
    """Neighbouring fields are then neighbouring slices, however they were cut."""
    shape, axis = sizes(x), dim % value(x).ndim
    single = family(site.node) is aten.select or sizes(site.node)[axis] == 1
    if not (single and axis == len(shape) - 2 > 0 and is_simple(shape) and is_static([start, *shape[axis:]])):
        return None
    if (
        family(x) is aten.permute
        or (len(x.users) < 2 and "cut" not in x.meta)
        or not -shape[axis] <= start < shape[axis]
    ):
        return None
    flat, start = site.reshape(x, (*shape[:axis], shape[-2] * shape[-1])), start % shape[axis] * shape[-1]
    x.meta["cut"] = True  # Its last field follows, although it may have no other user left by then.
    return site.reshape(site.call(aten.slice.Tensor, flat, axis, start, start + shape[-1]), sizes(site.node))
