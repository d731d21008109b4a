"""rowforge and its peers, each set up as well as we know how. Peers get static shapes."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import rowforge
from rowforge.core.errors import BadInput
from rowforge.tools.machine import usable_cpus
from rowforge.tools.sources import Inputs
from rowforge.torch_compat import aot_compile, set_inductor_freezing, tensors_of, tree_flatten, tree_unflatten


@dataclass(frozen=True)
class Job:
    model: nn.Module
    inputs: Inputs
    threads: int  # For each call.
    callers: int
    folder: Path  # Empty, and removed after the case.


def unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Runner:
    """Only `call` is timed, so a peer never pays for converting to and from its own types."""

    call: Callable[..., Any]
    feed: Callable[[Inputs], Inputs] = unchanged
    read: Callable[[Any], Any] = unchanged


@dataclass(frozen=True)
class Contender:
    build: Callable[[Job], Runner]
    needs: tuple[str, ...] = ()  # Modules, without which it is listed as missing.


def native(job: Job) -> Runner:
    return Runner(rowforge.compile(job.model, job.inputs))


def backend(job: Job, *, freeze: bool) -> Runner:
    # As a function: the name is found only where the package is installed.
    from rowforge.backend import backend

    return Runner(torch.compile(job.model, backend=backend, dynamic=False, options={"freeze": freeze}))


def use_inductor(*, freezing: bool) -> None:
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(freezing))
    set_inductor_freezing(freezing)


def inductor(job: Job, *, freezing: bool = True, **options: Any) -> Runner:
    use_inductor(freezing=freezing)
    # Random operators draw what eager draws, or no check could pass.
    return Runner(torch.compile(job.model, dynamic=False, options={"fallback_random": True, **options}))


def zentorch(job: Job) -> Runner:
    use_inductor(freezing=True)
    import zentorch  # noqa: F401  (registers the backend)

    return Runner(torch.compile(job.model, backend="zentorch", dynamic=False))


class Flat(nn.Module):
    """A model from tensors to tensors, which is all that exported programs take and return."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model = job.model
        self.taken = tree_flatten(job.inputs)
        self.returned = tree_flatten(job.model(*job.inputs))
        self.example = tensors_of(job.inputs)
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors_of(self.model(*self.rebuild(self.taken, tensors)))

    def read(self, outputs: Any) -> Any:
        return self.rebuild(self.returned, [torch.as_tensor(output) for output in outputs])

    @staticmethod
    def rebuild(like: tuple[list[Any], Any], tensors: Any) -> Any:
        leaves, spec = like
        rest = iter(tensors)
        return tree_unflatten([next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)


def arrays_of(tree: Any) -> list[Any]:
    return [tensor.contiguous().numpy() for tensor in tensors_of(tree)]


def aot_inductor(job: Job) -> Runner:
    use_inductor(freezing=True)
    flat = Flat(job)
    program = torch.export.export(flat, flat.example)
    runner = aot_compile(program, str(job.folder / "model.so"), job.callers)
    # The runner itself: the usual Python wrapper parses its calling convention anew on every call.
    return Runner(runner.run, lambda inputs: (list(tensors_of(inputs)),), flat.read)


def openvino(job: Job) -> Runner:
    # Importing OpenVINO reports the import, unless its telemetry package can't be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as ov

    flat = Flat(job)
    converted = ov.convert_model(torch.export.export(flat, flat.example))
    converted.reshape({index: list(tensor.shape) for index, tensor in enumerate(flat.example)})
    streams = max(1, min(job.callers, usable_cpus() // job.threads))
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # Or it picks bf16 wherever the CPU has it.
        "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
        "NUM_STREAMS": streams,
        "INFERENCE_NUM_THREADS": streams * job.threads,
    }
    compiled = ov.Core().compile_model(converted, "CPU", settings)
    caller = threading.local()

    def call(tensors: list[Any]) -> Any:
        if not hasattr(caller, "request"):
            caller.request = compiled.create_infer_request()
        return caller.request.infer(tensors, share_inputs=True, share_outputs=True)

    return Runner(
        call,
        lambda inputs: ([ov.Tensor(array, shared_memory=True) for array in arrays_of(inputs)],),
        lambda outputs: flat.read(outputs.to_tuple()),
    )


def onnx_runtime(job: Job) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    flat, path = Flat(job), job.folder / "model.onnx"
    names = [f"input{index}" for index in range(len(flat.example))]
    torch.onnx.export(flat, flat.example, path, input_names=names, dynamo=True, external_data=True, verbose=False)
    options = ort.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = [output.name for output in session.get_outputs()]
    return Runner(session.run, lambda inputs: (outputs, dict(zip(names, arrays_of(inputs), strict=True))), flat.read)


PEERS = {
    "eager": Contender(lambda job: Runner(job.model)),
    "inductor": Contender(inductor),
    "max-autotune": Contender(partial(inductor, max_autotune=True, cpp_wrapper=True)),
    "aotinductor": Contender(aot_inductor),
    "zentorch": Contender(zentorch, needs=("zentorch",)),
    "openvino": Contender(openvino, needs=("openvino",)),
    "onnxruntime": Contender(onnx_runtime, needs=("onnxruntime", "onnx", "onnxscript")),
    "torch.compile": Contender(partial(inductor, freezing=False)),
}
OURS = {
    "rowforge": Contender(native),
    "backend-frozen": Contender(partial(backend, freeze=True)),
    "backend-live": Contender(partial(backend, freeze=False)),
}
CONTENDERS = OURS | PEERS

# The peer that each of ours is measured against, besides the fastest.
BASELINES = {"rowforge": "inductor", "backend-frozen": "inductor", "backend-live": "torch.compile"}
_BACKEND_AND_RIVAL = ("backend-frozen", "backend-live", "torch.compile")


def choose(names: str | None, *, backend: bool) -> tuple[str, ...]:
    """The contenders in a comma-separated list, or the usual ones."""
    usual = [name for name in CONTENDERS if name not in _BACKEND_AND_RIVAL]
    chosen = usual if names is None else [name.strip().lower() for name in names.split(",")]
    if unknown := [name for name in chosen if name not in CONTENDERS]:
        raise BadInput(f"There is no contender {unknown[0]!r}. Choose from {', '.join(CONTENDERS)}.")
    return tuple(name for name in CONTENDERS if name in chosen or (backend and name in _BACKEND_AND_RIVAL))
