"""The second pass: encode the table once, onto disk, in blocks that can be read back in any order."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from rowforge.tools.train.encoding import as_tensors

BLOCK_ROWS = 1024
SHARD_BLOCKS = 256  # This many blocks are in memory at once, and are shuffled together.

Batch = tuple[tuple[Tensor, ...], Tensor]  # A model's inputs, and their labels.


class Spool:
    """Encoded rows, in a file without a name: however the process ends, nothing is left behind."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.rows = self.positives = 0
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
            self.writer.write(batch.slice(start, BLOCK_ROWS))
        self.pending = batch.slice(whole)

    def finish(self) -> None:
        if self.rows % BLOCK_ROWS:
            self.writer.write(self.pending)
        self.writer.close()
        self.reader = pa.ipc.open_file(self.file)

    def shards(self, shuffle: np.random.Generator | None = None) -> list[np.ndarray]:
        """Groups of blocks that each fit in memory. Shuffled, each comes from all over the table."""
        count = self.reader.num_record_batches
        blocks = np.arange(count) if shuffle is None else shuffle.permutation(count)
        return np.array_split(blocks, math.ceil(count / SHARD_BLOCKS)) if count else []

    def rows_of(self, shard: np.ndarray) -> pa.RecordBatch:
        return pa.concat_batches([self.reader.get_batch(block) for block in shard.tolist()])

    def read(self, shard: np.ndarray, size: int, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        rows = self.rows_of(shard)
        if shuffle is not None:
            rows = rows.take(shuffle.permutation(rows.num_rows))
        size = math.ceil(rows.num_rows / math.ceil(rows.num_rows / size))  # No tiny batch at the end.
        for start in range(0, rows.num_rows, size):
            *inputs, labels = as_tensors(rows.slice(start, size).columns)
            yield tuple(inputs), labels

    def batches(self, size: int = 4096) -> Iterator[Batch]:
        for shard in self.shards():
            yield from self.read(shard, size)
