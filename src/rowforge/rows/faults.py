"""The ways in which data can be out of range, and what is said of each."""

from enum import IntEnum

from rowforge.core.errors import OutOfRange
from rowforge.rows.ir import Checked, Lookup, Step, walk


class Fault(IntEnum):
    INDEX = 1
    OFFSET = 2
    FIRST_OFFSET = 3
    LAST_OFFSET = 4
    LENGTH = 5


def out_of_range(step: Step, fault: Fault, found: int, limit: int) -> OutOfRange:
    if not isinstance(step, Lookup):
        label = next(part.label for part in walk(step) if isinstance(part, Checked) and part.extent == limit)
        return OutOfRange(f"{label}: index {found} is out of range for an axis of {limit}.")
    ids, offsets = step.labels
    messages = {
        Fault.INDEX: f"{ids}: id {found} is out of range for a table of {limit} rows.",
        Fault.OFFSET: f"{offsets}: offset {found} is out of order, or outside the {limit} ids of {ids}.",
        Fault.FIRST_OFFSET: f"{offsets}: the first offset has to be 0, not {found}.",
        Fault.LAST_OFFSET: f"{offsets}: the last offset has to be {limit}, the length of {ids}, not {found}.",
        Fault.LENGTH: f"The offsets or weights for {ids} have {found} entries, and need {limit}.",
    }
    return OutOfRange(messages[fault])


def ignores_trailing_ids(step: Lookup) -> bool:
    """Eager does so for plain sums. In other cases what it does with them is an accident, so they are refused."""
    return step.mode == "sum" and step.padding is None
