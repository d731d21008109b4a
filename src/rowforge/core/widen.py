"""Runs any model in float64 without copying it, to show what its result would be with next to no rounding."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rowforge.core.quantized import plain_form
from rowforge.torch_compat import (
    OpOverload,
    TorchDispatchMode,
    named_arguments,
    schema,
    tree_leaves,
    tree_map,
    tree_map_only,
)

aten = torch.ops.aten

# These move values without rounding them, so a huge table is never widened whole.
_MOVES = {aten.embedding, aten.index, aten.index_select, aten.gather}
_BAGS = {aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only}
_CASTS = {aten.to, aten.type_as, aten._to_copy}
_CONTESTS = {aten.argmax: 1, aten.max: 1, aten.argmin: -1, aten.min: -1}
_ORDERS = {aten.sort, aten.argsort, aten.topk}
_STEPS = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.gt, aten.ge, aten.lt, aten.le, aten.bucketize}
_STEPS |= {*_CONTESTS, *_ORDERS}
# These are tagged as random too, but on the CPU they draw the same in any dtype, and they compute as well.
_DROPOUTS = re.compile("dropout|attention|lstm|gru|rnn")


class WideRun:
    """With a `nudge`, what goes into an operator whose result jumps is first moved by that share of its size."""

    def __init__(self, model: Callable[..., Any], nudge: float = 0) -> None:
        self.model, self.nudge = model, nudge
        self.half_precision = False  # Whether the model itself would have computed anything in 16 bits.

    def __call__(self, *inputs: Any) -> Any:
        # Under inference mode, composite operators arrive whole, before they have compared their arguments' dtypes.
        with torch.inference_mode():
            self.notice(inputs)
            inputs = tree_map_only(Tensor, lambda x: x.to(_wide(x.dtype), copy=True), inputs)
            with _Disguise(self), _Widen(self):
                return self.model(*inputs)

    def notice(self, arguments: Any) -> None:
        dtypes = (leaf.dtype if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(arguments))
        self.half_precision |= any(dtype is torch.bfloat16 or dtype is torch.float16 for dtype in dtypes)


def _wide(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


class _Disguise(TorchFunctionMode):
    """Python code that asks for a dtype, to pick an epsilon say, gets the same answer as in float32."""

    def __init__(self, run: WideRun) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.run.half_precision |= torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        result = (plain_form(func) or func)(*args, **(kwargs or {}))
        return torch.float32 if result is torch.float64 else result


class _Widen(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, run: WideRun) -> None:
        super().__init__()
        self.run, self.nudge = run, run.nudge

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return tree_map(_wide, func(*tree_map(_wide, args), **kwargs))
        op = func.overloadpacket
        self.run.notice((args, kwargs))
        if op is aten._assert_tensor_metadata:
            return None
        if func.is_view and op not in _CASTS and op is not aten.lift_fresh:
            return func(*args, **kwargs)
        if op in _MOVES:
            return _wide(func(*args, **kwargs))
        by_dtype = not _DROPOUTS.search(str(op)) or (op is aten.native_dropout and args[0].is_cuda)
        if torch.Tag.nondeterministic_seeded in func.tags and by_dtype:
            return _draw(func, args, kwargs)
        if op in _BAGS:
            args, kwargs = _only_rows_used(named_arguments(func, args, kwargs)), {}
        elif op is aten.rms_norm:
            x, shape, weight, eps = named_arguments(func, args, kwargs).values()
            args, kwargs = (x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps), {}
        wide_args, wide_kwargs = tree_map(_wide, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        if self.nudge and op in _STEPS and isinstance(wide_args[0], Tensor) and wide_args[0].is_floating_point():
            nudged = _nudged(op, wide_args[0], named_arguments(func, args, kwargs), self.nudge)
            jumped = func(nudged, *wide_args[1:], **wide_kwargs)
            # Only what jumps is taken: a maximum's value would carry the nudge itself on.
            smooth = op in _CONTESTS or op in _ORDERS
            result = tree_map(lambda a, b: a if smooth and a.is_floating_point() else b, result, jumped)
        if schema(func).is_mutable and args and isinstance(args[0], Tensor) and wide_args[0] is not args[0]:
            return args[0].copy_(wide_args[0])
        return tree_map(_wide, result)


def _nudged(op: Any, x: Tensor, given: dict[str, Any], nudge: float) -> Tensor:
    if x.numel() == 0:
        return x
    if op in _CONTESTS:  # The winner is handicapped, so it loses exactly where it won narrowly.
        dims = () if given.get("dim") is None else given["dim"]
        best = x.amax(dims, keepdim=True) if _CONTESTS[op] > 0 else x.amin(dims, keepdim=True)
        handicap = abs(nudge) * x.abs().nan_to_num(0, 0, 0).amax(dims, keepdim=True)
        return torch.where(x == best, x - _CONTESTS[op] * handicap, x)
    if op in _ORDERS and x.ndim:  # Every other place moves, so that any two neighbours meet at one sign of the nudge.
        extent = x.shape[dim := given["dim"]]
        order = x.topk(min(given.get("k", extent) + 1, extent), dim, given.get("largest", True)).indices
        moving = order.movedim(dim, 0)[::2].movedim(0, dim)
        return x.scatter(dim, moving, x.gather(dim, moving) * (1 + nudge))
    return torch.where(x == x.round(), x, x + nudge * x.abs())  # A whole number, such as an id, is exact.


def _draw(func: OpOverload, args: Any, kwargs: Any) -> Tensor:
    """A generator gives other numbers in float64."""
    narrow = tree_map_only(Tensor, lambda x: x.float() if x.dtype is torch.float64 else x, args)
    result = func(*narrow, **kwargs)
    return args[0].copy_(result) if schema(func).is_mutable else tree_map(_wide, result)


def _only_rows_used(bag: dict[str, Any]) -> tuple[Any, ...]:
    padding = None if bag.get("padding_idx") == -1 else bag.get("padding_idx")
    if bag["indices"].numel() < len(bag["weight"]) and (padding or 0) >= 0:
        bag["weight"], bag["indices"], padding = rows_used(bag["weight"], bag["indices"], padding, once=False)
        bag |= {} if padding is None else {"padding_idx": padding}
    return tuple(bag.values())


def rows_used(table: Tensor, ids: Tensor, padding: int | None, *, once: bool) -> tuple[Tensor, Tensor, int | None]:
    """The same lookup in a table of only those rows. Taking each `once` costs a sort, which pays if ids repeat."""
    used = ids.flatten() if padding is None else torch.cat([ids.flatten(), ids.new_tensor([padding])])
    if once or padding is not None:
        used, places = used.unique(return_inverse=True)
    else:
        places = torch.arange(len(used), device=ids.device)
    rows = table.index_select(0, used.clamp(0, len(table) - 1))  # Ids that no bag holds may be another table's.
    return rows, places[: ids.numel()].view_as(ids).to(ids.dtype), None if padding is None else int(places[-1])
