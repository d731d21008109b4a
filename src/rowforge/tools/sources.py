"""What a command works on: a dump, a built-in model or the user's own, as a model and a supply of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rowforge.core.accuracy import Inputs
from rowforge.core.errors import BadInput
from rowforge.models import MODELS
from rowforge.readers import Graph, devices, read
from rowforge.tools.archives import READERS, read_archive
from rowforge.tools.exporting import sketch
from rowforge.tools.memory import require_memory
from rowforge.tools.user_models import USUAL_BATCH, UserModel, is_user_model
from rowforge.tools.workload import Workload, bytes_of
from rowforge.torch_compat import FakeTensorMode, tree_map_only


@dataclass(frozen=True)
class Source:
    name: str
    preset: str | None = None
    graph: int | None = None  # Counted from 1.
    batch: int | None = None
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    device: str | None = None
    sizes: Mapping[str, int | str] = field(default_factory=dict)
    weights: Path | None = None

    def __post_init__(self) -> None:
        if self.is_module:
            dump_options = {
                "--graph": self.graph,
                "--batch-axis": self.batch_axes,
                "--size": self.sizes,
                "--weights": self.weights,
            }
            if given := [flag for flag, value in dump_options.items() if value]:
                raise BadInput(f"{given[0]} applies to dumps, and {self.name} is {self._kind}.")
        if self.built_in:
            if self.preset not in (None, *(presets := MODELS[self.name].PRESETS)):
                raise BadInput(f"{self.name} has no preset {self.preset!r}. It has {', '.join(presets)}.")
        elif self.name != "-" and not self.is_module and not Path(self.name).exists():
            raise BadInput(f"{self.name}: no such file, and not a built-in model ({', '.join(MODELS)}).")
        elif self.preset:
            raise BadInput(f"--preset applies to built-in models, and {self.name} is {self._kind}.")

    @property
    def built_in(self) -> bool:
        return self.name in MODELS

    @property
    def is_module(self) -> bool:
        return self.built_in or is_user_model(self.name)

    @property
    def _kind(self) -> str:
        return "a built-in model" if self.built_in else "a Python function" if self.is_module else "a dump"

    @property
    def of_weights(self) -> "Source":
        """Equal for sources that one loaded model serves."""
        return replace(self, batch=None) if self.is_module else self

    def graphs(self) -> dict[int, Graph]:
        """The graphs by number: all of them, or the one asked for. Only a Python function allocates its weights."""
        if self.is_module:
            return {1: self._sketch()}
        if Path(self.name).suffix.lower() not in READERS:
            found = read(
                self.name, self.batch, self.device, sizes=self.sizes, weights=self.weights, batch_axes=self.batch_axes
            )
        elif self.weights:
            raise BadInput(f"--weights applies to dumps, and {self.name} has its own.")
        else:
            found = read_archive(Path(self.name), self.batch, self.device, self.sizes, self.batch_axes)
        if self.graph is None:
            return dict(enumerate(found, 1))
        if not 1 <= self.graph <= len(found):
            held = "one graph" if len(found) == 1 else f"graphs 1 to {len(found)}"
            raise BadInput(f"{self.name}: there is no graph {self.graph}. It holds {held}.")
        return {self.graph: found[self.graph - 1]}

    def load(self) -> Workload:
        """The graph asked for, or the first."""
        if is_user_model(self.name):
            return self._users(devices.named(self.device or "cpu"))
        graph, *others = self.graphs().values()
        choice = [f"This is graph 1 of {1 + len(others)}. Pass --graph for another."] if others else []
        return self.bind(graph, *choice)

    def bind(self, graph: Graph, *notes: str) -> Workload:
        """Allocates the weights. A built-in model draws inputs of any batch size, a dump those it was read for."""
        if is_user_model(self.name):
            return self._users(graph.device)
        _require_device(graph.device)
        if graph.device.type == "cpu":
            snapshot = bytes_of([weight.example for weight in graph.with_role("weight")])
            require_memory(graph.memory + snapshot, f"{graph.where}: PyTorch's run and a compiled copy")
        if self.built_in:
            # A weight that wants gradients sends some operators down slower paths, even under no_grad.
            model = MODELS[self.name].build(self._config).requires_grad_(False).to(graph.device)
            return Workload(model, graph.device, partial(self._draw, graph.device), graph.batch)
        model, _ = graph.as_model()
        return Workload(model, graph.device, lambda _, seed: graph.inputs(seed), graph.batch, (*notes, *graph.notes))

    @property
    def _config(self) -> Any:
        return MODELS[self.name].PRESETS[self.preset or "dump"]

    def _users(self, device: torch.device) -> Workload:
        _require_device(device)
        user = _user_model(self.name)
        user.model.to(device)
        workload = Workload(user.model, device, partial(self._draw, device), self.batch or USUAL_BATCH)
        user.try_on(workload.inputs(0))
        return workload

    def _draw(self, device: torch.device, batch: int | None, seed: int) -> Inputs:
        draw = partial(MODELS[self.name].example_inputs, self._config) if self.built_in else _user_model(self.name).draw
        inputs = draw(batch, seed)
        return inputs if device.type == "cpu" else tree_map_only(Tensor, lambda x: x.to(device), inputs)

    def _sketch(self) -> Graph:
        """A built-in model is traced on shapes alone."""
        device, cpu = devices.named(self.device or "cpu"), torch.device("cpu")
        batch = self.batch or (self._config.batch if self.built_in else USUAL_BATCH)
        if self.built_in:
            with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
                model, inputs = MODELS[self.name].build(self._config), self._draw(cpu, batch, 0)
        else:
            model, inputs = self._users(cpu).model, self._draw(cpu, batch, 0)
        return sketch(model, inputs, self.name, self._kind.removeprefix("a "), device, batch)


_user_model = lru_cache(1)(UserModel.load)


def _require_device(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise BadInput(f"Nothing can be checked or timed on {device}. Pass --device cpu or --device cuda.")
    if not devices.is_here(device):
        found = f"only {torch.cuda.device_count()}" if torch.cuda.device_count() else "no"
        raise BadInput(f"{device} is needed, but PyTorch finds {found} GPU here. Pass --device cpu.")
