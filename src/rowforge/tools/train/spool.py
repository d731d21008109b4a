"""The second pass: encode the table once, onto disk, in blocks that can be read back in any order."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from rowforge.tools.train.encoding import as_tensors
from rowforge.tools.train.ranks import ALONE, Ranks

BLOCK_ROWS = 1024
SHARD_BLOCKS = 256  # This many blocks are in memory at once, and are shuffled together.

Batch = tuple[tuple[Tensor, ...], Tensor]  # A model's inputs, and their labels.


class Spool:
    """Encoded rows, in a file without a name: however the process ends, nothing is left behind.

    Blocks are dealt to the ranks in turn, and each stores and reads only its own. Counts are those of the whole.
    """

    def __init__(self, folder: Path, ranks: Ranks = ALONE) -> None:
        self.ranks = ranks
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.rows = self.positives = self.blocks = 0
        self.pending: pa.RecordBatch | None = None

    def close(self) -> None:
        self.file.close()

    def add(self, encoded: Sequence[pa.Array], labels: np.ndarray, chosen: np.ndarray) -> None:
        arrays = [*encoded, pa.array(labels.astype(np.float32))]
        batch = pa.record_batch(arrays, list(map(str, range(len(arrays))))).filter(chosen)
        self.rows += batch.num_rows
        self.positives += int(labels[chosen].sum())
        if self.pending is None:
            self.writer = pa.ipc.new_file(self.file, batch.schema)
        else:
            batch = pa.concat_batches([self.pending, batch])
        # Whole blocks only, so that the order of training doesn't depend on how the table was cut into batches.
        whole = batch.num_rows - batch.num_rows % BLOCK_ROWS
        for start in range(0, whole, BLOCK_ROWS):
            self._deal(batch.slice(start, BLOCK_ROWS))
        self.pending = batch.slice(whole)

    def _deal(self, block: pa.RecordBatch) -> None:
        if self.blocks % self.ranks.count == self.ranks.rank:
            self.writer.write(block)
        self.blocks += 1

    def finish(self) -> None:
        if self.rows % BLOCK_ROWS:
            self._deal(self.pending)
        self.writer.close()
        self.reader = pa.ipc.open_file(self.file)

    def shards(self, shuffle: np.random.Generator | None = None) -> list[np.ndarray]:
        """Groups of blocks that each fit in memory. Shuffled, each comes from all over the table."""
        count = self.blocks
        blocks = np.arange(count) if shuffle is None else shuffle.permutation(count)
        return np.array_split(blocks, math.ceil(count / SHARD_BLOCKS)) if count else []

    def rows_of(self, shard: np.ndarray) -> pa.RecordBatch:
        own = shard[shard % self.ranks.count == self.ranks.rank] // self.ranks.count
        none = pa.RecordBatch.from_pylist([], self.reader.schema)
        return pa.concat_batches([none, *(self.reader.get_batch(block) for block in own.tolist())])

    def steps(self, shard: np.ndarray, size: int) -> np.ndarray:
        """How many rows each rank takes at each step: `size` in all, or a few less, so that no last step is tiny."""
        lengths = np.minimum(BLOCK_ROWS, self.rows - shard * BLOCK_ROWS)
        shares = np.bincount(shard % self.ranks.count, lengths, self.ranks.count).astype(np.int64)
        count = math.ceil(shares.sum() / size)
        each = -(-shares // count)
        taken = (shares - each * np.arange(count)[:, None]).clip(0, each)
        return taken[taken.any(1)]

    def read(self, shard: np.ndarray, size: int, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """This rank's part of each of the `steps`, which may be empty."""
        rows, start = self.rows_of(shard), 0
        if shuffle is not None:
            rows = rows.take(shuffle.permutation(rows.num_rows))
        for count in self.steps(shard, size)[:, self.ranks.rank].tolist():
            *inputs, labels = as_tensors(rows.slice(start, count).columns)
            yield tuple(inputs), labels
            start += count

    def batches(self, size: int = 4096) -> Iterator[Batch]:
        for shard in self.shards():
            yield from (batch for batch in self.read(shard, size) if len(batch[1]))
