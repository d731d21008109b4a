import pytest
from commands import answer, dump, invoke, refusal
from suspects import DUMP

import rowforge.api
from rowforge.core.errors import CheckFailed
from rowforge.tools import timing, workload


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(timing, "_TURN_S", 0)
    monkeypatch.setattr(workload, "_MOST_DRAWS", 16)


def test_a_built_in_model_passes_with_no_fallback():
    outcome = answer("run", "dlrm", "--preset", "small", "--batch", 300, "--threads", 1)
    assert outcome["passed"] and outcome["fallback_ops"] == [] and 0 < outcome["error"] < 1e-5
    assert (outcome["batch"], outcome["threads"]) == (300, 1)
    assert outcome["ms"].keys() == {"rowforge", "eager"} and min(outcome["ms"].values()) > 0
    assert outcome["compile_s"] > 0 and isinstance(outcome["notes"], list)


def test_a_dump_on_standard_input_is_rebatched():
    result = invoke("run", "-", "--batch", 5, stdin=dump())
    assert result.exit_code == 0
    assert all(words in result.stdout for words in ("batch 5", "passed", "fallback  none", "stand-ins"))


def test_the_first_of_several_graphs_runs_unless_another_is_named():
    text = dump(rows=32) + dump(rows=40)
    first, second = answer("run", "-", stdin=text), answer("run", "-", "--graph", 2, stdin=text)
    assert (first["batch"], second["batch"]) == (32, 40)
    assert "graph 1 of 2" in first["notes"][0]


def test_fallbacks_are_listed_and_strict_refuses_them():
    text = dump(last="cumsum.default(addmm, 0)")
    assert any("cumsum" in fallback["op"] for fallback in answer("run", "-", stdin=text)["fallback_ops"])
    assert "cumsum" in refusal("run", "-", "--strict", stdin=text)


def test_an_output_that_never_changes_does_not_pass():
    outcome = answer("run", "-", stdin=dump(last="mul.Tensor(addmm, 0.0)"), status=1)
    assert not outcome["passed"] and "no output changes" in outcome["reason"]


def test_a_wrong_result_exits_with_1(monkeypatch):
    class Doubled:
        def __init__(self, model, *_, **__):
            self.model, self.explain = model, fast(model, *_, **__).explain

        def __call__(self, *inputs):
            return tuple(2 * output for output in self.model(*inputs))

    fast = rowforge.api.compile
    monkeypatch.setattr(rowforge.api, "compile", Doubled)
    outcome = answer("run", "-", stdin=dump(), status=1)
    assert not outcome["passed"] and outcome["error"] > 0.5


def test_a_compile_that_fails_its_own_check_still_gives_json(monkeypatch):
    def failing(*_, **__):
        raise CheckFailed("off by a mile")

    monkeypatch.setattr(rowforge.api, "compile", failing)
    outcome = answer("run", "-", stdin=dump(), status=1)
    assert (outcome["passed"], outcome["reason"], outcome["ms"]["rowforge"]) == (False, "off by a mile", None)
    assert "FAILED: off by a mile" in invoke("run", "-", stdin=dump()).stdout


def test_a_slow_model_is_timed_on_one_call(monkeypatch):
    monkeypatch.setattr(timing, "_PATIENCE_S", 0)
    assert answer("run", "-", stdin=dump())["calls"] == {"rowforge": 1, "eager": 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["dlmr"], "not a built-in model (dlrm"),
        (["dlrm", "--preset", "tiny"], "no preset 'tiny'"),
        (["dlrm", "--graph", 1], "--graph applies to dumps"),
        (["dlrm", "--device", "gpu"], "'gpu' is not a device"),
        (["dlrm", "--preset", "small", "--batch", 2**31], "Pass a smaller --batch"),
        (["-", "--batch", 2**31], "Pass a smaller --batch"),
        (["-", "--preset", "small"], "--preset applies to built-in models"),
        (["-", "--graph", 2], "there is no graph 2"),
        (["-", "--device", "meta"], "Nothing can be checked or timed on meta"),
        (["-", "--device", "cuda:99"], "Pass --device cpu"),
        (["-", "--precision", "fp3"], "fp3"),
        (["-", "--size", "s0"], "--size takes a name"),
        (["-", "--size", "s0=1", "--size", "s0=2"], "two values"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    assert words in refusal("run", *arguments, stdin=dump(width=4096))


def test_a_node_list_gets_its_shapes_from_the_command_line():
    text = """graph():
    %x : [num_users=1] = placeholder[target=x]
    %tanh : [num_users=1] = call_function[target=torch.ops.aten.tanh.default](args = (%x,), kwargs = {})
    return (tanh,)
"""
    outcome = answer("run", "-", "--size", "x=f32[8,16]", stdin=text)
    assert outcome["passed"] and outcome["batch"] == 8


def test_any_back_end_of_torch_compile_is_checked_and_timed():
    outcome = answer("run", "-", "--backend", "aot_eager", stdin=dump())
    assert (
        outcome["passed"] and outcome["fault"] is None and min(outcome["ms"]["aot_eager"], outcome["ms"]["eager"]) > 0
    )


def test_a_fault_is_named_with_its_lines():
    result = invoke("run", "-", "--backend", "suspects:hard_sigmoid", stdin=DUMP)
    assert result.exit_code == 1
    assert all(words in result.stdout for words in ("aten.sigmoid.default", "line 6", "/home/model.py:11: scores ="))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["inductr"], "torch.compile has"),
        (["no_such_module:f"], "No module named"),
        (["suspects:nothing"], "has no attribute"),
        (["suspects:not_a_function"], "isn't a function"),
        (["eager", "--precision", "int8"], "--backend rowforge only"),
    ],
)
def test_a_back_end_that_cannot_be_used_is_refused(arguments, words):
    assert words in refusal("run", "-", "--backend", *arguments, stdin=dump())


@pytest.mark.parametrize("backend", ["suspects:boxed", "suspects:wrapped"])
def test_either_calling_convention_works(backend):
    assert answer("run", "-", "--backend", backend, stdin=dump(rows=4096))["passed"]


@pytest.mark.parametrize("backend", ["rowforge", "eager"])
def test_a_graph_that_eager_fails_on_is_bad_input(backend):
    text = 'def forward(self, x: "i64[4096, 64]"):\n    y = torch.ops.aten.floor_divide.default(x, x)\n    return (y,)'
    assert "Eager PyTorch fails" in refusal("run", "-", "--backend", backend, stdin=text)


def test_other_random_numbers_pass_with_the_error_that_is_left():
    text = dump(last="add.Tensor(addmm, torch.ops.aten.rand_like.default(addmm))")
    outcome = answer("run", "-", "--backend", "suspects:other_numbers", stdin=text)
    assert outcome["excuses"] == ["random numbers"] and outcome["error"] < 1e-6
