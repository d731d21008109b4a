"""What `--precision` asks of a workload, for every command alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import rowforge
from rowforge.core.accuracy import Inputs, Reference
from rowforge.tools.workload import Workload

_CALIBRATION_ROWS = 8192
_CALIBRATION_BATCHES = 4, 256  # The fewest and the most.
_CALIBRATION_SEED = 2**20  # Past any that is checked or timed.


class Autocast(nn.Module):
    """`model` in bfloat16, whichever thread calls it."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model, self.device_type, self.training = model, device.type, False

    def forward(self, *inputs: Any) -> Any:
        with torch.autocast(self.device_type, torch.bfloat16):
            return self.model(*inputs)


@dataclass(frozen=True)
class Task:
    """What rowforge compiles, and is checked against."""

    model: nn.Module
    precision: str
    calibration: Sequence[Inputs] = ()

    @classmethod
    def of(cls, workload: Workload, precision: str) -> "Task":
        """On a GPU, bf16 and fp8 put the model under autocast, so bf16 is held to eager's own error there."""
        if workload.device.type == "cuda" and precision in ("bf16", "fp8"):
            return cls(Autocast(workload.model, workload.device), "exact" if precision == "bf16" else precision)
        if precision != "int8":
            return cls(workload.model, precision)
        fewest, most = _CALIBRATION_BATCHES
        count = min(most, max(fewest, _CALIBRATION_ROWS // (workload.batch or _CALIBRATION_ROWS)))
        return cls(workload.model, precision, [workload.inputs(_CALIBRATION_SEED + at) for at in range(count)])

    def compile(self, inputs: Inputs, **options: Any) -> Any:
        options |= {"calibration": self.calibration} if self.calibration else {}
        return rowforge.compile(self.model, inputs, precision=self.precision, **options)

    def reference(self, batches: Sequence[Inputs]) -> Reference:
        return Reference(self.model, batches, self.precision)
