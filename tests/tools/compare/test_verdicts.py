import random

import pytest
from timings import case, results

from rowforge.tools.compare.saved import parse
from rowforge.tools.compare.verdicts import compare

TRIALS = 400


def alarms(new=None, batches=(64,), **noise):
    """The share of comparisons that fail. A batch that is repeated is another run of that case."""
    chance = random.Random(0)

    def saved(**speeds):
        return parse(results(*(case(chance, batch=batch, **speeds, **noise) for batch in batches)))

    return sum(not compare(saved(), saved(**new or {})).passed for _ in range(TRIALS)) / TRIALS


@pytest.mark.parametrize(
    "noise",
    [
        {},
        {"noise": 0.001},
        {"noise": 0.05},
        {"wander": 0.1},
        {"drift": 0.0125},
        {"eager": None},
        {"batches": (1, 8, 64, 512)},
    ],
    ids=str,
)
def test_unchanged_code_is_seldom_a_regression(noise):
    assert alarms(**noise) <= 0.05


@pytest.mark.parametrize("noise", [{}, {"noise": 0.001}, {"wander": 0}], ids=str)
def test_a_tenth_slower_is_caught(noise):
    assert alarms({"ours": 1.1}, **noise) >= 0.9


def test_a_slower_machine_is_not_blamed_on_the_compiler_nor_hides_it():
    assert alarms({"ours": 1.3, "eager": 1.3}) <= 0.05 and alarms({"ours": 1.43, "eager": 1.3}) >= 0.9


def test_repeated_runs_measure_a_drift_that_is_larger_than_assumed():
    assert alarms(drift=0.04, wander=0) > 0.1 and alarms(drift=0.04, wander=0, batches=[64] * 4) <= 0.05
