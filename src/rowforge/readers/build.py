"""From a listing to a graph: trace it, find its batch axis, tell weights from inputs, and plan its stand-ins."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadInput
from rowforge.readers import annotations, devices, nodes, resize, retarget, roles
from rowforge.readers.batch import Batch, Follower, NoBatchAxis
from rowforge.readers.given import Given, key
from rowforge.readers.graph import Graph, Operand
from rowforge.readers.listing import BadLine, Listing, TensorType, few
from rowforge.readers.stand_ins import Needs, recipe
from rowforge.readers.trace import Traced, trace
from rowforge.readers.values import Slot


@dataclass(frozen=True)
class Options:
    given: Given
    batch: int | None
    device: torch.device | None
    batch_axes: Mapping[str, int]

    @classmethod
    def of(
        cls, given: Given, batch: int | None, device: str | torch.device | None, batch_axes: Mapping[str, int] | None
    ) -> "Options":
        if batch is not None and not 1 <= batch < 2**40:
            raise BadInput(f"A batch has from 1 to 2**40 rows, not {batch}.")
        return cls(given, batch, None if device is None else devices.named(device), batch_axes or {})


def build(listing: Listing, source: str, options: Options) -> Graph:
    sizes = {**listing.sizes, **options.given.numbers}
    symbol = None if options.batch_axes or not options.batch else _batch_symbol(listing, options.given)
    if symbol and options.batch:
        sizes[symbol] = options.batch
    _check_ranges(listing, sizes)
    traced = trace(listing, options.given, sizes)
    notes = [*traced.notes, *([f"`{symbol}` is taken to be the batch size."] if symbol else [])]
    with torch.inference_mode():
        needs = Needs(traced.graph)
        by_use = roles.weights_of(traced.slots, needs)
        try:
            batch = _rebatch(traced, by_use, options, notes, is_sized=bool(symbol))
        except NoBatchAxis as reason:
            if options.batch_axes or (options.batch and not symbol):
                raise BadLine(listing.line, str(reason)) from None
            batch = None
    axes = {node: axis for course in batch.courses for node, axis in course.arguments} if batch else {}
    needs = Needs(traced.graph) if options.batch else needs
    inputs = roles.inputs_of(traced.slots, set(axes), by_use)
    slots = _in_order(traced.slots, listing)
    operands = [_operand(slot, slot.node in inputs, needs, axes, options.given) for slot in slots]
    device = options.device or traced.device
    if device.type != traced.device.type:
        notes.append(f"It was printed for {traced.device}, and runs on {device}.")
    if device.type == "cpu" != traced.device.type and (count := retarget.widen_products(traced.graph)):
        notes.append(f"This CPU is slow at half precision, so {count} large products sum in float32 and round once.")
    notes += _value_notes(operands)
    rows = options.batch or (batch.size if batch else None)
    return Graph(f"{source}:{listing.line}", listing.form, device, rows, operands, notes, traced.graph, traced.lost)


def _batch_symbol(listing: Listing, given: Given) -> str | None:
    """The one symbol that leads every argument whose leading size is symbolic."""
    shapes = [x.annotation.shape for x in listing.arguments if isinstance(x.annotation, TensorType)]
    leading = {shape[0] for shape in shapes if shape and isinstance(shape[0], str) and shape[0].isidentifier()}
    return str(leading.pop()) if len(leading) == 1 and leading.isdisjoint(given.numbers) else None


def _check_ranges(listing: Listing, sizes: dict[str, Any]) -> None:
    for symbol, (low, high) in listing.ranges.items():
        # Export assumes at least 2, but lets 0 and 1 through.
        if symbol in sizes and not (low if low > 2 else 0) <= sizes[symbol] <= high:
            raise BadLine(listing.line, f"`{symbol}` was exported for sizes from {low} to {high}, not {sizes[symbol]}.")


def _rebatch(traced: Traced, weights: set[fx.Node], options: Options, notes: list[str], is_sized: bool) -> Batch:
    chosen = dict(_named_axis(traced.slots, name, axis) for name, axis in options.batch_axes.items())
    if chosen:  # The user's word overrules what uses suggest.
        weights = {slot.node for slot in traced.slots if slot.node and slot.is_weight} - chosen.keys()
    inputs = {slot.node for slot in traced.slots if slot.node and slot.is_weight is False}
    batch = Follower(traced.graph, weights).find(inputs, chosen or roles.gradient_axes_of(traced.slots))
    changes = options.batch not in (None, batch.size)
    if changes and is_sized:
        raise NoBatchAxis
    mixer = resize.mixing(traced.graph, batch)
    if changes or not mixer:
        resize.generalize(traced.graph, batch)
    if options.batch and changes:
        resize.resize(traced.graph, batch, options.batch)
        followed = {node: axis for course in batch.rows for node, axis in course.arguments}
        axes = [f"axis {followed[slot.node]} of {slot.node.name}" for slot in traced.slots if slot.node in followed]
        notes.append(f"The batch of {batch.size} is changed to {options.batch}, along {few(axes, 8) or 'the bags'}.")
        if batch.ids:
            notes.append("The ids of bags change in number with the batch, so bags keep their mean size.")
        if mixer:
            where = f"{nodes.name(mixer)} on line {mixer.meta['line']}"
            notes.append(f"{where} reduces over the batch. Any number worked out from {batch.size} stays as printed.")
    return batch


def _named_axis(slots: list[Slot], name: str, axis: int) -> tuple[fx.Node, int]:
    for slot in slots:
        if slot.node and slot.is_argument and (name in (slot.name, slot.node.name) or key(name) == key(slot.name)):
            if not -len(nodes.shape(slot.node)) <= axis < len(nodes.shape(slot.node)):
                raise NoBatchAxis(f"`{name}` has no axis {axis}.")
            return slot.node, axis % len(nodes.shape(slot.node))
    raise NoBatchAxis(f"--batch-axis names `{name}`, which isn't an argument of this graph.")


def _in_order(slots: list[Slot], listing: Listing) -> list[Slot]:
    """Arguments that a cut-off signature lost are in order of first use, unless their names number them."""
    arguments = [slot for slot in slots if slot.is_argument]
    printed, recovered = arguments[: len(listing.arguments)], arguments[len(listing.arguments) :]
    numbers = {slot: re.fullmatch(r"(arg|primals_|tangents_)(\d{1,9})(?:_1)?", slot.name) for slot in recovered}
    if all(numbers.values()):
        recovered.sort(key=lambda slot: (numbers[slot][1], int(numbers[slot][2])))  # type: ignore[index]
    return [*printed, *recovered, *(slot for slot in slots if not slot.is_argument and slot.node and slot.node.users)]


def _operand(slot: Slot, is_input: bool, needs: Needs, axes: dict[fx.Node, int], given: Given) -> Operand:
    assert slot.node
    name, example = slot.node.name, slot.node.meta["val"]
    if not isinstance(example, Tensor):
        return Operand(name, "unused" if example is None else "number", slot.is_argument, example)
    load = None
    if supplied := given.value_name(slot):
        found, load = given.values[supplied].type, given.values[supplied].load
        if (
            found.shape != example.shape
            or (found.dtype or example.dtype).is_floating_point != example.is_floating_point()
        ):
            types = annotations.describe(example.dtype, example.shape), annotations.describe(found.dtype, found.shape)
            raise BadLine(slot.line, f"`{slot.name}` is {types[0]}, but `{supplied}` in the weights is {types[1]}.")
        given.used.add(supplied)
    role: Any = "input" if is_input else "weight" if slot.node.users else "unused"
    return Operand(
        name,
        role,
        slot.is_argument,
        example,
        recipe(example, needs.of[slot.node], name),
        slot.printed if slot.printed is not None and slot.printed.shape == example.shape else None,
        load,
        axes.get(slot.node),
    )


def _value_notes(operands: list[Operand]) -> list[str]:
    drawn = [x for x in operands if x.role == "weight" and not x.supplied and x.printed is None]
    notes = []
    if constants := [x.name for x in drawn if not x.is_argument]:
        notes.append(f"The values of the constants {few(constants)} weren't printed. They are stand-ins.")
    if weights := [x.name for x in drawn if x.is_argument]:
        notes.append(f"The weights {few(weights, 2)} are stand-ins. Pass --weights for real ones.")
    return notes
