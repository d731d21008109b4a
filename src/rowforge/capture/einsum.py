"""Where opt_einsum is installed, `torch.einsum` asks it for an order, and its arithmetic would fix every size."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.backends import opt_einsum


def ordering_by_example() -> AbstractContextManager[Any]:
    """The order that suits the example's sizes is right at any."""
    if not opt_einsum.is_available():
        return nullcontext()
    return mock.patch.object(opt_einsum, "get_opt_einsum", lambda: SimpleNamespace(contract_path=_contract_path))


def _contract_path(equation: str, *operands: Tensor, **options: Any) -> Any:
    from opt_einsum import contract_path

    shapes = [tuple((n.node.hint or 1) if isinstance(n, torch.SymInt) else n for n in x.shape) for x in operands]
    return contract_path(equation, *shapes, shapes=True, **options)
