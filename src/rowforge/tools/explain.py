"""Compiles a source for `show`, to say how it runs."""

import torch

from rowforge.core.errors import BadInput, CaptureError, CheckFailed
from rowforge.readers import Graph
from rowforge.runtime.plan import Plan
from rowforge.tools.memory import within_memory
from rowforge.tools.precision import Task
from rowforge.tools.profile import Profile, profile
from rowforge.tools.run import Options
from rowforge.tools.sources import Source
from rowforge.tools.workload import rotation


def explain(source: Source, graph: Graph, options: Options, *, timed: bool = False) -> tuple[Plan, Profile | None]:
    with within_memory():
        workload = source.bind(graph)
        fast = options.compile(Task.of(workload, options.precision), workload.inputs(0))
        threads = options.threads or torch.get_num_threads()
        return fast.explain(), profile(fast, rotation(workload.inputs), workload.device, threads) if timed else None


def explain_if_possible(source: Source, graph: Graph, options: Options) -> tuple[Plan | None, list[str]]:
    """A graph that is too large for this machine, or made for a GPU that it lacks, can still be drawn."""
    try:
        return explain(source, graph, options)[0], []
    except (BadInput, CaptureError, CheckFailed) as error:
        return None, [f"It is drawn as it was read, without regions, because it can't be compiled here. {error}"]
