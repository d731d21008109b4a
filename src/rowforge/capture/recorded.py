"""A trace by the recorder, which is quick and takes the usual models."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from rowforge.capture.normalize import Parameter, drop_private_writes, normalize, unbind_as_selects
from rowforge.capture.recorder import Recorder, Unrecordable
from rowforge.capture.symbols import Extents, refined, shared_extents
from rowforge.capture.traced import Attempt, Spelling, Traced, in_state
from rowforge.core.graph import copy, is_repeatable, mutates, prune, sizes, value
from rowforge.core.trees import map_leaves
from rowforge.torch_compat import symbolic_mode, tensors_of, tree_flatten, tree_map_only

_stance = threading.RLock()


class Recorded(Traced):
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], attempt: Attempt) -> None:
        extents: Extents | None = shared_extents(attempt)
        while extents is not None:
            self._recorder, returns = _record(model, (args, kwargs), attempt, extents)
            extents = refined(extents, self._recorder.graph, self._recorder.inputs, attempt)
        graph = self._recorder.graph
        drop_private_writes(graph)
        if any(map(mutates, graph.nodes)) and not all(is_repeatable(node) or mutates(node) for node in graph.nodes):
            raise Unrecordable("it writes in place, and has sizes that depend on its data")
        self._names = {id(x): name for name, x in (*model.named_buffers(), *model.named_parameters())}
        super().__init__(attempt, graph, self._recorder.inputs, returns)

    def normalized(self, labels: Sequence[str], prefix: str) -> tuple[fx.Graph, dict[str, Any]]:
        weights = {}
        for node, x in self._recorder.weights.items():
            weights[node.meta.setdefault("weight", self._names.get(id(x), prefix + node.name))] = x
        for node, label in zip(self.inputs, labels, strict=True):
            node.meta["argument"] = label
        prune(graph := copy(self.graph))
        if not any(map(mutates, graph.nodes)):
            return graph, weights
        unbind_as_selects(graph)
        roles = {node: "weight" if "weight" in node.meta else "argument" for node in graph.find_nodes(op="placeholder")}
        parameters = [Parameter(role, node.meta[role], value(node)) for node, role in roles.items()]
        graph, constants = normalize(fx.GraphModule({}, graph), parameters, prefix)
        return graph, weights | constants

    def agrees_with(self, other: "Recorded", values: Mapping[Any, int]) -> bool:
        ours, theirs = (list(traced._recorder.weights.values()) for traced in (self, other))
        if self.returns != other.returns or len(ours) != len(theirs) or self._outline(values) != other._outline({}):
            return False
        pairs = zip(ours, theirs, strict=True)
        return all(a is b or (id(a) not in self._names and torch.equal(a, b)) for a, b in pairs)

    def _outline(self, values: Mapping[Any, int]) -> list[Any]:
        """The model's calls, and not the operators below them, which differ where a size is 0 or 1."""
        spell = Spelling(values)
        numbers = {node: node.name for node in (*self._recorder.weights, *self.inputs)}
        lines: list[Any] = []
        before = 0  # How many had numbers when this call began. `contiguous` adds to them at some sizes only.

        def spelled(x: Any) -> str:
            if isinstance(x, fx.Node) and isinstance(value(x), Tensor):
                number = numbers.setdefault(x, f"%{len(lines)}.{len(numbers) - before}")
                return f"{number} {list(map(spell, sizes(x)))} {value(x).dtype}"
            return spell(value(x) if isinstance(x, fx.Node) else x)

        for call in self._recorder.calls:
            before = len(numbers)
            if isinstance(call.result, fx.Node) and sizes(call.result) == _sizes_if_idle(call):
                spelled(source := call.arguments[0][0])
                numbers.setdefault(call.result, numbers[source])
            else:
                lines.append((call.function, map_leaves(spelled, (call.arguments, call.result))))
        return [*lines, map_leaves(spelled, list(self._recorder.returned))]


def _sizes_if_idle(call: Any) -> Any:
    """`contiguous` gives a copy at some sizes, and at others the tensor itself."""
    return sizes(call.arguments[0][0]) if getattr(call.function, "__name__", "") == "contiguous" else None


def _record(model: nn.Module, example: Any, attempt: Attempt, extents: Extents) -> tuple[Recorder, Any]:
    mode, symbols = symbolic_mode({extent.symbol: extent.hint for extent in extents.values()})
    recorder, fakes = Recorder(mode, in_state(model)), []
    with torch.inference_mode(False), torch.no_grad(), attempt.backends(), _unchanged(model), _no_dynamo():
        for index, (x, shape) in enumerate(zip(tensors_of(example), attempt.shapes, strict=True)):
            free = [extents[index, axis].of(symbols) if (index, axis) in extents else n for axis, n in enumerate(shape)]
            fakes.append(recorder.take(free, x.dtype, x.device))
        args, kwargs = tree_map_only(Tensor, lambda _: fakes.pop(0), example)
        with recorder.recording():
            result = model(*args, **kwargs)
        leaves, returns = tree_flatten(result)
        recorder.finish(leaves)
    return recorder, returns


@contextmanager
def _no_dynamo() -> Iterator[None]:
    """Dynamo would give up for good on compiled code that it met here. The stance is the whole process's."""
    with _stance, torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """A model that keeps something of a call would keep a fake, so its attributes are put back."""
    saved: dict[int, tuple[Any, list[Any]]] = {}
    waiting: list[Any] = [vars(module) for module in model.modules()]
    while waiting:
        if id(holder := waiting.pop()) not in saved:
            saved[id(holder)] = holder, _contents(holder)
            waiting += [x for x in saved[id(holder)][1] if isinstance(x, dict | list)]
    try:
        yield
    finally:
        changed = [(h, old) for h, old in saved.values() if list(map(id, _contents(h))) != list(map(id, old))]
        for holder, old in changed:
            holder.clear()
            if isinstance(holder, list):
                holder += old
            else:
                holder.update(zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True))
    if changed:
        raise Unrecordable("it changes its attributes")


def _contents(holder: Any) -> list[Any]:
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)
