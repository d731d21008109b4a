import json
from pathlib import Path

import pytest
import torch
from harness import Lambda, floats
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import rowforge
from rowforge.core.errors import BadInput, Unsupported
from rowforge.models import dlrm

SMALL = dlrm.PRESETS["small"]


@pytest.fixture(scope="module")
def fast():
    return rowforge.compile(dlrm.build(SMALL), dlrm.example_inputs(SMALL))


@pytest.fixture
def path(fast, tmp_path):
    fast.save(tmp_path / "ranker.rowforge", features={"columns": ["é", 1]})
    return tmp_path / "ranker.rowforge"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    change(metadata, weights)
    save_file(weights, path, metadata)


def test_a_loaded_model_gives_the_same_bits_and_can_replace_its_file(fast, path):
    loaded = rowforge.load(path)
    loaded.save(path)
    for model in (loaded, rowforge.load(path)):
        assert model.features == {"columns": ["é", 1]} and model.explain().fallback_ops == []
        for rows in (1, 100):
            inputs = dlrm.example_inputs(SMALL, rows)
            assert torch.equal(model(*inputs), fast(*inputs))


def test_branches_fallbacks_tied_weights_and_nesting_survive(tmp_path):
    def forward(m, x):
        y = m.b(m.a(x)).cumsum(1).masked_fill(x > 1, -torch.inf).softmax(1) / x.shape[0]
        return {"y": (y if x.shape[0] < 10 else -y, None), 3: [y.double() * torch.tensor([2.0])]}

    model = Lambda(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model.b.weight = model.a.weight
    rowforge.compile(model, (torch.randn(4, 8),)).save(tmp_path / "a")
    assert rowforge.load(tmp_path / "a").check(model, map(floats([8]), (1, 5, 20))).passed


def test_format_1_opens():
    loaded = rowforge.load(Path(__file__).with_name("format-1.rowforge"))
    stored = loaded.features
    inputs = torch.tensor(stored["dense"]), torch.tensor(stored["offsets"]), list(map(torch.tensor, stored["ids"]))
    torch.testing.assert_close(loaded(*inputs), torch.tensor(stored["scores"]))


def replacing(old, new):
    def change(metadata, weights):
        assert old in metadata["model"]
        metadata["model"] = metadata["model"].replace(old, new)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, _: metadata.update(rowforge="3"), "format version 3"),
        (lambda metadata, _: metadata.pop("rowforge"), "weights but no model"),
        (lambda metadata, _: metadata.update(model=json.dumps([])), "damaged"),
        (lambda _, weights: weights.pop("top.0.weight"), "damaged"),
        (lambda _, weights: weights.update({"top.0.weight": torch.zeros(2, 2)}), "damaged"),
        (replacing("aten.relu.default", "aten.from_file.default"), "damaged"),
        (replacing("aten.relu.default", "os.path.exists"), "damaged"),
        (replacing('"conditions": []', '"conditions": ["print(1)"]'), "damaged"),
    ],
)
def test_a_bad_file_is_refused_by_name(path, change, message):
    rewrite(path, change)
    with pytest.raises(BadInput, match=f"ranker.rowforge .*{message}"):
        rowforge.load(path)


def test_a_file_that_is_cut_off_or_missing(path):
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(BadInput, match="cut off"):
        rowforge.load(path)
    with pytest.raises(BadInput, match="can't be read"):
        rowforge.load(path.with_name("absent"))


def test_a_failed_save_leaves_the_old_file_whole(fast, path, monkeypatch):
    def fill_the_disk(weights, name, metadata):
        name.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr("rowforge.runtime.saved.save_file", fill_the_disk)
    with pytest.raises(BadInput, match="No space left"):
        fast.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_what_cannot_be_stored_is_refused(tmp_path):
    model = Lambda(lambda m, x: x.max(1))
    with pytest.raises(Unsupported, match="can't be saved"):
        rowforge.compile(model, (torch.randn(4, 8),)).save(tmp_path / "a")
