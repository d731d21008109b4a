"""Runs a listing on meta tensors, which leaves an ATen graph behind."""

import inspect
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.trees import leaves, map_leaves
from rowforge.readers import devices, operators, symbolic
from rowforge.readers.checks import Checks
from rowforge.readers.constructs import Constructs
from rowforge.readers.given import Given
from rowforge.readers.listing import (
    MAX_STEPS,
    Annotation,
    Argument,
    Attribute,
    BadLine,
    Incomplete,
    Listing,
    NumberType,
    Ref,
    Step,
    TensorType,
    check_extent,
    few,
)
from rowforge.readers.plain import PLAIN
from rowforge.readers.recorder import DataDependent, Recorder
from rowforge.readers.slots import Slots
from rowforge.readers.values import META, Lost, Slot, first_lost, is_unknown, lost_if_unknown
from rowforge.torch_compat import storage_id


@dataclass(frozen=True)
class Traced:
    """Every slot is a placeholder of `graph`, and every device in it is meta."""

    graph: fx.Graph
    slots: list[Slot]
    device: torch.device
    notes: list[str]
    lost: Counter[str]


@dataclass
class Scope:
    listing: Listing
    values: dict[str, Any]

    @cached_property
    def used(self) -> set[str]:
        operands = [self.listing.result, *((step.args, step.kwargs) for step in self.listing.steps)]
        return {leaf.name for leaf in leaves(operands) if isinstance(leaf, Ref)}


def trace(listing: Listing, given: Given, sizes: dict[str, Any]) -> Traced:
    tracer = _Tracer(listing, given, sizes)
    with torch.inference_mode(), torch.autocast("cpu", enabled=False), tracer.recorder:
        try:
            return tracer.run()
        except BadLine:
            raise
        except Exception as error:  # PyTorch rejects bad operands with errors of every kind.
            reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
            raise BadLine(tracer.recorder.line, f"{tracer.doing} fails: {reason}.") from None


class _Tracer:
    def __init__(self, listing: Listing, given: Given, sizes: dict[str, Any]) -> None:
        self.listing, self.sizes = listing, sizes
        self.recorder = Recorder()
        self.slots = Slots(listing, given, sizes, self.recorder)
        self.notes = dict.fromkeys(listing.notes)
        self.doing = "making an argument"
        self.steps = 0
        self.lost: Counter[str] = Counter()
        self.spoiled: dict[int, Lost] = {}  # Storage that a lost value was written to.
        self.checks = Checks(self.slots)
        self.constructs = Constructs(self.slots, self.notes, lambda body, values: self._body(Scope(body, values)))

    def run(self) -> Traced:
        listing, graph = self.listing, self.recorder.graph
        scope = Scope(listing, {})
        for argument in listing.arguments:
            self.recorder.line = argument.line
            if argument.name in scope.values:
                raise BadLine(argument.line, f"two arguments are called `{argument.name}`.")
            scope.values[argument.name] = self.slots.argument(argument)
        if listing.autocast:
            self.constructs.enter_autocast("cuda", torch.float16, self._printed_device().type == "cuda")
        result = map_leaves(lambda x: lost_if_unknown(self._constant(x)), self._body(scope))
        self.doing = "returning"
        outputs = list(leaves(result))
        lost = {index: value.cause for index, value in enumerate(outputs) if isinstance(value, Lost)}
        if lost and not any(isinstance(value, Tensor) for value in outputs):
            raise Incomplete(listing.last_line, f"no output can be computed, for want of {next(iter(lost.values()))}.")
        for cause in dict.fromkeys(lost.values()):
            indices = [str(index) for index in lost if lost[index] == cause]
            self.notes[f"Output {few(indices, 12)} (counted from 0) is None, for want of {cause}."] = None
        graph.output(map_leaves(lambda x: None if isinstance(x, Lost) else self.recorder.node(x), result))
        graph.output_node().meta["line"] = listing.last_line
        for slot in self.slots.all:
            if slot.node is None:
                self.recorder.define(slot, None)
        graph.eliminate_dead_code()
        slots = [*self.slots.all, *self.recorder.literals]
        notes, printed = list(self.notes), len(listing.arguments)
        if recovered := sum(slot.is_argument for slot in slots) - printed:
            notes.append(f"The signature is cut off after {printed} arguments. The body names {recovered} more.")
        if found := self.recorder.inferred_autocast:
            notes.append(f"The dtypes from line {found[0]} on show autocast to {found[1]}. Its casts are written out.")
        return Traced(graph, slots, self._printed_device(), notes + self.slots.notes(), self.lost)

    def _printed_device(self) -> torch.device:
        return next(
            (device for device in self.slots.devices if device.type not in ("cpu", "meta")), torch.device("cpu")
        )

    def _body(self, scope: Scope) -> Any:
        steps = scope.listing.steps
        # An operator with several results is annotated where they are taken apart.
        first_results = {
            step.args[0].name: step.annotation
            for step in steps
            if step.op == "operator.getitem" and step.args[1:] == (0,) and isinstance(step.args[0], Ref)
        }
        for step in steps:
            self.steps += 1
            if self.steps > MAX_STEPS:
                raise BadLine(step.line, f"a graph may run at most {MAX_STEPS:,} operators.")
            self.recorder.line, self.doing = step.line, f"`{step.op[:100]}`"
            value = self._step(step, scope, step.annotation or first_results.get(step.name))
            self.checks.check(step, value)
            scope.values[step.name] = value
            if isinstance(value, Lost):
                self.lost[operators.family(step.op)] += 1
        self.recorder.line = scope.listing.last_line
        return self._resolve(scope.listing.result, scope)

    def _resolve(self, value: Any, scope: Scope) -> Any:
        def resolve(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                if leaf.name not in scope.values:
                    if not scope.listing.cut_off:
                        raise BadLine(self.recorder.line, f"`{leaf.name}` is used, but never defined.")
                    scope.values[leaf.name] = self.slots.argument(Argument(leaf.name, self.recorder.line))
                return scope.values[leaf.name]
            if isinstance(leaf, Attribute):
                return scope.listing.bodies.get(leaf.name, leaf)
            if isinstance(leaf, str | torch.device) and (device := devices.parse(str(leaf))):
                self.slots.devices.append(device)
                return device if "autocast" in self.doing else META
            return leaf

        resolved = map_leaves(resolve, value)
        check_extent(resolved, self.recorder.line)
        return map_leaves(self._current, resolved)

    def _current(self, value: Any) -> Any:
        if isinstance(value, Slot) and value.example is not None:
            value = value.example
        return self.spoiled.get(storage_id(value), value) if self.spoiled and isinstance(value, Tensor) else value

    def _step(self, step: Step, scope: Scope, printed: Annotation) -> Any:
        op = operators.family(step.op)
        match op, step.args:
            case "operator.getitem", (Ref(name), int(index)) if isinstance(scope.values.get(name), list | tuple):
                return scope.values[name][index]  # The other members may be many, or lost.
        args, kwargs = self._resolve((step.args, step.kwargs), scope)
        if op == "alias" and step.annotation is None:
            return args[0]
        if op.endswith(".item") or op == "aten._local_scalar_dense":
            return self._item(step)
        try:
            function = self.constructs.table.get(op) or operators.find(step.op)
        except operators.Foreign:
            lost = Lost(f"{op} (line {step.line}), which has no plain equivalent")
            # With no use for its result, it was called for what it writes.
            return self._lose(lost, _written(op, args, kwargs) if step.name in scope.used else (args, kwargs))
        if function is None:
            raise BadLine(
                step.line,
                f"`{step.op[:100]}` isn't a tensor operation that PyTorch {torch.__version__} has and rowforge runs.",
            )
        if op in PLAIN:
            args = _without_unused(function, args)
            self._note_replacement(op)
        if op != "call" and not op.startswith("higher_order."):
            own = step.annotation if op == "alias" else None
            args, kwargs = map_leaves(lambda x: self._constant(x, own), (args, kwargs))
        if op not in self.constructs.table and any(map(is_unknown, leaves((args, kwargs)))):
            self.slots.infer(step, op, printed, args, kwargs)
            args, kwargs = map_leaves(lambda x: lost_if_unknown(self._current(x)), (args, kwargs))
        if cause := first_lost((args, kwargs)):
            return self._lose(cause, _written(op, args, kwargs))
        self.checks.note_call(step, op)
        is_python = not step.op.startswith("torch.ops.") and "::" not in step.op
        self.recorder.name = op.rpartition(".")[2] if step.name.startswith("#") else step.name
        self.recorder.stands_for = op if op in PLAIN else None
        self.recorder.printed_dtype = printed.dtype if is_python and isinstance(printed, TensorType) else None
        try:
            return function(*args, **kwargs)
        except DataDependent:
            return Lost(f"the size that {op} (line {step.line}) takes from the data")

    def _constant(self, value: Any, annotation: Annotation = None) -> Any:
        if isinstance(value, Attribute):
            value = self.slots.constant(value.name, self.recorder.line, annotation)
        return self._current(value)

    def _note_replacement(self, op: str) -> None:
        if "inductor_rand" in op:
            self.notes["Inductor's random numbers are drawn from PyTorch's own generator."] = None
        elif "attention" in op and "backward" in op:
            self.notes[f"{op} recomputes plain attention, with a fresh mask for any dropout."] = None
        elif op.startswith("quantized_decomposed."):
            self.notes["Quantization is written out as rounding, clamping and casts."] = None
        elif "attention" in op or not op.startswith(("aten.", "prims.", "ipex.")):
            self.notes[f"{op} is read as its plain equivalent."] = None

    def _item(self, step: Step) -> Any:
        """Dynamo passes Python's floats in tensors, and annotates the number that it takes out."""
        if isinstance(step.annotation, NumberType) and not re.search(r"\bz?uf?\d", str(step.annotation.value)):
            return symbolic.evaluate(step.annotation.value, self.sizes, step.line)
        return Lost(f"the number that line {step.line} takes from the data")

    def _lose(self, lost: Lost, written: Any) -> Lost:
        self.spoiled.update({storage_id(x): lost for x in leaves(written) if isinstance(x, Tensor)})
        return lost


def _written(op: str, args: Any, kwargs: Any) -> Any:
    in_place = op.endswith("_") or re.match(r"operator\.(setitem|i(?!nvert))", op)
    return args[:1] if in_place else kwargs.get("out")


def _without_unused(function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Plain equivalents name the parameters that they ignore with an underscore."""
    if not inspect.isfunction(function):
        return args
    names = [*function.__code__.co_varnames[: function.__code__.co_argcount], *[""] * len(args)]
    return tuple(None if name.startswith("_") else arg for name, arg in zip(names, args, strict=False))
