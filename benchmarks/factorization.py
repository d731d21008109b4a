"""torchfm's rankers on 26 fields, all held out from the compiler's design. Each function is a SOURCE."""

from typing import Any

import torch
from lively import Draw, enliven
from torch import nn
from torchfm.model import afi, pnn, xdfm
from torchfm.model.afn import AdaptiveFactorizationNetwork
from torchfm.model.dcn import DeepCrossNetworkModel
from torchfm.model.nfm import NeuralFactorizationMachineModel

FIELDS, IDS = 26, 100_000
MLP = 400, 400


def _ready(kind: type[nn.Module], *sizes: Any) -> tuple[nn.Module, Draw]:
    return enliven(kind([IDS] * FIELDS, *sizes), lambda rows: (torch.randint(IDS, (rows, FIELDS)),))


def autoint() -> tuple[nn.Module, Draw]:
    return _ready(afi.AutomaticFeatureInteractionModel, 16, 64, 2, 3, MLP, (0, 0, 0))


def afn() -> tuple[nn.Module, Draw]:
    return _ready(AdaptiveFactorizationNetwork, 16, 100, MLP, (0, 0, 0))


def dcn() -> tuple[nn.Module, Draw]:
    return _ready(DeepCrossNetworkModel, 16, 3, MLP, 0.2)


def nfm() -> tuple[nn.Module, Draw]:
    return _ready(NeuralFactorizationMachineModel, 64, MLP, (0.2, 0.2))


def inner_pnn() -> tuple[nn.Module, Draw]:
    return _ready(pnn.ProductNeuralNetworkModel, 16, MLP, 0.2)


def xdeepfm() -> tuple[nn.Module, Draw]:
    return _ready(xdfm.ExtremeDeepFactorizationMachineModel, 16, MLP, 0.2, (64, 64))
