import os
import subprocess
import sys

import pytest

COMPILE_FOR_HOPPER = """
import torch
import torch.nn.functional as F
from triton.backends.compiler import GPUTarget

from rowforge.capture.variants import capture
from rowforge.core.graph import derived_from, weights
from rowforge.gpu import fuse, launch, stage
from rowforge.rewrites import simplify


class Everything(torch.nn.Linear):
    def forward(self, v, x, ids):
        pooled = F.embedding_bag(ids, self.weight, mode="mean") + self.weight[ids[:, 0]]
        pooled = pooled + F.embedding(ids[:, 1], self.weight) + F.embedding(ids[:, 2], self.weight).tanh().softmax(1)
        attended = F.scaled_dot_product_attention(*[F.gelu(x.sin().sigmoid()).half().unsqueeze(1)] * 3)
        wide = F.linear(F.silu(x.cos().flatten(1).repeat(1, 4)), self.wide)
        products = v @ x @ x.mT, self.wide[:5, :8] @ (x[:, :8] + 1), wide, attended
        return products, super().forward(F.layer_norm(pooled, [16])).argmin(-1)


model, cpu = Everything(16, 40), torch.device("cpu")
model.register_buffer("wide", torch.randn(512, 576).bfloat16())
inputs = torch.randn(5, 4, 9).bfloat16(), torch.randn(5, 9, 16).bfloat16(), torch.randint(40, (5, 3))
graph = simplify(capture(model, inputs, {}, model(*inputs), None).variants[0].graph)
graph = stage.prepare(graph, cpu, pack=True, fp8=True)
for kernel in fuse.Fusion(graph, derived_from(graph, weights(graph)), cpu).kernels:
    assert launch.compile_for(kernel.source, GPUTarget("cuda", 90, 32)).asm["cubin"]
    print(kernel.source.name)
"""


def test_every_kind_of_kernel_compiles_for_hopper(tmp_path):
    """The interpreter accepts code that the compiler doesn't."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE_FOR_HOPPER], env=environment, capture_output=True, text=True)
    kinds = {"attention", "bags", "checked", "embeddings", "gram", "mix", "nearest", "rowwise"}
    assert set(done.stdout.split()) == kinds, done.stderr
