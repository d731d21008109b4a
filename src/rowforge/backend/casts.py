"""Live weights are cast on every call. Launching each cast from Python would keep a GPU waiting."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, fx

from rowforge.core.graph import value, weights

aten = torch.ops.aten


def merge_casts(staged: fx.Graph, live: Collection[str]) -> None:
    groups: dict[tuple[torch.dtype, torch.dtype, torch.device], list[fx.Node]] = {}
    for weight in weights(staged):
        for user in weight.users if weight.meta["weight"] in live else ():
            if user.target is aten._to_copy.default and user.kwargs.keys() == {"dtype"}:
                groups.setdefault((value(user).dtype, value(weight).dtype, value(weight).device), []).append(user)
    for (dtype, *_), casts in groups.items():
        if len(casts) > 1:
            with staged.inserting_before(min(casts)):
                merged = staged.call_function(cast_together, ([cast.args[0] for cast in casts], dtype))
            for at, cast in enumerate(casts):
                cast.target, cast.args, cast.kwargs = operator.getitem, (merged, at), {}


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = [torch.empty_like(x, dtype=dtype) for x in tensors]
    aten._foreach_copy_.default(results, tensors)
    return results
