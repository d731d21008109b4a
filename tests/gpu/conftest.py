"""With a GPU these tests run on it. Without one, the same kernels run on the CPU under Triton's interpreter."""

import pytest
import torch

import rowforge
from rowforge.devices import Compiler
from rowforge.torch_compat import tree_map_only

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Function(torch.nn.Module):
    """`function(weights, *inputs)` as a model."""

    def __init__(self, function, shapes):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.randn(shape) * shape[-1] ** -0.5 for shape in shapes)

    def forward(self, *inputs):
        return self.function(self.weights, *inputs)


class Harness:
    device = DEVICE
    half = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # The interpreter can't multiply bfloat16.

    def model(self, function, *shapes):
        return Function(function, shapes).to(DEVICE).eval()

    def put(self, tree):
        return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), tree)

    def autocast(self, enabled=True):
        return torch.autocast(DEVICE.type, self.half, enabled=enabled)

    def matches_eager(self, model, draw, batches=(1, 37), autocast=False):
        """Compiles for `draw(6)`, and checks other sizes. Repeating them brings in the CUDA graphs."""
        with self.autocast(autocast):
            fast = rowforge.compile(model, self.put(draw(6)))
            repeats = 3 if DEVICE.type == "cuda" else 1
            fast.check(model, [self.put(draw(batch)) for batch in batches * repeats])
        return fast

    def steps(self, fast):
        return [line.step for line in fast.explain().steps]


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("triton")
    from rowforge.gpu.stage import stage

    if DEVICE.type == "cpu":
        monkeypatch.setattr("rowforge.rewrites.is_on_cpu", lambda _: False)
        monkeypatch.setattr(
            Compiler,
            "stage",
            lambda self, graph, **how: stage(graph, DEVICE, fp8=self.precision == "fp8", **how),
        )
    torch.manual_seed(0)
    return Harness()


@pytest.fixture
def real_gpu(gpu):
    if DEVICE.type != "cuda":
        pytest.skip("needs a GPU")
    return gpu
