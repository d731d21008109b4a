import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import rowforge
from rowforge.cpu import threads
from rowforge.cpu.threads import Cores
from rowforge.runtime import memory


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 300)).eval()


@pytest.fixture(scope="module")
def fast(model):
    return rowforge.compile(model, (torch.randn(4, 300),))


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_concurrent_calls_have_scratch_of_their_own(fast, two_threads):
    batches = [torch.randn(rows, 300) for rows in (1, 3, 40, 200)]
    expected = list(map(fast, batches))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(fast, batches * 100))
    assert all(map(torch.equal, results, expected * 100))
    assert threads.cores.busy == threads.cores.callers == 0


def test_a_call_follows_torchs_thread_count(fast, two_threads, monkeypatch):
    asked = []
    take = threads.cores.take
    monkeypatch.setattr(threads.cores, "take", lambda wanted: asked.append(wanted) or take(wanted))
    fast(torch.randn(500, 300))
    torch.set_num_threads(1)
    fast(torch.randn(500, 300))
    assert asked == [2, 1]


def test_concurrent_callers_share_the_cores_and_a_lone_one_gets_them_back():
    cores = Cores(teams=True)
    cores.count = 8
    assert [cores.take(8), cores.take(8)] == [8, 1]
    cores.give_back(8)
    assert [cores.take(8), cores.take(8)] == [4, 2]
    for granted in (1, 4, 2):
        cores.give_back(granted)
    alone = []
    for _ in range(6):
        alone.append(cores.take(8))
        cores.give_back(alone[-1])
    assert alone[0] < 8 and alone[-1] == 8


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")
def test_it_runs_on_the_pool_that_torch_loaded():
    assert threads.cores.teams
    address = threads.openmp_symbols()["GOMP_parallel"]
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    (home,) = (line[-1] for line in maps if int(line[0].split("-")[0], 16) <= address < int(line[0].split("-")[1], 16))
    assert Path(home).is_relative_to(Path(torch.__file__).parent.resolve())


def test_scratch_does_not_grow_with_the_batch(fast, two_threads):
    for _ in range(10):  # Until it has forgotten the crowds of other tests, and takes both threads.
        fast(torch.randn(1000, 300))
    before = sum(arena.size for arena in memory.arenas)
    fast(torch.randn(20_000, 300))
    assert sum(arena.size for arena in memory.arenas) == before


FORK = """
import os, torch, rowforge
x = torch.randn(500, 300)
fast = rowforge.compile(torch.nn.Linear(300, 300).eval(), (x,), threads=2)
expected = fast(x).numpy()
if os.fork() == 0:
    os._exit(int((fast(x).numpy() != expected).any()))
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_forked_child_runs_serially():
    assert subprocess.run([sys.executable, "-c", FORK], timeout=120).returncode == 0
