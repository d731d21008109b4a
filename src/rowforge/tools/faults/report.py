"""A fault as the commands report it."""

from collections.abc import Iterator
from dataclasses import dataclass

from rowforge.core.graph import operator_name
from rowforge.tools.faults.locate import Fault
from rowforge.tools.static import type_of


@dataclass(frozen=True)
class Finding:
    kind: str  # wrong, exception, crash or hang
    message: str
    op: str
    node: str
    type: str
    line: int | None  # In the dump.
    source: str | None  # The line of the model.

    @classmethod
    def of(cls, fault: Fault) -> "Finding":
        node, failure = fault.case.nodes[fault.operator], fault.failure
        message = f"its result {failure.message}" if failure.kind == "wrong" else failure.message
        return cls(
            failure.kind, message, operator_name(node), node.name, type_of(node), node.meta["line"], node.meta["origin"]
        )

    def lines(self) -> Iterator[str]:
        yield f"fault     {self.op} ({self.node}: {self.type})" + f", line {self.line}" * bool(self.line)
        if self.source:
            yield f"source    {self.source}"
        yield f"{self.kind:<9} {self.message}"
