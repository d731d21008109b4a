"""Lays a graph out from top to bottom, with each operator in the colour of the region that runs it."""

import itertools
import statistics
from collections import defaultdict
from dataclasses import dataclass

from torch import fx

from rowforge.core.graph import derived_from, is_tensor, operator_name, sizes, weights
from rowforge.readers import Graph
from rowforge.readers.nodes import maker
from rowforge.runtime.plan import Plan
from rowforge.tools.static import operators, static

MOST_BOXES = 5000
WIDTH, HEIGHT = 128, 36
_ACROSS, _DOWN = WIDTH + 12, HEIGHT + 24
_SWEEPS = 3

Kind = str | int  # input, plain, aten, or the number of a region.


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    label: str
    shape: str
    tip: str
    kind: Kind


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    edges: list[str]  # SVG paths.
    legend: dict[Kind, str]
    box: tuple[int, int] = WIDTH, HEIGHT


def draw(graph: Graph, plan: Plan | None) -> Drawing | None:
    """The graph that the plan runs, or without regions the one that was read. None if it is too large to look at."""
    kinds: dict[fx.Node, Kind] = {}
    legend: dict[Kind, str] = {"input": "input"}
    reasons = {}
    if plan and plan.regions:
        shown, reasons = plan.regions[0][0][0].graph, {x.node: x.reason for x in plan.fallback_ops}
        fixed = derived_from(shown, weights(shown))
        for number, (nodes, kernel) in enumerate(plan.regions):
            kinds |= dict.fromkeys(nodes, number)
            legend[number] = f"{kernel.target.name} call {number + 1}"
        kinds |= {node: "aten" for node in shown.nodes if node.name in reasons}
        legend |= {"aten": "run by ATen"} if reasons else {}
    else:
        shown, held = static(graph.traced), {operand.name for operand in graph.with_role("weight")}
        fixed = derived_from(shown, (node for node in shown.nodes if node.name in held))
    inputs = dict.fromkeys(filter(is_tensor, shown.find_nodes(op="placeholder")), "input")
    kinds.update(inputs)
    drawn = [x for x in (*inputs, *operators(shown)) if x not in fixed and (_result(x) or x in kinds)]
    if len(drawn) > MOST_BOXES or not drawn:
        return None
    legend |= {"plain": "a view, which costs nothing"} if len(legend) > 1 and not kinds.keys() >= set(drawn) else {}
    members = set(drawn)
    feeds = {x: [y for y in dict.fromkeys(map(maker, x.all_input_nodes)) if y in members] for x in drawn}
    places = _places(feeds)
    boxes = [_box(node, *places[node], kinds.get(node, "plain"), reasons.get(node.name)) for node in drawn]
    edges = [_edge(places[operand], places[node]) for node in drawn for operand in feeds[node]]
    return Drawing(
        max(box.x for box in boxes) + WIDTH + 60, max(box.y for box in boxes) + HEIGHT + 2, boxes, edges, legend
    )


def _result(node: fx.Node) -> fx.Node | None:
    return next(filter(is_tensor, (node, *(user for user in node.users if maker(user) is node))), None)


def _box(node: fx.Node, x: float, y: float, kind: Kind, reason: str | None) -> Box:
    name = node.meta.get("argument", node.name) if node.op == "placeholder" else operator_name(node)
    label = name if node.op == "placeholder" else [name, *name.split(".")[1:2]][-1]
    result = _result(node)
    shape = " \u00d7 ".join(str(size) if isinstance(size, int) else "n" for size in sizes(result)) if result else ""
    line = node.meta.get("line") and f"line {node.meta['line']}"
    tip = "\n".join(filter(None, (f"{node.name} = {name}", shape, line, node.meta.get("origin"), reason)))
    return Box(x, y, label, shape, tip, kind)


def _places(feeds: dict[fx.Node, list[fx.Node]]) -> dict[fx.Node, tuple[float, float]]:
    """Each box goes just above its first user, and then as near to its neighbours as the others in its row allow."""
    users = defaultdict(list)
    depths: dict[fx.Node, int] = {}
    for node, operands in feeds.items():
        depths[node] = 1 + max((depths[x] for x in operands), default=-1)
        for operand in operands:
            users[operand].append(node)
    for node in reversed(feeds):
        depths[node] = min((depths[user] - 1 for user in users[node]), default=depths[node])
    rows = [list(row) for _, row in itertools.groupby(sorted(feeds, key=depths.__getitem__), depths.__getitem__)]
    across = {node: at - len(row) / 2 for row in rows for at, node in enumerate(row)}
    for _ in range(_SWEEPS):
        for order, neighbours in ((rows, feeds), (rows[::-1], users)):
            for row in order:
                wishes = {x: statistics.fmean(across[y] for y in neighbours[x] or [x]) for x in row}
                across |= _spread(wishes)
    left = min(across.values())
    return {node: (round(1 + (across[node] - left) * _ACROSS, 1), 1 + depths[node] * _DOWN) for node in feeds}


def _spread(wishes: dict[fx.Node, float]) -> dict[fx.Node, float]:
    """A box apart at least: those that collide move as one, about their mean."""
    runs: list[list[fx.Node]] = []

    def start(run: list[fx.Node]) -> float:
        return statistics.fmean(wishes[node] - at for at, node in enumerate(run))

    for node in sorted(wishes, key=wishes.__getitem__):
        runs.append([node])
        while len(runs) > 1 and start(runs[-2]) + len(runs[-2]) > start(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    return {node: first + at for run in runs for first in [start(run)] for at, node in enumerate(run)}


def _edge(start: tuple[float, float], end: tuple[float, float]) -> str:
    (x, y), (to_x, to_y) = (start[0] + WIDTH / 2, start[1] + HEIGHT), (end[0] + WIDTH / 2, end[1])
    # One that skips rows bows out, or it would hide behind the boxes between.
    bow = 0.8 * WIDTH if to_y - y > _DOWN and abs(to_x - x) < WIDTH else 0
    bend = min((to_y - y) / 2, 20)
    return f"M{x:.0f} {y:.0f}C{x + bow:.0f} {y + bend:.0f} {to_x + bow:.0f} {to_y - bend:.0f} {to_x:.0f} {to_y:.0f}"
