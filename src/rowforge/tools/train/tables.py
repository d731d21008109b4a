"""Streaming chosen columns out of a CSV, TSV or Parquet file."""

import codecs
import csv
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from rowforge.core.errors import BadInput
from rowforge.tools.train.rows import Rows

DELIMITERS = ",\t;| "
HEADER_LINES = 50  # How far down a header is looked for.
BLOCK_BYTES = 4 << 20  # Also the longest row.
BATCH_ROWS = 1 << 16
_PARQUET = {
    "pre_buffer": False,
    "buffer_size": 1 << 16,  # For each column. Without a buffer, all of its row group is read at once.
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # In nanoseconds, Spark's year 9999 silently wraps round.
}


@dataclass(frozen=True)
class Layout:
    """What a text file doesn't say about itself."""

    names: tuple[str, ...] | None = None  # For a file without a header.
    encoding: str = "utf-8"
    decimal: str = "."

    def __post_init__(self) -> None:
        if self.decimal not in (".", ","):
            raise BadInput(f"the decimal mark is `.` or `,`, not `{self.decimal}`.")
        try:
            b" ".decode(self.encoding, errors="replace")
        except LookupError:
            raise BadInput(f"`{self.encoding}` is not a text encoding. Try utf-8, utf-16 or cp1252.") from None


@dataclass(frozen=True)
class Header:
    names: Sequence[str]
    delimiter: str
    lines_above_rows: int


def folded(name: str) -> str:
    return name.strip().strip('"').casefold()


def position(column: str, names: Sequence[str], source: str, advice: str = "") -> int:
    found = [k for k, name in enumerate(names) if name == column]
    found = found or [k for k, name in enumerate(names) if folded(name) == folded(column)]
    if len(found) > 1:
        raise BadInput(f"{source}: columns {found[0] + 1} and {found[1] + 1} are both `{column}`. Rename one.")
    if not found:
        hint = "".join(f" Did you mean `{name}`?" for name in difflib.get_close_matches(column, names, 1))
        raise BadInput(f"{source}: no column `{column}` among {', '.join(names):.400}.{hint or advice}")
    return found[0]


def require_file(path: Path) -> None:
    if not path.is_file():  # A pipe won't do, since a table is read more than once.
        raise BadInput(f"{path}: {'not a regular file' if path.exists() else 'no such file'}.")


class Table:
    """Iterates, any number of times, over batches of `columns`. They take the spelling given here."""

    def __init__(self, path: Path, columns: Sequence[str], layout: Layout | None = None) -> None:
        self.path, self.columns, self.layout = path, list(columns), layout or Layout()
        require_file(path)
        with path.open("rb") as file:
            magic = file.read(4)
        if magic == b"PK\x03\x04":
            raise BadInput(f"{path}: this is a workbook or a zip archive. Save the table as CSV or Parquet.")
        try:
            self.header = None if magic == b"PAR1" else self._find_header()
            self.names = self.header.names if self.header else self.open_parquet().schema_arrow.names
        except (pa.ArrowException, OSError, csv.Error) as error:
            raise self._unreadable(error) from None
        advice = " If it has no header, name its columns with --names, or pass --criteo."
        advice *= bool(self.header and not self.layout.names)
        self.positions = [position(column, self.names, str(path), advice) for column in columns]

    def __iter__(self) -> Iterator[Rows]:
        filled = filter(len, self.read())
        if (rows := next(filled, None)) is None:
            raise BadInput(f"{self.path}: the table has no rows.")
        yield rows
        yield from filled

    def read(self, groups: range | None = None, first: int = 1, most: int = BATCH_ROWS) -> Iterator[Rows]:
        """Batches that may be empty. Of a Parquet file: these row groups, from row `first`, `most` rows at a time."""
        batches = self._text_batches(self.header) if self.header else self._parquet_batches(groups, most)
        try:
            for arrays, blank in batches:
                yield Rows(pa.record_batch(arrays, self.columns), str(self.path), first, self.layout.decimal, blank)
                first += len(arrays[0])
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise self._unreadable(error) from None

    def open_parquet(self) -> pa.parquet.ParquetFile:
        return pa.parquet.ParquetFile(self.path.absolute(), **_PARQUET)  # Arrow would take `day:1` for a URI.

    def _unreadable(self, error: Exception) -> BadInput:
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            return BadInput(f"{self.path}: the text is not {self.layout.encoding}. Pass --encoding, such as cp1252.")
        return BadInput(f"{self.path}: {error}")

    def _find_header(self) -> Header:
        """The line and delimiter that give the most of the wanted columns, so that titles above it do no harm."""
        with pa.input_stream(self.path) as stream:
            text = stream.read(BLOCK_BYTES).decode(self.layout.encoding, errors="replace").removeprefix("\ufeff")
        if "\0" in text[:100]:
            raise BadInput(
                f"{self.path}: neither Parquet nor {self.layout.encoding} text. For UTF-16, pass --encoding."
            )
        lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n", HEADER_LINES)[:HEADER_LINES]
        candidates = [
            Header(next(csv.reader([line], delimiter=delimiter)), delimiter, number)
            for number, line in enumerate(lines, start=1)
            if line.strip()
            for delimiter in DELIMITERS
        ]
        if not candidates:
            raise BadInput(f"{self.path}: the file is empty.")
        if names := self.layout.names:
            first_row = candidates[: len(DELIMITERS)]
            return Header(names, min(first_row, key=lambda row: abs(len(row.names) - len(names))).delimiter, 0)
        wanted = set(map(folded, self.columns))

        def merit(header: Header) -> tuple[int, bool, int]:
            # Between equals, a title has fewer fields than the header, unless it is split at its spaces.
            return len(wanted & set(map(folded, header.names))), header.delimiter != " ", len(header.names)

        return max(candidates, key=merit)

    def _parquet_batches(self, groups: range | None, most: int) -> Iterator[tuple[list[pa.Array], int]]:
        names = [self.names[at] for at in self.positions]
        with self.open_parquet() as file:
            for batch in file.iter_batches(min(most, BATCH_ROWS), groups, list(dict.fromkeys(names))):
                yield [batch[name] for name in names], 0

    def _text_batches(self, header: Header) -> Iterator[tuple[list[pa.Array], int]]:
        def skip_if_blank(row: pa.csv.InvalidRow) -> str:
            return "error" if row.text.strip(f' \t"\x1a{header.delimiter}') else "skip"

        # Everything is read as text: guessing types would turn the id 007 into 7.
        types = {str(k): pa.string() if k in self.positions else pa.binary() for k in range(len(header.names))}
        encoding = codecs.lookup(self.layout.encoding).name
        with pa.csv.open_csv(
            self.path,
            pa.csv.ReadOptions(
                use_threads=False,  # Only then do pyarrow's errors give the row.
                block_size=BLOCK_BYTES,
                skip_rows=header.lines_above_rows,
                column_names=list(types),
                encoding=encoding,
            ),
            pa.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=len(types) > 1,  # With one column they are blank rows, which have to be counted.
                invalid_row_handler=skip_if_blank,
            ),
            pa.csv.ConvertOptions(column_types=types),
        ) as batches:
            for batch in batches:
                self._refuse_open_quote(batch.columns[-1], header)
                filled = without_empty_rows(batch)
                yield [filled.column(at) for at in self.positions], len(batch) - len(filled)

    def _refuse_open_quote(self, last_column: pa.Array, header: Header) -> None:
        """In any other column, an unclosed quote leaves its row short. In the last, it silently eats later rows."""
        delimiter = f"\\x{ord(header.delimiter):02x}"
        whole_row = f"([^\\r\\n{delimiter}]*{delimiter}){{{min(len(header.names) - 1, 100)}}}[^\\r\\n]*[\\r\\n]"
        swallowed = last_column.filter(pc.match_substring_regex(last_column, f"[\\r\\n]{whole_row}$"))
        if len(swallowed):
            raise BadInput(f"{self.path}: the quote before {swallowed[0].as_py()!r:.60} is never closed.")


def without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spreadsheets save a blank row as delimiters alone."""
    filled = pa.scalar(False)
    for column in batch.columns:
        filled = pc.or_(filled, pc.greater(pc.binary_length(column), 0))
        if not filled.false_count:
            return batch
    return batch.filter(filled)
