import pytest
import torch
from planted_faults import FAULTS, case_of, ours, theirs
from suspects import DUMP, Miscompiling, Sabotaged

import rowforge
from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.minify import minify
from rowforge.tools.faults.trials import trying


@pytest.fixture
def shrink(tmp_path):
    def shrink(backend):
        (tmp_path / "dump.txt").write_text(DUMP)
        (graph,) = rowforge.read(tmp_path / "dump.txt")
        case = Case.of(graph.as_model()[0], [graph.inputs(seed) for seed in range(2)], torch.device("cpu"))
        with trying(backend, 60, print) as trials:
            return minify(case, trials, tmp_path / "small.py")

    return shrink


@pytest.mark.parametrize("name", ["off_by_one", "bad_fusion", "lost_tail", "three_in_a_row", "wrong_border"])
def test_a_planted_fault_is_located_and_shrunk(name, tmp_path):
    located, result = ours(name, case_of(FAULTS[name].model), tmp_path)
    assert located and result.reproduces and result.after.operators <= 3 and result.after.elements < 100


def test_it_takes_fewer_trials_than_pytorch(tmp_path):
    case = case_of("dlrm")
    (_, result), (size, trials) = ours("low_precision", case, tmp_path), theirs("low_precision", case, tmp_path)
    assert result.trials < trials and result.after.operators <= size.operators and result.after.elements < size.elements


def test_the_failure_stays_the_same_failure(shrink):
    result = shrink(Backend("suspects:two_errors"))
    assert result.fault.message.startswith("ValueError") and result.after.operators == 2


def test_values_that_matter_are_spelt_out_and_read_back(shrink, tmp_path):
    result = shrink(Backend("suspects:rare_spike"))
    (graph,) = rowforge.read(tmp_path / "small.py")
    assert result.reproduces and "spells them out" in result.notes[0]
    assert graph.inputs(0)[0].max() > 0.99 and not torch.equal(graph.inputs(0)[0], graph.inputs(1)[0])


def test_the_rewrite_at_fault_is_named(shrink):
    result = shrink(Sabotaged("rowforge"))
    assert (result.fault.node, result.rewrite, result.after.operators) == ("sigmoid", "suspects.sigmoid_as_tanh", 1)


def test_no_rewrite_is_blamed_for_wrong_code(shrink):
    result = shrink(Miscompiling("rowforge"))
    assert result.rewrite is None and "device's back end" in result.notes[-1]
