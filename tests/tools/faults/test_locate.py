import pytest
import torch
from planted_faults import case_of
from printing import written
from suspects import DUMP

import rowforge
from rowforge.models import MODELS
from rowforge.tools.faults import locate
from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.report import Finding
from rowforge.tools.faults.trials import trying

RANDOM = written(
    'x: "f32[64, 32]", w: "f32[32, 32]"',
    "noise = torch.ops.aten.rand_like.default(x)",
    "return (((x + noise) @ w).sigmoid().tanh(),)",
)


@pytest.fixture
def diagnose(tmp_path):
    def diagnose(text, backend):
        (tmp_path / "dump.txt").write_text(text)
        (graph,) = rowforge.read(tmp_path / "dump.txt")
        case = Case.of(graph.as_model()[0], [graph.inputs(seed) for seed in range(2)], torch.device("cpu"))
        with trying(Backend(f"suspects:{backend}"), 60, print) as trials:
            search = locate.Search(trials)
            _, fault = search.check(case)
            fault = fault and search.locate(fault)
        return search, fault and Finding.of(fault)

    return diagnose


def test_the_first_wrong_operator_is_found_in_one_more_trial(diagnose):
    search, found = diagnose(DUMP, "hard_sigmoid")
    assert (found.node, found.line, search.trials.count) == ("sigmoid", 6, 2)
    assert found.source == "/home/model.py:11: scores = h.sigmoid() @ self.codes"


def test_it_is_found_when_memory_holds_few_values(diagnose, monkeypatch):
    monkeypatch.setattr(locate, "_MOST_WATCHED", 10_000)
    assert diagnose(DUMP, "hard_sigmoid")[1].node == "sigmoid"


@pytest.mark.parametrize(
    ("backend", "kind", "words"), [("raising", "exception", "ValueError"), ("crashing", "crash", "SIGTERM")]
)
def test_a_back_end_that_gives_no_result_is_bisected(diagnose, backend, kind, words):
    _, found = diagnose(DUMP, backend)
    assert (found.node, found.kind) == ("sigmoid", kind) and words in found.message


def test_other_rounding_passes_the_check(diagnose):
    search, found = diagnose(DUMP, "decomposing")
    assert found is None and not search.differs


def test_rounding_that_eager_cancels_by_luck_is_excused(diagnose):
    text = written('x: "f32[64, 8]", y: "f32[64, 8]"', "return ((x * y - x * y) * 1e3 + x,)")
    search, found = diagnose(text, "contracting")
    assert found is None and search.excuses == ["rounding"] and not search.blind


def test_other_random_numbers_are_excused(diagnose):
    search, found = diagnose(RANDOM, "other_numbers")
    assert found is None and search.excuses == ["random numbers"] and search.trials.count == 1


@pytest.mark.parametrize(("backend", "op"), [("random_and_wrong", "sigmoid"), ("biased_numbers", "rand_like")])
def test_random_numbers_hide_no_fault(diagnose, backend, op):
    assert op in diagnose(RANDOM, backend)[1].op


def test_near_ties_are_excused_however_many(diagnose):
    text = written(
        'x: "bf16[256, 16]", w: "bf16[16, 64]", codes: "f32[64, 4]"',
        "nearest = torch.ops.aten.argmin.default((x @ w) * 0.02 + 1.5, 1)",
        "return (codes[nearest].cumsum(0),)",
    )
    search, found = diagnose(text, "near_ties")
    assert found is None and search.excuses == ["near-ties"]


def test_an_exact_tie_must_go_to_the_first(diagnose):
    text = written('x: "f32[64, 16]"', "return (torch.ops.aten.argmin.default(x.relu(), 1),)")
    assert "no near-tie" in diagnose(text, "last_of_ties")[1].message


def test_a_write_that_is_dropped_shows_in_the_value_that_it_was_for(diagnose):
    text = written('x: "f32[8, 6]"', "y = x.exp()", "y[:, :2].mul_(3.0)", "z = y.tanh()", "return (z,)")
    assert diagnose(text, "lazy_write")[1].node == "z"


@pytest.mark.parametrize("model", MODELS)
def test_a_right_back_end_raises_no_alarm_with_every_value_watched(model):
    case = case_of(model)
    with trying(Backend("suspects:decomposing"), 60, print) as trials:
        assert locate.Search(trials).attempt(case, case.nodes) == []
