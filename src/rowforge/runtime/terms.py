"""Operators and their arguments as JSON. Nothing that can be written here can run code when it is read."""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from rowforge.core import allowed
from rowforge.core.errors import Unsupported
from rowforge.runtime.portable import CHECKED
from rowforge.runtime.structure import Packed, Slot
from rowforge.torch_compat import OpOverload

Place = Callable[[torch.device], torch.device]  # Where what was saved from a device goes.
COND = torch.ops.higher_order.cond

_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_OPERATORS = "getitem add sub mul floordiv truediv mod pow neg eq ne lt le gt ge and_ or_"
_BY_NAME = {f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()}
_BY_NAME |= {
    f"torch.{name}": getattr(torch, name)
    for name in ("sym_max", "sym_min", "sym_not", "sym_float", "sym_sum", "sym_int")
}
_BY_NAME |= {f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")}
_BY_NAME |= {"torch.cond": COND, **CHECKED}


def _check(target: OpOverload) -> None:
    allowed.check(target)
    if "backward" in str(target):  # Many of them trust their indices.
        raise PermissionError(f"{target} isn't for inference")


def encode_operator(target: Any) -> str:
    if str(target) in CHECKED:
        return str(target)
    if isinstance(target, OpOverload):
        with contextlib.suppress(PermissionError):
            _check(target)
            return str(target)
    if names := [name for name, function in _BY_NAME.items() if function is target]:
        return names[0]
    raise Unsupported(f"A model that calls {target} can't be saved: a file holds only portable, checked operators.")


def decode_operator(name: str) -> Any:
    if name in _BY_NAME:
        return _BY_NAME[name]
    namespace, packet, overload = name.split(".")
    target = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not isinstance(target, OpOverload):
        raise ValueError(f"{name} is not a tensor operator.")
    _check(target)
    return target


def encode(term: Any, numbers: Mapping[fx.Node, int] | None = None) -> Any:
    match term:
        case float() if not math.isfinite(term):
            return {"float": str(term)}
        case None | bool() | int() | float() | str():
            return term
        case fx.Node() if numbers:
            return {"node": numbers[term]}
        case list():
            return [encode(item, numbers) for item in term]
        case tuple() if type(term) is tuple:
            return {"tuple": encode(list(term), numbers)}
        case tuple() if vars(torch.return_types).get(type(term).__name__) is type(term):
            return {"results": [type(term).__name__, encode(list(term), numbers)]}
        case dict() if type(term) is dict:
            return {"dict": [encode(list(pair), numbers) for pair in term.items()]}
        case torch.device():
            return {"device": str(term)}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(term).removeprefix("torch.")}
        case Slot():
            return {"tensor": encode([term.dtype, term.device, term.rank])}
    kind = term.spec.type if isinstance(term, Packed) else type(term)
    raise Unsupported(
        f"A model with a {kind.__name__} among its arguments, results or constants can't be saved. "
        "Use tuples, lists and dicts."
    )


def decode(stored: Any, nodes: Sequence[fx.Node] = (), place: Place = lambda device: device) -> Any:
    match stored:
        case None | bool() | int() | float() | str():
            return stored
        case list():
            return [decode(item, nodes, place) for item in stored]
        case {"float": text}:
            return float(text)
        case {"node": number}:
            return nodes[number]
        case {"tuple": items}:
            return tuple(decode(items, nodes, place))
        case {"results": [name, items]} if vars(torch.return_types).get(name) in torch.return_types.all_return_types:
            return getattr(torch.return_types, name)(decode(items, nodes, place))
        case {"dict": pairs}:
            return dict(decode(pairs, nodes, place))
        case {"device": name} if torch.device(name).type in ("cpu", "cuda"):
            return place(torch.device(name))
        case {"torch": name} if isinstance(vars(torch).get(name), _ENUMS):
            return getattr(torch, name)
        case {"tensor": [dtype, device, int(rank)]}:
            return Slot(decode(dtype), decode(device, nodes, place), rank)
    raise ValueError(f"{stored!r:.80} is not a value of the format.")
