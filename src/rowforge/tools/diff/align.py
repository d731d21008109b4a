"""Pairs the nodes of two graphs, whatever they are called and in whatever order they were printed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from difflib import SequenceMatcher

from torch import fx

Label = Callable[[fx.Node], Hashable]
_WINDOW = 1500  # Matching takes quadratic time, so it looks only this many nodes ahead.


def canonical(graph: fx.Graph) -> list[fx.Node]:
    """Operands before their users, depth first from the outputs, so that the order follows from the structure alone."""
    order: dict[fx.Node, None] = {}
    seen: set[fx.Node] = set()
    writes = [node for node in graph.nodes if not node.users and node.op == "call_function"]
    pending = [(node, False) for node in reversed([graph.output_node(), *writes])]
    while pending:
        node, ready = pending.pop()
        if ready:
            order[node] = None
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((operand, False) for operand in reversed(node.all_input_nodes))]
    return list(order)


def align(old: list[fx.Node], new: list[fx.Node], exact: Label, rough: Label) -> dict[fx.Node, fx.Node]:
    """From old to new: by `exact` labels, and in the gaps that those leave, by `rough` ones."""
    pairs: dict[fx.Node, fx.Node] = {}
    for gap in list(_match(old, new, exact, pairs)):
        list(_match(*gap, rough, pairs))
    _pair_moved(old, new, exact, pairs)
    return pairs


def _match(
    old: list[fx.Node], new: list[fx.Node], label: Label, pairs: dict[fx.Node, fx.Node]
) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Adds to `pairs`, and yields the gaps."""
    a, b = list(map(label, old)), list(map(label, new))
    head = _common(a, b)
    tail = _common(a[head:][::-1], b[head:][::-1])
    pairs.update(zip(old[:head] + old[len(a) - tail :], new[:head] + new[len(b) - tail :], strict=True))
    here, there = slice(head, len(a) - tail), slice(head, len(b) - tail)
    old, new, a, b = old[here], new[there], a[here], b[there]
    for kind, i, i_end, j, j_end in _edits(a, b):
        if kind == "equal":
            pairs.update(zip(old[i:i_end], new[j:j_end], strict=True))
        elif kind == "replace":
            yield old[i:i_end], new[j:j_end]


def _edits(a: list[Hashable], b: list[Hashable]) -> Iterator[tuple[str, int, int, int, int]]:
    i = j = 0
    while i < len(a) and j < len(b):
        edits = SequenceMatcher(None, a[i : i + _WINDOW], b[j : j + _WINDOW], autojunk=False).get_opcodes()
        if max(len(a) - i, len(b) - j) > _WINDOW:  # Near its end, a window's matches are a matter of chance.
            edits = [edit for edit in edits if min(edit[1], edit[3]) < _WINDOW // 2]
        yield from (
            (kind, i + start, i + end, j + other, j + other_end) for kind, start, end, other, other_end in edits
        )
        i, j = i + edits[-1][2], j + edits[-1][4]


def _common(a: list[Hashable], b: list[Hashable]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _pair_moved(old: list[fx.Node], new: list[fx.Node], label: Label, pairs: dict[fx.Node, fx.Node]) -> None:
    """One changed operand can move a whole branch in the canonical order."""
    taken, free = set(pairs.values()), defaultdict(list)
    for node in reversed(new):
        if node not in taken:
            free[label(node), *node.all_input_nodes].append(node)
    for node in old:
        if node not in pairs and (twins := free[label(node), *map(pairs.get, node.all_input_nodes)]):
            pairs[node] = twins.pop()
