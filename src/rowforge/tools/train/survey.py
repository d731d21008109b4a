"""The first pass over a table: choose its encoding from all but the test rows, in bounded memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rowforge.tools.train.encoding import Dense, Encoding, Number, Sparse
from rowforge.tools.train.options import Task
from rowforge.tools.train.rows import Rows
from rowforge.tools.train.split import Split

VOCABULARY_VALUES = 100_000  # Of one column.
VOCABULARY_BYTES = 12 << 20  # Of all columns. Escaped as JSON, they must fit in a safetensors header's 100 MB.
SAMPLE_VALUES = 50_000
QUANTILES = 33


class DenseSurvey:
    """Keeps a uniform sample of a column's values: those whose rows drew the lowest numbers."""

    def __init__(self, column: str) -> None:
        self.column, self.has_gaps = column, False
        self.values, self.draws = np.empty(0), np.empty(0)

    def add(self, rows: Rows, counted: np.ndarray, draws: np.ndarray) -> None:
        values = rows.numbers(self.column)
        self.has_gaps |= bool(np.isnan(values[counted]).any())
        usable = counted & np.isfinite(values)
        values, draws = np.append(self.values, values[usable]), np.append(self.draws, draws[usable])
        kept = np.argpartition(draws, SAMPLE_VALUES)[:SAMPLE_VALUES] if len(draws) > SAMPLE_VALUES else slice(None)
        self.values, self.draws = values[kept], draws[kept]

    def numbers(self) -> list[Number]:
        """A value becomes its rank, at unit variance. That tames counts, prices and timestamps alike."""
        sample = np.sort(self.values) if len(self.values) else np.zeros(1)
        knots = np.unique(np.quantile(sample, np.linspace(0, 1, QUANTILES), method="nearest"))
        ranks = (np.searchsorted(sample, knots, "left") + np.searchsorted(sample, knots, "right")) / (2 * len(sample))
        values = ((ranks - 0.5) * math.sqrt(12)).round(6)
        numbers = [Number(self.column, tuple(knots.tolist()), tuple(values.tolist()))]
        if self.has_gaps:
            numbers.append(Number(self.column, knots=(0.0,), values=(0.0,), missing=1.0))
        return numbers


class SparseSurvey:
    """Collects a column's distinct values, until there are too many to list."""

    def __init__(self, column: str, task: Task) -> None:
        self.column, self.task, self.has_bags = column, task, False
        self.values: pa.Array | None = pa.array([], pa.string())

    @property
    def separator(self) -> str | None:
        return self.task.separator if self.has_bags else None

    def add(self, rows: Rows, counted: np.ndarray, draws: np.ndarray) -> None:
        self.has_bags = self.has_bags or rows.holds_bags(self.column, self.task.separator)
        if self.values is not None:
            values, row_of_each = rows.categories(self.column, self.separator)
            seen = values.dictionary.take(values.indices.filter(counted[row_of_each]).unique())
            self.values = pa.concat_arrays([self.values, seen]).unique()
            size = pc.sum(pc.binary_length(self.values), min_count=0).as_py() + len(self.values)
            if len(self.values) > VOCABULARY_VALUES or size > VOCABULARY_BYTES / len(self.task.sparse):
                self.values = None

    def feature(self) -> Sparse:
        shared = self.task.is_shared(self.column)
        if self.values is None:
            return Sparse(self.column, buckets=self.task.buckets, separator=self.separator, shared=shared)
        vocabulary = tuple(value for value in self.values.sort().to_pylist() if value or not self.has_bags)
        return Sparse(self.column, vocabulary, separator=self.separator, shared=shared)


@dataclass(frozen=True)
class Survey:
    encoding: Encoding
    rows: int
    positives: int


def survey(table: Iterable[Rows], task: Task, split: Split) -> Survey:
    dense = [DenseSurvey(column) for column in task.dense]
    sparse = [SparseSurvey(column, task) for column in task.sparse]
    columns: list[DenseSurvey | SparseSurvey] = [*dense, *sparse]
    count = positives = 0
    for rows, draws in split.draws(table):
        count += len(rows)
        positives += int(rows.labels(task.label, task.threshold).sum())
        for column in columns:
            column.add(rows, ~split.tests(draws), draws)
    inputs: list[Dense | Sparse] = []
    for shared in (True, False):
        if numbers := [n for column in dense if task.is_shared(column.column) == shared for n in column.numbers()]:
            inputs.append(Dense(tuple(numbers), shared))
    return Survey(Encoding((*inputs, *(column.feature() for column in sparse))), count, positives)
