"""Scores the pieces of a table in order, on this machine's cores."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from rowforge.core.errors import BadInput
from rowforge.tools.score.parts import Piece
from rowforge.tools.score.scorer import Scorer
from rowforge.tools.train.rows import Rows
from rowforge.tools.train.tables import folded

_MOST_THREADS = 16  # One thread reads, and can't feed more.


@dataclass(frozen=True)
class Recipe:
    """All that it takes to make the same scorer in another process."""

    file: Path
    keep: tuple[str, ...]
    options: dict[str, Any] = field(default_factory=dict)

    def scorer(self) -> Scorer:
        return Scorer(self.file, **self.options)


def scored(scorer: Scorer, keep: Sequence[str], rows: Rows) -> Rows:
    """The kept columns, and then the scores."""
    scores = scorer.score(rows)
    names = scorer.names(scores.shape[1])
    if clashes := [name for name in keep if folded(name) in map(folded, names)]:
        raise BadInput(f"--keep names `{clashes[0]}`, and the scores' own column has that name.")
    columns = [*(rows.batch[name] for name in keep), *map(pa.array, scores.T)]
    return replace(rows, batch=pa.record_batch(columns, [*keep, *names]))


def on_threads(scorer: Scorer, keep: Sequence[str], pieces: Sequence[Piece]) -> Generator[Rows, None, None]:
    """Each thread encodes and scores a batch of its own, while this one reads and its caller writes."""
    before = torch.get_num_threads()
    threads = min(before, _MOST_THREADS)
    pending: deque[Future[Rows]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(before // threads,))
    try:
        for rows in (rows for piece in pieces for rows in piece):
            pending.append(pool.submit(scored, scorer, keep, rows))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
