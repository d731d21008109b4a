"""Chooses how many threads a call gets, and how they split it."""

import math

from rowforge.cpu.driver import splits_columns
from rowforge.cpu.target import Target
from rowforge.rows.ir import Attention, Lookup, Product, Program, Step, Top, views, walk

_WORTH_A_THREAD = 30_000  # Cycles. Waking a thread and waiting for it takes a fraction of this.
_BYTES_A_CYCLE = 16  # From the last-level cache.
_WORTH_A_BARRIER = 1 << 17  # Bytes of weights.
_ROWS_TO_HIDE_WEIGHTS = 12  # With fewer rows a thread waits on weights, and had better read only its share.
_USUAL_BAG = 16
_A_PLACE_IN_A_HEAP = 100  # Cycles.
_MANY_WORKERS = 8


class Scheduler:
    def __init__(self, program: Program, target: Target, block: int) -> None:
        self.block = block
        self.row_cycles = sum(_cycles(step, target.lanes) for step in program.steps)
        wide = [step for step in program.steps if splits_columns(step)]
        self.weight_bytes = sum(
            buffer.nbytes for buffer in {view.buffer for view in views(tuple(wide))} if buffer.fixed
        )
        self.teamwork_pays = self.weight_bytes >= _WORTH_A_BARRIER * max(len(wide), 1)
        # A call with so few is over before another caller would notice its core.
        self.brief_rows = (_WORTH_A_THREAD - self.weight_bytes / _BYTES_A_CYCLE) // max(self.row_cycles, 1)

    def workers(self, rows: int, threads: int) -> int:
        cycles = rows * self.row_cycles + self.weight_bytes / _BYTES_A_CYCLE
        useful = min(threads, max(int(cycles / _WORTH_A_THREAD), 1))
        return useful if self._as_team(rows, useful) else max(min(useful, rows), 1)

    def split(self, rows: int, workers: int) -> tuple[int, bool]:
        """The rows in a block, and whether the workers share each block as a team."""
        if self._as_team(rows, workers):
            return self.block, True
        rounds = math.ceil(rows / (self.block * workers))
        if workers >= _MANY_WORKERS and 3 * rows >= 2 * self.block * workers * (rounds + 1):
            rounds += 1  # Some are always held up, and the others can take over blocks that aren't begun.
        return math.ceil(rows / (rounds * workers)) if rows else 1, False

    def _as_team(self, rows: int, workers: int) -> bool:
        return self.teamwork_pays and workers > 1 and rows <= min(self.block, _ROWS_TO_HIDE_WEIGHTS * workers)


def _cycles(step: Step, lanes: int) -> float:
    """For one row, roughly."""
    if isinstance(step, Product):
        return step.out.size * (step.weight.shape[1] + 8) / (2 * lanes)
    if isinstance(step, Attention):
        return step.length * (step.query.size + step.out.size) / lanes
    if isinstance(step, Top):
        return step.source.size / lanes + step.out.size * _A_PLACE_IN_A_HEAP
    if isinstance(step, Lookup):
        ids = step.ids.size if step.offsets is None else _USUAL_BAG * math.prod(step.out.shape[:-1])
        return ids * (20 + step.out.shape[-1] / 2)
    return step.out.size * sum(1 for _ in walk(step.value)) / (4 * lanes) + 4
