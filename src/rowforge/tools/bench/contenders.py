"""rowforge and its peers, each set up as well as we know how. Peers get static shapes."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rowforge.core.errors import BadInput
from rowforge.runtime.cpus import usable_cpus
from rowforge.tools.bench import quantizers
from rowforge.tools.bench.cases import PRECISIONS
from rowforge.tools.bench.jobs import Contender, Flat, Job, Runner
from rowforge.torch_compat import aot_compile, set_inductor_freezing, tensors_of


def native(job: Job) -> Runner:
    return Runner(job.task.compile(job.inputs))


def backend(job: Job, *, freeze: bool) -> Runner:
    # As a function: the name is found only where the package is installed.
    from rowforge.backend import backend

    return Runner(torch.compile(job.model, backend=backend, dynamic=False, options={"freeze": freeze}))


def use_inductor(*, freezing: bool) -> None:
    os.environ["TORCHINDUCTOR_FREEZING"] = str(int(freezing))
    set_inductor_freezing(freezing)


def inductor(job: Job, *, freezing: bool = True, **options: Any) -> Runner:
    use_inductor(freezing=freezing)
    # Random operators draw what eager draws, or no check could pass. CUDA graphs are all that "reduce-overhead" adds.
    options |= {"fallback_random": True, "triton.cudagraphs": job.device.type == "cuda"}
    return Runner(torch.compile(job.model, dynamic=False, options=options))


def max_autotune(job: Job) -> Runner:
    return inductor(job, max_autotune=True, cpp_wrapper=job.device.type == "cpu")


def torchao(job: Job, compile: Callable[[Job], Runner] = inductor) -> Runner:
    if job.precision == "fp8":
        return compile(replace(job, model=quantizers.fp8_module(job)))
    flat = Flat(job)
    return Runner(compile(replace(job, model=quantizers.int8_module(job, flat))).call, tensors_of, flat.read)


def zentorch(job: Job) -> Runner:
    use_inductor(freezing=True)
    import zentorch  # noqa: F401  (registers the backend)

    return Runner(torch.compile(job.model, backend="zentorch", dynamic=False))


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
        "INFERENCE_PRECISION_HINT": "bf16" if job.precision == "bf16" else "f32",  # Unasked, it picks for itself.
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
    if job.precision == "int8":
        feeds = [dict(zip(names, arrays_of(batch), strict=True)) for batch in job.task.calibration]
        path = quantizers.int8_onnx(path, feeds)
    options = ort.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = [output.name for output in session.get_outputs()]
    return Runner(session.run, lambda inputs: (outputs, dict(zip(names, arrays_of(inputs), strict=True))), flat.read)


_ONNX = "onnxruntime", "onnx", "onnxscript"
PEERS = {
    "eager": Contender(lambda job: Runner(job.model)),
    "inductor": Contender(inductor),
    "max-autotune": Contender(max_autotune),
    "aotinductor": Contender(aot_inductor, gpu=False),
    "zentorch": Contender(zentorch, ("zentorch",), gpu=False),
    "openvino": Contender(openvino, ("openvino",), ("bf16",), gpu=False),
    "onnxruntime": Contender(onnx_runtime, _ONNX, ("int8",), autocasts=False, gpu=False),
    "torchao": Contender(torchao, ("torchao",), ("int8", "fp8")),
    "torchao-autotune": Contender(partial(torchao, compile=max_autotune), ("torchao",), ("int8",), gpu=False),
    "torch.compile": Contender(partial(inductor, freezing=False)),
}
OURS = {
    "rowforge": Contender(native, precisions=("bf16", "int8", "fp8")),
    "backend-frozen": Contender(partial(backend, freeze=True)),
    "backend-live": Contender(partial(backend, freeze=False)),
}
CONTENDERS = OURS | PEERS

# The peer that each of ours is measured against, besides the fastest.
BASELINES = {"rowforge": "inductor", "backend-frozen": "inductor", "backend-live": "torch.compile"}
_BACKEND_AND_RIVAL = ("backend-frozen", "backend-live", "torch.compile")


def choose(names: str | None, device: str, precision: str, *, backend: bool) -> tuple[str, ...]:
    """The contenders in a comma-separated list, or the usual ones."""
    if precision not in (known := PRECISIONS[device]):
        raise BadInput(f"On {device}, --precision is one of {', '.join(known)}, not {precision!r}.")
    able = [name for name, contender in CONTENDERS.items() if contender.gpu or device == "cpu"]
    able = [name for name in able if not name.startswith("torchao") or precision in CONTENDERS[name].precisions]
    # On a GPU, max-autotune takes minutes to choose the library's products again.
    unusual = (*_BACKEND_AND_RIVAL, *(() if device == "cpu" else ("max-autotune",)))
    usual = [name for name in able if name not in unusual]
    chosen = usual if names is None else [name.strip().lower() for name in names.split(",")]
    if unknown := [name for name in chosen if name not in able]:
        raise BadInput(
            f"There is no contender {unknown[0]!r} on {device} at {precision}. Choose from {', '.join(able)}."
        )
    return tuple(name for name in able if name in chosen or (backend and name in _BACKEND_AND_RIVAL))
