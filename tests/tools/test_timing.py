import threading

import pytest
import torch

from rowforge.tools.timing import Callers, Timing, Turn
from rowforge.tools.workload import checked_part, rotation


def test_small_inputs_rotate_through_more_draws_than_large_ones():
    small, large = rotation(lambda seed: (torch.tensor(seed),)), rotation(lambda _: (torch.empty(2**24),))
    assert [int(seed) for (seed,) in small] == list(range(len(small)))
    assert len(small) > len(checked_part(small)) > len(checked_part(large)) == len(large) == 2


def test_a_turn_goes_on_from_where_the_last_one_stopped():
    seen, callers = [], Callers()
    for _ in range(4):
        callers.turn(seen.append, [(0,), (1,), (2,)], 0)
    assert seen == [0, 1, 2, 0]


def test_callers_run_at_once_without_gradients():
    meeting, gradients = threading.Barrier(3, timeout=60), []
    turn = Callers(3).turn(lambda: (meeting.wait(), gradients.append(torch.is_grad_enabled())), [()], 0)
    assert len(turn.latencies) == 3 and gradients == [False] * 3


def test_the_figures_of_a_timing():
    turns = [Turn([0.001] * 97 + [0.1] * 3, 0.5, 1.0), Turn([0.002] * 50, 0.1, 0.2), Turn([0.004] * 10, 0.1, 0.2)]
    timing = Timing.of(turns)
    figures = (timing.ms, timing.spread, timing.p99_ms, timing.calls, timing.calls_per_s, timing.cores_busy)
    assert figures == pytest.approx((2, 1.5, 100, 160, 200, 2))
    assert Timing.of(turns[1:]).p99_ms is None
