"""The values of a batch of rows. A value reads the same whether it came as text or typed, from CSV or Parquet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from rich.progress import Progress

from rowforge.core.errors import BadInput

NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
TRUE, FALSE = pa.array(["true", "yes"]), pa.array(["false", "no"])
BOOLEANS = pa.array(["true", "false"])  # Every program has its own case for these.
NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def spelled(values: pa.Array) -> pa.StringArray:
    if isinstance(values.type, pa.UuidType):  # A cast would take its bytes for UTF-8.
        return pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    return values.cast(pa.string())


def members(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values of all the lists, and how many each has."""
    return lists.flatten(), pc.list_value_length(lists).fill_null(0).to_numpy()


def canonical(text: pa.StringArray) -> pa.StringArray:
    """One spelling for each category. Saved encodings rely on this: a change to it needs a new version of them."""
    if (odd := pc.invert(pc.ascii_is_alnum(text))).true_count:  # Most ids have no use for these slow steps.
        tidy = pc.utf8_trim_whitespace(pc.utf8_normalize(text.filter(odd), "NFKD"))
        tidy = pc.replace_substring_regex(tidy, r"^(-?\d+)\.0+$", r"\1")  # pandas saves 31 as 31.0 beside a gap.
        text = pc.replace_with_mask(text, odd, tidy)
    lower = pc.ascii_lower(text)
    return pc.if_else(pc.is_in(lower, BOOLEANS), lower, text)


@dataclass(frozen=True)
class Rows:
    batch: pa.RecordBatch
    source: str = "table"
    first: int = 1  # The number of the first row, for messages.
    decimal: str = "."
    blank: int = 0  # Rows without any value, which were left out.

    def __len__(self) -> int:
        return self.batch.num_rows

    def slice(self, start: int, length: int) -> "Rows":
        return replace(self, batch=self.batch.slice(start, length), first=self.first + start, blank=0)

    def copy(self) -> "Rows":
        """One that doesn't keep a larger batch alive."""
        return replace(self, batch=self.batch.take(np.arange(len(self))))

    def refuse(self, column: str, bad: np.ndarray, problem: str) -> None:
        """Raises at the first bad row, if there is one."""
        if bad.any():
            row = int(bad.argmax())
            value = self.batch[column][row].as_py()
            shown = "a missing value" if value in (None, "") else f"{value!r:.80}"
            raise BadInput(f"{self.source}: row {self.first + row}, column `{column}`: {shown} {problem}")

    def numbers(self, column: str) -> np.ndarray:
        """As float64, with NaN where a value is missing."""
        values = self.batch[column]
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        distinct = self._as_text(values, column).dictionary_encode()
        text = pc.ascii_lower(pc.utf8_trim_whitespace(distinct.dictionary))
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        if self.decimal == "," and not pa.types.is_decimal(values.type):
            # A point may then group thousands, so it must not pass for a decimal mark.
            text = pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")
        for spellings, meaning in ((NO_NUMBER, None), (TRUE, "1"), (FALSE, "0")):
            text = pc.if_else(pc.is_in(text, spellings), pa.scalar(meaning, pa.string()), text)
        valid = pc.match_substring_regex(text, NUMBER).take(distinct.indices).fill_null(True)
        self.refuse(
            column,
            ~valid.to_numpy(zero_copy_only=False),
            f"is not a number. Numbers have `{self.decimal}` as their decimal mark (see --decimal), and no units "
            "or thousands separators. Text belongs in a --sparse column.",
        )
        return text.cast(pa.float64()).take(distinct.indices).to_numpy(zero_copy_only=False)

    def labels(self, column: str, threshold: float | None) -> np.ndarray:
        values = self.numbers(column)
        self.refuse(column, np.isnan(values), "is no label. Remove the rows that have none.")
        if threshold is not None:
            return values >= threshold
        self.refuse(
            column, (values != 0) & (values != 1), "is not 0 or 1. Pass --threshold T to count T and above as positive."
        )
        return values == 1

    def integers(self, column: str) -> pa.Int64Array | None:
        """If the column is of that type. They mean what their digits do, and are far quicker to encode."""
        values = self.batch[column]
        if values.type == pa.int64():
            return values
        return values.cast(pa.int64()) if pa.types.is_integer(values.type) and values.type != pa.uint64() else None

    def holds_bags(self, column: str, separator: str) -> bool:
        values = self.batch[column]
        if isinstance(values.type, LISTS):
            return True
        return pc.match_substring(self._as_text(values, column), separator).true_count > 0

    def categories(self, column: str, separator: str | None = None) -> tuple[pa.DictionaryArray, np.ndarray]:
        """The column's values as text, and the row of each.

        Without a separator a row has one value, which is "" if missing. With one it has any number, and none is "".
        """
        values, rows = self.batch[column], np.arange(len(self))
        if separator is not None:
            if not isinstance(values.type, LISTS):
                values = pc.split_pattern(self._as_text(values, column), separator)
            values, lengths = members(values)
            rows = np.repeat(rows, lengths)
        distinct = self._as_text(values, column).fill_null("").dictionary_encode()
        text, indices = canonical(distinct.dictionary), distinct.indices
        if separator is not None:
            present = pc.not_equal(text, "").take(indices).to_numpy(zero_copy_only=False)
            indices, rows = indices.filter(present), rows[present]
        return pa.DictionaryArray.from_arrays(indices, text), rows

    def _as_text(self, values: pa.Array, column: str) -> pa.StringArray:
        try:
            if pa.types.is_floating(values.type):
                # Through integers where it can, or the id 12345678901 would read 1.2345678901e+10.
                values = values.cast(pa.float32()) if pa.types.is_float16(values.type) else values
                values = pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
                whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
                integers = pc.if_else(whole, values, pa.scalar(0, values.type)).cast(pa.int64(), safe=False)
                return pc.if_else(whole, integers.cast(pa.string()), values.cast(pa.string()))
            return spelled(values)
        except pa.ArrowException as error:
            raise BadInput(f"{self.source}: column `{column}`, of type {values.type}, can't be used: {error}") from None


def tracked(batches: Iterable[Rows], progress: Progress, doing: str, total: int | None = None) -> Iterator[Rows]:
    bar = progress.add_task(doing, total=total)
    for rows in batches:
        yield rows
        progress.advance(bar, len(rows))
    progress.remove_task(bar)
