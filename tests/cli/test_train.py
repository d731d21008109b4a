import json

import numpy as np
import pytest
import torch
from clicks import FLAGS, TASK, as_text, click_job, click_rows
from logistic import best_logistic_regression
from typer.testing import CliRunner

import rowforge
from rowforge.cli.main import app
from rowforge.models.tabular import RANKERS
from rowforge.tools.train.encoding import Encoding
from rowforge.tools.train.metrics import evaluate
from rowforge.tools.train.options import Job, Task
from rowforge.tools.train.tables import Table


def train(*arguments):
    return CliRunner().invoke(app, ["train", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = train(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def movielens(shared, tmp_path_factory):
    table, out = shared / "data/movielens/ratings.csv", tmp_path_factory.mktemp("movielens") / "ranker.rowforge"
    task = Task("rating", ("userId", "movieId"), threshold=4)
    return table, out, best_logistic_regression(Job("dlrm", table, out, task))


@pytest.mark.slow
@pytest.mark.parametrize("model", RANKERS)
def test_each_ranker_beats_logistic_regression_on_movielens(movielens, model):
    table, out, baseline = movielens
    flags = "--label rating --threshold 4 --sparse userId,movieId --user userId"
    found = report(model, table, *flags.split(), "--out", out)
    assert found["rows"]["test"] == baseline.rows == pytest.approx(10_000, rel=0.03)
    assert found["auc"] > baseline.auc > 0.775 and found["log_loss"] < baseline.log_loss


@pytest.mark.parametrize("model", RANKERS)
def test_the_file_alone_gives_the_reported_figures_on_a_test_table(tmp_path, model):
    job, test = click_job(tmp_path), tmp_path / "test.tsv"
    unseen = [["999", "new", "Western|Comedy", 1e30, 1], ["", "", "", "", 0]]
    test.write_text(as_text(click_rows(200, seed=1) + unseen, delimiter="\t"), encoding="utf-8")
    found = report(model, job.table, *FLAGS, "--test", test, "--epochs", 3, "--out", job.out)
    assert found["auc"] > 0.8 and found["rows"]["test"] == 202 and sum(found["rows"].values()) == 802
    assert sorted(tmp_path.iterdir()) == [job.table, job.out, test]
    fast = rowforge.load(job.out)
    encoding, (rows,) = Encoding.from_json(fast.features), Table(test, TASK.columns)
    assert [feature.columns for feature in encoding.inputs if feature.shared] == [["user"]]
    metrics = evaluate(fast, [(encoding(rows), torch.from_numpy(rows.labels("clicked", None)))])
    assert (metrics.auc, metrics.log_loss) == pytest.approx((found["auc"], found["log_loss"]))
    torch.testing.assert_close(fast(*encoding(rows.batch[-1:])), fast(*encoding(rows))[-1:])


def test_criteos_layout_needs_no_column_names(tmp_path):
    generator, rows = np.random.default_rng(0), []
    for label in generator.integers(2, size=400):
        counts = [generator.choice(["", "-1", "3", "4000"]) for _ in range(13)]
        ids = [generator.choice(["", "68fd1e64", "1e500000"]) for _ in range(25)]
        rows.append([label, *counts, *ids, f"0000000{label}"])
    (tmp_path / "day_0").write_text(as_text(rows, delimiter="\t"))
    result = train("dlrm", tmp_path / "day_0", "--criteo", "--epochs", 6, "--out", tmp_path / "criteo.rowforge")
    assert result.exit_code == 0 and float(result.stdout.split()[1]) > 0.95
    assert "Epoch 1: validation AUC" in result.stderr


def test_a_failed_save_leaves_the_old_file_and_a_checkpoint_to_resume(tmp_path, monkeypatch):
    job = click_job(tmp_path)
    job.out.write_text("the old model")
    arguments = ("dlrm", job.table, *FLAGS, "--epochs", 1, "--out", job.out)

    def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(rowforge, "compile", full_disk, raising=False)
        assert train(*arguments).exit_code == 2
    assert job.out.read_text() == "the old model"
    assert report(*arguments)["resumed"] and rowforge.load(job.out).features


ROWS = click_rows(100)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (ROWS, ["--sparse", "country"], "no column `country`"),
        ([ROWS[0], *([*row[:4], 1] for row in ROWS[1:])], [], "`clicked` has one class: all 100 rows are positive"),
        (ROWS, ["--threshold", 4], "all 100 rows are negative. Choose another --threshold"),
        ([*ROWS, ["001", "plain", "", "free", 1]], [], "row 101, column `price`: 'free' is not a number"),
        (ROWS, ["--dense", "clicked"], "`clicked` is named twice"),
        (ROWS, ["--user", "age"], "--user names `age`"),
        (ROWS, ["--test", "absent.csv"], "absent.csv: no such file"),
        (ROWS, ["--out", "clicks.csv"], "would overwrite the table"),
        (ROWS, ["--out", "absent/ranker.rowforge"], "a folder that exists"),
        ([ROWS[0], [*ROWS[1][:4], 0], [*ROWS[2][:4], 1]], [], "too few"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_the_old_file_survives(tmp_path, monkeypatch, rows, flags, message):
    monkeypatch.chdir(tmp_path)
    job = click_job(tmp_path, rows)
    job.out.write_text("the old model")
    result = train("dcn", job.table, *FLAGS, "--out", job.out, "--json", *flags)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert job.out.read_text() == "the old model" and sorted(tmp_path.iterdir()) == [job.table, job.out]
