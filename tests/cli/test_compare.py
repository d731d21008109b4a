import json
import random

import pytest
from commands import answer, invoke, refusal
from timings import case, results


@pytest.fixture
def files(tmp_path):
    def files(new):
        (tmp_path / "old.json").write_text(json.dumps(results(steady())))
        (tmp_path / "new.json").write_text(new if isinstance(new, str) else json.dumps(new))
        return tmp_path / "old.json", tmp_path / "new.json"

    return files


def steady(ours=1.0, eager=1.0, **more):
    return case(random.Random(1), ours, eager, drift=0, noise=0.002, wander=0, **more)


@pytest.mark.parametrize(
    ("ours", "eager", "verdict", "status"),
    [
        (1.0, 1.0, "unchanged", 0),
        (1.1, 1.0, "regression", 1),
        (0.8, 1.0, "improvement", 0),
        (1.13, 1.1, "machine", 0),
        (1.0, 0.8, "eager moved", 0),
        (1.2, None, "regression", 1),
    ],
)
def test_verdicts(files, ours, eager, verdict, status):
    (change,) = answer("compare", *files(results(steady(ours, eager))), status=status)["changes"]
    assert change["verdict"] == verdict and change["time"]["low"] < ours < change["time"]["high"]


def test_what_else_changed_is_listed(files):
    shown = invoke("compare", *files(results(steady(), steady(batch=1), torch="2.14.0"))).stdout
    assert (
        "versions.torch changed from 2.13.0 to 2.14.0" in shown and "Only the new results have dlrm, batch 1" in shown
    )


def test_a_result_that_is_now_wrong_fails(files):
    new = steady(0.5)
    new["contenders"][0] |= {"status": "wrong", "cause": "off by a mile"}
    assert "off by a mile" in answer("compare", *files(results(new)), status=1)["changes"][0]["reason"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_results_that_powershell_saved_are_read(files, encoding):
    old, new = files("")
    new.write_text(old.read_text(), encoding=encoding)
    assert answer("compare", old, new)["passed"]


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("dlrm, batch 64", "line 1"),
        ({"passed": True, "ms": {}}, "no field 'cases'"),
        ([], "laid out otherwise"),
        (results(steady(batch=1)), "no case in common"),
        (results(steady(0.0)), "aren't positive"),
    ],
)
def test_other_files_are_refused(files, new, words):
    assert words in refusal("compare", *files(new))
