"""A graph that has been read: its shapes are known, and nothing is allocated until it is asked for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, fx

from rowforge.core.errors import BadInput
from rowforge.core.trees import map_leaves
from rowforge.readers import cost, devices
from rowforge.readers.draw import stand_in


@dataclass(frozen=True)
class Operand:
    """An argument of the dump, or a constant of its module."""

    name: str
    role: Literal["input", "weight", "number", "unused"]
    is_argument: bool
    example: Any  # A meta tensor or a number. None if it is unused, and its shape was never printed.
    recipe: dict[str, Any] | None = None  # How to draw its stand-in.
    printed: Tensor | None = None
    supplied: Callable[[], Tensor] | None = None
    batch_axis: int | None = None

    def value(self, seed: int, device: torch.device) -> Any:
        example = self.example
        if not isinstance(example, Tensor):
            return example
        if device.type == "meta":
            return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=device)
        printed = None if self.role == "input" and seed else self.printed  # An input has to vary with the seed.
        if (real := self.supplied() if self.supplied else printed) is not None:
            return real.to(device, example.dtype, copy=True)
        return stand_in(self.name, seed, **(self.recipe or {})).to(device)


@dataclass(frozen=True)
class Graph:
    where: str  # The file and the line that it starts on.
    form: str
    device: torch.device
    batch: int | None
    operands: list[Operand]  # The arguments in order, then the constants.
    notes: list[str]
    traced: fx.Graph  # ATen on the meta device, with a placeholder for each operand.
    lost: Mapping[str, int] = field(default_factory=dict)  # The printed operators that can't be run, counted.

    @cached_property
    def module(self) -> fx.GraphModule:
        """Takes the dump's own arguments, in order."""
        return self._bind([x for x in self.operands if x.is_argument], 0)

    def arguments(self, seed: int = 0) -> tuple[Any, ...]:
        return self._draw([x for x in self.operands if x.is_argument], seed)

    def as_model(self, seed: int = 0) -> tuple[fx.GraphModule, tuple[Any, ...]]:
        """A module that holds the weights, and inputs for it."""
        return self._bind(self.with_role("input"), seed), self.inputs(seed)

    def inputs(self, seed: int = 0) -> tuple[Any, ...]:
        return self._draw(self.with_role("input"), seed)

    def with_role(self, role: str) -> list[Operand]:
        return [operand for operand in self.operands if operand.role == role]

    @cached_property
    def memory(self) -> int:
        """The bytes that one eager run needs."""
        tensors = [x.example for x in self.operands if isinstance(x.example, Tensor)]
        return sum(map(cost.size_in_bytes, tensors)) + cost.peak_bytes(self.traced)

    def program(self, parameters: Iterable[Operand]) -> fx.Graph:
        """The graph on its device. It takes `parameters`, and reads every other operand from an attribute."""
        return on_device(self.traced, [operand.name for operand in parameters], self.device)

    def _bind(self, parameters: list[Operand], seed: int) -> fx.GraphModule:
        program = self.program(parameters)
        names = {node.target for node in program.find_nodes(op="get_attr")}
        held = [operand for operand in self.operands if operand.name in names]
        values = dict(zip((operand.name for operand in held), self._draw(held, seed), strict=True))
        return fx.GraphModule(values, program).eval()

    def _draw(self, operands: list[Operand], seed: int) -> tuple[Any, ...]:
        if operands and self.device.type != "meta":
            self._check_device()
        return tuple(operand.value(seed, self.device) for operand in operands)

    def _check_device(self) -> None:
        if not devices.is_here(self.device):
            raise BadInput(f"{self.where}: this graph runs on {self.device}, which isn't here. Pass --device cpu.")
        if self.memory > (capacity := devices.capacity(self.device)):
            raise BadInput(
                f"{self.where}: this graph needs {self.memory / 2**30:,.1f} GiB, and {self.device} has "
                f"{capacity / 2**30:,.1f} GiB. Pass a smaller --batch."
            )


def on_device(traced: fx.Graph, parameters: list[str], device: torch.device) -> fx.Graph:
    program = fx.Graph()
    taken = {name: program.placeholder(name) for name in parameters}
    copies: dict[fx.Node, Any] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, fx.Node):
            if value not in copies:
                copies[value] = taken.get(value.name) or program.get_attr(value.name)
            return copies[value]
        return device if isinstance(value, torch.device) else value

    for node in traced.nodes:
        if node.op != "placeholder":
            args, kwargs = map_leaves(copy, (node.args, node.kwargs))
            copies[node] = program.create_node(node.op, node.target, args, kwargs, node.name)
            copies[node].meta = {key: node.meta.get(key) for key in ("line", "origin")}
    return program
