"""Flat ids that hold the bags of several keys, one key after another."""

import numpy
import torch
from torch import Tensor

from rowforge.core.errors import OutOfRange
from rowforge.torch_compat import FakeTensor


def spans(lengths: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    """From [keys, rows] to [keys, rows + 1]: where in `ids` each bag starts, and where the key's last one ends."""
    keys, rows = lengths.shape
    if isinstance(lengths, FakeTensor):
        return lengths.new_empty((keys, rows + 1), dtype=torch.int64)
    # In NumPy, since for a few rows the same calls to ATen take as long as the lookups do.
    steps = numpy.zeros((keys, rows + 1), numpy.int64)
    steps[:, 1:] = lengths.numpy()
    ends = steps.cumsum()
    if ends[-1] != ids.shape[0] or (weights is not None and weights.shape[0] != ids.shape[0]):
        counts = f"{ids.shape[0]} ids" + ("" if weights is None else f" and {weights.shape[0]} weights")
        raise OutOfRange(f"The lengths add up to {ends[-1]}, but there are {counts}.")
    return torch.from_numpy(ends.reshape(keys, rows + 1))
