"""`rowforge train`, from the table to the saved file."""

import math
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor

import rowforge
from rowforge.core.errors import BadInput
from rowforge.models.stand_ins import seeded
from rowforge.models.tabular import RANKERS, Field, Ranker, example_inputs
from rowforge.runtime.model import CompiledModel
from rowforge.tools.train.checkpoint import Checkpoint
from rowforge.tools.train.dataset import Dataset, prepare
from rowforge.tools.train.encoding import Dense, Sparse
from rowforge.tools.train.fit import Trainer
from rowforge.tools.train.metrics import evaluate
from rowforge.tools.train.options import Job
from rowforge.tools.train.ranks import Ranks, joined

_EXAMPLE_ROWS = 199


@dataclass(frozen=True)
class Report:
    model: str
    out: str
    auc: float  # These two are the saved model's, on the test rows.
    log_loss: float
    rows: dict[str, int]
    epochs: int
    best_epoch: int
    resumed: bool
    notes: list[str]


def field_of(feature: Dense | Sparse) -> Field:
    if isinstance(feature, Dense):
        return Field("dense", len(feature.numbers), feature.shared)
    return Field("id" if feature.separator is None else "bag", feature.table_rows, feature.shared)


def untrained(job: Job, data: Dataset) -> Ranker:
    odds = data.training.positives / (data.training.rows - data.training.positives)
    with seeded(job.recipe.seed):
        model = RANKERS[job.model]([field_of(feature) for feature in data.encoding.inputs], job.recipe.width)
    model.start_at(math.log(odds))
    return model


def compiled(model: Ranker) -> CompiledModel:
    """On made-up rows: if real bags happened to be empty, the file would hold a model for empty bags alone."""
    example: list[Tensor] = []
    shared: list[int] = []
    for seed, field in enumerate(model.fields):
        tensors = example_inputs([field], _EXAMPLE_ROWS, seed)
        if field.shared and not all(other.shared for other in model.fields):
            shared += range(len(example), len(example) + len(tensors))
            ids, *offsets = example_inputs([field], 1, seed)
            repeated = torch.cat([ids] * _EXAMPLE_ROWS)
            tensors = (repeated, torch.arange(0, len(repeated), len(ids))) if offsets else (repeated,)
        example += tensors
    return rowforge.compile(model, tuple(example), shared=shared)


def train(job: Job, progress: Progress | None = None) -> Report | None:
    """Under `torchrun`, only the first rank gives a report."""
    if job.model not in RANKERS:
        raise BadInput(f"`{job.model}` can't be trained on a table. Choose from {', '.join(RANKERS)}.")
    with joined(job.device) as ranks:
        return _train(job, progress if progress and ranks.leads else Progress(console=Console(quiet=True)), ranks)


def _train(job: Job, progress: Progress, ranks: Ranks) -> Report | None:
    checkpoint = Checkpoint(job)
    if ranks.leaders(plan := (checkpoint.run, job.recipe)) != plan:
        raise BadInput(f"rank {ranks.rank} has another table or other options than rank 0.")
    state = ranks.leaders(checkpoint.read() if ranks.leads and not job.restart else None)
    resumed = state is not None
    with prepare(job, progress, ranks) as data:
        trainer = Trainer(untrained(job, data), data, job.recipe)
        if state:
            trainer.resume(*state)
            progress.console.print(f"Resuming from {checkpoint.path}, after {trainer.at.steps:,} steps.")
        del state
        model, at = trainer.fit(checkpoint, progress), trainer.at
        del trainer  # Frees a copy of the tables, before compiling makes one.
        if not ranks.leads:
            return None
        progress.add_task("Compiling", total=None)
        fast = compiled(model.cpu())
        metrics = evaluate(fast, data.test.batches())
        rows = {"training": data.training.rows, "validation": data.validation.rows, "test": data.test.rows}
        notes = list(data.notes())
        fast.save(job.out, features=data.encoding.to_json())
    checkpoint.discard()
    return Report(job.model, str(job.out), metrics.auc, metrics.log_loss, rows, at.epoch, at.best_epoch, resumed, notes)
