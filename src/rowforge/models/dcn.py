"""DLRM-DCNv2 (arXiv 2008.13535), as in MLPerf: DLRM's inputs, then low-rank cross layers in place of dot products."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rowforge.models.layers import mlp, summed_bags
from rowforge.models.stand_ins import seeded, standardize

MLPERF_BAG_SIZES = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Config:
    dense_features: int = 13
    table_rows: tuple[int, ...] = (100_000,) * 26
    bag_sizes: tuple[int, ...] = MLPERF_BAG_SIZES
    width: int = 128
    bottom: tuple[int, ...] = ()  # Hidden widths; the bottom MLP ends at `width` and the top MLP at 1.
    cross_layers: int = 3
    rank: int = 512
    top: tuple[int, ...] | None = None  # None stops after the cross layers, and returns their output and input.
    batch: int = 2048


PRESETS = {
    "dump": Config(),
    "mlperf": Config(bottom=(512, 256), top=(1024, 1024, 512, 256)),
    "small": Config(
        table_rows=(1000,) * 5, bag_sizes=(3, 1, 1, 12, 2), width=16, bottom=(32,), rank=24, top=(64, 32), batch=64
    ),
}


class Cross(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.v = nn.Linear(width, rank, bias=False)
        self.w = nn.Linear(rank, width)

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        return x0 * self.w(self.v(x)) + x


class DCN(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.bottom = mlp((config.dense_features, *config.bottom, config.width))
        self.bags = summed_bags(config.table_rows, config.bag_sizes, config.width, std=0.5)
        width = (len(self.bags) + 1) * config.width
        self.crosses = nn.ModuleList(Cross(width, config.rank) for _ in range(config.cross_layers))
        self.top = None if config.top is None else mlp((width, *config.top, 1), final_relu=False)

    def forward(
        self, dense: Tensor, ids: Sequence[Tensor], offsets: Sequence[Tensor]
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`dense` is [batch, features]; each table's `offsets`, [batch], point into its flat `ids`."""
        x = self.bottom(dense)
        return self.interact(x, [bag(ids[k], offsets[k]) for k, bag in enumerate(self.bags)])

    def interact(self, x: Tensor, pooled: Sequence[Tensor]) -> Tensor | tuple[Tensor, Tensor]:
        x = x0 = torch.cat([x, *pooled], dim=1)
        for cross in self.crosses:
            x = cross(x0, x)
        return (x, x0) if self.top is None else self.top(x)


def build(config: Config, seed: int = 0) -> DCN:
    with seeded(seed):
        model = DCN(config).eval()
    standardize(model, example_inputs(config, batch=256, seed=seed))
    return model


def example_inputs(
    config: Config, batch: int | None = None, seed: int = 0
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """As in MLPerf's data, all the bags of one table are the same size."""
    batch = config.batch if batch is None else batch
    with seeded(seed):
        dense = torch.randn(batch, config.dense_features)
        tables = zip(config.table_rows, config.bag_sizes, strict=True)
        ids = [torch.randint(rows, (batch * size,)) for rows, size in tables]
    return dense, ids, [torch.arange(batch) * size for size in config.bag_sizes]
