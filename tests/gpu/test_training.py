import copy
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from gradients import GradientReference, differentiate, with_gradients
from torch import nn

from rowforge.backend import backend, training
from rowforge.core.errors import OutOfRange
from rowforge.models import dcn, dlrm, shape_tokenizer, wukong
from rowforge.torch_compat import with_aot_autograd


@pytest.fixture
def calls(gpu, monkeypatch):
    """Counts what the rewritten graphs call. Without a GPU, ATen takes Inductor's place."""
    from rowforge.backend.gpu import bags

    torch.compiler.reset()
    counted, inductor, merge = Counter(), training.with_inductor, bags._merge

    def remainder(module, inputs):
        counted.update(getattr(node.target, "__name__", node.target) for node in module.graph.nodes)
        if gpu.device.type == "cuda" or os.environ.get("ROWFORGE_TEST_INDUCTOR"):
            return inductor(module, inputs)
        return with_aot_autograd(module, inputs, (), fw_compiler=lambda graph, _: make_boxed_func(graph.forward))

    monkeypatch.setattr("rowforge.backend.inference.optimize", lambda graph, **_: graph)  # It is for the CPU alone.
    monkeypatch.setattr(training, "gpu_among", lambda _: gpu.device)
    monkeypatch.setattr(training, "with_inductor", remainder)
    monkeypatch.setattr(bags, "_merge", lambda *args: counted.update(["bags"]) or merge(*args))
    return counted


def assert_gradients_match(gpu, model, draw, batches=(6, 6), autocast=True):
    half, model = gpu.half if autocast else None, model.to(gpu.device)
    fast = torch.compile(model, backend=backend, fullgraph=True)
    reference = GradientReference.of(model, [gpu.put(draw(batch)) for batch in batches], half)
    verdict = reference.judge(with_gradients(model, fast, half))
    assert verdict.passed, verdict.reason


def test_wukong(gpu, calls):
    small = wukong.PRESETS["small"]
    seeds = iter(range(9))
    assert_gradients_match(gpu, wukong.build(small), lambda n: wukong.example_inputs(small, n, next(seeds)), (16, 16))
    assert (calls["gram"], calls["mixes"], calls["matmul"]) == (4, 6, 0)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_frozen_encoder_under_its_adapter_never_reaches_inductor(gpu, calls, freeze):
    config = replace(shape_tokenizer.PRESETS["small"], points=24, blocks=2)
    encoder = shape_tokenizer.build(config).tokenizer.encoder
    model = nn.Sequential(encoder, nn.Linear(config.width, 8), nn.Tanh()).to(gpu.device)
    fast = torch.compile(model, backend=backend, options={"freeze": freeze})

    def gradients(model, run, half):
        return lambda x: differentiate(model, run, half, [x])

    double, batches = copy.deepcopy(model).double(), [gpu.put((torch.randn(2, 24, 6) / 8,)) for _ in range(3)]
    reference = GradientReference(gradients(model, model, gpu.half), gradients(double, double, None), batches)
    assert (verdict := reference.judge(gradients(model, fast, gpu.half))).passed, verdict.reason
    assert calls["linear"] == 1 and not calls["scaled_dot_product_attention"]


@pytest.mark.parametrize("kind", [dlrm, dcn])
def test_the_bags_of_a_ranker_are_merged(gpu, calls, kind):
    small, seeds = kind.PRESETS["small"], iter(range(9))
    assert_gradients_match(gpu, kind.build(small), lambda n: kind.example_inputs(small, n, next(seeds)), autocast=False)
    assert calls["bags"] and not calls["embedding_bag"]


@pytest.mark.parametrize(
    "options", [{"mode": "mean"}, {"mode": "sum", "padding_idx": -2}, {"mode": "sum", "include_last_offset": True}]
)
def test_every_kind_of_bag(gpu, calls, options):
    def function(tables, ids, offsets, matrix):
        ragged = [F.embedding_bag(ids, table, offsets, **options) for table in (tables[0], tables[1], tables[0])]
        return ragged[0] * ragged[1] + ragged[2].tanh(), F.embedding_bag(matrix[:, 1:], tables[2], **options)

    def draw(_):
        offsets = torch.tensor([0, 0, 3, 23, 23, 30], dtype=torch.int32)
        return torch.randint(5, (30,), dtype=torch.int32), offsets, torch.randint(9, (4, 3))

    assert_gradients_match(gpu, gpu.model(function, (5, 6), (7, 6), (9, 20)), draw, autocast=False)
    assert calls["bags"] == 2


def test_an_id_out_of_range_raises_and_the_next_step_works(gpu, calls):
    model = nn.Sequential(nn.EmbeddingBag(5, 8), nn.Linear(8, 1)).to(gpu.device)
    fast = torch.compile(model, backend=backend, dynamic=True)
    with pytest.raises(OutOfRange, match="id 5"):
        fast(gpu.put(torch.tensor([[0, 5]])))
    fast(gpu.put(torch.tensor([[0, 4]]))).sum().backward()
    assert model[0].weight.grad.any(1).tolist() == [True, False, False, False, True]


def test_sibling_linears_are_merged_and_padded(gpu, calls, monkeypatch):
    from rowforge.backend.gpu import functions

    monkeypatch.setattr(functions, "LARGE_WEIGHT", 800)

    def function(w, x):
        first, second = F.linear(x, w[0], w[1]).relu_(), F.linear(x, w[2], w[3])
        unused = F.linear(x, w[4], w[1]).argmax(-1)
        return first.view(-1).tanh(), F.linear(second, w[5]), unused.sum() * 0

    model = gpu.model(function, (11, 21), (11,), (19, 21), (19,), (11, 21), (10, 19))
    assert_gradients_match(gpu, model, lambda n: (torch.randn(n, 3, 21),), (6, 9))
    assert calls["linears"] == 4 and calls["linear"] == 2


def test_mixes_in_either_spelling_share_one_padded_input(gpu, calls):
    def function(w, x):
        return w[0] @ x, F.linear(x.permute(0, 2, 1), w[1], w[2]).view(-1), torch.matmul(w[3], x)

    model = gpu.model(function, (5, 13), (140, 13), (140,), (3, 13))
    assert_gradients_match(gpu, model, lambda n: (torch.randn(n, 13, 72),))
    assert (calls["mixes"], calls["aligned"]) == (1, 1)


def test_a_gram_reads_gathered_parts_and_rows_are_summed_by_segments(gpu, calls):
    def function(_, v, users, ads, ids):
        x = torch.cat([users.index_select(0, ids), ads], 1)
        return torch.bmm(torch.bmm(v, x), x.mT), users.flatten(1)[ids - 4].tanh()

    def draw(n):
        return torch.randn(n, 3, 14) / 8, torch.randn(4, 9, 40), torch.randn(n, 5, 40), torch.randint(3, (n,))

    assert_gradients_match(gpu, gpu.model(function), draw, (2, 40))
    assert (calls["gram"], calls["gather"], calls["cat"]) == (2, 4, 0)


def test_nothing_is_moved_across_no_grad_or_a_write(gpu, calls):
    def function(w, v, x):
        y = x * 1
        first = w[0] @ y
        y = y.clone()
        second = w[0] @ y.mul_(2)
        with torch.no_grad():
            third = w[1] @ x
        return first, second, third * (w[0] @ x), v @ x @ x.detach().mT

    model = gpu.model(function, (5, 13), (5, 13))
    assert_gradients_match(gpu, model, lambda n: (torch.randn(n, 3, 13), torch.randn(n, 13, 16)))
    assert (calls["mixes"], calls["gram"]) == (2, 0)


@pytest.mark.parametrize(("batch", "rows", "columns", "width"), [(0, 8, 8, 8), (3, 8, 24, 8), (5, 136, 200, 128)])
def test_summed_products(gpu, monkeypatch, batch, rows, columns, width):
    from rowforge.backend.gpu import kernels

    monkeypatch.setattr(kernels, "_PROGRAMS", 3)
    left, right = (gpu.put(torch.randn(batch, n, width).to(gpu.half)) for n in (rows, columns))
    expected = (left.double() @ right.double().mT).sum(0).float()
    torch.testing.assert_close(kernels.summed_products(left, right), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("rows", "count", "width"), [(0, 3, 5), (1, 1, 1), (9, 12, 2100), (300, 2, 70)])
def test_segment_sums(gpu, rows, count, width):
    from rowforge.backend.gpu import kernels

    x, ids = gpu.put((torch.randn(rows, width), torch.randint(count, (rows,))))
    expected = x.new_zeros(count, width).index_add(0, ids, x)
    torch.testing.assert_close(kernels.segment_sums(x, *kernels.segments(ids, count)), expected, atol=1e-4, rtol=1e-4)


COMPILE_FOR_HOPPER = """
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from rowforge.backend.gpu import bags, kernels
from rowforge.gpu import launch

hopper = GPUTarget("cuda", 90, 32)
for kernel, types, constants in [
    (kernels.sum_segment, "*bf16 *bf16 *i64 *i64 i32 i32 i32", (16, 256)),
    (kernels.sum_products, "*fp32 *bf16 *bf16 i32", (416, 768, 128, 128, 128, 128, 64)),
]:
    names, types = kernel.arg_names, types.split()
    signature = dict(zip(names, types + ["constexpr"] * len(constants)))
    assert triton.compile(ASTSource(kernel, signature, dict(zip(names[len(types) :], constants))), hopper).asm["cubin"]

graph, bags.binary = torch.fx.Graph(), lambda source, _: launch.compile_for(source, hopper)
table, ids = graph.placeholder("table"), graph.placeholder("ids")
table.meta["example_value"], ids.meta["example_value"] = torch.ones(5, 24), torch.ones(3).long()
for offsets in (ids, None):
    bag = {"weight": table, "input": ids, "offsets": offsets, "padding_idx": None, "mode": "mean"}
    assert bags._Spread([bag, bag])._binary.asm["cubin"]
"""


def test_the_backward_kernels_compile_for_hopper():
    pytest.importorskip("triton")
    environment = {name: given for name, given in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", COMPILE_FOR_HOPPER], env=environment, check=True)
