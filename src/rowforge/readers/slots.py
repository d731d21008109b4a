"""Gives each argument and constant of a graph its shape: from the text, from the user, or from its first use."""

import math
import re
from collections import defaultdict
from typing import Any

import torch

from rowforge.core.trees import leaves
from rowforge.readers import missing, symbolic
from rowforge.readers.given import Given
from rowforge.readers.listing import Annotation, Argument, Listing, NumberType, Step, TensorType, few
from rowforge.readers.recorder import Recorder
from rowforge.readers.values import Slot, blank
from rowforge.torch_compat import unrecorded

_LIFTED_STATE = re.compile(r"(?i)^[lg]_\w*(?:parameters|buffers)_")


class Slots:
    def __init__(self, listing: Listing, given: Given, sizes: dict[str, Any], recorder: Recorder) -> None:
        self.listing, self.given, self.sizes, self.recorder = listing, given, sizes, recorder
        self.all: list[Slot] = []
        self.devices: list[torch.device] = []
        self._constants: dict[str, Slot] = {}
        self._inferred: dict[str, list[Slot]] = defaultdict(list)  # By what was guessed, if anything.
        self._names_tell = any(_LIFTED_STATE.match(argument.name) for argument in listing.arguments)

    def argument(self, argument: Argument) -> Slot:
        name, signature = argument.name, self.listing.signature
        slot = Slot(name, argument.line, is_argument=True, path=signature.get(name))
        if name in signature:
            slot.is_weight = slot.path is not None
        elif self._names_tell or _LIFTED_STATE.match(name):
            slot.is_weight = bool(_LIFTED_STATE.match(name))
        self._add(slot, argument.annotation)
        if argument.values is not None and isinstance(slot.example, torch.Tensor):  # In the order of its memory.
            with unrecorded():
                flat = literal(argument.values, slot.example.dtype)
                slot.printed = flat.as_strided(slot.example.shape, slot.example.stride())
        return slot

    def constant(self, name: str, line: int, annotation: Annotation = None) -> Slot:
        if name not in self._constants:
            declared = self.listing.constants.get(name, Argument(name, line, annotation))
            slot = self._constants[name] = Slot(name, line, is_argument=False, is_weight=True)
            annotation = declared.annotation
            if declared.values is not None:
                known = annotation if isinstance(annotation, TensorType) else TensorType(None, None)
                slot.printed = literal(declared.values, known.dtype)
                if known.shape and math.prod(self.shape(known.shape, line)) == slot.printed.numel():
                    with unrecorded():
                        slot.printed = slot.printed.reshape(self.shape(known.shape, line))
                annotation = TensorType(slot.printed.dtype, tuple(slot.printed.shape), None, known.device)
            self._add(slot, annotation)
        return self._constants[name]

    def shape(self, sizes: Any, line: int) -> tuple[int, ...]:
        return tuple(int(symbolic.evaluate(size, self.sizes, line)) for size in sizes)

    def _add(self, slot: Slot, annotation: Annotation) -> None:
        self.all.append(slot)
        if isinstance(annotation, NumberType) or (annotation is None and slot.name in self.sizes):
            size = slot.name if annotation is None else annotation.value
            self.recorder.define(slot, symbolic.evaluate(size, self.sizes, slot.line))
            return
        if annotation is not None:
            slot.dtype = annotation.dtype
            if slot.is_weight is None and any(isinstance(size, str) for size in annotation.shape or ()):
                slot.is_weight = False
            self.devices += [annotation.device] if annotation.device else []
        if annotation is None or annotation.shape is None:
            annotation = self.given.type_of(slot)
        if annotation is not None and annotation.shape is not None:
            strides = annotation.strides and self.shape(annotation.strides, slot.line)
            dtype = slot.dtype or annotation.dtype or torch.float32
            self.recorder.define(slot, blank(self.shape(annotation.shape, slot.line), dtype, strides or None))

    def infer(self, step: Step, op: str, result: Annotation, args: Any, kwargs: Any) -> None:
        example = None
        if isinstance(result, TensorType) and result.shape is not None:
            example = blank(self.shape(result.shape, step.line), result.dtype)
        # Under autocast, weights stay in float32 whatever the result is in.
        mixed = self.recorder.autocast or self.recorder.inferred_autocast
        floats = (x.dtype for x in (example, *leaves(args)) if isinstance(x, torch.Tensor) and x.is_floating_point())
        usual = torch.float32 if mixed else next(floats, torch.float32)
        for proposal in missing.propose(op, example, args, kwargs):
            if proposal.slot.example is None:
                self.recorder.define(
                    proposal.slot, blank(proposal.shape, proposal.slot.dtype or proposal.dtype or usual)
                )
                self._inferred[proposal.guess].append(proposal.slot)

    def notes(self) -> list[str]:
        return [
            f"The shapes of {few([slot.name for slot in slots], 3)} weren't printed, and "
            + (f"are guessed: {guess}." if guess else "follow from their uses.")
            for guess, slots in self._inferred.items()
        ]


def literal(values: Any, dtype: torch.dtype | None) -> torch.Tensor:
    if not all(isinstance(leaf, int | float | complex) for leaf in leaves(values)):
        raise TypeError("a constant must be made of numbers")
    with unrecorded():
        return torch.tensor(values, dtype=dtype)
