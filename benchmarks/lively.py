"""Weights like a trained model's. The libraries' own start near zero, where a wrong result looks right."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Draw = Callable[[int], tuple[Any, ...]]


@torch.no_grad()
def enliven(model: nn.Module, draw: Draw) -> tuple[nn.Module, Draw]:
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.1)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.weight.normal_(0, 0.2)
        elif isinstance(module, nn.Linear):
            module.weight.normal_(0, module.in_features**-0.5)
        elif isinstance(module, nn.BatchNorm1d | nn.LayerNorm):
            module.weight.uniform_(0.5, 1.5)
    return with_statistics(model, draw, 256)


@torch.no_grad()
def with_statistics(model: nn.Module, draw: Draw, rows: int) -> tuple[nn.Module, Draw]:
    for module in model.eval().modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = None  # So that one batch sets the statistics.
            module.train()
    model(*draw(rows))
    return model.eval(), draw
