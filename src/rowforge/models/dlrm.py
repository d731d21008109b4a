"""DLRM (arXiv 1906.00091): an MLP over dense features, summed bags of ids, and all their pairwise dot products."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rowforge.models.layers import mlp, summed_bags
from rowforge.models.stand_ins import ragged_offsets, seeded, standardize


@dataclass(frozen=True)
class Config:
    dense_features: int = 512
    table_rows: tuple[int, ...] = (1_000_000,) * 8
    bag_sizes: tuple[int, ...] = (100,) * 8  # The mean number of ids in each table's bags.
    width: int = 64
    bottom: tuple[int, ...] = (512,)  # Hidden widths; the bottom MLP ends at `width` and the top MLP at 1.
    top: tuple[int, ...] = (1024, 1024, 1024)
    final_relu: bool = True  # As TorchBench has it. Without it the output is a logit.
    batch: int = 2048


PRESETS = {
    "dump": Config(),
    "small": Config(
        dense_features=13,
        table_rows=(1000,) * 4,
        bag_sizes=(8,) * 4,
        width=16,
        bottom=(64,),
        top=(128, 64),
        batch=64,
    ),
}


class DLRM(nn.Module):
    pair_rows: Tensor
    pair_columns: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.bottom = mlp((config.dense_features, *config.bottom, config.width))
        # At this deviation the dot product of two bags has unit variance.
        self.bags = summed_bags(config.table_rows, config.bag_sizes, config.width, std=config.width**-0.25)
        vectors = len(self.bags) + 1
        rows, columns = torch.tril_indices(vectors, vectors, offset=-1)
        self.register_buffer("pair_rows", rows.clone(), persistent=False)
        self.register_buffer("pair_columns", columns.clone(), persistent=False)
        self.top = mlp((config.width + rows.shape[0], *config.top, 1), final_relu=config.final_relu)

    def forward(self, dense: Tensor, offsets: Tensor, ids: Sequence[Tensor]) -> Tensor:
        """`dense` is [batch, features]; `offsets`, [tables, batch], point into each table's flat `ids`."""
        x = self.bottom(dense)
        return self.interact(x, [bag(ids[k], offsets[k]) for k, bag in enumerate(self.bags)])

    def interact(self, x: Tensor, pooled: Sequence[Tensor]) -> Tensor:
        vectors = torch.cat([x, *pooled], dim=1).view(x.shape[0], len(pooled) + 1, x.shape[1])
        dots = torch.bmm(vectors, vectors.transpose(1, 2))
        return self.top(torch.cat([x, dots[:, self.pair_rows, self.pair_columns]], dim=1))


def build(config: Config, seed: int = 0) -> DLRM:
    with seeded(seed):
        model = DLRM(config).eval()
    standardize(model, example_inputs(config, batch=256, seed=seed))
    if config.final_relu:
        # Three deviations up, so that the last ReLU hides next to nothing from a check.
        model.top[-2].get_parameter("bias").data += 3
    return model


def example_inputs(config: Config, batch: int | None = None, seed: int = 0) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Bag sizes vary with the seed; the shapes of the tensors don't."""
    batch = config.batch if batch is None else batch
    with seeded(seed):
        dense = torch.randn(batch, config.dense_features)
        offsets = torch.stack([ragged_offsets(batch, size) for size in config.bag_sizes])
        tables = zip(config.table_rows, config.bag_sizes, strict=True)
        return dense, offsets, [torch.randint(rows, (batch * size,)) for rows, size in tables]
