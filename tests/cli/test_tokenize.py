import json

import pytest
import torch
import trimesh
from safetensors.torch import save_file
from typer.testing import CliRunner

import rowforge
from rowforge.cli.main import app
from rowforge.models import shape_tokenizer
from rowforge.tools.tokenize.points import sample_points

CONFIG = shape_tokenizer.PRESETS["small"]


def tokenize(*arguments):
    return CliRunner().invoke(app, ["tokenize", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def meshes(tmp_path):
    shapes = {"box.obj": trimesh.creation.box(), "cone.stl": trimesh.creation.cone(1, 3)}
    shapes["ball.glb"] = trimesh.creation.icosphere(1)
    for name, mesh in shapes.items():
        mesh.export(tmp_path / name)
    return [tmp_path / name for name in shapes]


@pytest.fixture(scope="module")
def model():
    return shape_tokenizer.build(CONFIG, seed=5)


def test_tokens_are_the_models_own_in_any_batches(tmp_path, meshes, model):
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    flags = "--preset", "small", "--batch", 2, "--seed", 3, "--json"
    found = json.loads(tokenize(*meshes, meshes[0], "--weights", tmp_path / "weights.safetensors", *flags).stdout)
    points = torch.stack([torch.from_numpy(sample_points(path, CONFIG.points, 3)[0]) for path in [*meshes, meshes[0]]])
    assert [shape["tokens"] for shape in found["shapes"]] == model.tokenizer(points)[0].tolist()
    assert found["random_weights"] is False and found["shapes"][0]["tokens"] != found["shapes"][1]["tokens"]


def test_random_tokens_are_repeatable_and_marked_on_every_record(meshes, monkeypatch):
    monkeypatch.setattr(rowforge, "compile", lambda model, _: model, raising=False)  # The other tests compile.
    text = tokenize(*meshes, "--random-weights", "--preset", "small")
    found = json.loads(tokenize(*meshes, "--random-weights", "--preset", "small", "--json").stdout)
    assert found["random_weights"] and "random weights" in found["notes"][0] and "random weights" in text.stderr
    for line, shape in zip(text.stdout.splitlines(), found["shapes"], strict=True):
        assert "tokens" not in shape
        assert line.split("\t") == [shape["path"], "random_tokens", " ".join(map(str, shape["random_tokens"]))]


def test_the_four_real_meshes_tokenize(shared):
    result = tokenize(*sorted(shared.glob("data/meshes/*.obj")), "--random-weights", "--preset", "small")
    tokens = {line.split("\t")[2] for line in result.stdout.splitlines()}
    assert len(tokens) == 4 and {len(line.split()) for line in tokens} == {CONFIG.tokens}


def assert_refused(result, message):
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_it_refuses_to_run_without_weights(meshes):
    assert_refused(tokenize(*meshes), "Pass --weights FILE.safetensors, or --random-weights")
    assert_refused(tokenize(*meshes, "--random-weights", "--weights", meshes[0]), "not both")


def test_an_empty_mesh_is_named(tmp_path, meshes):
    (tmp_path / "empty.obj").write_text("# nothing\n")
    assert_refused(
        tokenize(*meshes, tmp_path / "empty.obj", "--random-weights", "--preset", "small"),
        "empty.obj: the mesh is empty",
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [(None, "lacks 1 of"), (torch.ones(3), "`encoder.query` is [3]"), (torch.full((17, 64), torch.nan), "finite")],
)
def test_weights_must_be_complete_and_fit(tmp_path, meshes, model, query, message):
    weights = model.tokenizer.state_dict() | {"encoder.query": query}
    save_file({name: weight for name, weight in weights.items() if weight is not None}, tmp_path / "weights")
    assert_refused(tokenize(*meshes, "--weights", tmp_path / "weights", "--preset", "small"), message)


def test_weights_must_be_safetensors(meshes):
    assert_refused(tokenize(*meshes, "--weights", meshes[0], "--preset", "small"), "not a whole safetensors file")
