"""Places a program's scratch buffers in one row of memory, reusing the room of those that are done with."""

from dataclasses import dataclass

from rowforge.rows.ir import Buffer, Program, Role, views

LINE = 64  # Bytes in a cache line.


@dataclass(frozen=True)
class Layout:
    """Rows never overlap, so threads that hold different rows need no barrier between steps."""

    offsets: dict[Buffer, int]
    row_bytes: int


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def lay_out(program: Program) -> Layout:
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, step in enumerate(program.steps):
        for buffer in (view.buffer for view in views(step) if view.buffer.role is Role.SCRATCH):
            first.setdefault(buffer, position)
            last[buffer] = position
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for buffer, born in first.items():
        live = sorted((other for other in live if last[other] >= born), key=offsets.__getitem__)
        offset = 0
        for other in live:
            if offset + buffer.nbytes <= offsets[other]:
                break
            offset = round_up(offsets[other] + other.nbytes, LINE)
        offsets[buffer] = offset
        live.append(buffer)
    lines = round_up(max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0), LINE) // LINE
    # An odd number of lines spreads a column over all the sets of a cache.
    return Layout(offsets, (lines | 1) * LINE)
