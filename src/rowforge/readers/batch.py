"""Finds the batch axis by following it through the operators, never by its size alone."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx

from rowforge.readers import nodes
from rowforge.readers.ties import Axis, TieFinder, extent

ADVICE = "Pass --batch-axis NAME=AXIS for each input that has one."


class NoBatchAxis(Exception):
    """The batch axis is ambiguous or can't change. That is an error only if a new batch size is asked for."""


@dataclass(eq=False)
class Course:
    """Everywhere that one axis of one argument goes."""

    start: Axis
    axes: dict[Axis, int] = field(default_factory=dict)  # With the number of elements inside one row along that axis.
    obstacle: str = ""

    @property
    def size(self) -> int:
        return extent([self.start])

    @property
    def arguments(self) -> list[Axis]:
        return [axis for axis in self.axes if axis[0].op == "placeholder"]


@dataclass(frozen=True)
class Batch:
    size: int
    rows: list[Course]
    ids: list[Course]  # The ids of bags, which grow in proportion.
    fences: list[Course]  # Offsets that include the end of the last bag, so have one entry more.

    @property
    def courses(self) -> list[Course]:
        return [*self.rows, *self.ids, *self.fences]


class Follower:
    def __init__(self, graph: fx.Graph, weights: set[fx.Node]) -> None:
        self.graph, self.weights = graph, weights
        self.ties = TieFinder()
        self.bags = [node for node in graph.nodes if nodes.name(node) in nodes.BAGS]

    def find(self, inputs: set[fx.Node], chosen: Mapping[fx.Node, int]) -> Batch:
        """`inputs` are the arguments that the dump itself calls inputs, and `chosen` the axes that the user names."""
        rows = self._named(chosen) if chosen else self._leading(inputs)
        reached = {axis for course in rows for axis in course.axes}
        ids: list[Course] = []
        fences: list[Course] = []
        for bag in self.bags:
            given = nodes.arguments(bag)
            if (nodes.results(bag).get(0), 0) in reached:
                for part, courses in (("indices", ids), ("offsets", fences)):
                    if (given[part], 0) not in reached:
                        courses.append(self._from_argument((given[part], 0)))
                        reached.update(courses[-1].axes)
        if not fences and not all(course.arguments for course in rows):
            raise NoBatchAxis("the number of bags doesn't come from any input.")
        return Batch(rows[0].size, rows, ids, fences)

    def _named(self, chosen: Mapping[fx.Node, int]) -> list[Course]:
        courses = list(self._distinct(list(chosen.items())))
        if blocked := next((course for course in courses if course.obstacle), None):
            raise NoBatchAxis(f"axis {blocked.start[1]} of `{blocked.start[0].name}` can't change: {blocked.obstacle}.")
        if len(sizes := sorted({course.size for course in courses})) > 1:
            raise NoBatchAxis(f"the batch axes that were named differ in size: {sizes}.")
        return courses

    def _leading(self, inputs: set[fx.Node]) -> list[Course]:
        arguments = [
            node for node in self.graph.find_nodes(op="placeholder") if node.users and node not in self.weights
        ]
        starts = [(node, 0) for node in arguments if nodes.shape(node)]
        # Bags whose offsets have an entry too many tie the batch to no argument.
        starts += [(pooled, 0) for bag in self.bags if (pooled := nodes.results(bag).get(0))]
        courses = list(self._distinct(sorted(starts, key=lambda start: extent([start]))))
        jagged = {(nodes.arguments(bag)["indices"], 0) for bag in self.bags}
        ends = {(node, 0) for node in nodes.outputs(self.graph) if node.op != "placeholder"}
        free = [c for c in courses if not c.obstacle and not (c.start in jagged and ends.isdisjoint(c.axes))]
        arriving = [course for course in free if not ends.isdisjoint(course.axes)]
        sizes = sorted({course.size for course in arriving or free})
        if not arriving and inputs and any(course.obstacle for course in courses if course.start[0] in inputs):
            sizes = []
        if len(sizes) > 1:
            raise NoBatchAxis(f"the batch axis is ambiguous: leading axes of sizes {sizes} could each be it. {ADVICE}")
        if not sizes:
            blocked = [course for course in courses if course.obstacle and (not inputs or course.start[0] in inputs)]
            example = f" That of `{blocked[0].start[0].name}` can't: {blocked[0].obstacle}." if blocked else ""
            raise NoBatchAxis(f"no input has a leading axis that can change.{example} {ADVICE}")
        return [c for c in free if c.size == sizes[0] and (c in arriving or not arriving or c.start[0] in inputs)]

    def _distinct(self, starts: list[Axis]) -> Iterator[Course]:
        seen: dict[Axis, Course] = {}
        for start in starts:
            if start not in seen:
                course = self._follow(start, seen)
                seen.update(dict.fromkeys(course.axes, course))
                yield course

    def _from_argument(self, axis: Axis) -> Course:
        course = self._follow(axis, {})
        if course.obstacle or not course.arguments:
            reason = course.obstacle or "they are constant"
            raise NoBatchAxis(f"the ids or offsets in `{axis[0].name}` can't grow with the batch: {reason}.")
        return course

    def _follow(self, start: Axis, seen: Mapping[Axis, Course]) -> Course:
        course, rows = Course(start, {start: 1}), extent([start])
        if rows < 2:
            course.obstacle = "an axis of size 1 can't be told from one that is broadcast, so print a larger batch"
            return course
        pending = [start]
        while pending and not course.obstacle:
            node, _ = axis = pending.pop()
            if node in self.weights:
                course.obstacle = f"it is also an axis of the weight `{node.name}`"
            elif axis in seen and seen[axis].size == rows:
                course.obstacle = seen[axis].obstacle
            maker = node.args[0] if node.target is operator.getitem else node
            for op in (maker, *node.users):
                if isinstance(op, fx.Node) and op.op == "call_function" and not course.obstacle:
                    neighbours = self._across(op, axis, course.axes[axis], rows)
                    if neighbours is None:
                        course.obstacle = f"{nodes.name(op)} on line {op.meta['line']} fixes its size"
                    for neighbour, inner in neighbours or ():
                        if neighbour not in course.axes:
                            course.axes[neighbour] = inner
                            pending.append(neighbour)
        return course

    def _across(self, op: fx.Node, axis: Axis, inner: int, rows: int) -> list[tuple[Axis, int]] | None:
        ties = self.ties.of(op)
        for runs in ties.regrouped:
            for here, there in (runs, runs[::-1]):
                if axis in here:
                    return _place(inner * extent(here[here.index(axis) + 1 :]), rows, there)
        others = [other for tie in ties.equal if axis in tie for other in tie]
        tied = [(x, max(inner * extent([x]) // extent([axis]), 1) if ties.stretches else inner) for x in others]
        return tied if tied and all(extent([other]) % rows == 0 for other, _ in tied) else None


def _place(inner: int, rows: int, run: list[Axis]) -> list[tuple[Axis, int]] | None:
    """The axis of a reshaped run that holds all the rows, which lie `inner` elements apart."""
    for index, axis in enumerate(run):
        stride = extent(run[index + 1 :])
        if inner % stride == 0 and extent([axis]) % (inner // stride * rows) == 0:
            return [(axis, inner // stride)]
    return None
