"""Holds each result to what the dump prints about it."""

import contextlib
import re
from typing import Any

from torch import Tensor

from rowforge.readers import annotations, symbolic
from rowforge.readers.listing import (
    BadLine,
    NumberType,
    Step,
    TensorType,
)
from rowforge.readers.slots import Slots
from rowforge.readers.values import Lost

# The results of these after the first are working space, whose shape and dtype vary by device and release.
_WORKING_SPACE = re.compile(r"embedding_bag|batch_norm(?!_backward)|_attention(_for_cpu)?$|_(layer|group|rms)_norm$")


class Checks:
    def __init__(self, slots: Slots) -> None:
        self.slots, self.sizes = slots, slots.sizes
        self.working_space: set[str] = set()

    def note_call(self, step: Step, op: str) -> None:
        if _WORKING_SPACE.search(op):
            self.working_space.add(step.name)

    def check(self, step: Step, value: Any) -> None:
        """A symbolic size gets its value where it first shows."""
        printed = step.annotation
        if isinstance(printed, NumberType) and type(value) is int and self._number(printed, value) != value:
            raise BadLine(step.line, f"the result is annotated Sym({printed.value}), but its operands give {value}.")
        if not isinstance(printed, TensorType) or isinstance(value, Lost):
            return
        if printed.device:
            self.slots.devices.append(printed.device)
        if not isinstance(value, Tensor):
            if value is None or isinstance(value, int | float):  # A gradient that wasn't asked for, or a traced size.
                return
            raise BadLine(step.line, f"the result is annotated as a tensor, but is a {type(value).__name__}.")
        for size, actual in zip(printed.shape or (), value.shape, strict=False):
            if isinstance(size, str) and size.isidentifier():
                self.sizes.setdefault(size, actual)
        shape = value.shape if printed.shape is None else self.slots.shape(printed.shape, step.line)
        if (shape, printed.dtype) == (value.shape, value.dtype):
            return
        is_later = step.op == "operator.getitem" and step.args[1] != 0
        if is_later and getattr(step.args[0], "name", "") in self.working_space:
            return
        expected = annotations.describe(printed.dtype, shape)
        computed = annotations.describe(value.dtype, value.shape)
        raise BadLine(step.line, f"the result is annotated {expected}, but its operands give {computed}.")

    def _number(self, printed: NumberType, default: int) -> Any:
        with contextlib.suppress(BadLine):  # SymPy prints more than sizes are ever made of.
            return symbolic.evaluate(printed.value, self.sizes, self.slots.recorder.line)
        return default
