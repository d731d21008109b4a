import json
import subprocess
import sys
from collections import OrderedDict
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
from rowforge.runtime import files, saved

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
    save_file(weights, path, metadata | {"checksum": saved.checksum(metadata, weights)})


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


def test_format_2_opens():
    """It is in int8 and has shared inputs of each kind. The scores are the original model's, in float32."""
    loaded = rowforge.load(Path(__file__).with_name("format-2.rowforge"))
    stored = loaded.features
    scores = loaded.grouped(*map(torch.tensor, stored["arguments"]))
    torch.testing.assert_close(scores, torch.tensor(stored["scores"]), atol=0.05, rtol=0)
    assert loaded.precision == "int8" and "Done once a request" in str(loaded.explain())
    assert {line.step for line in loaded.explain().steps if "int8" in line.detail} >= {"lookup", "product"}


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


def test_a_changed_weight_or_number_is_refused(path):
    whole = path.read_bytes()
    for changed in (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], whole.replace(b", 1]}", b", 2]}")):
        path.write_bytes(changed)
        with pytest.raises(BadInput, match=r"ranker\.rowforge is damaged: its checksum"):
            rowforge.load(path)


def test_a_large_table_is_checked_by_samples(tmp_path):
    path = tmp_path / "a"
    rowforge.compile(nn.Embedding(300_000, 16).eval(), (torch.arange(9),)).save(path)
    assert rowforge.load(path)(torch.arange(3)).shape == (3, 16)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(BadInput, match="checksum"):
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
    model = Lambda(lambda m, x: OrderedDict(best=x.amax(1)))
    with pytest.raises(Unsupported, match="can't be saved"):
        rowforge.compile(model, (torch.randn(4, 8),)).save(tmp_path / "a")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.both_ways = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)
        self.unbiased = nn.LSTM(10, 3, batch_first=True, bias=False)

    def forward(self, x):
        y, (_, cells) = self.both_ways(x)
        return self.unbiased(y)[0].flatten(1) + cells[-1].reshape(-1, 5)[:, :1]


def nested_conditions(m, x):
    def positive(x):
        return torch.cond(x.mean() > 0.1, lambda x: m.layer(x), lambda x: x.cos(), (x,))

    return torch.cond(x.sum() > 0, positive, lambda x: x.sin(), (x,)).relu()


def resized(_, x):
    return sum(nn.functional.interpolate(x[:, None], scale_factor=2.0, mode=mode) for mode in ("nearest", "bilinear"))


@pytest.mark.parametrize(
    "build", [Recurrent, lambda: Lambda(resized), lambda: Lambda(nested_conditions, layer=nn.Linear(4, 4))]
)
def test_recurrence_resizing_and_conditions_survive_twice(build, tmp_path):
    model, path = build().eval(), tmp_path / "a"
    rowforge.compile(model, (torch.randn(6, 3, 4),)).save(path)
    rowforge.load(path).save(path)
    for shift in (-1, 0.05, 1):
        for rows in (1, 9):
            x = torch.randn(rows, 3, 4)
            x += shift - x.mean()
            torch.testing.assert_close(rowforge.load(path)(x), model(x).detach())


def test_a_loaded_convolution_takes_any_batch(tmp_path):
    model = nn.Conv1d(5, 6, 3).eval()
    rowforge.compile(model, (torch.randn(6, 5, 8),)).save(tmp_path / "a")
    assert rowforge.load(tmp_path / "a").check(model, map(floats([5, 8]), (1, 6, 40))).passed


def test_an_lstm_loads_where_there_is_no_onednn(tmp_path):
    model, x = Recurrent().eval(), torch.randn(6, 3, 4)
    rowforge.compile(model, (x,)).save(tmp_path / "a")
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        torch.testing.assert_close(rowforge.load(tmp_path / "a")(x), model(x).detach())


def attending():
    def score(m, ids):
        x = m.table(ids) + torch.arange(5, device=ids.device)[:, None]
        heads = x.view(-1, 5, 2, 8).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads.tanh(), heads, is_causal=True)
        return m.top(m.norm(attended.transpose(1, 2).reshape(-1, 80)))

    return Lambda(score, table=nn.Embedding(9, 16), norm=nn.BatchNorm1d(80), top=nn.Linear(80, 32))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_a_file_from_a_gpu_loads_where_there_is_none(tmp_path, precision):
    def as_if_from_a_gpu(metadata, weights):
        model = json.loads(metadata["model"].replace('"cpu"', '"cuda:1"').replace("attention_for_cpu", "attention"))
        metadata["model"] = json.dumps(model | {"gpus": dict.fromkeys(weights, 1), "precision": precision})

    model, path = attending(), tmp_path / "a"
    rowforge.compile(model, (torch.randint(9, (6, 5)),)).save(path)
    rewrite(path, as_if_from_a_gpu)
    loaded = rowforge.load(path)
    assert loaded.precision == "exact" and loaded.check(model, [(torch.randint(9, (n, 5)),) for n in (1, 20)]).passed
    with pytest.raises(Unsupported, match="no GPU"):
        rowforge.load(path, device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("build", [attending, lambda: nn.Sequential(nn.Embedding(9, 4), Recurrent())])
def test_a_file_loads_on_the_other_device(tmp_path, source, target, build):
    model, ids = build().eval(), torch.randint(9, (20, 5))
    expected = model(ids).detach()
    rowforge.compile(model.to(source), (ids[:6].to(source),)).save(tmp_path / "a")
    result = rowforge.load(tmp_path / "a", device=target)(ids.to(target))
    assert result.device.type == target
    torch.testing.assert_close(result.cpu(), expected, atol=2e-3, rtol=2e-3)


def test_a_file_loads_at_another_precision(fast, path):
    batches = [dlrm.example_inputs(SMALL, 256, seed) for seed in range(4)]
    with pytest.raises(BadInput, match="needs calibration"):
        rowforge.load(path, precision="int8")
    rowforge.load(path, precision="int8", calibration=batches).save(path)
    for precision in (None, "int8", "bf16", "exact"):
        loaded = rowforge.load(path, precision=precision)
        assert loaded.precision == (precision or "int8")
        assert 0 < (loaded(*batches[0]) - fast(*batches[0])).abs().max() < 0.3
    assert "stay rounded" in str(loaded.explain())


def test_bf16_takes_the_products_that_another_device_named_otherwise(tmp_path):
    def rename(metadata, _):
        model = json.loads(metadata["model"])
        metadata["model"] = json.dumps(model | {"layers": {f"{name} 0": "bf16" for name in model["layers"]}})

    fast = rowforge.compile(nn.Linear(64, 32).eval(), (x := torch.randn(9, 64),), precision="bf16")
    fast.save(tmp_path / "a")
    rewrite(tmp_path / "a", rename)
    assert torch.equal(rowforge.load(tmp_path / "a")(x), fast(x))


def test_conditions_that_a_file_leaves_out_are_found_again(tmp_path):
    def forget(metadata, _):
        model = json.loads(metadata["model"])
        metadata["model"] = json.dumps(model | {"variants": [model["variants"][0] | {"conditions": []}]})

    rowforge.compile(Lambda(lambda m, x: x[:5] * 2), (torch.randn(9, 4),)).save(tmp_path / "a")
    rewrite(tmp_path / "a", forget)
    with pytest.raises(BadInput, match="captured for"):
        rowforge.load(tmp_path / "a")(torch.randn(3, 4))


def test_a_save_clears_what_a_killed_one_left_and_keeps_the_files_mode(fast, path):
    script = "import os, pathlib, sys\nfrom rowforge.runtime.files import replacing\n"
    script += "with replacing(pathlib.Path(sys.argv[1])) as x: x.write_text('half'); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert len(list(path.parent.iterdir())) == 2 and rowforge.load(path).features
    path.chmod(0o600)
    with files.replacing(path) as under_way:
        under_way.write_text("last")
        fast.save(path)
        assert len(list(path.parent.iterdir())) == 2
    assert (list(path.parent.iterdir()), path.read_text(), path.stat().st_mode & 0o777) == ([path], "last", 0o600)


def test_what_topk_returns_is_saved_as_it_is(tmp_path):
    x = torch.randn(5, 9)
    rowforge.compile(Lambda(lambda m, x: {"best": x.topk(2)}), (x,)).save(tmp_path / "top.rowforge")
    found = rowforge.load(tmp_path / "top.rowforge")(x)["best"]
    assert torch.equal(found.indices, x.topk(2).indices) and torch.equal(found.values, x.topk(2).values)
