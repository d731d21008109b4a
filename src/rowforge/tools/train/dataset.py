"""From a user's tables to encoded rows for training, validation and the test."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
from rich.progress import Progress

from rowforge.core.errors import BadInput
from rowforge.tools.train.encoding import Encoding, Sparse, as_tensors
from rowforge.tools.train.ids import UNKNOWN
from rowforge.tools.train.options import Job, Task
from rowforge.tools.train.ranks import ALONE, Ranks
from rowforge.tools.train.rows import tracked
from rowforge.tools.train.split import Split
from rowforge.tools.train.spool import Spool
from rowforge.tools.train.survey import survey
from rowforge.tools.train.tables import Table


class Dataset:
    def __init__(self, encoding: Encoding, training: Spool, validation: Spool, test: Spool) -> None:
        self.encoding, self.training, self.validation, self.test = encoding, training, validation, test

    def id_counts(self, spool: Spool) -> list[np.ndarray]:
        """For each sparse input, how often each of its ids occurs."""
        counts = {}
        for place, feature in enumerate(self.encoding.inputs):
            if isinstance(feature, Sparse):
                counts[place] = np.zeros(feature.table_rows, np.int64)
        for shard in spool.shards():
            rows = spool.rows_of(shard)
            for place, count in counts.items():
                np.add.at(count, as_tensors([rows.column(place)])[0].numpy(), 1)
        return list(map(spool.ranks.summed, counts.values()))

    def notes(self) -> Iterator[str]:
        sparse = [feature for feature in self.encoding.inputs if isinstance(feature, Sparse)]
        for feature, count in zip(sparse, self.id_counts(self.test), strict=True):
            if feature.separator:
                yield f"`{feature.column}` has several values a row, split at `{feature.separator}`."
            if feature.buckets:
                yield f"`{feature.column}` has too many values to list, and is hashed into {feature.buckets:,} buckets."
            if count[UNKNOWN] > count.sum() / 2:
                yield f"{count[UNKNOWN] / count.sum():.0%} of the test's values of `{feature.column}` are unseen."
        if not 0 < self.test.positives < self.test.rows:
            yield "The test rows don't have both classes, so there is no AUC."


def require_both_classes(table: Table, task: Task, positives: int, rows: int) -> None:
    if not 0 < positives < rows:
        advice = "Training needs both classes." if task.threshold is None else "Choose another --threshold."
        kind = "positive" if positives else "negative"
        raise BadInput(f"{table.path}: `{task.label}` has one class: all {rows:,} rows are {kind}. {advice}")


@contextmanager
def prepare(job: Job, progress: Progress, ranks: Ranks = ALONE) -> Iterator[Dataset]:
    """Reads every row before training starts, so that a bad one can't cost a finished run."""
    task, seed = job.task, job.recipe.seed
    table = Table(job.table, task.columns, job.layout)
    test_table = Table(job.test, task.columns, job.layout) if job.test else None
    split = Split(seed, test_share=0) if test_table else Split(seed)
    found = survey(tracked(table, progress, f"Reading {table.path.name}"), task, split)
    require_both_classes(table, task, found.positives, found.rows)
    split, encoding = split.for_table_of(found.rows), found.encoding
    with ExitStack() as files:
        sharers = ranks, ranks, ALONE if ranks.leads else ranks  # The first rank tests the saved model by itself.
        training, validation, test = (files.enter_context(closing(Spool(job.out.parent, each))) for each in sharers)
        for rows, draws in split.draws(tracked(table, progress, f"Encoding {table.path.name}", found.rows)):
            encoded, labels = encoding.encode(rows), rows.labels(task.label, task.threshold)
            training.add(encoded, labels, split.trains(draws))
            validation.add(encoded, labels, split.validates(draws))
            test.add(encoded, labels, split.tests(draws))
        for rows in tracked(test_table, progress, f"Encoding {test_table.path.name}") if test_table else ():
            test.add(encoding.encode(rows), rows.labels(task.label, task.threshold), np.ones(len(rows), bool))
        if not (0 < training.positives < training.rows and validation.rows and test.rows):
            raise BadInput(
                f"{table.path}: {found.rows:,} rows, {found.positives:,} of them positive, are too few to hold some "
                "out and still train on both classes."
            )
        for spool in (training, validation, test):
            spool.finish()
        yield Dataset(encoding, training, validation, test)
