import pytest
import torch
from torch import nn

import rowforge
from rowforge.cpu.schedule import Scheduler


@pytest.fixture(scope="module")
def scheduler():
    fast = rowforge.compile(nn.Linear(8, 8).eval(), (torch.randn(5, 8),))
    kernel = fast.explain().regions[0][1]
    return Scheduler(kernel.program, kernel.target, block=64)


@pytest.mark.parametrize(
    ("rows", "workers", "block"), [(2048, 2, 64), (2048, 16, 43), (1024, 16, 64), (1100, 16, 35), (0, 16, 1)]
)
def test_many_workers_get_one_more_round_of_blocks_unless_those_would_be_small(scheduler, rows, workers, block):
    assert scheduler.split(rows, workers) == (block, False)
