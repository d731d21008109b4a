"""Flat ids that hold the bags of several keys, one key after another."""

import numpy
import torch
from torch import Tensor

from rowforge.core.errors import OutOfRange
from rowforge.torch_compat import FakeTensor


def spans(lengths: Tensor, keys: int, ids: Tensor, weights: Tensor | None) -> Tensor:
    """[keys, rows + 1]: where in `ids` each bag starts, and where the key's last one ends."""
    rows = lengths.numel() // keys
    if isinstance(lengths, FakeTensor):
        return lengths.new_empty((keys, rows + 1), dtype=torch.int64)
    # In NumPy, since for a few rows the same calls to ATen take as long as the lookups do.
    ends = numpy.zeros((keys, rows + 1), numpy.int64)
    ends[:, 1:] = lengths.numpy().reshape(keys, rows)
    flat = ends.reshape(-1)
    total = numpy.add.accumulate(flat, out=flat)[-1]
    if total != ids.numel() or (weights is not None and total != weights.numel()):
        counts = f"{ids.numel()} ids" + ("" if weights is None else f" and {weights.numel()} weights")
        raise OutOfRange(f"The lengths add up to {total}, but there are {counts}.")
    return torch.from_numpy(ends)
