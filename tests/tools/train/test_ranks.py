"""Ranks are started as `torchrun` starts them, but with a store that listens on loopback alone."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from clicks import FLAGS, click_job, click_rows
from safetensors.torch import load_file

from rowforge.core.errors import BadInput, Unsupported
from rowforge.tools.train import run, spool
from rowforge.tools.train.options import Job, Task
from rowforge.tools.train.ranks import Ranks

COMMAND = "-m", "rowforge", "train"


@contextmanager
def started(*commands):
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as stack:
        port, count = server.getsockname()[1], len(commands)
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=os.dup(server.fileno())
        )
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        common |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True, "OMP_NUM_THREADS": 1}
        ranks = []
        for rank, command in enumerate(commands):
            given = {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen([sys.executable, *map(str, command)], env=os.environ | given, **pipes)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks
        del store


def finished(*commands):
    with started(*commands) as ranks:
        outputs = [rank.communicate(timeout=300) for rank in ranks]
    assert not any(rank.returncode for rank in ranks), outputs
    assert not any(stdout for stdout, _ in outputs[1:])
    return outputs[0][0]


@pytest.mark.slow
def test_two_ranks_reach_one_ranks_auc_on_movielens(shared, tmp_path):
    table, out = shared / "data/movielens/ratings.csv", tmp_path / "ranker.rowforge"
    flags = "--label rating --threshold 4 --sparse userId,movieId --user userId --json"
    command = (*COMMAND, "dcn", table, *flags.split(), "--out", out)
    one = run.train(Job("dcn", table, out, Task("rating", ("userId", "movieId"), user=("userId",), threshold=4)))
    two = json.loads(finished(command, command))
    assert two["rows"] == one.rows and two["auc"] == pytest.approx(one.auc, abs=0.003) and two["auc"] > 0.785


ONE_STEP = """
import sys
from pathlib import Path

from clicks import TASK
from rich.progress import Progress
from safetensors.torch import save_file

from rowforge.models.tabular import RANKERS
from rowforge.tools.train import dataset, embeddings, fit, options, ranks, run, spool

embeddings.NOISE, spool.BLOCK_ROWS, table = 0, 400, Path(sys.argv[1])
with ranks.joined("cpu") as group:
    for model in RANKERS:
        job = options.Job(model, table, table.with_name("out"), TASK, options.Recipe(batch=10_000))
        with dataset.prepare(job, Progress(disable=True), group) as data:
            trainer = fit.Trainer(run.untrained(job, data), data, job.recipe)
            trainer.optimizer = fit.torch.optim.SGD(trainer.weights)  # Adam would hide a gradient's scale.
            for _ in range(2):
                trainer.step(*next(data.training.read(data.training.shards()[0], 10_000)), data.training.rows)
        save_file(trainer.model.state_dict(), table.with_name(f"{model}.{group.rank}.{group.count}"))
"""


def test_steps_are_one_ranks_though_shares_are_uneven_or_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    command = "-c", ONE_STEP, click_job(tmp_path).table
    finished(command)
    finished(*[command] * 3)  # 400 rows, about 80, and none.
    for model in run.RANKERS:
        alone, first, *others = (load_file(tmp_path / f"{model}.{name}") for name in ("0.1", "0.3", "1.3", "2.3"))
        torch.testing.assert_close(first, alone, atol=2e-5, rtol=1e-4)
        torch.testing.assert_close(others, [first] * 2, atol=0, rtol=0)


def test_a_killed_rank_ends_the_run_with_an_error_and_it_resumes(tmp_path):
    job = click_job(tmp_path, click_rows(2000))
    command = (*COMMAND, "dlrm", job.table, *FLAGS, "--out", job.out, "--json", "--patience", 999, "--epochs")
    checkpoint = tmp_path / "ranker.rowforge.checkpoint"
    with started(*[(*command, 999)] * 2) as (first, second):
        while not checkpoint.exists() and first.poll() is None:
            time.sleep(0.01)
        second.kill()
        stdout, stderr = first.communicate(timeout=60)
    assert (first.returncode, stdout) == (2, "") and "another rank was lost" in stderr and "Traceback" not in stderr
    assert checkpoint.exists() and not job.out.exists()
    report = json.loads(finished(*[(*command, 4)] * 2))
    assert report["resumed"] and report["auc"] > 0.88 and sorted(tmp_path.iterdir()) == [job.table, job.out]


FAILING = """
import weakref

import torch

from rowforge.tools.train import ranks


def fail():
    global watched
    watched = weakref.ref(layers := torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)))
    layers("no tensor")


torch.distributed.destroy_process_group = lambda: print(watched() is None)
try:
    with ranks.joined("cpu"):
        fail()
except TypeError:
    pass
"""


def test_the_group_outlives_what_a_failed_run_held():
    assert finished(("-c", FAILING)) == "True\n"


def test_ranks_that_were_given_different_tables_say_so(tmp_path):
    (tmp_path / "other").mkdir()
    jobs = click_job(tmp_path), click_job(tmp_path / "other", click_rows(seed=1))
    with started(*((*COMMAND, "dlrm", job.table, *FLAGS, "--out", job.out) for job in jobs)) as ranks:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [2, 2] and "rank 1 has another table" in errors[1]


@pytest.mark.parametrize(("rows", "count", "size"), [(5000, 3, 256), (1030, 2, 3), (10, 4, 1)])
def test_ranks_read_every_row_once_between_them_in_equally_many_steps(tmp_path, rows, count, size):
    read = []
    for rank in range(count):
        with closing(spool.Spool(tmp_path, Ranks(rank, count))) as own:
            own.add([pa.array(np.arange(rows))], np.zeros(rows), np.ones(rows, bool))
            own.finish()
            (shard,) = own.shards(np.random.default_rng(0))
            read.append([ids for (ids,), _ in own.read(shard, size)])
            assert own.reader.num_record_batches == len(range(rank, own.blocks, count))
    steps = list(map(torch.cat, zip(*read, strict=True)))
    assert torch.cat(steps).sort().values.tolist() == list(range(rows))
    assert [len(step) for step in steps] == own.steps(shard, size).sum(1).tolist() and all(map(len, steps))


def test_a_device_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(Unsupported, match="needs a GPU"):
        run.train(replace(click_job(tmp_path), device="cuda"))
    with pytest.raises(BadInput, match="cpu or cuda, not `tpu`"):
        run.train(replace(click_job(tmp_path), device="tpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_over_nccl(tmp_path):
    job = click_job(tmp_path)
    command = (*COMMAND, "dcn", job.table, *FLAGS, "--out", job.out, "--json", "--epochs", 3, "--device", "cuda")
    assert json.loads(finished(command))["auc"] > 0.8
