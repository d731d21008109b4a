"""Holding rows out. A row's part depends on its number and the seed alone, never on how the file is cut up."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rowforge.tools.train.rows import Rows

TEST_SHARE = 0.1


@dataclass(frozen=True)
class Split:
    """Each row draws a number in [0, 1). The lowest are for the test, the next for validation, the rest to train on."""

    seed: int
    test_share: float = TEST_SHARE
    validation_share: float = 0.1

    def for_table_of(self, rows: int) -> "Split":
        """A large table needs less than its share for validation: 5,000 of 100,000 rows, 160,000 of 100 million."""
        return replace(self, validation_share=min(self.validation_share, 16 / math.sqrt(rows)))

    def draws(self, table: Iterable[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
        generator = np.random.default_rng([self.seed, *b"split"])  # Apart from draws that made the table itself.
        for rows in table:
            yield rows, generator.random(len(rows))

    def tests(self, draws: np.ndarray) -> np.ndarray:
        return draws < self.test_share

    def trains(self, draws: np.ndarray) -> np.ndarray:
        return draws >= self.test_share + self.validation_share

    def validates(self, draws: np.ndarray) -> np.ndarray:
        return ~self.tests(draws) & ~self.trains(draws)
