"""The layers that the rankers have in common."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


def mlp(widths: Sequence[int], *, final_relu: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*(layers if final_relu else layers[:-1]))


def summed_bags(table_rows: Sequence[int], bag_sizes: Sequence[int], width: int, std: float) -> nn.ModuleList:
    """One table a feature, drawn so that a bag of the usual size sums to entries of deviation `std`."""
    bags = nn.ModuleList()
    for rows, bag_size in zip(table_rows, bag_sizes, strict=True):
        bound = std * math.sqrt(3 / bag_size)
        table = torch.empty(rows, width).uniform_(-bound, bound)
        bags.append(nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum"))
    return bags
