"""Takes steps out of a row program: dead ones, those that fit in an epilogue, and copies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rowforge.rows.ir import (
    NARROW,
    Apply,
    Buffer,
    Lookup,
    Map,
    Pick,
    Product,
    Put,
    Role,
    Step,
    View,
    is_copy,
    substitute,
    views,
    walk,
)


def fuse(steps: Sequence[Step]) -> tuple[Step, ...]:
    return tuple(_write_in_place(_into_producers(_live(steps))))


def _reads(step: Step) -> set[Buffer]:
    return {view.buffer for view in views(step)[1:]}


def _live(steps: Sequence[Step]) -> list[Step]:
    needed: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        if step.out.buffer.role is Role.OUTPUT or step.out.buffer in needed:
            needed |= _reads(step)
            kept.append(step)
    return kept[::-1]


def _into_producers(steps: list[Step]) -> list[Step]:
    """A product or lookup with one reader moves to that reader, and does its work as the result is written."""
    readers = Counter(buffer for step in steps for buffer in _reads(step))
    producers: dict[Buffer, int] = {}
    fused: dict[int, Step] = {}
    for position, step in enumerate(steps):
        for buffer in sorted(_reads(step) & producers.keys(), key=producers.__getitem__, reverse=True):
            if merged := _merge(fused[producers[buffer]], step):
                del fused[producers.pop(buffer)]
                step = merged
                break
        fused[position] = step
        if not isinstance(step, Map) and step.out.whole and readers[step.out.buffer] == 1:
            producers[step.out.buffer] = position
    return list(fused.values())


def _merge(producer: Step, reader: Step) -> Step | None:
    if not isinstance(producer, Product | Lookup) or not isinstance(reader, Map) or reader.reduce:
        return None
    if any(isinstance(part, Pick) for part in walk(reader)):
        return None
    result = producer.out.buffer
    if result.role is not Role.SCRATCH or not all(view.whole for view in views(reader) if view.buffer == result):
        return None
    try:
        if isinstance(producer, Product) and reader.out.shape[-1:] == producer.out.shape[-1:]:
            # The reader's leading axes may be split differently, and its views may need them so.
            producer = _with_leading(producer, reader.out.shape[:-1])
        reader = substitute(reader, lambda view: view.moved(lambda x: x.view(producer.out.shape)))
    except RuntimeError:
        return None
    epilogue = producer.epilogue
    if result.dtype in NARROW:
        epilogue = Apply("cast", (Apply("cast", (epilogue,), result.dtype),), epilogue.dtype)
    value = substitute(reader.value, lambda view: epilogue if view.buffer == result else view)
    return replace(producer, out=reader.out, epilogue=value)


def _with_leading(product: Product, leading: tuple[int, ...]) -> Product:
    def reshaped(view: View) -> View:
        return view if view.buffer.role is Role.WEIGHT else view.moved(lambda x: x.view(*leading, view.shape[-1]))

    return substitute(product, reshaped)


def _write_in_place(steps: list[Step]) -> list[Step]:
    """A buffer that is copied whole into a run of another, as into a concatenation, lives there instead."""
    homes: dict[Buffer, View] = {}
    kept, overwritten = [], {step.out.buffer for step in steps if isinstance(step, Put)}
    for step in steps:
        source = views(step)[1] if is_copy(step) else None
        movable = source and source.buffer.role is Role.SCRATCH and source.buffer not in homes
        movable = movable and step.out.buffer not in overwritten
        if source and movable and source.whole and step.out.contiguous:
            homes[source.buffer] = step.out
        else:
            kept.append(step)

    def housed(view: View) -> View:
        while home := homes.get(view.buffer):
            view = replace(view, buffer=home.buffer, offset=home.offset + view.offset)
        return view

    return [substitute(step, housed) for step in kept]
