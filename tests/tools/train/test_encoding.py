import json
import math

import numpy as np
import pyarrow as pa
import pytest
import torch

from rowforge.core.errors import BadInput
from rowforge.tools.train import survey as surveying
from rowforge.tools.train.encoding import Encoding, Sparse
from rowforge.tools.train.options import Task
from rowforge.tools.train.rows import Rows
from rowforge.tools.train.split import Split
from rowforge.tools.train.survey import survey

# Released files hold this, so it must go on meaning what it means here.
VERSION_1 = """{"version": 1, "inputs": [
  {"kind": "dense", "numbers": [
    {"column": "price", "knots": [0, 10, 100], "values": [-1, 0, 1]},
    {"column": "price", "knots": [0], "values": [0], "missing": 1},
    {"column": "age"}]},
  {"kind": "sparse", "column": "user", "vocabulary": ["", "007", "31", "Zoë", "true"], "shared": true},
  {"kind": "sparse", "column": "page", "buckets": 1000},
  {"kind": "sparse", "column": "genres", "vocabulary": ["Action", "Comedy"], "separator": "|"}]}"""
BATCH = pa.record_batch(
    {
        "price": [5.0, 55.0, None, 1e9, -math.inf, 10.0],
        "age": ["1", "2.5", "NA", " 4 ", "1e2", "\N{MINUS SIGN}6"],
        "user": ["007", "7", None, "31.0", " Zoe\N{COMBINING DIAERESIS}", "TRUE"],
        "page": [123456789, 123456789, None, 0, 0, 0],
        "genres": ["Comedy|Action", "", None, "Western", " Action |", "Comedy"],
    }
)


def test_version_1_means_what_is_documented():
    dense, user, page, genres, offsets = Encoding.from_json(json.loads(VERSION_1))(BATCH)
    assert dense.dtype == torch.float32
    assert dense.tolist() == [[-0.5, 0, 1], [0.5, 0, 2.5], [0, 1, 0], [1, 0, 4], [-1, 0, 100], [0, 0, -6]]
    assert user.tolist() == [2, 0, 1, 3, 4, 5]
    assert page.tolist()[:3] == [1 + 0xCBF43926 % 1000] * 2 + [1]  # CRC-32's check value.
    assert (genres.tolist(), offsets.tolist()) == ([2, 1, 0, 1, 2], [0, 2, 2, 2, 3, 4])


def test_it_survives_json():
    encoding = Encoding.from_json(json.loads(VERSION_1))
    assert Encoding.from_json(json.loads(json.dumps(encoding.to_json()))) == encoding


@pytest.mark.parametrize("ids", [[12345678901, None], [12345678901.0, math.nan], ["12345678901.0", ""]])
def test_an_id_is_the_same_in_every_type(ids):
    assert Encoding((Sparse("id", ("", "12345678901")),))(pa.record_batch({"id": ids}))[0].tolist() == [2, 1]


@pytest.mark.parametrize("span", [0, 3000, 2**40, 2**63 - 1])
def test_integers_are_found_as_their_digits_are(span):
    generator = np.random.default_rng(0)
    values = generator.integers(-span, span + 1, 4000)
    feature = Sparse("id", ("007", "", *map(str, values[:2000])) if span else ())
    ids = pa.array([*values, 0, 7, None, -(2**63), 2**63 - 1], pa.int64())
    typed, text = (feature.encode(Rows(pa.record_batch({"id": x}))) for x in (ids, ids.cast(pa.string())))
    assert typed.equals(text) and (not span or 0 not in typed[:2000].to_pylist())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"kind": "dense"', '"kind": "image"', "damaged.*image"),
        ("[0, 10, 100]", "[0, 100, 10]", "damaged.*rising"),
        ('"buckets": 1000', '"buckets": 0', "damaged.*page"),
        ('"buckets"', '"bins"', "damaged.*bins"),
        ('"007"', "7", "damaged.*user"),
    ],
)
def test_a_newer_or_damaged_encoding_is_refused(old, new, message):
    with pytest.raises(BadInput, match=message):
        Encoding.from_json(json.loads(VERSION_1.replace(old, new)))


def test_the_survey_lists_few_values_and_hashes_many(monkeypatch):
    monkeypatch.setattr(surveying, "VOCABULARY_VALUES", 5)
    first = pa.record_batch({"y": [0, 1, 0], "few": ["b", None, "a"], "many": [1, 2, 3], "bag": ["x", "", "y"]})
    second = pa.record_batch({"y": [0, 1, 0], "few": ["a", "a", "a"], "many": [4, 5, 6], "bag": ["x", "x|z", "y"]})
    task = Task("y", ("few", "many", "bag"), user=("FEW",), buckets=64)
    assert survey([Rows(first), Rows(second)], task, Split(0, 0, 0)).encoding.inputs == (
        Sparse("few", ("", "a", "b"), shared=True),
        Sparse("many", buckets=64),
        Sparse("bag", ("x", "y", "z"), separator="|"),
    )


def test_numbers_of_any_scale_come_out_at_unit_variance():
    heavy = torch.randn(3000, generator=torch.Generator().manual_seed(0)).mul(5).exp().tolist()
    batch = pa.record_batch({"y": [0] * 3000, "id": [0] * 3000, "heavy": heavy, "time": range(10**9, 10**9 + 3000)})
    dense, _ = survey([Rows(batch)], Task("y", ("id",), ("heavy", "time")), Split(0)).encoding(batch)
    assert dense.mean(0).abs().max() < 0.1 and (dense.std(0) - 1).abs().max() < 0.1
