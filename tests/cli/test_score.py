import csv
from datetime import datetime
from pathlib import Path
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clicks import FLAGS, as_text, click_rows
from commands import answer, refusal

import rowforge
from rowforge.tools.score import Scorer

ROWS = click_rows(400, seed=1)
ROWS[1:] = sorted(ROWS[1:], key=lambda row: row[0])
TABLE = pa.table(dict(zip(ROWS[0], zip(*ROWS[1:], strict=True), strict=True)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    for name, rows in (("train.csv", click_rows()), ("test.csv", ROWS)):
        (folder / name).write_text(as_text(rows), encoding="utf-8")
    model, table = folder / "ranker.rowforge", folder / "test.csv"
    report = answer("train", "dlrm", folder / "train.csv", *FLAGS, "--test", table, "--epochs", 6, "--out", model)
    return model, table, report["auc"], Scorer(model)(TABLE)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("rowforge.tools.train.tables.BATCH_ROWS", 64)
    monkeypatch.setattr("rowforge.tools.score.parts.PIECE_ROWS", 100)
    monkeypatch.setattr("rowforge.tools.score.scorer.CALL_ROWS", 25)


def read(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


def in_parts(folder):
    folder.mkdir()
    for number in range(11):
        pq.write_table(TABLE.slice(40 * number, 40), folder / f"part-{number + 5}.parquet", row_group_size=15)
    (folder / "_SUCCESS").touch()
    (folder / ".part-5.parquet.crc").write_text("?")
    return folder


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_scores_give_the_auc_that_train_reported_and_kept_columns_are_as_they_came(trained, tmp_path, name, delimiter):
    model, table, auc, expected = trained
    report = answer("score", model, table, "--out", tmp_path / name, "--keep", "user,item,clicked")
    header, *rows = read(tmp_path / name, delimiter)
    assert header == report["columns"] == ["user", "item", "clicked", "score"] and report["rows"] == 400
    assert [row[:3] for row in rows] == [[row[0], row[1], str(row[4])] for row in ROWS[1:]]
    assert (tmp_path / name).read_text().splitlines()[1].startswith(f"000{delimiter}")
    scores, clicked = np.array([row[3] for row in rows], np.float32), TABLE["clicked"].to_numpy() == 1
    np.testing.assert_allclose(scores, expected, atol=1e-6)
    gaps = scores[clicked, None] - scores[~clicked]
    assert (gaps > 0).mean() + (gaps == 0).mean() / 2 == pytest.approx(auc, abs=1e-4) and auc > 0.6
    assert "Done once a request" in str(rowforge.load(model).explain())


def test_a_folder_is_read_in_order_into_a_file_or_a_folder(trained, tmp_path):
    model, _, _, expected = trained
    parts = in_parts(tmp_path / "parts")
    answer("score", model, parts, "--out", tmp_path / "one.parquet", "--keep", "price,user")
    one = pq.read_table(tmp_path / "one.parquet")
    assert one.select([0, 1]).equals(TABLE.select(["price", "user"]))
    np.testing.assert_allclose(one["score"], expected, atol=1e-6)
    answer("score", model, parts, "--out", tmp_path / "scores")
    each = [pq.read_table(tmp_path / f"scores/part-{number}.parquet") for number in range(5, 15)]
    assert pa.concat_tables(each).equals(one.select(["score"]))
    assert "a folder with files in it" in refusal("score", model, parts, "--out", tmp_path / "scores")


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_lower_precisions(trained, tmp_path, precision):
    model, table, _, expected = trained
    assert (
        answer("score", model, table, "--out", tmp_path / "a.parquet", "--precision", precision)["precision"]
        == precision
    )
    assert 0 < np.abs(pq.read_table(tmp_path / "a.parquet")["score"].to_numpy() - expected).max() < 0.05


def test_blank_rows_are_not_dropped_silently(trained, tmp_path):
    (tmp_path / "in.csv").write_text(as_text([*ROWS[:3], [""] * 5, ROWS[3]]), encoding="utf-8")
    report = answer("score", trained[0], tmp_path / "in.csv", "--out", tmp_path / "out.csv")
    assert report["rows"] == 3 and report["notes"][0].startswith("Rows with nothing in any column")


def test_what_spark_and_databases_write_is_kept(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kept = {"until": [datetime(9999, 12, 31)], "key": pa.array([UUID(int=5).bytes], pa.uuid()), "seen": [[1, None, 3]]}
    table = pa.table(TABLE.slice(0, 1).to_pydict() | kept)
    pq.write_table(table, tmp_path / "day:1.parquet", use_deprecated_int96_timestamps=True)
    answer("score", trained[0], "day:1.parquet", "--out", "out.csv", "--keep", ",".join(kept))
    assert read(Path("out.csv"))[1][:3] == ["9999-12-31 00:00:00.000000", str(UUID(int=5)), "1||3"]


def test_a_page_that_fails_its_checksum_is_refused(trained, tmp_path):
    path = tmp_path / "in.parquet"
    pq.write_table(TABLE, path, compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(b"Comedy", b"Remedy"))
    assert "checksum" in refusal("score", trained[0], path, "--out", tmp_path / "out.csv")


def test_a_column_of_unseen_values_gets_a_note(trained, tmp_path):
    pq.write_table(TABLE.set_column(0, "user", TABLE["user"].cast(pa.int64())), tmp_path / "in.parquet")
    report = answer("score", trained[0], tmp_path / "in.parquet", "--out", tmp_path / "out.csv.gz")
    assert report["notes"] == ["In the first 64 rows, 100% of the values of `user` are unseen."]
    assert pa.input_stream(tmp_path / "out.csv.gz").read().count(b"\n") == 401


def with_a_bad_price(path):
    prices = [str(price) for price in TABLE["price"].to_pylist()]
    prices[333] = "$5"
    pq.write_table(TABLE.set_column(3, "price", pa.array(prices)), path, row_group_size=50)
    return path


def test_a_bad_row_or_a_full_disk_leaves_the_old_output(trained, tmp_path, monkeypatch):
    def fill_the_disk(path, *_):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    table, out = with_a_bad_price(tmp_path / "bad.parquet"), tmp_path / "out.csv"
    out.write_text("old")
    assert "row 334, column `price`: '$5'" in refusal("score", trained[0], table, "--out", out)
    monkeypatch.setattr("rowforge.tools.score.writers.write", fill_the_disk)
    assert "No space left" in refusal("score", *trained[:2], "--out", out)
    assert out.read_text() == "old" and sorted(tmp_path.iterdir()) == [table, out]


def test_bad_requests_are_refused(trained, tmp_path):
    model, table, *_ = trained
    out = tmp_path / "out.csv"
    (tmp_path / "cut.rowforge").write_bytes(model.read_bytes()[:-9])
    (tmp_path / "scored.csv").write_text(as_text([[*row, "score"] for row in ROWS[:3]]), encoding="utf-8")
    (tmp_path / "empty.csv").write_text(as_text(ROWS[:1]))
    for arguments, message in [
        ((model, table, "--out", table), "would overwrite"),
        ((model, table, "--out", tmp_path / "a.xlsx"), "has to end in"),
        ((model, table, "--out", tmp_path / "no/a.csv"), "folder doesn't exist"),
        ((model, table, table, "--out", out), "one argument too many"),
        ((model, tmp_path / "none", "--out", out), "no such file"),
        ((model, tmp_path / "empty.csv", "--out", out), "no rows"),
        ((tmp_path / "cut.rowforge", table, "--out", out), "cut.rowforge is cut off"),
        ((model, table, "--out", out, "--keep", "usr"), "Did you mean `user`"),
        ((model, tmp_path / "scored.csv", "--out", out, "--keep", "score"), "has that name"),
        ((model, table, "--out", out, "--precision", "int4"), "no precision"),
        ((model, table, "--out", out, "--device", "gpu"), "not a device"),
    ]:
        assert message in refusal("score", *arguments)
    assert not out.exists()
