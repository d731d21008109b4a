"""Training embedding tables. A step costs time only for the rows that its batch used.

Most ids are rare, and a network that can trust their vectors learns the training rows by heart in one epoch. So, as
in variational inference, each vector has a Gaussian prior, and is looked up with noise that shrinks as its id gets
more common. Both follow from an id's count, which spares a cut-off for rare ids and tuning by the table's size.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

RATE = 0.2
PRIOR = 2.0  # The prior's precision, against the sum of an epoch's losses.
NOISE = 0.5  # The deviation of the noise on an id that was hardly seen,
EVIDENCE = 30  # and the count at which its variance is half that.


class TableTrainer(nn.Module):
    """Adagrad with one accumulator a row, for a table whose ids occur `counts` times in an epoch of `steps`."""

    squares: Tensor

    def __init__(
        self, table: nn.Embedding | nn.EmbeddingBag, counts: np.ndarray, steps: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.rows, self.generator = table.weight.detach(), generator
        self.register_buffer("squares", self.rows.new_full((len(counts), 1), 0.1))
        steps_with_id = steps * (1 - (1 - 1 / steps) ** counts.clip(min=1))
        self.pulls = torch.from_numpy(PRIOR / steps_with_id).to(self.rows).unsqueeze(1)
        self.deviations = torch.from_numpy(NOISE / np.sqrt(1 + counts / EVIDENCE)).to(self.rows).unsqueeze(1)
        table.sparse = True
        table.register_forward_hook(self.blur)

    def blur(self, table: nn.Module, arguments: tuple[Tensor, ...], vectors: Tensor) -> Tensor:
        if not table.training:
            return vectors
        ids, *offsets = arguments
        deviation = F.embedding_bag(ids, self.deviations, offsets[0]) if offsets else self.deviations[ids]
        return vectors + deviation * torch.randn(vectors.shape, generator=self.generator, device=vectors.device)

    def step(self, sparse_gradient: Tensor, batch: int, rate: float) -> None:
        """The gradient is that of the mean loss over `batch` rows."""
        sparse_gradient = sparse_gradient.coalesce()
        ids, gradient = sparse_gradient.indices()[0], sparse_gradient.values() * batch
        self.squares.index_add_(0, ids, gradient.square().mean(1, keepdim=True))
        size = RATE * rate * self.squares.index_select(0, ids).rsqrt()
        # Dividing by the prior's pull, in place of a gradient step on it, can't overshoot zero.
        moved = (self.rows.index_select(0, ids) - size * gradient) / (1 + size * self.pulls.index_select(0, ids))
        self.rows.index_copy_(0, ids, moved)
