"""Random weights and inputs that exercise a model as trained weights and real data would."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draws inside depend on `seed` alone, and the caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@torch.no_grad()
def standardize(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Scales each linear layer to outputs of unit variance on `inputs`, and centres each output with its bias.

    Fan-in scaling alone is not enough: a ReLU's outputs have a positive mean, which leaves units of later layers
    always off. Centred, every unit is off for about half of the rows.
    """

    def adjust(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        assert isinstance(layer, nn.Linear)
        rows = output.flatten(0, -2)
        centre = 0.0 if layer.bias is None else rows.mean(0)
        spread = (rows - centre).square().mean().sqrt()
        layer.weight /= spread
        if layer.bias is not None:
            layer.bias.sub_(centre).div_(spread)
        return (output - centre) / spread

    hooks = [layer.register_forward_hook(adjust) for layer in model.modules() if isinstance(layer, nn.Linear)]
    model(*inputs)
    for hook in hooks:
        hook.remove()


def ragged_offsets(batch: int, bag_size: int) -> Tensor:
    """The offsets of bags that vary in size but always hold `batch * bag_size` ids between them."""
    offsets = torch.arange(batch) * bag_size
    slack = bag_size // 4
    offsets[1:] += torch.randint(-slack, slack + 1, offsets[1:].shape)
    return offsets
