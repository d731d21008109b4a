"""What `explain()` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from torch import fx

from rowforge.core.graph import Fallback


class Line(NamedTuple):
    place: str
    step: str
    size: str
    detail: str


@dataclass(frozen=True, repr=False)
class Plan:
    steps: list[Line]
    fallback_ops: list[Fallback]
    copies: int = 0  # Native steps that only move data.
    notes: list[str] = field(default_factory=list)
    regions: list[tuple[list[fx.Node], Any]] = field(default_factory=list)  # Each native call's nodes and kernel.

    @classmethod
    def of(cls, plans: Sequence["Plan"], notes: Sequence[str]) -> "Plan":
        """From the plans of a model's variants."""
        fallbacks = list(dict.fromkeys(fallback for plan in plans for fallback in plan.fallback_ops))
        paths = [f"The model takes {len(plans)} paths, by the sizes of its inputs. These are the steps of the first."]
        if fallbacks and not plans[0].fallback_ops:
            paths[0] += " ATen runs operators only on the others."
        return replace(plans[0], fallback_ops=fallbacks, notes=[*notes, *plans[0].notes, *paths[: len(plans) - 1]])

    def __repr__(self) -> str:
        left = sorted(Line("ATen", fallback.op, "", fallback.reason) for fallback in self.fallback_ops)
        rows = [Line("Runs in", "Step", "Size of a row", "Detail")]
        for line, run in groupby([*self.steps, *left]):
            count = len(list(run))
            rows.append(line._replace(step=f"{count} x {line.step}") if count > 1 else line)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *self.notes])
