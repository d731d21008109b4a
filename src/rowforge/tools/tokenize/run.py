"""`rowforge tokenize`, from files to tokens."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from rich.progress import Progress
from torch import Tensor

import rowforge
from rowforge.core.errors import BadInput
from rowforge.models.shape_tokenizer import PRESETS, Tokenizer, enliven, example_inputs
from rowforge.models.stand_ins import seeded
from rowforge.tools.tokenize.points import sample_points
from rowforge.tools.tokenize.weights import load_weights


@dataclass(frozen=True)
class Options:
    weights: Path | None  # None: random, from the seed.
    preset: str = "dump"
    batch: int = 4
    seed: int = 0

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise BadInput(f"there is no preset {self.preset!r}. Choose from {', '.join(PRESETS)}.")


class TokensOnly(Tokenizer):
    def forward(self, points: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(points)[0]


def build_tokenizer(options: Options) -> TokensOnly:
    with seeded(options.seed):
        tokenizer = TokensOnly(PRESETS[options.preset]).eval().requires_grad_(False)
    if options.weights is None:
        enliven(tokenizer)
    else:
        load_weights(tokenizer, options.weights)
    return tokenizer


def tokenize(paths: Sequence[Path], options: Options, progress: Progress | None = None) -> tuple[Tensor, list[str]]:
    """Gives the tokens, [shapes, tokens], and notes."""
    progress, config, notes = progress or Progress(disable=True), PRESETS[options.preset], []
    tokenizer = build_tokenizer(options)
    with tempfile.TemporaryFile() as file:
        # Every file is read first, so that a bad one can't cost a long run. The points wait on disk.
        points = np.memmap(file, np.float32, "w+", shape=(len(paths), config.points, 6))
        for k in progress.track(range(len(paths)), description="Sampling"):
            points[k], found = sample_points(paths[k], config.points, options.seed)
            notes += found
        bar = progress.add_task("Compiling", total=None)
        fast = rowforge.compile(tokenizer, example_inputs(config, batch=2)[:1])
        progress.remove_task(bar)
        batches = torch.from_numpy(points).split(options.batch)
        return torch.cat([fast(batch) for batch in progress.track(batches, description="Tokenizing")]), notes
