import pytest
import torch
import torch.nn.functional as F

import rowforge
from rowforge.capture.variants import capture
from rowforge.core.errors import Unsupported
from rowforge.devices import Compiler
from rowforge.runtime.model import CompiledModel

PRODUCERS = {
    "row_scale": lambda w, x: F.silu(x),
    "bound_scale": lambda w, x: F.silu(F.layer_norm(x, [600], 30 * w[2], w[3])),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", PRODUCERS)
def test_each_row_is_quantized_by_its_producer_to_its_own_scale(gpu, scale):
    def layer(w, x):
        return F.linear(PRODUCERS[scale](w, x).bfloat16(), w[0].bfloat16(), w[1].bfloat16())

    model = gpu.model(layer, (520, 600), (520,), (600,), (600,))
    x = gpu.put(torch.randn(6, 600) * torch.tensor([1, 1e4, 30, 0, 1, 1])[:, None])
    x[4, model.weights[2].argmax()], x[5, 7] = 1e4, torch.nan  # The first is as large as a norm lets a value be.
    with torch.no_grad():
        expected = model(x)
    fast = CompiledModel(capture(model, (x,), {}, expected, None), Compiler("fp8").stage)
    assert gpu.steps(fast)[:2] == ["rowwise", "scaled_linear"] and scale in fast.explain().steps[0].detail
    errors = (fast(x) - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    # The interpreter rounds to FP8 by its own rules, and turns NaN into a number.
    assert errors[:5].max() < (0.06 if x.is_cuda else 0.25) and (errors[5].isnan() or not x.is_cuda)
    assert fast(x[:0]).shape == (0, 520)


def test_fp8_without_a_gpu_says_what_it_needs():
    with pytest.raises(Unsupported, match="NVIDIA GPU"):
        rowforge.compile(torch.nn.Linear(4, 4).eval(), (torch.randn(3, 4),), precision="fp8")
