"""Records the ATen operators that calls on meta tensors reach, as an FX graph.

Whatever level a dump was printed at, only what the dispatcher hands over gets into the graph: listed operators,
the keywords of their schemas, and literals that it has type-checked.
"""

import keyword
import operator
import re
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core import allowed
from rowforge.core.trees import leaves, map_leaves
from rowforge.readers import autocast
from rowforge.readers.values import META, Slot, aten, blank, blank_like, signature
from rowforge.torch_compat import OpOverload, TorchDispatchMode, named_arguments, schema, storage_id

MAX_PIECES = 65_536
_LITERALS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_RESERVED = {"self", "torch", "device", "inf", "nan", "operator", *dir(fx.GraphModule), *dir(torch.nn.Module())}
_DATA_DEPENDENT = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "nonzero_numpy", "masked_select", "argwhere"}
_DATA_DEPENDENT |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "equal", "allclose"}


class DataDependent(Exception):
    """The size or number that an operator gives depends on its operands' values."""


def identifier(name: str) -> str:
    """Safe as a variable in generated code, and as an attribute of a module."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)[:400]
    clashes = not name or name[0].isdigit() or name.startswith("__") or keyword.iskeyword(name) or name in _RESERVED
    return f"v_{name}" if clashes else name


class Recorder(TorchDispatchMode):
    """Use it in inference mode, where `linear` and its like arrive whole."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.literals: list[Slot] = []
        self.line = 0
        self.name = "value"
        self.stands_for: str | None = None  # The printed operator, while its plain equivalent is recorded.
        self.autocast: autocast.Autocast | None = None
        self.printed_dtype: torch.dtype | None = None
        self.inferred_autocast: tuple[int, torch.dtype] | None = None
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # Holding the tensor keeps its id from being reused.
        self._pointwise: dict[Any, Any] = {}

    def define(self, slot: Slot, example: Any) -> None:
        with self.graph.inserting_before(None):
            slot.node = self.graph.create_node("placeholder", "slot", name=identifier(slot.name))
        slot.node.target = slot.node.name
        slot.example = example
        self._bind(example, slot.node)

    def literal(self, tensor: Tensor) -> Tensor:
        slot = Slot("constant", self.line, is_argument=False, is_weight=True, printed=tensor)
        self.define(slot, blank(tensor.shape, tensor.dtype))
        self.literals.append(slot)
        return slot.example

    def node(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._nodes[id(value)][1]
        if not isinstance(value, _LITERALS):
            raise TypeError(f"a {type(value).__name__} can't be part of a graph")
        return value

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        allowed.check(op)
        args, kwargs = map_leaves(self._adopt, (args, kwargs or {}))
        if op in (aten.lift_fresh.default, aten.detach_.default):
            return args[0]
        if (self.autocast or self.printed_dtype) and (
            dtype := autocast.operand_dtype(op, args, self.autocast, self.printed_dtype)
        ):
            if dtype in autocast.HALVES and not self.autocast:
                self.inferred_autocast = self.inferred_autocast or (self.line, dtype)
            args, kwargs = map_leaves(lambda x: self._cast(x, dtype), (args, kwargs))
        # A view can fail where another device picks other strides. Where it succeeds, reshape is the same.
        return self._record(aten.reshape.default if op is aten.view.default else op, args, kwargs)

    def _adopt(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return META
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            if value.is_meta:
                raise TypeError("it makes a tensor in a way that can't be recorded")
            return self.literal(value)
        return value

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        needed = autocast.is_cast(value) and value.dtype != dtype
        return self._record(aten._to_copy.default, (value,), {"dtype": dtype}) if needed else value

    def _record(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        _check_size(op, args, kwargs)
        if not any(isinstance(leaf, Tensor) for leaf in leaves(args)) and "device" in named_arguments(op, (), {}):
            kwargs = {**kwargs, "device": META}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        operands, keywords = map_leaves(self.node, (tuple(args), kwargs))
        result = self._run(op, args, kwargs)
        node = self.graph.create_node("call_function", op, operands, keywords, name=identifier(self.name))
        node.meta["stands_for"] = self.stands_for
        self._bind(result, node)
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
        return result

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if schema(op).is_mutable or torch.Tag.pointwise not in op.tags:
            return op(*args, **kwargs)
        # Meta kernels for these are slow Python, and a graph repeats the same few shapes.
        key = op, signature((args, kwargs))
        if key in self._pointwise:
            return blank(*self._pointwise[key])
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and not any(result is leaf for leaf in leaves(args)):
            self._pointwise[key] = result.shape, result.dtype, result.stride()
        return result

    def _bind(self, value: Any, node: fx.Node) -> None:
        node.meta["line"] = self.line
        node.meta["val"] = value
        if isinstance(value, Tensor):
            if value.layout != torch.strided or not value.is_meta or value.is_quantized:
                raise TypeError("only dense, unquantized tensors can be traced")
            self._nodes[id(value)] = value, node
            node.meta["val"] = blank_like(value)  # It may yet be reshaped in place.
            node.meta["storage"] = storage_id(value)


def _check_size(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    name = allowed.name_of(op)
    if name in _DATA_DEPENDENT or (name == "index" and any(x is not None and x.dtype == torch.bool for x in args[1])):
        raise DataDependent
    if op in (aten.where.default, aten.repeat_interleave.Tensor, aten.repeat_interleave.self_Tensor):
        if kwargs.get("output_size") is None:
            raise DataDependent
    elif re.search("split|chunk|unbind", name) and "with_sizes" not in name:
        given = named_arguments(op, args, kwargs)
        count = given.get("chunks", given.get("sections"))
        if count is None and isinstance(size := given.get("split_size", 1), int):
            count = args[0].shape[given.get("dim", 0)] // max(size, 1)
        if isinstance(count, int) and count > MAX_PIECES:
            raise ValueError(f"a tensor may be split into at most {MAX_PIECES:,} pieces")
