"""`.pt2` and `.rowforge` files as a SOURCE."""

import json
import pickle
import zipfile

import pytest
import torch
from commands import answer, refusal
from torch import nn

import rowforge
from rowforge.models import dlrm
from rowforge.tools.archives import read_archive

pytestmark = pytest.mark.filterwarnings("ignore:No complete tensor")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer, self.tied = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.layer.weight
        self.register_buffer("columns", torch.randn(4, 2).t(), persistent=False)

    def forward(self, x, limit):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.layer(self.table(x["ids"]))
        a, b = (y.float() + self.tied(self.columns).sum(0)).split(2, 1)
        scaled = (a * torch.tensor([1.0, 2])).view(x["ids"].shape[0], 2)
        return scaled.masked_fill(b > limit, -torch.inf).sigmoid(), b.max(1)[0], b[:, [1, 0]]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, path = Mixed().eval(), tmp_path_factory.mktemp("archives") / "mixed.pt2"
    shapes = {"ids": {0: torch.export.Dim("rows", max=100)}}, None
    torch.export.save(torch.export.export(model, ({"ids": torch.arange(5)}, 1), dynamic_shapes=shapes), path)
    return model, path


def changed(source, path, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return path


@pytest.mark.parametrize("batch", [None, 12])
def test_a_pt2_file_is_read_with_its_weights_and_without_pickle(exported, batch, monkeypatch):
    for module, name in ((torch, "load"), (pickle, "Unpickler"), (pickle, "loads"), (torch.export, "load")):
        monkeypatch.setattr(module, name, None)
    (graph,) = read_archive(exported[1], batch, None, None, None)
    model, (ids,) = graph.as_model()
    assert len(ids) == (batch or 5) and not any("stand-in" in note for note in graph.notes)
    torch.testing.assert_close(model(ids), exported[0]({"ids": ids}, 1))


@pytest.mark.parametrize("suffix", [".pt2", ".rowforge"])
def test_commands_take_either_file(tmp_path, suffix):
    config, path = dlrm.PRESETS["small"], tmp_path / f"ranker{suffix}"
    model, inputs = dlrm.build(config), dlrm.example_inputs(config)
    if suffix == ".pt2":
        torch.export.save(torch.export.export(model, inputs), path)
    else:
        rowforge.compile(model, inputs).save(path)
    read, _ = read_archive(path, None, None, None, None)[0].as_model()
    torch.testing.assert_close(read(inputs[0], inputs[1], *inputs[2])[0], model(*inputs))
    report = answer("run", path, "--batch", 7)
    assert report["passed"] and report["fallback_ops"] == []


def test_a_file_that_needs_unpickling_or_is_damaged_is_refused(exported, tmp_path):
    def editing(member, old, new):
        return lambda name, content: content.replace(old, new) if name.endswith(member) else content

    def newer(name, content):
        is_model = name.endswith("models/model.json")
        return json.dumps(json.loads(content) | {"schema_version": {"major": 99}}) if is_model else content

    for change, message in [
        (editing("weights_config.json", b'"use_pickle": false', b'"use_pickle": true'), "has table.weight pickled"),
        (lambda name, content: content[:8] if name.endswith("weight_0") else content, "is damaged"),
        (editing("model.json", b"torch.ops.aten.sigmoid.default", b"os.getcwd"), "os.getcwd"),
        (newer, "schema version 99"),
    ]:
        assert message in refusal("run", changed(exported[1], tmp_path / "changed.pt2", change))
    (tmp_path / "cut.pt2").write_bytes(exported[1].read_bytes()[:900])
    assert "cut.pt2 is cut off" in refusal("run", tmp_path / "cut.pt2")
    assert "to 100" in refusal("run", exported[1], "--batch", 200)
