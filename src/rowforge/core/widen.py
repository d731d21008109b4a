"""Runs any model in float64 without copying it, to show what its result would be with next to no rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rowforge.torch_compat import OpOverload, TorchDispatchMode, named_arguments, schema, tree_map, tree_map_only

aten = torch.ops.aten

# These move values without rounding them, so a huge table is never widened whole.
_MOVES = {aten.embedding, aten.index, aten.index_select, aten.gather}
_BAGS = {aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only}
_CASTS = {aten.to, aten.type_as, aten._to_copy}
_STEPS = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign, aten.argmax, aten.argmin, aten.argsort, aten.sort}
_STEPS |= {aten.topk, aten.max, aten.min, aten.gt, aten.ge, aten.lt, aten.le, aten.bucketize}
_DRAWS = {aten.rand, aten.randn, aten.rand_like, aten.randn_like, aten.uniform_, aten.normal_, aten.bernoulli_}


def run_wide(model: Callable[..., Any], inputs: tuple[Any, ...], jitter: Callable[[Tensor], Tensor] | None) -> Any:
    """`jitter` disturbs what goes into each operator whose result jumps, such as argmin."""
    # Under inference mode, composite operators arrive whole, before they have compared their arguments' dtypes.
    with torch.inference_mode():
        inputs = tree_map_only(Tensor, lambda x: _wide(x).clone(), inputs)
        with _Disguise(), _Widen(jitter):
            return model(*inputs)


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


class _Disguise(TorchFunctionMode):
    """Python code that asks for a dtype, to pick an epsilon say, gets the same answer as in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return torch.float32 if result is torch.float64 else result


class _Widen(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, jitter: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.jitter = jitter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return tree_map(_wide, func(*tree_map(_wide, args), **kwargs))
        op = func.overloadpacket
        if op is aten._assert_tensor_metadata:
            return None
        if func.is_view and op not in _CASTS and op is not aten.lift_fresh:
            return func(*args, **kwargs)
        if op in _MOVES:
            return _wide(func(*args, **kwargs))
        if op in _DRAWS:
            return _draw(func, args, kwargs)
        if op in _BAGS:
            args, kwargs = _only_rows_used(named_arguments(func, args, kwargs)), {}
        elif op is aten.rms_norm:
            x, shape, weight, eps = named_arguments(func, args, kwargs).values()
            args, kwargs = (x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps), {}
        wide_args, wide_kwargs = tree_map(_wide, (args, kwargs))
        if self.jitter and op in _STEPS:
            wide_args = tree_map_only(Tensor, self.jitter, wide_args)
        result = func(*wide_args, **wide_kwargs)
        if schema(func).is_mutable and args and isinstance(args[0], Tensor) and wide_args[0] is not args[0]:
            return args[0].copy_(wide_args[0])
        return tree_map(_wide, result)


def _draw(func: OpOverload, args: Any, kwargs: Any) -> Tensor:
    """A generator gives other numbers in float64."""
    narrow = tree_map_only(Tensor, lambda x: x.float() if x.dtype is torch.float64 else x, args)
    result = func(*narrow, **kwargs)
    return args[0].copy_(result) if schema(func).is_mutable else _wide(result)


def _only_rows_used(bag: dict[str, Any]) -> tuple[Any, ...]:
    ids, padding = bag["indices"], bag.get("padding_idx")
    if ids.numel() < len(bag["weight"]) and padding in (None, -1):
        bag["weight"] = bag["weight"].index_select(0, ids.flatten())
        bag["indices"] = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids)
    return tuple(bag.values())
