"""What all the contenders of a case are given: one model, the same inputs, and one reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from rowforge.core.accuracy import Inputs, Reference
from rowforge.tools.bench.cases import Case
from rowforge.tools.bench.floor import Work, count_work
from rowforge.tools.memory import within_memory
from rowforge.tools.precision import Task
from rowforge.tools.workload import Workload, checked_part, rotation


@dataclass(frozen=True)
class Facts:
    """All that the report needs of a trial."""

    batch: int | None
    rotation: int
    notes: tuple[str, ...]
    work: Work


@dataclass(frozen=True)
class Trial:
    task: Task
    device: torch.device
    rotation: Sequence[Inputs]
    reference: Reference
    facts: Facts

    @classmethod
    def of(cls, case: Case, workload: Workload | None = None) -> "Trial":
        with within_memory():
            workload = workload or case.source.load()
            workload = replace(workload, batch=case.source.batch or workload.batch)
            task, drawn = Task.of(workload, case.precision), rotation(workload.inputs)
            reference = task.reference(checked_part(drawn))
            _ = reference.exact  # Computed here, and not in every fork.
            facts = Facts(workload.batch, len(drawn), workload.notes, count_work(task.model, drawn[0]))
        return cls(task, workload.device, drawn, reference, facts)
