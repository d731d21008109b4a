"""Models that aren't rankers, from transformers, with random weights. Each function is a SOURCE."""

from typing import Any

import torch
from lively import with_statistics
from torch import Tensor, nn
from transformers import BertConfig, BertModel, ResNetConfig, ResNetModel

TOKENS = 128
IMAGE = 3, 224, 224


class Plain(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.model(*inputs).to_tuple()


def resnet50() -> tuple[nn.Module, Any]:
    return with_statistics(Plain(ResNetModel(ResNetConfig())), lambda rows: (torch.randn(rows, *IMAGE),), 4)


def bert() -> tuple[nn.Module, Any]:
    config = BertConfig()

    def draw(rows: int) -> tuple[Tensor, Tensor]:
        mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS + 1, (rows, 1))
        return torch.randint(config.vocab_size, (rows, TOKENS)), mask.long()

    return Plain(BertModel(config)).eval(), draw
