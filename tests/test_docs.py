"""Runs each page's examples in order, in a folder that has small versions of the files that they name."""

import gzip
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
import trimesh
import typer
from commands import in_new_process, invoke
from safetensors.torch import save_file

from rowforge.cli.main import app
from rowforge.models import shape_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# These install, need a GPU, take minutes, or listen on the network. Tests of their own run ranks and Ray on loopback.
NOT_RUN = re.compile(r"^(make|pip|torchrun|python benchmarks/)|cuda|compute-sanitizer|--ray")
SMALL = {
    "train": ["--epochs", "1"],
    "tokenize": ["--preset", "small"],
    "bench": ["--preset", "small", "--rounds", "3", "--seconds", "0.01"],
}
SMALL_PROBES = """
from rowforge.tools import workload
from rowforge.tools.bench import peak
workload._MOST_DRAWS, peak._PAST_CACHES, peak._TRIALS = 20, 2**20, 1
"""
DUMP = """
def forward(self, arg0_1: "f32[32, 9, 16]"):
    permute: "f32[32, 16, 9]" = torch.ops.aten.permute.default(arg0_1, [0, 2, 1])
    bmm: "f32[32, 9, 9]" = torch.ops.aten.bmm.default(arg0_1, permute)
    _tensor_constant0: "i64[36]" = self._tensor_constant0
    _tensor_constant1: "i64[36]" = self._tensor_constant1
    index: "f32[32, 36]" = torch.ops.aten.index.Tensor(bmm, [None, _tensor_constant0, _tensor_constant1])
    return (index,)
"""


def examples(page):
    """Each block of Python, and each shell command."""
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        parts = [block] if language == "python" else block.replace("\\\n", "").splitlines()
        yield from ((language, part) for part in parts)


def runnable(page):
    return [(language, text) for language, text in examples(page) if not NOT_RUN.search(text)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    (folder / "pasted.txt").write_text(DUMP)
    (folder / "repro.py").write_text(invoke("show", folder / "pasted.txt", "--python").stdout)
    ratings = pa.table({name: generator.integers(1, 6, 300) for name in ("userId", "movieId", "rating")})
    for name in ("ratings.csv", "candidates.csv"):
        pa.csv.write_csv(ratings, folder / name)
    (folder / "day_7").mkdir()
    pa.parquet.write_table(ratings, folder / "day_7/part-0.parquet")
    for name in ("day_0.gz", "day_1.gz"):
        with gzip.open(folder / name, "wt") as file:
            np.savetxt(file, generator.integers(2, size=(100, 40)), "%d", "\t")
    for name in ("chair.obj", "scan.ply"):
        trimesh.creation.box().export(folder / name)
    tokenizer = shape_tokenizer.build(shape_tokenizer.PRESETS["small"]).tokenizer
    save_file(tokenizer.state_dict(), folder / "tokenizer.safetensors")
    flags = "--label", "rating", "--threshold", 4, "--sparse", "userId,movieId", *SMALL["train"]
    invoke("train", "dlrm", folder / "ratings.csv", *flags, "--out", folder / "ranker.rowforge")
    return folder


def run_command(line, monkeypatch):
    # Inductor takes half a minute to start.
    program, *words = shlex.split(line.replace("inductor", "aot_eager"), comments=True)
    words, out = (words[:-2], words[-1]) if ">" in words else (words, None)
    if program == "python":
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_path(words[0], run_name="__main__")
        return
    assert program == "rowforge"
    words += SMALL.get(words[0], [])
    if words[0] == "bench":
        result = in_new_process(*words, setup=SMALL_PROBES)
        assert result.returncode == 0, result.stderr
        Path("new.json").write_text(result.stdout)  # What a later run would give.
    else:
        result = invoke(*words)
        assert result.exit_code == 0 and result.stdout, result.output
    if out:
        Path(out).write_text(result.stdout)


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = {}
    for language, text in runnable(page):
        exec(text, names) if language == "python" else run_command(text, monkeypatch)
    if "scores" in names:
        assert torch.as_tensor(names["scores"]).isfinite().all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_are_not_run_name_options_and_scripts_that_exist(page):
    text, commands = page.read_text().replace("\\\n", ""), typer.main.get_command(app).commands
    for name, rest in re.findall(rf"rowforge ({'|'.join(commands)}) ([^`#\n]*)", text):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= options
    assert [x for x in re.findall(r"\b(?:benchmarks|tests|examples)/[\w/]+\.py", text) if not (ROOT / x).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], name
