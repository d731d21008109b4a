"""torch-rechub's rankers at Criteo's sizes: 13 dense and 26 sparse features. Each function is a SOURCE."""

from typing import Any

import torch
from lively import Draw, enliven
from torch import Tensor, nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import multi_task, ranking

IDS = 100_000
HISTORY = 50
TASKS = ["classification"] * 2

Benchmark = tuple[nn.Module, Draw]


def _dense() -> list[Any]:
    return [DenseFeature(f"dense{number}") for number in range(13)]


def _sparse(width: int) -> list[Any]:
    return [SparseFeature(f"sparse{number}", IDS, width) for number in range(26)]


def _histories(width: int) -> list[Any]:
    return [SequenceFeature(f"history{n}", IDS, width, pooling="concat", shared_with=f"sparse{n}") for n in range(2)]


def _mlp(*widths: int) -> dict[str, Any]:
    return {"dims": list(widths), "dropout": 0.2}


def _column(feature: Any, rows: int) -> Tensor:
    if isinstance(feature, DenseFeature):
        return torch.randn(rows)
    if isinstance(feature, SparseFeature):
        return torch.randint(IDS, (rows,))
    padding = torch.arange(HISTORY) >= torch.randint(1, HISTORY + 1, (rows, 1))
    return torch.randint(1, IDS, (rows, HISTORY)).masked_fill(padding, 0)


def _ready(model: nn.Module, features: list[Any]) -> Benchmark:
    return enliven(model, lambda rows: ({feature.name: _column(feature, rows) for feature in features},))


def deepfm() -> Benchmark:
    dense, sparse = _dense(), _sparse(16)
    return _ready(ranking.DeepFM(dense + sparse, sparse, _mlp(400, 400, 400)), dense + sparse)


def wide_and_deep() -> Benchmark:
    dense, sparse = _dense(), _sparse(32)
    return _ready(ranking.WideDeep(dense, sparse, _mlp(1024, 512, 256)), dense + sparse)


def dcn_v2() -> Benchmark:
    """PyTorch itself fails on a batch of one, where the model squeezes the batch axis away."""
    features = _dense() + _sparse(16)
    return _ready(ranking.DCNv2(features, 3, _mlp(512, 256)), features)


def dcn_v2_full_rank() -> Benchmark:
    features = _dense() + _sparse(16)
    return _ready(ranking.DCNv2(features, 3, _mlp(512, 256), use_low_rank_mixture=False), features)


def fibinet() -> Benchmark:
    sparse = _sparse(16)
    return _ready(ranking.FiBiNet(sparse, _mlp(256, 256)), sparse)


def din() -> Benchmark:
    sparse, histories = _sparse(16), _histories(16)
    model = ranking.DIN(sparse[2:], histories, sparse[:2], _mlp(256, 256), {"dims": [64, 32]})
    return _ready(model, sparse + histories)


def bst() -> Benchmark:
    sparse, histories = _sparse(16), _histories(16)
    return _ready(ranking.BST(sparse[2:], histories, sparse[:2], _mlp(512, 256), nhead=4), sparse + histories)


def mmoe() -> Benchmark:
    features = _dense() + _sparse(16)
    return _ready(multi_task.MMOE(features, TASKS, 8, _mlp(256, 128), [_mlp(64)] * 2), features)


def ple() -> Benchmark:
    features = _dense() + _sparse(16)
    return _ready(multi_task.PLE(features, TASKS, 2, 2, 2, _mlp(256), [_mlp(64)] * 2), features)


# The rest were held out: the compiler was written before it had seen them.


def dcn() -> Benchmark:
    features = _dense() + _sparse(16)
    return _ready(ranking.DCN(features, 3, _mlp(1024, 512)), features)


def edcn() -> Benchmark:
    sparse = _sparse(16)
    return _ready(ranking.EDCN(sparse, 3, _mlp()), sparse)


def afm() -> Benchmark:
    sparse = _sparse(32)
    return _ready(ranking.AFM(sparse, 32), sparse)


def autoint() -> Benchmark:
    dense, sparse = _dense(), _sparse(16)
    return _ready(ranking.AutoInt(sparse, dense, mlp_params=_mlp(256, 256)), dense + sparse)


def aitm() -> Benchmark:
    features = _dense() + _sparse(16)
    return _ready(multi_task.AITM(features, 2, _mlp(512, 256), [_mlp(256)] * 2), features)


def esmm() -> Benchmark:
    sparse = _sparse(32)
    return _ready(multi_task.ESMM(sparse[:13], sparse[13:], _mlp(512, 256), _mlp(512, 256)), sparse)


def shared_bottom() -> Benchmark:
    features = _dense() + _sparse(64)
    return _ready(multi_task.SharedBottom(features, TASKS, _mlp(512, 256), [_mlp(256)] * 2), features)
