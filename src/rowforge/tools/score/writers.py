"""Writes batches to a CSV, TSV or Parquet file."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from rowforge.core.errors import BadInput
from rowforge.tools.train.rows import LISTS, members, spelled

DELIMITERS = {".csv": ",", ".tsv": "\t", ".parquet": None}
_COMPRESSED = (".gz", ".bz2", ".zst")
_GROUP_ROWS = 1 << 18


def format_of(path: Path) -> str | None:
    suffix = Path(path.stem).suffix.lower() if path.suffix in _COMPRESSED else path.suffix.lower()
    return suffix if suffix in DELIMITERS and (DELIMITERS[suffix] or path.suffix not in _COMPRESSED) else None


def write(path: Path, kind: str, batches: Iterable[pa.RecordBatch], decimal: str) -> None:
    """There is at least one batch. `kind` is a key of DELIMITERS."""
    rest = iter(batches)
    first = next(rest)
    if (delimiter := DELIMITERS[kind]) is None:
        _write_parquet(path, first.schema, chain([first], rest))
        return
    with pa.output_stream(path) as stream:
        stream.write(_lines([pa.array([name]) for name in first.schema.names], delimiter))
        for batch in chain([first], rest):
            stream.write(_lines([_as_text(batch, name, decimal) for name in batch.schema.names], delimiter))


def _write_parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pa.parquet.ParquetWriter(path, schema, use_dictionary=repeating) as writer:
        group: list[pa.RecordBatch] = []
        for batch in batches:
            for ours, theirs in zip(schema, batch.schema, strict=True):
                if ours.type != theirs.type:
                    raise BadInput(
                        f"`{ours.name}` is {ours.type} in one file of the table and {theirs.type} in another, so one "
                        "Parquet file can't keep both as they are. Write CSV, or a folder."
                    )
            group.append(batch)
            if sum(map(len, group)) >= _GROUP_ROWS or sum(x.get_total_buffer_size() for x in group) >= 64 << 20:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _as_text(batch: pa.RecordBatch, name: str, decimal: str) -> pa.Array:
    values = batch[name]
    try:
        if isinstance(values.type, LISTS):
            flat, lengths = members(values)
            filled = spelled(flat).fill_null("")  # Or one null would empty its whole list.
            return pc.binary_join(pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), filled), "|")
        text = spelled(values)
    except pa.ArrowException:
        raise BadInput(f"`{name}`, of type {values.type}, can't be written as text. Write Parquet.") from None
    return pc.replace_substring(text, ".", decimal) if decimal != "." and pa.types.is_floating(values.type) else text


def _lines(columns: list[pa.Array], delimiter: str) -> pa.Buffer:
    """pyarrow's own writer quotes all text or none, and an id in quotes isn't as it came."""
    cells = []
    for text in (column.fill_null("") for column in columns):
        if (special := pc.match_substring_regex(text, f'["\\r\\n{delimiter}]')).true_count:
            quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
            text = pc.if_else(special, quoted, text)
        cells.append(text)
    lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, delimiter), "\n", "")
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer()
