"""The far side of a trial: compiles a graph and runs it, in a process that is free to crash or hang."""

import multiprocessing
import operator
import signal
import warnings
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.trees import map_leaves
from rowforge.readers.listing import Ref
from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.static import substitute
from rowforge.tools.timing import Timing, alternate
from rowforge.torch_compat import tree_leaves

_GRACE_S = 30


@dataclass(frozen=True)
class Job:
    """A case as plain data, since graphs don't pickle. Its tensors are in a file."""

    steps: list[tuple[Any, ...]]  # Each node's kind, target, name, arguments and keywords.
    file: Path

    @classmethod
    def of(cls, case: Case, file: Path) -> "Job":
        file.unlink(missing_ok=True)  # The last one may still be mapped.
        torch.save((case.weights, case.batches), file)
        steps = [
            (x.op, str(x.target), x.name, *substitute((x.args, x.kwargs), lambda y: Ref(y.name), case.device))
            for x in case.graph.nodes
        ]
        return cls(steps, file)

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        made: dict[Any, fx.Node] = {}
        for kind, target, name, *given in self.steps:
            args, kwargs = map_leaves(lambda x: made[x] if isinstance(x, Ref) else x, given)
            made[Ref(name)] = graph.create_node(
                kind, _operator(target) if kind == "call_function" else target, args, kwargs, name
            )
        return fx.GraphModule({}, graph)

    def arguments(self) -> tuple[list[str], list[tuple[Tensor, ...]]]:
        """The names of the weights, and all the arguments of each call."""
        weights, batches = torch.load(self.file, mmap=True)
        names = [name for kind, _, name, *_ in self.steps if kind == "placeholder"]
        return list(weights), [tuple(map((weights | batch).__getitem__, names)) for batch in batches]


def _operator(name: str) -> Any:
    return operator.getitem if name == str(operator.getitem) else operator.attrgetter(name)(torch.ops)


@dataclass(frozen=True)
class Raised:
    message: str
    batch: int


class Worker:
    def __init__(self, threads: int) -> None:
        multiprocessing.set_start_method(None, force=True)  # A compiler's own locks and pools get the usual one.
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        warnings.simplefilter("ignore")  # The log's last line is quoted after a crash.

    def find(self, backend: Backend) -> None:
        backend.find()

    def attempt(self, backend: Backend, job: Job, writes: bool, limit_s: float) -> float | Raised:
        """Leaves each call's outputs in the job's file, and returns the time to the first of them."""
        signal.alarm(int(limit_s) + _GRACE_S)  # Ends a hang even if the parent is killed.
        (weights, batches), module = job.arguments(), job.module()
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        results: list[Any] = []
        start = perf_counter()

        def copied(arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            named = zip(names, arguments, strict=True)
            return tuple(x if name in weights and not writes else x.clone() for name, x in named)

        try:
            self._compiled = backend.compile(module, list(map(copied, batches)), weights)
            for arguments in batches:
                torch.manual_seed(0)  # As the accuracy check does.
                outputs = tree_leaves(self._compiled(*copied(arguments)))
                results.append([x.detach().clone() if isinstance(x, Tensor) else repr(x) for x in outputs])
                if len(results) == 1:
                    compile_s = perf_counter() - start
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # A kernel's fault is raised only now.
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a back end raises.
            return Raised(f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:400]}", len(results))
        finally:
            signal.alarm(0)
        job.file.unlink()
        torch.save(results, job.file)
        return compile_s

    def time(self, name: str, job: Job, device: torch.device) -> dict[str, Timing]:
        """What the last attempt compiled, beside eager."""
        eager, (_, batches) = job.module(), job.arguments()
        eager(*batches[0])
        return alternate({name: self._compiled, "eager": eager}, batches, device)
