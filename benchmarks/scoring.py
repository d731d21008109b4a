"""`rowforge score` against a pyarrow and Inductor script, end to end, on a Parquet table of Criteo's shape.

python benchmarks/scoring.py FOLDER [--rows 10000000] [--ray]

The model is the DLRM that `rowforge train` makes, with random weights. Each run is a new process with warm caches.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from rowforge.models.stand_ins import seeded
from rowforge.models.tabular import DLRMRanker, Field

DENSE = [f"I{k}" for k in range(13)]
SPARSE = {f"C{k}": (30, 1000, 30_000)[k % 3] for k in range(26)}  # With the number of values of each.
USER = {*DENSE[:6], *list(SPARSE)[:13]}
CANDIDATES = 50  # Neighbouring rows that have one user.
KNOTS, RANKS = np.geomspace(1, 1000, 33) - 1, np.linspace(-1.7, 1.7, 33)
GROUP_ROWS = 250_000
BATCH_ROWS = 1 << 14  # The script's.
SIDES = [[name for name in DENSE if (name in USER) == shared] for shared in (True, False)]


def vocabulary(name: str) -> np.ndarray:
    """Ids that are spread out, as a database's are."""
    return np.random.default_rng(int(name[1:])).choice(10**9, SPARSE[name], replace=False)


def build() -> DLRMRanker:
    fields = [Field("dense", len(names), names[0] in USER) for names in SIDES]
    with seeded(0):
        model = DLRMRanker([*fields, *(Field("id", 1 + size, name in USER) for name, size in SPARSE.items())], 16)
        for table in model.tables.parameters():
            table.data.normal_(0, 0.3)
    return model.eval().requires_grad_(False)


def write_model(path: Path) -> None:
    from rowforge.tools.train.encoding import Dense, Encoding, Number, Sparse
    from rowforge.tools.train.run import compiled

    curve = tuple(KNOTS.tolist()), tuple(RANKS.tolist())
    dense = [Dense(tuple(Number(name, *curve) for name in names)) for names in SIDES]
    sparse = [Sparse(name, tuple(map(str, vocabulary(name)))) for name in SPARSE]
    compiled(build()).save(path, Encoding((*dense, *sparse)).to_json())


def write_table(path: Path, rows: int) -> None:
    generator, known = np.random.default_rng(0), {name: vocabulary(name) for name in SPARSE}

    def column(name: str) -> np.ndarray:
        repeats = CANDIDATES if name in USER else 1
        draws = generator.random(GROUP_ROWS // repeats) ** 4  # Some values are far more common than others.
        values = (draws * 1200).astype(np.float32) if name in DENSE else known[name][(draws * SPARSE[name]).astype(int)]
        return values.repeat(repeats)

    def group(start: int) -> pa.Table:
        return pa.table({"row": np.arange(GROUP_ROWS) + start} | {name: column(name) for name in (*DENSE, *SPARSE)})

    with pq.ParquetWriter(path, group(0).schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            writer.write_table(group(start).slice(0, rows - start))


@torch.no_grad()
def script(table: Path, out: Path) -> None:
    """What a careful user would write: streamed, vectorized, and compiled once, for one batch size."""
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    model, known = torch.compile(build(), dynamic=False), {name: pa.array(vocabulary(name)) for name in SPARSE}
    schema = pa.schema({"row": pa.int64(), "score": pa.float32()})
    with pq.ParquetWriter(out, schema, use_dictionary=False) as writer:
        for batch in pq.ParquetFile(table).iter_batches(4 * BATCH_ROWS):
            arrays: list[Any] = [
                np.stack([np.interp(batch[name].to_numpy(), KNOTS, RANKS) for name in names], 1, dtype=np.float32)
                for names in SIDES
            ]
            arrays += [pc.index_in(batch[name], known[name]).fill_null(-1).to_numpy() + np.int64(1) for name in SPARSE]
            if spare := -len(batch) % BATCH_ROWS:
                arrays = [np.concatenate([x, np.zeros_like(x, shape=(spare, *x.shape[1:]))]) for x in arrays]
            pieces = zip(*(torch.from_numpy(x).split(BATCH_ROWS) for x in arrays), strict=True)
            scores = torch.cat([model(*piece) for piece in pieces])[: len(batch)].sigmoid()
            writer.write_batch(pa.record_batch([batch["row"], scores.numpy()], schema))


def timed(label: str, *arguments: Any) -> float:
    start = perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = perf_counter() - start
    assert status == 0, f"{label} failed"
    if label:
        print(
            f"| {label} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss >> 10} |", flush=True
        )
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--ray", action="store_true", help="also on a local cluster; memory is then the driver's")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, sizes = options.folder, (BATCH_ROWS, options.rows // 10, options.rows)
    model, ours, theirs = (folder / name for name in ("dlrm.rowforge", "ours.parquet", "theirs.parquet"))
    match options.step:
        case "write", rows:
            return write_table(folder / f"{rows}.parquet", int(rows)) if int(rows) else write_model(model)
        case "script", rows:
            return script(folder / f"{rows}.parquet", theirs)
    folder.mkdir(exist_ok=True)
    for rows in (0, *sizes):  # In other processes, since a child's peak memory starts at its parent's.
        if not (folder / f"{rows}.parquet").exists():
            timed("", __file__, folder, "--step", "write", rows)

    def score(label: str, rows: int, *flags: str) -> float:
        return timed(
            label, "-m", "rowforge", "score", model, folder / f"{rows}.parquet", "--out", ours, "--keep=row", *flags
        )

    score("", sizes[0]), timed("", __file__, folder, "--step", "script", sizes[0])
    print("| Run | Seconds | CPU seconds | Peak MiB |\n" + "| --- " * 4 + "|")
    seconds = [score(f"rowforge, {rows:,} rows", rows) for rows in sizes[1:]][-1]
    ratio = (
        timed(f"pyarrow and Inductor, {options.rows:,} rows", __file__, folder, "--step", "script", options.rows)
        / seconds
    )
    if options.ray:
        score(f"rowforge --ray, {options.rows:,} rows", options.rows, "--ray")
    first, second = (pq.read_table(path) for path in (ours, theirs))
    difference = np.abs(first["score"].to_numpy() - second["score"].to_numpy()).max()
    assert first["row"].equals(second["row"]) and difference < 1e-5, difference
    print(f"{ratio:.2f}x the script. Scores differ by at most {difference:.1e}.")
    return None


if __name__ == "__main__":
    main()
