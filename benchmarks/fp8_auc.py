"""FP8's effect on a trained ranker's AUC: `python benchmarks/fp8_auc.py dcn|wukong ratings.csv [SEED]`, on a GPU.

The table is MovieLens's. The networks are wider than `rowforge train`'s, whose layers are all too small for FP8.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

import rowforge
from rowforge.models import dcn, wukong
from rowforge.models.stand_ins import seeded
from rowforge.models.tabular import Ranker, example_inputs
from rowforge.tools.precision import Autocast
from rowforge.tools.train.checkpoint import Checkpoint
from rowforge.tools.train.dataset import prepare
from rowforge.tools.train.fit import Trainer
from rowforge.tools.train.metrics import evaluate
from rowforge.tools.train.options import Job, Recipe, Task
from rowforge.tools.train.run import untrained

RATINGS = Task("rating", ("userId", "movieId"), user=("userId",), threshold=4)
WIDTHS = {"dcn": 176, "wukong": 16}
GPU = torch.device("cuda")


def widen(model: Ranker, name: str) -> None:
    width = WIDTHS[name]
    if name == "dcn":
        model.network = dcn.DCN(dcn.Config(1, (1, 1), (1, 1), width, (64,), cross_layers=2, top=(512, 512)))
        del model.network.bags
    else:
        layer = wukong.LayerConfig(4, 16, (512,) * 5)
        model.network = wukong.Wukong(wukong.Config((2, 2), width, width, (1 + width,) * 2, (layer,)))


def main(name: str, table: str, seed: str = "0") -> None:
    quiet, recipe = Progress(disable=True), Recipe(WIDTHS[name], learning_rate=1e-3, epochs=4, seed=int(seed))
    with tempfile.TemporaryDirectory() as folder:
        job = Job(name, Path(table), Path(folder, "ranker.rowforge"), RATINGS, recipe)
        with prepare(job, quiet) as data:
            model = untrained(job, data)
            with seeded(recipe.seed):
                widen(model, name)
            model, batches = Trainer(model, data, recipe).fit(Checkpoint(job), quiet), list(data.test.batches())

    def report(label: str, score: Any) -> None:
        metrics = evaluate(lambda *inputs: score(*(x.to(GPU) for x in inputs)).cpu(), batches)
        print(f"{name}, seed {seed}, {label}: AUC {metrics.auc:.5f}, log loss {metrics.log_loss:.5f}")

    report("eager float32", model.to(GPU))
    example = tuple(x.to(GPU) for x in example_inputs(model.fields))
    for precision in ("exact", "fp8"):
        fast = rowforge.compile(Autocast(model, GPU), example, precision=precision)
        narrow = sum(line.step == "scaled_linear" for line in fast.explain().steps)
        report(f"{narrow} layers in FP8" if narrow else "bfloat16", fast)


if __name__ == "__main__":
    main(*sys.argv[1:])
