"""The files of a table, and a sample of its rows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from rowforge.core.errors import BadInput
from rowforge.tools.train.rows import Rows
from rowforge.tools.train.tables import BATCH_ROWS, Layout, Table

SAMPLE_ROWS = 1 << 14
PIECE_ROWS = 1 << 19  # Whole row groups make up about this many.
BATCH_VALUES = 1 << 20


def files_of(path: Path) -> list[Path]:
    """A folder's files, with part-2 before part-10. Writers' own, such as `_SUCCESS` and `.crc`, are left out."""
    if not path.is_dir():
        return [path]
    found = [x for x in path.rglob("*") if not x.is_dir() and all(p[0] not in "._" for p in x.relative_to(path).parts)]
    if not found:
        raise BadInput(f"{path}: the folder has no files.")
    return sorted(found, key=lambda x: [int(p) if at % 2 else p for at, p in enumerate(re.split(r"([0-9]+)", str(x)))])


@dataclass(frozen=True)
class Piece:
    """What one worker reads: a text file, or some row groups of a Parquet file."""

    table: Table
    groups: range | None = None
    first: int = 1
    rows: int | None = None  # Unknown for text.
    batch_rows: int = BATCH_ROWS

    def __iter__(self) -> Iterator[Rows]:
        return self.table.read(self.groups, self.first, self.batch_rows)


def pieces_of(path: Path, columns: Sequence[str], layout: Layout, split: bool) -> list[Piece]:
    """Opens every file, so that a missing column stops the run before it starts.

    `split` only for several readers: each piece parses the whole of its file's footer again.
    """
    pieces = []
    for file in files_of(path):
        if path.is_dir() and file.is_file() and not file.stat().st_size:
            continue
        table = Table(file, columns, layout)
        if table.header:
            pieces.append(Piece(table))
            continue
        metadata, first, start, rows = table.open_parquet().metadata, 1, 0, 0
        batch_rows = _batch_rows(metadata, [table.names[at] for at in table.positions])
        for end in range(1, metadata.num_row_groups + 1):
            rows += metadata.row_group(end - 1).num_rows
            if (split and rows >= PIECE_ROWS) or end == metadata.num_row_groups:
                pieces.append(Piece(table, range(start, end), first, rows, batch_rows))
                first, start, rows = first + rows, end, 0
    return pieces


def _batch_rows(metadata: pa.parquet.FileMetaData, names: list[str]) -> int:
    """Fewer where rows are wide or hold long lists.

    Allocators keep a varying multiple of what is in flight, so with large batches a long run reaches ever higher peaks.
    """
    if not metadata.num_row_groups:
        return BATCH_ROWS
    group = max(map(metadata.row_group, range(metadata.num_row_groups)), key=lambda group: group.num_rows)
    prefixes = tuple(f"{name}." for name in names)
    read = [x for x in map(group.column, range(group.num_columns)) if f"{x.path_in_schema}.".startswith(prefixes)]
    # Text is looked up once a batch for each distinct value, which takes large batches to pay.
    room = BATCH_VALUES * (4 if any(x.physical_type == "BYTE_ARRAY" for x in read) else 1)
    rows = room * group.num_rows // max(sum(x.num_values for x in read), 1)
    return 1 << max(rows, 256).bit_length() - 1


def sample(batches: Iterable[Rows]) -> list[Rows]:
    """Short runs of rows from all over the table, which may be sorted. The same table gives the same sample."""
    generator, run = np.random.default_rng(0), 256
    kept: list[tuple[float, Rows]] = []
    for rows in batches:
        starts = range(0, len(rows), run)
        drawn = [
            (draw, rows.slice(start, run)) for draw, start in zip(generator.random(len(starts)), starts, strict=True)
        ]
        limit = kept[-1][0] if len(kept) == SAMPLE_ROWS // run else 1
        kept += [(draw, part.copy()) for draw, part in drawn if draw < limit]
        kept = sorted(kept, key=lambda pair: pair[0])[: SAMPLE_ROWS // run]
    return [rows for _, rows in kept]
