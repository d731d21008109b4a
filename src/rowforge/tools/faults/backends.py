"""The compilers that can be put on trial. Each is handed a graph of its own, which it may change."""

import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from rowforge.core.accuracy import Inputs
from rowforge.core.errors import BadInput, CheckFailed
from rowforge.tools.precision import Task
from rowforge.tools.run import Options
from rowforge.tools.script import is_boxed
from rowforge.torch_compat import FakeTensorMode

Compiled = Callable[..., Any]


@dataclass(frozen=True)
class Backend:
    name: str  # rowforge, one of torch.compile's, or module:function.
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        if not self.is_ours and (self.options.precision != "exact" or self.options.strict):
            raise BadInput("--precision and --strict apply to --backend rowforge only.")

    @property
    def is_ours(self) -> bool:
        return self.name == "rowforge"

    def find(self) -> Any:
        if ":" in self.name:
            sys.path.append(os.getcwd())
            if not callable(function := pkgutil.resolve_name(self.name)):
                raise TypeError("it isn't a function")
            return function
        if not self.is_ours and self.name not in torch.compiler.list_backends(exclude_tags=()):
            raise LookupError(f"torch.compile has {', '.join(torch.compiler.list_backends())}")
        return None

    def compile(self, module: fx.GraphModule, batches: Sequence[Inputs], weights: Collection[str]) -> Compiled:
        """Each batch has all of the graph's arguments, and the result takes them."""
        if self.is_ours:
            return self._bound(module, batches, weights)
        if not (function := self.find()):
            torch.compiler.reset()
            return torch.compile(module, backend=self.name, fullgraph=True, dynamic=False)
        FakeTensorProp(module, FakeTensorMode(allow_non_fake_inputs=True)).propagate(*batches[0])
        compiled = function(module, list(batches[0]))
        return (lambda *values: compiled(list(values))) if is_boxed(compiled) else compiled

    def compile_model(self, model: fx.GraphModule, batches: Sequence[Inputs]) -> Compiled:
        task = Task(model, self.options.precision, batches if self.options.precision == "int8" else ())
        try:
            return self.options.compile(task, batches[0])
        except CheckFailed as failure:
            if not callable(failure.compiled):
                raise
            return failure.compiled

    def _bound(self, module: fx.GraphModule, batches: Sequence[Inputs], weights: Collection[str]) -> Compiled:
        """rowforge takes a model that holds its weights."""
        graph, arguments = module.graph, module.graph.find_nodes(op="placeholder")
        inputs = [at for at, node in enumerate(arguments) if node.name not in weights]
        with graph.inserting_before(arguments[-1].next if arguments else None):
            for node, weight in zip(arguments, batches[0], strict=True):
                if node.name in weights:
                    module.register_buffer(f"weight_{node.name}", weight)
                    node.replace_all_uses_with(graph.get_attr(f"weight_{node.name}"))
                    graph.erase_node(node)
        module.recompile()
        fast = self.compile_model(module.eval(), [tuple(batch[at] for at in inputs) for batch in batches])
        return lambda *values: fast(*map(values.__getitem__, inputs))
