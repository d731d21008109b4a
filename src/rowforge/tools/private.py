"""The private parts of torch that the commands use."""

from importlib import import_module
from typing import Any


def import_tracer() -> None:
    import_module("torch._dynamo")


def set_inductor_freezing(freezing: bool) -> None:
    """For the whole process: Dynamo reads `freezing` before `torch.compile`'s own options apply."""
    from torch._inductor import config

    config.freezing = freezing


def compiled_frames() -> int:
    """How many frames Dynamo has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"]


def aot_compile(program: Any, path: str, callers: int) -> Any:
    """AOTInductor's runner, whose `run` takes and returns lists of tensors. A .pt2 would copy the weights twice."""
    from torch._C._aoti import AOTIModelContainerRunnerCpu
    from torch._inductor import aot_compile

    library = aot_compile(program.module(), *program.example_inputs, options={"aot_inductor.output_path": path})
    return AOTIModelContainerRunnerCpu(str(library), callers)
