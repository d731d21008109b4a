"""`batch_norm` asks whether its input is empty, which no trace can tell of the rows that a mask picks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def normalizing_any_rows(model: nn.Module) -> Iterator[None]:
    norms = [x for x in model.modules() if type(x) is nn.BatchNorm1d and "forward" not in vars(x)]
    for norm in norms:
        vars(norm)["forward"] = partial(_forward, norm)
    try:
        yield
    finally:
        for norm in norms:
            vars(norm).pop("forward", None)


def _forward(norm: nn.BatchNorm1d, input: Tensor) -> Any:
    rows = input.shape[0]
    picked = not torch.compiler.is_dynamo_compiling() and isinstance(rows, torch.SymInt) and rows.node.hint is None
    if not picked or norm.training or norm.running_mean is None:
        return nn.BatchNorm1d.forward(norm, input)
    operands = input, norm.weight, norm.bias, norm.running_mean, norm.running_var, 0.0, norm.eps
    return torch.ops.aten._native_batch_norm_legit_no_training.default(*operands)[0]
