import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import answer, invoke, refusal
from suspects import DUMP

import rowforge

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}


def test_the_file_needs_pytorch_alone_and_fails_as_the_dump_did(tmp_path):
    small = tmp_path / "small.py"
    text = DUMP.replace("h.sigmoid()", '"""\x0craise SystemExit(7) \\')
    result = answer("minify", "-", "--backend", "suspects:hard_sigmoid", "--out", small, stdin=text, status=1)
    assert result["after"] == {"operators": 1, "elements": 4} and result["fault"]["line"] == 6 and result["reproduces"]
    alone = subprocess.run([sys.executable, "-c", f"import sys; sys.modules['rowforge'] = None\n{small.read_text()}"])
    assert alone.returncode == 0
    names = {"__name__": "small"}
    exec(small.read_text(), names)
    with pytest.raises(AssertionError, match="not close"):
        names["compare"]("suspects:hard_sigmoid")
    assert answer("run", small, "--backend", "suspects:hard_sigmoid", status=1)["fault"]["op"] == "aten.sigmoid.default"


def test_a_hang_is_shrunk(tmp_path):
    arguments = "--backend", "suspects:hanging", "--timeout", 2, "--out", tmp_path / "small.py"
    result = answer("minify", "-", *arguments, stdin=DUMP, status=1)
    assert (result["fault"]["kind"], result["fault"]["node"], result["after"]["operators"]) == ("hang", "sigmoid", 1)


def test_a_right_back_end_leaves_the_file_alone(tmp_path):
    (small := tmp_path / "small.py").write_text("mine")
    result = invoke("minify", "-", "--backend", "eager", "--out", small, stdin=DUMP)
    assert result.exit_code == 0 and "nothing to shrink" in result.stdout and small.read_text() == "mine"


def test_an_interrupt_keeps_the_best_so_far(tmp_path):
    (tmp_path / "dump.txt").write_text(DUMP)
    command = [
        sys.executable,
        "-m",
        "rowforge",
        "minify",
        "dump.txt",
        "--backend",
        "suspects:stalling",
        "--out",
        "a.py",
    ]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as running:
        while running.poll() is None and not ((mark := tmp_path / "stalled").exists() and mark.read_text()):
            time.sleep(0.05)
        running.send_signal(signal.SIGTERM)
        assert "best so far" in running.communicate()[0] and running.returncode == 130
    (graph,) = rowforge.read(tmp_path / "a.py")
    assert [node.name for node in graph.traced.nodes if node.op == "call_function"] == ["sigmoid"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(mark.read_text()), 0)


def test_the_source_is_never_overwritten(tmp_path):
    (dump := tmp_path / "dump.txt").write_text(DUMP)
    assert "would overwrite" in refusal("minify", dump, "--out", dump) and dump.read_text() == DUMP
    assert "folder doesn't exist" in refusal("minify", dump, "--out", tmp_path / "no" / "small.py")
