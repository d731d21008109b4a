"""Makes the tensors of a case smaller, with no rule for any operator: sizes that must agree are found by trying."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx

from rowforge.core.graph import copy, value
from rowforge.readers import nodes
from rowforge.readers.stand_ins import Need, Needs
from rowforge.tools.faults.case import Case, Values
from rowforge.tools.static import static
from rowforge.torch_compat import tensors_of

LEAST = 2  # A size of 1 broadcasts, and compilers treat it apart.
_SIZES = ("size", "shape", "sizes", "normalized_shape", "input_sizes")
_MOST_GUESSES = 400

Place = tuple[str, int]  # A node, and an axis of its value or an entry in its list of sizes.


@dataclass(frozen=True)
class Extent:
    """Places that change together. Each holds `size`, or a multiple of it where a reshape folds it in."""

    size: int
    places: tuple[Place, ...]


def largest_extent(case: Case, settled: set[Place]) -> Extent | None:
    """Adds to `settled` the places that can't change."""
    sizes = _places(case)
    for place, size in sorted(sizes.items(), key=lambda item: -item[1]):
        if place not in settled and size > LEAST:
            others = sorted((x for x in sizes if x != place and sizes[x] % size == 0), key=sizes.__getitem__)
            groups = (group for n in range(len(others) + 1) for group in itertools.combinations(others, n))
            for group in itertools.islice(groups, _MOST_GUESSES):
                if _reshaped(case, {x: (0, sizes[x] // size * (size - 1)) for x in (place, *group)}):
                    return Extent(size, (place, *group))
            settled.add(place)
    return None


def windows(size: int) -> Iterator[tuple[int, int]]:
    """The start and length of parts of an axis: the least, a whole vector with the same tail, and either half."""
    half = max(size // 2, LEAST)
    options = [(0, LEAST), (0, 16 + size % 16), (0, half), (size - half, half), (0, size * 3 // 4)]
    yield from (window for window in dict.fromkeys(options) if LEAST <= window[1] < size)


def narrowed(case: Case, extent: Extent, start: int, length: int) -> Case | None:
    """None if eager PyTorch refuses the result."""
    sizes = _places(case)
    return _resized(
        case, {x: (sizes[x] // extent.size * start, sizes[x] // extent.size * length) for x in extent.places}
    )


def least(case: Case) -> Case:
    """With every size that can change at its least."""
    settled: set[Place] = set()
    while extent := largest_extent(case, settled):
        if smaller := narrowed(case, extent, 0, LEAST):
            case = smaller
        else:
            settled.add(extent.places[0])
    return case


def _size_argument(node: fx.Node) -> str | None:
    given = nodes.arguments(node)
    return next((name for name in _SIZES if isinstance(given.get(name), list | tuple)), None)


def _places(case: Case) -> dict[Place, int]:
    found: dict[Place, int] = {}
    for node in case.graph.nodes:
        name = _size_argument(node)
        sizes = nodes.shape(node) if node.op == "placeholder" else nodes.arguments(node)[name] if name else ()
        found |= {(node.name, at): size for at, size in enumerate(sizes) if size > 1}
    return found


def _cut(values: Values, spans: dict[Place, tuple[int, int]]) -> Values:
    values = dict(values)
    for (name, axis), span in spans.items():
        if name in values:
            values[name] = values[name].narrow(axis, *span)
    return values


def _reshaped(case: Case, spans: dict[Place, tuple[int, int]]) -> fx.Graph | None:
    graph = copy(case.graph)
    for node in graph.nodes:
        if name := _size_argument(node):
            sizes = [spans.get((node.name, at), (0, size))[1] for at, size in enumerate(nodes.arguments(node)[name])]
            nodes.set_argument(node, name, sizes)
    examples = {
        name: torch.empty_like(x, device="meta") for name, x in _cut(case.weights | case.batches[0], spans).items()
    }
    try:
        graph = static(graph, examples)
    except Exception:  # PyTorch rejects bad operands with errors of every kind.
        return None

    def filled(node: fx.Node) -> list[bool]:
        return [x.numel() > 0 for x in tensors_of(value(node))[:1]]

    return graph if all(filled(node) == filled(case.nodes[node.name]) for node in graph.nodes) else None


def _resized(case: Case, spans: dict[Place, tuple[int, int]]) -> Case | None:
    if not (graph := _reshaped(case, spans)):
        return None
    needs = Needs(graph).of
    named = {node.name: needs[node] for node in graph.find_nodes(op="placeholder")}

    def fitted(values: Values) -> Values:
        return {name: _valid(x.clone(), named[name]) for name, x in _cut(values, spans).items()}

    smaller = replace(case, graph=graph, weights=fitted(case.weights), batches=list(map(fitted, case.batches)))
    return smaller if smaller.is_valid() else None


def _valid(x: Tensor, need: Need) -> Tensor:
    """Ids and offsets have to stay within what they point into."""
    if need.offsets and x.ndim:
        total, closed = need.offsets
        x = (x - x[..., :1]).clamp(max=total)
        if closed:
            x[..., -1] = total
    elif need.limit and x.dtype is not torch.bool and not x.is_floating_point():
        x = x.fmod(need.limit)
    return x
