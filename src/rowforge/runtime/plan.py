"""What `explain()` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from rowforge.rows.ir import Apply, Lookup, Map, Pick, Product, Step, is_copy, walk
from rowforge.rows.partition import Fallback
from rowforge.runtime.executable import Executable


@dataclass(frozen=True, repr=False)
class Plan:
    """`regions` lists the steps of each native call as (kind, size for one row, detail)."""

    target: str
    regions: list[list[tuple[str, str, str]]]
    fallback_ops: list[Fallback]
    copies: int  # Native steps that only move data.
    notes: list[str]

    @classmethod
    def of(cls, target: str, executables: Sequence[Executable], notes: Sequence[str]) -> "Plan":
        programs = [region.program for region in executables[0].regions]
        fallbacks = list(dict.fromkeys(fallback for executable in executables for fallback in executable.fallbacks))
        others = [f"The model takes {len(executables)} paths, by batch size. The steps are those of the example's."]
        regions = [list(map(_describe, program.steps)) for program in programs]
        copies = sum(program.copies for program in programs)
        return cls(target, regions, fallbacks, copies, [*notes, *others[: len(executables) - 1]])

    def __repr__(self) -> str:
        rows = [("Runs in", "Step", "Size of a row", "Detail")]
        for number, steps in enumerate(self.regions, 1):
            for (kind, size, detail), run in groupby(steps):
                count = len(list(run))
                rows.append((f"{self.target} call {number}", kind if count == 1 else f"{count} x {kind}", size, detail))
        for (op, reason), same in groupby(sorted((f.op, f.reason) for f in self.fallback_ops)):
            rows.append(("ATen", f"{len(list(same))} x {op}", "", reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *self.notes])


def _describe(step: Step) -> tuple[str, str, str]:
    operations = ", ".join(dict.fromkeys(part.op for part in list(walk(step))[::-1] if isinstance(part, Apply)))
    match step:
        case Product():
            repeats = math.prod(step.out.shape[:-1])
            size = f"{step.weight.shape[1]} to {step.weight.shape[0]}" + (f", {repeats} times" if repeats > 1 else "")
            return "product", size, operations
        case Lookup():
            kind = "lookup" if step.ids.shape[-1:] == (1,) else f"{step.mode} of a bag"
            return kind, _size(step), f"from {step.table.shape[0]:,} rows"
        case Map(reduce=None):
            picks = any(isinstance(part, Pick) for part in walk(step))
            return (
                "copy" if is_copy(step) else "gather" if picks else "pointwise",
                _size(step),
                operations * (not picks),
            )
    return "reduction", _size(step), f"{step.reduce} over {operations or 'values'}"


def _size(step: Step) -> str:
    return " x ".join(str(extent) for extent in step.out.shape if extent > 1) or "1"
