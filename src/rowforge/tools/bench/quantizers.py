"""The peers' own ways to int8 and FP8, each with its usual recipe."""

import copy
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rowforge.runtime.cpus import has_vnni
from rowforge.tools.bench.jobs import Flat, Job
from rowforge.torch_compat import tensors_of

_SMALLEST_FP8, _FP8_ALIGNED = 512, 16  # Smaller layers get slower.
_linear = F.linear


def _saturates() -> bool:
    """Without VNNI, the peers add pairs of products in 16 bits, and are right only if one factor has seven."""
    return not has_vnni()


def int8_module(job: Job, flat: Flat) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    recipe = x86.get_default_x86_inductor_quantization_config(reduce_range=_saturates())
    # Set globally, it would also quantize the operands of elementwise products, which makes a cross layer slower.
    quantizer = x86.X86InductorQuantizer().set_function_type_qconfig(F.linear, recipe)
    # torchao 0.17 finds no linear layer in a graph that wasn't exported strictly.
    observed = prepare_pt2e(torch.export.export(flat, flat.example, strict=True).module(), quantizer)
    for batch in job.task.calibration:
        observed(*tensors_of(batch))
    quantized = convert_pt2e(observed)
    if not any("dequantize_per_channel" in str(node.target) for node in quantized.graph.nodes):
        raise RuntimeError("its quantizer left every weight in float32")
    return quantized


def int8_onnx(path: Path, calibration: Iterable[dict[str, Any]]) -> Path:
    from onnxruntime.quantization import QuantType, quantize_static

    feeds, quantized = iter(calibration), path.with_stem("int8")
    quantize_static(
        path,
        quantized,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        op_types_to_quantize=["Gemm", "MatMul"],
        per_channel=True,
        reduce_range=_saturates(),
        activation_type=QuantType.QUInt8,
        use_external_data_format=True,
    )
    return quantized


def fp8_module(job: Job) -> nn.Module:
    """torchao's FP8 with a scale for each row. By itself it finds only `nn.Linear`, and doesn't follow autocast."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # Inductor's settings stay as the bfloat16 peer has them.
    recipe = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    model = copy.deepcopy(job.model)
    with _LinearWeights() as found:
        model(*job.inputs)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in found.ids and all(n >= _SMALLEST_FP8 and not n % _FP8_ALIGNED for n in weight.shape):
                layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
                layer.weight = nn.Parameter(weight.bfloat16(), requires_grad=False)
                quantize_(layer, recipe)
                setattr(module, name, layer.weight)
    F.linear = _as_autocast_would  # The process is this contender's own. A function mode would break Dynamo's graph.
    return model


class _LinearWeights(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _linear and torch.is_autocast_enabled(args[0].device.type):
            self.ids.update(map(id, args[1:2]))
        return func(*args, **kwargs or {})


def _as_autocast_would(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype is torch.bfloat16:
        input, bias = input.bfloat16(), None if bias is None else bias.bfloat16()
    return _linear(input, weight, bias)
