"""`batch_norm` asks whether its input is empty, which no trace can tell of the rows that a mask picks."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_usual = torch.batch_norm


def normalizing_any_rows() -> AbstractContextManager[Any]:
    return mock.patch.object(torch, "batch_norm", _batch_norm)


def _batch_norm(*args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 9:  # As `functional.batch_norm` calls it.
        x, gain, bias, mean, variance, training, momentum, eps, _ = args
        if not training and any(isinstance(n, torch.SymInt) and n.node.hint is None for n in x.shape):
            operands = x, gain, bias, mean, variance, momentum, eps
            return torch.ops.aten._native_batch_norm_legit_no_training.default(*operands)[0]
    return _usual(*args, **kwargs)
