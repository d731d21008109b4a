"""A user's own model, fed from columns."""

import zlib

import numpy as np
import pyarrow as pa
import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge
from rowforge.core.errors import BadInput
from rowforge.tools.score import Scorer
from rowforge.tools.train.encoding import Sparse
from rowforge.tools.train.rows import Rows

pytestmark = pytest.mark.filterwarnings("error")


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(10, 4), nn.EmbeddingBag(10, 4, include_last_offset=True)
        self.top = nn.Linear(18, 2)

    def forward(self, x, packed, tags, offsets):
        vectors = [self.table(x["user"]), self.table(x["history"]).sum(1), self.table(packed[:, 1].long())]
        y = self.top(torch.cat([*vectors, self.bag(tags, offsets), packed[:, :1], x["age"][:, None]], 1))
        return y[:, 0].sigmoid(), y[:, 1:]


FEATURES = {
    "inputs": {
        "age": {"kind": "dense", "numbers": ["age"]},
        "user": {"kind": "id", "column": "user"},
        "history": {"kind": "id", "column": "seen", "length": 2, "padding": 9},
        "packed": {
            "kind": "packed",
            "parts": [{"kind": "dense", "numbers": ["price"]}, {"kind": "id", "column": "item", "missing": 7}],
        },
        "tags": {
            "kind": "sparse",
            "column": "tags",
            "vocabulary": ["a"],
            "separator": ";",
            "include_last_offset": True,
        },
    },
    "scores": ["click", "value"],
}
DATA = {
    "user": [1, 1, 2],
    "seen": [[1, 2, 3], [], [4]],
    "item": ["3", "", "5.0"],
    "price": [0.5, 2.0, None],
    "age": [3, 3, 1],
    "tags": ["a;b", None, "a"],
}
TENSORS = (
    {
        "user": torch.tensor([1, 1, 2], dtype=torch.int32),
        "history": torch.tensor([[2, 3], [9, 9], [4, 9]]),
        "age": torch.tensor([3.0, 3, 1]),
    },
    torch.tensor([[0.5, 3], [2, 7], [0, 5]]),
    torch.tensor([1, 0, 1, 1])[:3],
    torch.tensor([0, 2, 2, 3]),
)


@pytest.fixture(scope="module")
def model():
    return Ranker().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def scorer(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "own.rowforge"
    example = TENSORS[0], TENSORS[1], torch.tensor([1, 0, 1, 1, 2]), torch.tensor([0, 2, 2, 5])
    rowforge.compile(model, example).save(path, features=FEATURES)
    return Scorer(path)


def frame(data):
    return pytest.importorskip("pandas").DataFrame(data | {"other": [object()] * 3}, index=[9, 4, 4])


@pytest.mark.parametrize("kind", [pa.record_batch, pa.table, dict, frame])
def test_columns_feed_the_models_inputs(model, scorer, kind):
    expected = torch.column_stack(model(*TENSORS)).numpy()
    np.testing.assert_allclose(scorer(kind(DATA)), expected, rtol=1e-5, atol=1e-6)
    assert scorer.names(2) == ["click", "value"]


def test_one_row_none_and_many(scorer, monkeypatch):
    table, scores = pa.table(DATA), scorer(DATA)
    monkeypatch.setattr("rowforge.tools.score.scorer.BATCH_ROWS", 5)
    monkeypatch.setattr("rowforge.tools.score.scorer.CALL_ROWS", 2)
    np.testing.assert_allclose(scorer(table.slice(1, 1)), scores[1:2], rtol=1e-5)
    np.testing.assert_allclose(scorer(pa.concat_tables([table] * 3)), np.tile(scores, (3, 1)), rtol=1e-5)
    assert scorer(table.slice(0, 0)).shape == (0, 2)


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("user", [1, 1, 10], "row 3, column `user`: .*10"),
        ("user", [1, None, 1], "row 2, column `user`: a missing value is no id"),
        ("user", [1, 2**32 + 1, 1], "row 2, column `user`: .* doesn't fit"),
        ("user", [1, 1.5, 1], "row 2, column `user`: 1.5 is not a whole number"),
        ("item", ["1", "-2", "1"], "row 2, column `item`: .*-2"),
        ("item", ["1", "1", str(2**24 + 1)], "row 3, column `item`: .* doesn't fit"),
        ("seen", ["1|2", "", "3|x"], "row 3, column `seen`: .* is not a whole number"),
        ("seen", [[1], [1, 44], []], "row 2, column `seen`: .*44"),
        ("price", [1, 1e300, 1], "row 2, column `price`: .* too large"),
        ("age", ["1", "2", "old"], "row 3, column `age`: 'old' is not a number"),
    ],
)
def test_a_bad_row_is_named_with_its_column(scorer, column, values, message):
    with pytest.raises(BadInput, match=message):
        scorer(DATA | {column: values})


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([1], "which columns it reads"),
        ({"version": 3, "inputs": []}, "version 3"),
        ({"inputs": {"usr": {"kind": "id", "column": "user"}}}, r"`usr` has to name one of .*x\['user'\]"),
        ({"inputs": {"user": {"kind": "id", "column": "user"}}}, r"Nothing feeds x\['history'\]"),
        ({"inputs": [{"kind": "image"}]}, "image"),
        ({"inputs": [{"kind": "id", "col": "user"}]}, "col"),
        ({"inputs": [{"kind": "id", "column": "user"}] * 7}, "takes 6 tensors"),
        (FEATURES | {"sigmoid": "no"}, "sigmoid"),
        (FEATURES | {"sigmiod": True}, "sigmiod"),
    ],
)
def test_features_that_dont_fit_are_refused(scorer, features, message):
    with pytest.raises(BadInput, match=message):
        Scorer(scorer.model, features)


def test_version_1_means_a_logit():
    fast = rowforge.compile(Lambda(lambda m, x: x.sum(1)), (torch.randn(4, 2),))
    inputs = [{"kind": "dense", "numbers": [{"column": "a"}, {"column": "b"}]}]
    assert Scorer(fast, {"inputs": inputs})({"a": [1], "B": [-1]}).tolist() == [0]
    assert Scorer(fast, {"version": 1, "inputs": inputs})({"a": [1], "B": [-1]}).tolist() == [0.5]


@pytest.mark.parametrize("spread", [1, 10**15])
def test_integers_encode_as_their_digits_do(spread):
    values = [*(k * spread for k in range(-20, 20)), None, 2**63 - 1, -(2**63)]
    vocabulary = ("007", "x", "", *(str(k * spread) for k in range(-9, 9, 2)), f"{spread}.0", "9" * 25)
    for feature in (Sparse("id", vocabulary), Sparse("id", buckets=97), Sparse("id")):
        columns = pa.array(values), pa.array(values).cast(pa.string())
        as_integers, as_text = (feature.encode(Rows(pa.record_batch({"id": column}))) for column in columns)
        assert as_integers.to_pylist() == as_text.to_pylist()


def test_buckets_are_those_of_zlib():
    values = ["\N{CJK UNIFIED IDEOGRAPH-4E00}" * (k % 3) + "ab" * k for k in range(40)]
    ids = Sparse("id", buckets=10**9).encode(Rows(pa.record_batch({"id": values}))).to_pylist()
    assert ids == [1 + zlib.crc32(value.encode()) % 10**9 for value in values]
