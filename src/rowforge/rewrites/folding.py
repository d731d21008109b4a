"""Moves work into the weights of a product, where it is done once."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import arguments, family, is_static, is_tensor, sizes, value
from rowforge.rewrites.norms import scale_and_shift
from rowforge.rewrites.rule import Fidelity, Site, economy, is_simple, optimization

aten = torch.ops.aten

_BATCH_NORM = aten._native_batch_norm_legit_no_training.default


def _has_fixed_weights(site: Site, product: Any, kind: Any = aten.linear) -> bool:
    if family(product) is not kind or value(product).dtype is not torch.float32:
        return False
    _, weight, bias, *_ = arguments(product).values()
    return weight in site.fixed and (bias is None or (bias in site.fixed and sizes(bias) == sizes(weight)[:1]))


@economy(Fidelity.REASSOCIATES, aten.mul.Tensor, aten.add.Tensor)
def fold_into_linear(site: Site, x: Any, term: Any, alpha: Any = 1) -> fx.Node | None:
    """linear(x, w, b) * s + t == linear(x, w * s, b * s + t), which is what becomes of a batch norm."""
    product = x.all_input_nodes[0] if family(x) is aten.reshape and len(x.users) == 1 else x
    if alpha != 1 or term not in site.fixed or not _has_fixed_weights(site, product) or len(product.users) > 1:
        return None
    shape = sizes(site.node)
    if sizes(term) != shape[-1:] or shape[-1:] != sizes(product)[-1:] or shape != sizes(x) or not is_simple(shape):
        return None
    if value(term).dtype is not torch.float32:
        return None
    source, weight, bias = arguments(product).values()
    if family(site.node) is aten.add:
        bias = site.call(aten.add.Tensor, bias, term) if bias else term
    else:
        weight = site.call(aten.mul.Tensor, weight, site.reshape(term, (*shape[-1:], 1)))
        bias = bias and site.call(aten.mul.Tensor, bias, term)
    return site.reshape(site.call(aten.linear.default, source, weight, bias), shape)


@optimization(Fidelity.REASSOCIATES, _BATCH_NORM)
def fold_into_convolution(site: Site, x: fx.Node, *terms: Any) -> fx.Node | None:
    if not site.only_first_used or not _has_fixed_weights(site, x, aten.convolution) or len(x.users) > 1:
        return None
    source, weight, bias, *options = arguments(x).values()
    if arguments(x)["transposed"] or not all(term in site.fixed for term in terms if is_tensor(term)):
        return None
    scale, shift = scale_and_shift(site)
    weight = site.call(aten.mul.Tensor, weight, site.reshape(scale, (*sizes(scale), *[1] * (value(weight).ndim - 1))))
    bias = site.call(aten.addcmul.default, shift, bias, scale) if bias else shift
    return site.call(aten.convolution.default, source, weight, bias, *options)


@optimization(Fidelity.REASSOCIATES, aten.convolution.default)
def convolve_channels_last(site: Site, x: fx.Node, weight: fx.Node, *options: Any) -> fx.Node | None:
    """Results follow the weight's layout, and in this one oneDNN doesn't have to turn each image there and back."""
    if value(x).ndim != 4 or not _has_fixed_weights(site, site.node, aten.convolution):
        return None
    if weight.target is _channels_last or any(user.target is _BATCH_NORM for user in site.node.users):
        return None
    return site.call(aten.convolution.default, x, site.call(_channels_last, weight), *options)


def _channels_last(weight: torch.Tensor) -> torch.Tensor:
    return weight.to(memory_format=torch.channels_last)


@economy(Fidelity.REASSOCIATES, aten.linear.default)
def shorten_concatenation(site: Site, x: fx.Node, weight: fx.Node, bias: fx.Node | None) -> fx.Node | None:
    """In attention over cat(q, k, q - k, q * k), `q - k` needs no columns of its own, and `q` one product a row."""
    if family(x) is not aten.cat or len(x.users) > 1 or not _has_fixed_weights(site, site.node):
        return None
    parts, dim = arguments(x).values()
    if dim % value(x).ndim != value(x).ndim - 1 or not is_static(sizes(x)[1:]) or not is_simple(sizes(x)):
        return None
    if any(value(part).dtype is not torch.float32 or value(part).ndim != value(x).ndim for part in parts):
        return None
    terms, start = defaultdict(list), 0
    for part in parts:
        for term, sign in _terms(part, parts):
            terms[term].append((start, start + sizes(part)[-1], sign))
        start += sizes(part)[-1]
    repeated = [part for part in terms if _repeated(part)]
    if len(repeated) == len(terms) or (len(terms) == len(parts) and not repeated):
        return None

    def columns(part: fx.Node) -> fx.Node:
        total = None
        for start, stop, sign in terms[part]:
            block = site.call(aten.slice.Tensor, weight, 1, start, stop)
            block = block if sign == 1 else site.call(aten.mul.Tensor, block, sign)
            total = site.call(aten.add.Tensor, total, block) if total else block
        assert total
        return total

    def product(sources: dict[fx.Node, fx.Node], bias: fx.Node | None) -> fx.Node:
        joined = site.call(aten.cat.default, list(sources.values()), -1)
        return site.call(aten.linear.default, joined, site.call(aten.cat.default, [*map(columns, sources)], 1), bias)

    result = product({part: part for part in terms if part not in repeated}, None if repeated else bias)
    for number, part in enumerate(repeated):
        result = site.call(aten.add.Tensor, result, product({part: part.all_input_nodes[0]}, None if number else bias))
    return result


def _terms(part: fx.Node, parts: list[fx.Node]) -> list[tuple[fx.Node, Any]]:
    if part.target in (aten.add.Tensor, aten.sub.Tensor):
        a, b, alpha = arguments(part).values()
        if a in parts and b in parts and sizes(a) == sizes(b) and isinstance(alpha, int | float):
            return [(a, 1), (b, alpha if part.target is aten.add.Tensor else -alpha)]
    return [(part, 1)]


def _repeated(part: fx.Node) -> bool:
    """Along a history, say."""
    if family(part) is not aten.expand:
        return False
    before, after = sizes(part.all_input_nodes[0]), sizes(part)
    return len(before) == len(after) > 2 and (before[0], before[-1]) == (after[0], after[-1])
