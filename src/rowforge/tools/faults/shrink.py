"""Cuts a failing case down while it keeps failing in the same way."""

from collections.abc import Callable
from dataclasses import replace

import networkx

from rowforge.core.graph import outputs
from rowforge.readers.nodes import maker
from rowforge.tools.faults import sizes
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.locate import Fault, Search


class Shrinker:
    def __init__(self, search: Search, fault: Fault, improved: Callable[[Fault], None]) -> None:
        self._search, self._improved = search, improved
        self._failure, self.best = fault.failure, fault

    def shrink(self) -> Fault:
        self._nearest_operators()
        self._fewer_operators()
        self._fewer_outputs()
        self._fewer_calls()
        self._smaller_tensors()
        return self.best

    def _keeps(self, case: Case | None) -> bool:
        failure = case and self._search.repeats(case, self._failure)
        if case and failure:
            operator = self.best.operator if self.best.operator in case.nodes else case.operators[-1]
            self.best = Fault(case, failure, operator)
            self._improved(self.best)
        return bool(failure)

    def _nearest_operators(self) -> None:
        """Most faults need one operator, or it and a few of its neighbours."""
        case, culprit = self.best.case, self.best.operator
        links = networkx.DiGraph(
            (maker(x).name, maker(node).name)
            for node in case.graph.nodes
            for x in node.all_input_nodes
            if node.op != "output"
        )
        links.add_node(culprit)
        before = networkx.shortest_path_length(links, target=culprit)
        around = networkx.shortest_path_length(links.to_undirected(), culprit)
        far = len(case.nodes)
        latest_first = case.operators[::-1]
        ranked = sorted(latest_first, key=lambda name: (around.get(name, far), name not in before))
        number = 1
        while number < len(ranked) and not self._keeps(case.part(set(ranked[:number]))):
            number *= 2

    def _fewer_operators(self) -> None:
        """Delta debugging: drops halves, then quarters, and so on."""
        run = len(self._optional())
        while run > 0:
            run, at = (run + 1) // 2, 0
            while dropped := self._optional()[at : at + run]:
                kept = set(self.best.case.operators).difference(dropped)
                at += 0 if kept and self._keeps(self.best.case.part(kept)) else run
            run -= run == 1

    def _optional(self) -> list[str]:
        return [x for x in self.best.case.operators if x != self.best.operator or self._failure.kind != "wrong"]

    def _fewer_outputs(self) -> None:
        case = self.best.case
        returned = outputs(case.graph)
        ends = [x.name for x in returned if x.name == self._failure.node or len(x.users) == 1]
        if 0 < len(ends) < len(returned):
            self._keeps(case.part(case.operators, ends))

    def _fewer_calls(self) -> None:
        """A fault that comes from an earlier call's state needs two."""
        case, last = self.best.case, self.best.failure.batch
        for first in range(last, max(last - 2, -1), -1):
            if last + 1 - first < len(case.batches) and self._keeps(
                replace(case, batches=case.batches[first : last + 1])
            ):
                return

    def _smaller_tensors(self) -> None:
        least = sizes.least(self.best.case)
        if least is self.best.case or self._keeps(least):
            return
        settled: set[sizes.Place] = set()
        while extent := sizes.largest_extent(case := self.best.case, settled):
            if not any(self._keeps(sizes.narrowed(case, extent, *window)) for window in sizes.windows(extent.size)):
                settled.update(extent.places)
