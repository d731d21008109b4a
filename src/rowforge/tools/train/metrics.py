"""AUC and log loss over a stream of predictions, in constant memory."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rowforge.tools.train.ranks import ALONE, Ranks
from rowforge.tools.train.spool import Batch

# Logits are counted in bins 3e-5 wide. Two in one bin count as a tie.
BINS = 1 << 20
LARGEST_LOGIT = 16.0


@dataclass(frozen=True)
class Metrics:
    auc: float  # NaN unless both classes occur.
    log_loss: float
    rows: int


@torch.no_grad()
def evaluate(model: Callable[..., Tensor], batches: Iterable[Batch], ranks: Ranks = ALONE) -> Metrics:
    """Over the batches of all the ranks."""
    counts, loss = np.zeros((2, BINS + 1)), 0.0
    for inputs, labels in batches:
        logits = model(*(x.to(ranks.device) for x in inputs)).cpu().double()
        loss += F.binary_cross_entropy_with_logits(logits, labels.double(), reduction="sum").item()
        bins = ((logits.nan_to_num() / LARGEST_LOGIT).clamp(-1, 1) + 1) * (BINS / 2)
        np.add.at(counts, (labels.long().numpy(), bins.long().numpy()), 1)
    (negatives, positives), loss = ranks.summed(counts), ranks.summed(np.array([loss])).item()
    pairs, rows = negatives.sum() * positives.sum(), int(counts.sum())
    ordered = (positives * (negatives.cumsum() - negatives / 2)).sum()
    return Metrics(float(ordered / pairs) if pairs else math.nan, loss / rows if rows else math.nan, rows)
