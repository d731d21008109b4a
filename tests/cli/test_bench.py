import json
from importlib.util import find_spec

import pytest
import torch
from commands import dump, in_new_process, refusal

QUICK = ("--rounds", 2, "--seconds", 0.01)
SMALL = ("dlrm", "--preset", "small", *QUICK)

# Nothing here is timed for its own sake, so the rotation and the probe of the machine can be small.
SETUP = """
import os, sys, time, torch
from rowforge.tools import workload
from rowforge.tools.bench import peak
from rowforge.tools.bench.contenders import CONTENDERS, PEERS, Contender, Runner
workload._MOST_DRAWS, peak._PAST_CACHES, peak._TRIALS = 20, 2**20, 1
"""


def bench(*arguments, setup="", stdin=None, status=0):
    result = in_new_process("bench", *arguments, "--json", setup=SETUP + setup, stdin=stdin)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout), result.stderr


def by_name(case):
    return {entry["name"]: entry for entry in case["contenders"]}


def test_each_batch_gets_a_table_and_only_the_first_compile_is_cold():
    report, progress = bench(*SMALL, "--batch", "1,300", "--threads", 1, "--contenders", "rowforge,eager")
    assert report["passed"] and report["hardware"]["cpus"] and report["versions"]["torch"]
    assert [(case["batch"], by_name(case)["rowforge"]["cold"]) for case in report["cases"]] == [(1, True), (300, False)]
    for case in report["cases"]:
        ours, eager = (by_name(case)[name]["timing"] for name in ("rowforge", "eager"))
        (comparison,) = case["comparisons"]
        assert comparison["speedup"] == pytest.approx(eager["ms"] / ours["ms"]) and len(comparison["rounds"]) == 2
        assert case["floor_multiples"]["rowforge"] == pytest.approx(ours["ms"] / case["floor"]["ms"])
    assert "[2/2] round 2 of 2" in progress


def test_rowforge_keeps_its_threads_in_the_fork():
    setup = """
from rowforge.tools.bench.contenders import native
def threaded(job):
    from rowforge.cpu.threads import cores
    assert cores.teams and torch.get_num_threads() == 2
    return native(job)
CONTENDERS["rowforge"] = Contender(threaded)
"""
    report, _ = bench(*SMALL, "--threads", 2, "--callers", "1,3", "--contenders", "rowforge", setup=setup)
    assert [(case["callers"], by_name(case)["rowforge"]["status"]) for case in report["cases"]] == [
        (1, "ok"),
        (3, "ok"),
    ]


def test_peers_that_are_wrong_missing_or_broken_are_listed_with_the_cause():
    setup = """
def raises(job):
    print("noise")
    raise ValueError("no such kernel")
PEERS.update(
    wrong=Contender(lambda job: Runner(lambda *inputs: (job.model(*inputs)[0] * 1.01,))),
    absent=Contender(raises, needs=("not_installed_anywhere",)),
    raises=Contender(raises),
    crashes=Contender(lambda job: os._exit(7)),
    hungry=Contender(lambda job: Runner(lambda *inputs: (torch.ones(2**24), job.model(*inputs))[1])),
)
CONTENDERS.update(PEERS)
"""
    names = "wrong,absent,raises,crashes,hungry"
    report, _ = bench("-", *QUICK, "--threads", 1, "--contenders", names, setup=setup, stdin=dump())
    (case,) = report["cases"]
    entries = by_name(case)
    assert [entry["status"] for entry in entries.values()] == ["wrong", "missing", "failed", "failed", "ok"]
    assert "off by" in entries["wrong"]["cause"] and "not_installed_anywhere" in entries["absent"]["cause"]
    assert "no such kernel" in entries["raises"]["cause"] and "exit status 7" in entries["crashes"]["cause"]
    assert list(case["floor_multiples"]) == ["hungry"]
    if report["hardware"]["memory_bytes"]:
        assert entries["hungry"]["memory"]["call_bytes"] == pytest.approx(2**26, rel=0.1)


def test_a_wrong_rowforge_exits_with_1_and_the_table_says_so():
    setup = "CONTENDERS['rowforge'] = Contender(lambda job: Runner(lambda *inputs: -job.model(*inputs)))"
    result = in_new_process("bench", *SMALL, "--threads", 1, "--contenders", "rowforge,eager", setup=SETUP + setup)
    assert result.returncode == 1
    assert "rowforge, wrong: output 0" in result.stdout and "Floor" in result.stdout and "against" not in result.stdout


def test_peers_run_at_the_nearest_precision_that_they_have():
    setup = """
def spy(job):
    assert job.model(*job.inputs).dtype == (torch.bfloat16 if job.precision == "bf16" else torch.float32)
    return Runner(job.model)
PEERS.update(narrow=Contender(spy), wide=Contender(spy, autocasts=False))
CONTENDERS.update(PEERS)
"""
    options = "--threads", 1, "--precision", "bf16", "--contenders", "narrow,wide", "--build-together"
    (case,) = bench(*SMALL, *options, setup=setup)[0]["cases"]
    narrow, wide = case["contenders"]
    assert [(entry["status"], entry["precision"]) for entry in (narrow, wide)] == [("ok", "bf16"), ("ok", "exact")]
    assert (case["device"], case["precision"]) == ("cpu", "bf16") and narrow["error"] > 100 * wide["error"]


def test_a_gpu_is_timed_or_said_to_be_missing():
    arguments = *SMALL, "--device", "cuda", "--precision", "bf16", "--contenders", "rowforge,eager"
    if not torch.cuda.is_available():
        result = in_new_process("bench", *arguments)
        assert result.returncode == 2 and "finds no GPU" in result.stderr and "Traceback" not in result.stderr
        return
    report, _ = bench(*arguments)
    assert report["hardware"]["gpu"] and [entry["status"] for entry in report["cases"][0]["contenders"]] == ["ok"] * 2


@pytest.mark.slow
def test_real_contenders_pass_their_check():
    names = ["backend-frozen", "backend-live", "inductor", "openvino", "onnxruntime"]
    report, _ = bench(*SMALL, "--threads", 1, "--contenders", ",".join(names))
    for name, entry in by_name(report["cases"][0]).items():
        missing = name in ("openvino", "onnxruntime") and not find_spec(name)
        no_compiler = "InvalidCxxCompiler" in (entry["cause"] or "")
        assert no_compiler or entry["status"] == ("missing" if missing else "ok"), entry


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--contenders", "eager,tvm"], "no contender 'tvm'"),
        (["--batch", "8,x"], "--batch takes whole numbers"),
        (["--batch", "20,000"], "--batch takes whole numbers"),
        (["--threads", "0"], "--threads takes whole numbers"),
        (["--callers", "5000"], "--callers takes whole numbers"),
        (["-", "--batch", "1,2"], "only once"),
        (["--device", "tpu"], "--device takes cpu, cuda"),
        (["--precision", "fp8"], "On cpu, --precision is one of exact, bf16, int8"),
        (["--device", "cuda", "--contenders", "openvino"], "no contender 'openvino' on cuda"),
        (["--contenders", "torchao"], "no contender 'torchao' on cpu at exact"),
        (["-", "--device", "cuda"], "Save the dump to a file"),
        (["dlrm", "nowhere.txt"], "nowhere.txt: no such file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_built(arguments, words):
    assert words in refusal("bench", *arguments)
