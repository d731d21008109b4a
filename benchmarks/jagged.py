"""TorchRec's DLRM and DLRM-DCN at Criteo's sizes, with up to four ids a feature. Each function is a SOURCE."""

import torch
from lively import Draw, enliven
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models import dlrm as models

IDS = 100_000
DENSE = 13
KEYS = [f"sparse{number}" for number in range(26)]


class Served(nn.Module):
    """Takes plain tensors, as every peer can. A KeyedJaggedTensor that is used again would also cache its offsets."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, dense: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        return self.model(dense, KeyedJaggedTensor(KEYS, ids, lengths=lengths))


def _tables(width: int) -> EmbeddingBagCollection:
    tables = [EmbeddingBagConfig(IDS, width, name=key, feature_names=[key]) for key in KEYS]
    return EmbeddingBagCollection(tables, device=torch.device("cpu"))


def _draw(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each key has the same number of ids in every draw, so that peers can compile for fixed sizes."""
    lengths = torch.cat([(torch.randperm(rows) + key) % 5 for key in range(len(KEYS))]).int()
    return torch.randn(rows, DENSE), torch.randint(IDS, (int(lengths.sum()),)), lengths


def dlrm() -> tuple[nn.Module, Draw]:
    return enliven(Served(models.DLRM(_tables(64), DENSE, [512, 256, 64], [512, 512, 256, 1])), _draw)


def dlrm_dcn() -> tuple[nn.Module, Draw]:
    return enliven(Served(models.DLRM_DCN(_tables(32), DENSE, [512, 256, 32], [512, 512, 256, 1], 3, 128)), _draw)
