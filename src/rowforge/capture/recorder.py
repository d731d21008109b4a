"""Records the ATen operators that a model reaches on fake tensors, tracing each kind of call only once.

Inferring symbolic shapes takes milliseconds an operator, and a ranker makes the same few calls for feature after
feature. So a call whose function, options and operand layouts have been seen before copies the nodes that it gave then.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from rowforge.capture.normalize import ONE_HOT, checked_one_hot
from rowforge.core.graph import (
    ancestors,
    has_effect,
    is_repeatable,
    is_tensor,
    mutates,
    seen_through_views,
    signature,
    size,
    subgraph,
    value,
)
from rowforge.core.quantized import plain_form
from rowforge.core.trees import map_leaves
from rowforge.torch_compat import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    alias_of_fake,
    data_checks,
    is_higher_order,
    python_dispatcher,
    schema,
    tensors_of,
    unguarded_choice,
    without_dispatch_modes,
    without_torch_functions,
)

aten = torch.ops.aten

LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_ON_SIZES = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "Pow": operator.pow}
_ON_SIZES |= {"Mod": operator.mod, "PythonMod": operator.mod, "Max": torch.sym_max, "Min": torch.sym_min}
_READ = re.compile(r"\bu\d+\b")  # A size that was read from a tensor. Calls that differ only in these are alike.
_FACTS = {"shape", "size", "dim", "ndim", "numel", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_nested"}
# Repeats share their first call's storage offset and storage, so nothing may look at either.
_REFUSED = {"__set__", "storage_offset", "untyped_storage", "data_ptr", "_base", "as_strided", "numpy", "__array__"}


class Unrecordable(Exception):
    """The model does something that only torch.export can follow."""


@dataclass(frozen=True)
class Call:
    """One call of a torch function. Among its arguments and results, tensors are nodes."""

    function: Any
    arguments: Any
    result: Any


@dataclass(frozen=True)
class _Seen:
    operands: list[fx.Node]
    nodes: list[fx.Node]
    result: Any
    fakes: dict[fx.Node, Tensor]


class Recorder:
    def __init__(self, mode: FakeTensorMode, is_state: Callable[[Tensor], bool]) -> None:
        self.mode, self.graph, self._is_state = mode, fx.Graph(), is_state
        self.inputs: list[fx.Node] = []
        self.weights: dict[fx.Node, Tensor] = {}  # Every real tensor that the model used.
        self.calls: list[Call] = []
        self._refusal: str | None = None  # Kept, since the model may catch the exception.
        self._nodes: dict[int, tuple[Any, fx.Node]] = {}  # With the tensor itself, or its id could be used again.
        self._sizes: dict[Any, fx.Node] = {}
        self._blanks: dict[str, Tensor] = {}
        self._seen: dict[Any, _Seen] = {}
        self._made: list[fx.Node] = []  # By the current call.
        self._peeked = False  # Whether it has read a constant's values.
        self._own_checks = 0  # Made by operators, which make them again when they run.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self.mode, python_dispatcher(), _Operators(self), _Functions(self):
            yield
        if self._refusal or data_checks(self.mode) != self._own_checks:
            self.refuse(self._refusal or "torch._check")

    def take(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Adds an input."""
        fake = self._blank(shape, None, dtype, device)
        self.inputs.append(self._define(self.graph.placeholder(f"input{len(self.inputs)}"), fake))
        return fake

    def finish(self, results: Sequence[Any]) -> None:
        self.returned = [self.operand(x) for x in results]
        self.graph.output(self.returned)

    def refuse(self, what: Any) -> NoReturn:
        self._refusal = str(what)
        raise Unrecordable(what)

    def operand(self, x: Any) -> Any:
        """What stands for a tensor, size or literal in the graph."""
        if isinstance(x, Tensor):
            return self._nodes[id(x)][1] if id(x) in self._nodes else self._weight(x)
        if isinstance(x, torch.SymInt):
            return self._size(size(x))
        return x if isinstance(x, LITERALS) else self.refuse(type(x))

    def function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name == "data":
            function = Tensor.detach
        if function in ONE_HOT:
            function = checked_one_hot
        if name in _FACTS:
            return function(*args, **kwargs)
        other_mode = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        if name in _REFUSED or is_higher_order(function) or other_mode:
            self.refuse(name)
        operands: list[fx.Node] = []
        described = repr(map_leaves(lambda x: self._describe(x, operands), (args, kwargs)))
        read = _READ.findall(described)
        key = function, _READ.sub(lambda found: f"u{read.index(found[0])}", described), _autocast()
        if key in self._seen:
            result = self._repeat(self._seen[key], operands)
        else:
            self._made, self._peeked, before = [], False, data_checks(self.mode)
            args, kwargs = map_leaves(self._faked, (args, kwargs))
            result = function(*args, **kwargs)
            self._own_checks += data_checks(self.mode) - before
            self._remember(key, operands, result)
        if tensors_of(result) or name == "__setitem__":
            self.calls.append(Call(function, *map_leaves(self._named, ((args, kwargs), result))))
        return result

    def operator(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if plain := plain_form(op):
            with _Operators(self):
                return plain(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags or "as_strided" in op.name():
            self.refuse(op)
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        operands = map_leaves(self.operand, (args, kwargs))
        if op is aten._local_scalar_dense.default and (real := self._peek(args[0])) is not None:
            with without_dispatch_modes():
                return real.item()
        if op is aten.index.Tensor and (indices := self._unmasked(args[0], args[1])):
            return self.operator(op, (args[0], indices), kwargs)
        with unguarded_choice(op, self.mode):
            result: Any = _pieces(self._blank, op, args) or op(*args, **kwargs)
        if isinstance(result, torch.SymFloat | torch.SymBool):
            self.refuse(op)
        counted = op is aten._local_scalar_dense.default and isinstance(result, torch.SymInt)
        if counted and size(result) in self._sizes:
            self.refuse("a number that is read twice, and may have changed")
        if tensors_of(result) or counted or not schema(op).returns:
            node = self.graph.call_function(aten.view.default if op is aten._unsafe_view.default else op, *operands)
            self._define(node, result)
            if counted:
                self._sizes[size(result)] = node
        return result

    def _peek(self, x: Tensor) -> Any:
        """Its value, if that follows only from real tensors that `refresh` leaves alone."""
        needed = sorted(ancestors([node := self.operand(x)]))
        read = [each for each in needed if each.op == "placeholder"]
        if any(each not in self.weights or self._is_state(self.weights[each]) for each in read):
            return None
        made = [each for each in needed if each.op != "placeholder"]
        if any(map(has_effect, made)) or any(mutates(user) for each in needed for user in seen_through_views(each)):
            return None
        self._peeked = True
        with without_dispatch_modes():
            return fx.Interpreter(nn.Module(), graph=subgraph(read, made, [node])).run(*map(self.weights.get, read))[0]

    def _unmasked(self, x: Tensor, indices: Sequence[Any]) -> list[Any] | None:
        """A constant mask as its positions, whose number is then known."""
        *before, mask = indices
        if any(index is not None for index in before) or mask is None or mask.dtype is not torch.bool:
            return None
        axes = tuple(map(size, x.shape[len(before) : len(before) + mask.ndim]))
        if not axes or (real := self._peek(mask)) is None or real.shape != axes:
            return None
        with without_dispatch_modes():
            places = [line.clone() for line in real.nonzero(as_tuple=True)]
        return [*before, *map(self._faked, places)]

    def _define(self, node: fx.Node, result: Any) -> fx.Node:
        """A tensor that is written in place stays the node that it was."""
        node.meta["val"] = result
        self._made.append(node)
        if isinstance(result, Tensor):
            self._nodes.setdefault(id(result), (result, node))
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                self._define(self.graph.call_function(operator.getitem, (node, index)), part)
        return node

    def _weight(self, x: Tensor) -> fx.Node:
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_quantized or x.is_nested:
            self.refuse(type(x))
        fake = self._blank(x.shape, x.stride(), x.dtype, x.device)
        with self.graph.inserting_before(self.inputs[0]):
            node = self._define(self.graph.placeholder(f"weight{len(self.weights)}"), fake)
        self._nodes[id(x)], self.weights[node] = (x, node), x
        return node

    def _blank(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (key := repr((shape, strides, dtype, device))) not in self._blanks:
            make: Any = torch.empty if strides is None else partial(torch.empty_strided, stride=strides)
            with without_dispatch_modes(), self.mode:
                self._blanks[key] = make(shape, dtype=dtype, device=device)
        return alias_of_fake(self._blanks[key])

    def _size(self, extent: Any) -> Any:
        if isinstance(extent, int | sympy.Integer):
            return int(extent)
        if extent not in self._sizes:
            measured = ((x, axis) for _, x in self._nodes.values() for axis in range(value(x).ndim))
            if place := next((at for at in measured if size(value(at[0]).shape[at[1]]) == extent), None):
                self._sizes[extent] = self._compute(aten.sym_size.int, *place)
            elif function := _ON_SIZES.get(type(extent).__name__):
                self._sizes[extent] = reduce(lambda a, b: self._compute(function, a, b), map(self._size, extent.args))
            else:
                self.refuse(extent)
        return self._sizes[extent]

    def _compute(self, function: Any, *args: Any) -> fx.Node:
        node, values = self.graph.call_function(function, args), fx.map_arg(args, value)
        node.meta["val"] = values[0].shape[values[1]] if function is aten.sym_size.int else function(*values)
        return node

    def _faked(self, x: Any) -> Any:
        return value(self.operand(x)) if isinstance(x, Tensor) and not isinstance(x, FakeTensor) else x

    def _named(self, x: Any) -> Any:
        return self.operand(x) if isinstance(x, Tensor) else x

    def _describe(self, x: Any, operands: list[fx.Node]) -> Any:
        if not isinstance(x, Tensor):
            plain = x is ... or isinstance(x, (*LITERALS, torch.SymInt))
            return (size(x),) if isinstance(x, torch.SymInt) else x if plain else f"unlike any other {len(self.calls)}"
        operands.append(node := self.operand(x))
        return operands.index(node), signature(value(node))

    def _remember(self, key: Any, operands: list[fx.Node], result: Any) -> None:
        """Unless the call did more than its arguments say, as one that makes a constant or reads a value does."""
        fakes = {self.operand(x): x for x in tensors_of(result)}
        used = {*fakes, *(x for node in self._made for x in node.all_input_nodes)}.difference(operands)
        closed = used <= {*self._made, *self._sizes.values()} and all(x.op != "placeholder" for x in self._made)
        sized = (
            signature(value(x)) if is_tensor(x) else str(value(x)) for x in used if is_tensor(x) or x not in self._made
        )
        torchs = (getattr(key[0], "__module__", None) or "torch").partition(".")[0] == "torch"
        repeatable = all(is_repeatable(x) or mutates(x) for x in self._made)
        valued = self._peeked or any(getattr(value(x), "constant", None) is not None for x in operands)
        if fakes and closed and not valued and torchs and repeatable and not any(map(_READ.search, sized)):
            self._seen[key] = _Seen(operands, self._made, map_leaves(self._named, result), fakes)
        self._made = []

    def _repeat(self, seen: _Seen, operands: list[fx.Node]) -> Any:
        copies = dict(zip(seen.operands, operands, strict=True))
        for node in seen.nodes:
            copies[node] = self.graph.node_copy(node, lambda x: copies.get(x, x))

        def fresh(node: Any) -> Any:
            if not isinstance(node, fx.Node):
                return node
            if node not in seen.operands:
                copies[node].meta["val"] = fake = alias_of_fake(seen.fakes[node])
                self._nodes[id(fake)] = fake, copies[node]
            return value(copies[node])

        return map_leaves(fresh, seen.result)


def _pieces(blank: Callable[..., Tensor], op: OpOverload, args: Sequence[Any]) -> list[Tensor] | None:
    """Short cuts for the operators that torch would take seconds over, a piece at a time."""
    if op is aten.unbind.int and args[0].ndim:
        x, shape, strides, axis = args[0], list(args[0].shape), list(args[0].stride()), (*args, 0)[1]
        strides.pop(axis)
        return [blank(shape, strides, x.dtype, x.device) for _ in range(shape.pop(axis))]
    if op is not aten.split_with_sizes.default or args[0].ndim != 1 or not all(map(_READ.fullmatch, map(str, args[1]))):
        return None
    for length in args[1]:  # The operator checks their sum when it runs.
        torch._check(length >= 0)
    return [blank((length,), args[0].stride(), args[0].dtype, args[0].device) for length in args[1]]


def _autocast() -> tuple[Any, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.recorder.function(function, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_functions():
            return self.recorder.operator(op, args, kwargs or {})
