"""`--ray`, in a process of its own, since Ray reads its settings when it is imported. It stays on loopback."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge
from rowforge.tools.score import Scorer

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

SCRIPT = """
import json, os, signal, sys
from contextlib import suppress
from pathlib import Path
from rowforge.cli.main import app
from rowforge.tools.score import cluster, parts

folder, parts.PIECE_ROWS = Path(sys.argv[1]), 1000

class Mortal(cluster.Worker):
    def __init__(self, recipe):
        with suppress(FileExistsError):
            (folder / "killed while loading").touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        super().__init__(recipe)

    def __call__(self, parcel):
        if cluster._open(parcel).first == 2001 and not (folder / "killed").exists():
            import psutil  # Ray's own copy.

            driver = next(p for p in psutil.Process().parents() if p.pid == DRIVER)
            ends, commands = set(), []
            for process in (driver, *driver.children(recursive=True)):
                with suppress(psutil.Error):  # Idle workers come and go.
                    ends |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
                    commands.append(" ".join(process.cmdline()))
            (folder / "killed").write_text(json.dumps([sorted(ends), commands]))
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(parcel)

DRIVER, cluster.Worker = os.getpid(), Mortal
app(["score", *(str(folder / name) for name in ("model", "in.parquet")), "--out", str(folder / "out.parquet"),
     "--keep", "row", "--ray", "--json"])
"""

JOINING = """
import subprocess, sys
from rowforge.tools.score import cluster

with cluster._local_cluster() as ray:
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-m", "rowforge", "score", "model", "in.parquet", "--ray", address, "--out", "out.csv"]
    status = subprocess.run(command, cwd=sys.argv[1]).returncode
sys.exit(status)
"""


@pytest.fixture
def table(tmp_path):
    model = Lambda(lambda m, ids: m.top(m.table(ids)), table=nn.Embedding(50, 8), top=nn.Linear(8, 1))
    features = {"inputs": [{"kind": "id", "column": "item"}]}
    rowforge.compile(model, (torch.arange(9),)).save(tmp_path / "model", features)
    return pa.table({"row": np.arange(6000), "item": np.arange(6000) % 47})


def run(script, folder):
    return subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True, timeout=500)


def test_every_row_is_scored_once_in_order_though_a_worker_is_killed(table, tmp_path):
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=1000)
    result = run(SCRIPT, tmp_path)
    assert result.returncode == 0 and json.loads(result.stdout)["rows"] == 6000, result.stderr
    out = pq.read_table(tmp_path / "out.parquet")
    assert out["row"].equals(table["row"])
    np.testing.assert_allclose(out["score"], Scorer(tmp_path / "model")(table), atol=1e-6)
    addresses, commands = json.loads((tmp_path / "killed").read_text())
    assert addresses and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [command for command in commands if "dashboard.py" in command and "import json" not in command]


def test_a_running_cluster_is_joined_and_reports_a_bad_row(table, tmp_path):
    bad = table.set_column(1, "item", pa.array(np.where(np.arange(6000) == 4321, 50, 1)))
    pq.write_table(bad, tmp_path / "in.parquet", row_group_size=1000)
    result = run(JOINING, tmp_path)
    assert result.returncode == 2 and "row 4322, column `item`" in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out.csv").exists()
