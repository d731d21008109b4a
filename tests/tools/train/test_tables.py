import csv
import gzip
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from clicks import TASK, as_text, click_rows

from rowforge.core.errors import BadInput
from rowforge.tools.train import tables
from rowforge.tools.train.tables import Layout, Table

ROWS = click_rows(60)
CLEAN = as_text(ROWS)
SAVED = {
    "clean": CLEAN,
    "tabs": as_text(ROWS, delimiter="\t"),
    "semicolons": as_text(ROWS, delimiter=";"),
    "bars": as_text(ROWS, delimiter="|"),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": as_text(ROWS, lineterminator="\r\n"),
    "all quoted": as_text(ROWS, quoting=csv.QUOTE_ALL),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "rows of delimiters": CLEAN.replace("\n", "\n,,,,\n \n", 3),
    "title": "Clicks by user, item and price\nExported on Monday,,,,\n\n" + CLEAN,
    "other case": as_text([[f" {name.title()}" for name in ROWS[0]], *ROWS[1:]]),
    "other order, and an index": as_text([[k or "", *reversed(row)] for k, row in enumerate(ROWS)]),
    "no last line break": CLEAN.rstrip(),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "all at once": "\ufeffClicks\r\n\r\n" + as_text(ROWS, delimiter=";", lineterminator="\r\n", quoting=csv.QUOTE_ALL),
}


def values(path, layout=None):
    found = []
    for rows in Table(path, TASK.columns, layout):
        genres, owners = rows.categories("genres", "|")
        genres = np.array(genres.to_pylist())
        found += zip(
            rows.categories("user")[0].to_pylist(),
            (unicodedata.normalize("NFC", item) for item in rows.categories("item")[0].to_pylist()),
            ("|".join(genres[owners == k]) for k in range(len(rows))),
            (None if np.isnan(price) else price for price in rows.numbers("price")),
            rows.labels("clicked", None),
            strict=True,
        )
    return list(map(list, found))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "clicks.csv"


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(path, form):
    path.write_bytes(SAVED[form].encode())
    assert values(path) == ROWS[1:]


def test_parquet_with_typed_columns_and_lists_reads_the_same(path):
    user, item, genres, price, clicked = zip(*ROWS[1:], strict=True)
    lists = [cell.split("|") if cell else None for cell in genres]
    columns = [pa.array(user).dictionary_encode(), [x or None for x in item], lists, price, list(map(bool, clicked))]
    pa.parquet.write_table(pa.table(columns, [name.upper() for name in ROWS[0]]), path)
    assert values(path) == ROWS[1:]


def test_a_compressed_table_is_read_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 300)
    path = tmp_path / "clicks.csv.gz"
    path.write_bytes(gzip.compress(CLEAN.encode()))
    assert len(list(Table(path, TASK.columns))) > 3 and values(path) == ROWS[1:]


@pytest.mark.parametrize(
    ("data", "layout", "advice"),
    [
        (CLEAN.encode("cp1252"), Layout(encoding="cp1252"), "--encoding"),
        (CLEAN.encode("utf-16"), Layout(encoding="utf-16"), "--encoding"),
        (SAVED["semicolons"].replace(".", ",").encode(), Layout(decimal=","), "--decimal"),
        (as_text(ROWS[1:]).encode(), Layout(names=tuple(ROWS[0])), "--names"),
    ],
    ids=["cp1252", "utf-16", "decimal comma", "no header"],
)
def test_what_a_file_leaves_open_is_asked_for(path, data, layout, advice):
    path.write_bytes(data)
    with pytest.raises(BadInput, match=advice):
        values(path)
    assert values(path, layout) == ROWS[1:]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        (as_text(ROWS[:1]), "has no rows"),
        (CLEAN.replace("price", "prices"), "no column `price`.*Did you mean `prices`"),
        (as_text([[*row, row[3]] for row in ROWS]), "columns 4 and 6 are both `price`"),
        (CLEAN + "001,plain,Drama,cheap,1\n", "row 61, column `price`: 'cheap' is not a number"),
        (CLEAN + '001,plain,Drama,"1,234",1\n', "row 61, column `price`: '1,234' is not a number"),
        (CLEAN + "001,plain,Drama,1,\n", "row 61, column `clicked`: a missing value"),
        (CLEAN + "001,plain,Drama,1,4.5\n", "row 61, column `clicked`.*--threshold"),
        (CLEAN + "001,plain\n", "Row #62: Expected 5 columns, got 2"),
        (CLEAN + '001,plain,Drama,1,"1\n002,plain,Drama,1,1\n', "never closed"),
        ("PAR1 and no more", "[Pp]arquet"),
        ("PK\x03\x04", "workbook"),
    ],
    ids=lambda text: text[-20:],
)
def test_a_bad_table_is_refused_with_its_cause(path, text, message):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(BadInput, match=message):
        values(path)
