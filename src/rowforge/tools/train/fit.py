"""The training loop: epochs of shuffled shards, early stopping, and checkpoints that resume it exactly."""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rowforge.backend import backend
from rowforge.core.errors import BadInput
from rowforge.models.tabular import Ranker
from rowforge.tools.train.checkpoint import Checkpoint
from rowforge.tools.train.dataset import Dataset
from rowforge.tools.train.embeddings import TableTrainer
from rowforge.tools.train.metrics import evaluate
from rowforge.tools.train.options import Recipe

SHARDS_PER_CHECKPOINT = 16  # About four million rows.
PATIENT_STEPS = 100  # However short an epoch is, training stops only after so many steps without a gain.
LEAST_GAIN = 1e-3  # As a share of the validation loss.
WEIGHT_DECAY = 0.1
AVERAGED_STEPS = 50


@dataclass
class Position:
    epoch: int = 0
    shard: int = 0
    steps: int = 0
    rate: float = 1.0  # Halved by each epoch without a gain.
    best_epoch: int = 0
    best_loss: float = math.inf
    stale_epochs: int = 0


def layer_weights(model: Ranker) -> list[nn.Parameter]:
    return [weight for name, weight in model.named_parameters() if not name.startswith("tables.")]


class Layers(nn.Module):
    """All of a ranker but its tables, whose gradients are sparse."""

    def __init__(self, model: Ranker, *, compiled: bool) -> None:
        super().__init__()
        self.weights, self.plain = nn.ParameterList(layer_weights(model)), model.score
        self.fast = torch.compile(model.score, backend=backend) if compiled else model.score

    def forward(self, dense: list[Tensor], vectors: list[Tensor]) -> Tensor:
        return (self.fast if len(vectors[0]) > 1 else self.plain)(dense, vectors).squeeze(1)


class Trainer:
    """Every rank holds the whole model, and makes the same update from the gradients of all."""

    def __init__(self, model: Ranker, data: Dataset, recipe: Recipe) -> None:
        self.ranks = ranks = data.training.ranks
        self.model, self.data, self.recipe, self.at = model.to(ranks.device), data, recipe, Position()
        self.batch = recipe.batch_for(data.training.rows)
        steps = math.ceil(data.training.rows / self.batch)
        self.patience = max(recipe.patience, math.ceil(PATIENT_STEPS / steps))
        self.best = copy.deepcopy(model).eval()
        # This copy shares the tables, and holds a moving average of the other weights.
        self.average = copy.deepcopy(model, {id(model.tables): model.tables})
        self.weights, self.averages = layer_weights(model), layer_weights(self.average)
        self.optimizer = torch.optim.AdamW(self.weights, recipe.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
        self.noise = torch.Generator(ranks.device)
        self.tables: list[Any] = list(model.tables)
        self.table_trainers = [
            TableTrainer(table, counts, steps, self.noise)
            for table, counts in zip(self.tables, data.id_counts(data.training), strict=True)
        ]
        self.saved = nn.ModuleList([model, self.best, nn.ParameterList(self.averages), *self.table_trainers])
        self.layers: nn.Module = Layers(model, compiled=ranks.device.type == "cuda")
        if ranks.grouped:
            self.layers = DistributedDataParallel(self.layers)

    def fit(self, checkpoint: Checkpoint, progress: Progress) -> Ranker:
        """Gives the model of the epoch with the lowest validation loss."""
        at, bar = self.at, progress.add_task("Training", total=self.data.training.rows)
        while at.epoch < self.recipe.epochs and at.stale_epochs < self.patience:
            shards = self.data.training.shards(np.random.default_rng([self.recipe.seed, at.epoch]))
            done = self.data.training.rows * at.shard // len(shards)
            progress.reset(bar, completed=done, description=f"Epoch {at.epoch + 1}")
            self.model.train()
            for shard in shards[at.shard :]:
                at.shard += 1
                shuffle = np.random.default_rng(
                    [self.recipe.seed, at.epoch, at.shard, *filter(None, [self.ranks.rank])]
                )
                self.noise.manual_seed(int(shuffle.integers(1 << 63)))
                totals = self.data.training.steps(shard, self.batch).sum(1).tolist()
                for (inputs, labels), rows in zip(
                    self.data.training.read(shard, self.batch, shuffle), totals, strict=True
                ):
                    self.step(inputs, labels, rows)
                    progress.advance(bar, rows)
                if at.shard % SHARDS_PER_CHECKPOINT == 0 and at.shard < len(shards):
                    self.save(checkpoint)
            summary = self.end_epoch()
            self.save(checkpoint)
            progress.console.print(summary)
        progress.remove_task(bar)
        return self.best

    def step(self, inputs: tuple[Tensor, ...], labels: Tensor, rows: int) -> None:
        """`rows` counts those of all the ranks. Each row weighs the same, however unevenly they are shared."""
        device, share = self.ranks.device, len(labels) * self.ranks.count / rows
        logits = self.layers(*self.model.look_up([x.to(device) for x in inputs]))
        (F.binary_cross_entropy_with_logits(logits, labels.to(device)) * share).backward()
        self.optimizer.param_groups[0]["lr"] = self.recipe.learning_rate * self.at.rate
        self.optimizer.step()
        gradients = self.ranks.averaged([table.weight.grad for table in self.tables])
        for gradient, trainer in zip(gradients, self.table_trainers, strict=True):
            trainer.step(gradient, rows, self.at.rate)
        self.model.zero_grad()
        self.at.steps += 1
        with torch.no_grad():
            for average, weight in zip(self.averages, self.weights, strict=True):
                average.lerp_(weight, max(1 / AVERAGED_STEPS, 4 / (3 + self.at.steps)))

    def end_epoch(self) -> str:
        at, metrics = self.at, evaluate(self.average.eval(), self.data.validation.batches(), self.ranks)
        at.epoch, at.shard = at.epoch + 1, 0
        if not math.isfinite(metrics.log_loss):
            raise BadInput(f"training diverged in epoch {at.epoch}. Pass a lower --learning-rate.")
        at.stale_epochs = 0 if metrics.log_loss < at.best_loss * (1 - LEAST_GAIN) else at.stale_epochs + 1
        if at.stale_epochs:
            at.rate /= 2
        if metrics.log_loss < at.best_loss:
            at.best_epoch, at.best_loss = at.epoch, metrics.log_loss
            self.best.load_state_dict(self.average.state_dict())
        return f"Epoch {at.epoch}: validation AUC {metrics.auc:.4f}, log loss {metrics.log_loss:.4f}"

    def save(self, checkpoint: Checkpoint) -> None:
        if self.ranks.leads:
            checkpoint.write(*self.state())

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        moments = self.optimizer.state_dict()["state"]
        tensors = {f"adam.{k}.{name}": value for k, state in moments.items() for name, value in state.items()}
        return tensors | self.saved.state_dict(), asdict(self.at)

    def resume(self, tensors: dict[str, Tensor], position: dict[str, Any]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for key in [key for key in tensors if key.startswith("adam.")]:
            _, k, name = key.split(".")
            moments.setdefault(int(k), {})[name] = tensors.pop(key)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        self.saved.load_state_dict(tensors)
        self.at = Position(**position)
