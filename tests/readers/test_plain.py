"""Operators of one vendor or device give, when read, what the real ones give."""

import pytest
import torch
import torch._inductor.inductor_prims
import torch.ao.quantization.fx._decomposed
from printing import assert_computes, traced, written
from torch.nn import functional

from rowforge.core.errors import BadInput

quantized = torch.ops.quantized_decomposed
LINEAR = "torch.ops.onednn.qlinear_prepack(b, [3, 4]), c, d"
CONVOLUTION = "torch.ops.onednn.qconv_prepack(b, c, 0.1, 3, [1, 1], [1, 1], [1, 1], 1, [3, 4, 4, 4]), c, d"
MATRICES = [(3, 4), (5, 4)]


def assert_reads_as(read, call, *arguments, tolerance=1e-5):
    """`call` is source text over a, b, c and d, which is both read as a dump and run."""
    names = dict(zip("abcd", arguments, strict=False))
    kinds = {torch.float32: "f32", torch.int8: "i8", torch.uint8: "u8", torch.int64: "i64"}
    signature = ", ".join(f'{name}: "{kinds[x.dtype]}{list(x.shape)}"' for name, x in names.items())
    (graph,) = read(written(signature, f"return {call}"))
    assert {node.target.namespace for node in graph.traced.nodes if hasattr(node.target, "namespace")} == {"aten"}
    torch.testing.assert_close(graph.module(*arguments), eval(call, {"torch": torch}, names), atol=tolerance, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        ("_linear_pointwise.default(a, b, c, 'gelu', [], 'tanh')", [(3, 4), (5, 4), (5,)]),
        ("_linear_pointwise.binary(a, d, b, c, 'add')", [(3, 4), (5, 4), (5,), (3, 5)]),
        ("_convolution_pointwise.default(a, b, c, [1, 1], [2, 2], [1, 1], 1, 'hardtanh', [0.0, 6.0], '')",
         [(2, 3, 6, 6), (4, 3, 3, 3), (4,)]),
        ("_convolution_pointwise.binary(a, d, b, c, [0, 0], [1, 1], [1, 1], 1, 'add', 1.0, 'relu', [], '')",
         [(2, 3, 4, 4), (4, 3, 3, 3), (4,), (2, 4, 2, 2)]),
    ],
)  # fmt: skip
def test_mkldnn(read, call, shapes):
    torch.manual_seed(0)
    assert_reads_as(read, f"torch.ops.mkldnn.{call}", *map(torch.randn, shapes))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (f"qlinear_pointwise.default(a, 0.1, 3, {LINEAR}, None, 1.0, 0, torch.float32, 'relu', [], '')", MATRICES),
        (f"qlinear_pointwise.binary(a, 0.1, 3, {LINEAR}, c.repeat(3, 1), c, 1.0, 0, torch.float32, 1.0, 0, "
         "'add', 1.0, 'relu', [], '')", MATRICES),
        (f"qconv_pointwise.default(a, 0.1, 3, {CONVOLUTION}, None, [1, 1], [1, 1], [1, 1], 1, 1.0, 0, torch.float32, "
         "'none', [], '')", [(3, 4, 4, 4), (5, 4, 3, 3)]),
    ],
)  # fmt: skip
def test_onednn(read, call, shapes):
    torch.manual_seed(0)
    x, weight = torch.randint(100, shapes[0], dtype=torch.uint8), torch.randint(-60, 60, shapes[1], dtype=torch.int8)
    scales, zeros = torch.rand(5) / 50, torch.zeros(5, dtype=torch.int64)
    assert_reads_as(read, f"torch.ops.onednn.{call}", x, weight, scales, zeros, tolerance=1e-4)


def test_quantization(read):
    def function(x, scales, zeros):
        tensor, channel = (0.01, 3, 0, 255, torch.uint8), (scales, zeros, 0, -128, 127, torch.int8)
        y = quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *tensor), *tensor)
        return y, quantized.dequantize_per_channel(quantized.quantize_per_channel(x, *channel), *channel)

    sample = traced(function, torch.randn(3, 5), torch.rand(3) / 20 + 0.01, torch.tensor([0, 1, -2]))
    assert_computes(read(sample.text)[0], sample)


@pytest.mark.parametrize(
    "call",
    [
        "flash_attention.default(q, k, v, 0.0, True, scale = 0.5)",
        "efficient_attention.default(q, k, v, None, True, 0.0, True, scale = 0.5)",
        "cudnn_attention.default(q, k, v, None, True, 0.0, True, scale = 0.5)",
    ],
)
def test_a_cuda_dump_runs_on_the_cpu(read, call):
    pasted = written(
        ", ".join(f'{name}: "f32[2, 3, 5, 4][60, 20, 4, 1]cuda:1"' for name in "qkv"),
        f"results = aten._scaled_dot_product_{call}",
        "one = aten.ones.default([], device = device(type='cuda', index=1))",
        "return (results[0].cuda().to('cuda:1') + one,)",
    )
    assert str(read(pasted)[0].device) == "cuda:1"
    (graph,) = read(pasted, device="cpu")
    expected = functional.scaled_dot_product_attention(*graph.arguments(), is_causal=True, scale=0.5) + 1
    torch.testing.assert_close(graph.module(*graph.arguments())[0], expected)


def test_large_half_precision_products_are_widened_on_a_cpu_without_them(read, monkeypatch):
    monkeypatch.setattr("rowforge.readers.retarget.cpu_multiplies", lambda _: False)
    pasted = written('x: "bf16[64, 64][64, 1]cuda:0", w: "bf16[64, 64]"', "return (x @ w, x[:1] @ w)")
    (graph,) = read(pasted, device="cpu")
    x, w = graph.arguments()
    assert any("1 large products" in note for note in graph.notes)
    torch.testing.assert_close(graph.module(x, w), (x @ w, x[:1] @ w))


def test_a_cpu_dump_is_retargeted_to_cuda(read):
    (graph,) = read(written('x: "f32[2][1]cpu"', "return (x + torch.ones(2, device = 'cpu'),)"), device="cuda")
    assert "device(type='cuda')" in graph.module.code and "cpu" not in graph.module.code
    if not torch.cuda.is_available():
        with pytest.raises(BadInput, match="--device cpu"):
            graph.arguments()


def test_inductors_random_numbers_follow_the_seed(read):
    (graph,) = read(
        written(
            'x: "f32[50]"',
            "seeds = torch.ops.prims.inductor_seeds.default(1, device(type='cpu'))",
            "seed = torch.ops.prims.inductor_lookup_seed.default(seeds, 0)",
            "return (torch.ops.prims.inductor_random.default([50], seed, 'rand') + x,)",
        )
    )
    torch.manual_seed(3)
    (drawn,) = graph.module(torch.zeros(50))
    torch.manual_seed(3)
    assert torch.equal(drawn, torch.rand(50))


def test_inductors_pooling_and_masked_indexing(read):
    def function(x, ids):
        window = [2, 1], [1, 0], [1, 2]
        values, offsets = torch.ops.prims._low_memory_max_pool_with_offsets(x, [3, 2], *window, False)
        indices = torch.ops.prims._low_memory_max_pool_offsets_to_indices(offsets, [3, 2], [7, 6], *window)
        mask = (ids < 2)[:, None, None, None]
        picked = torch.ops.aten._unsafe_masked_index(x, mask, [ids], 0)
        return values, offsets, indices, torch.ops.aten._unsafe_masked_index_put_accumulate(x, mask, [ids], picked)

    sample = traced(function, torch.randn(2, 3, 7, 6), torch.tensor([1, 5, 1]))
    assert "_low_memory_max_pool" in sample.text
    assert_computes(read(sample.text)[0], sample)


def test_cudas_autocast_is_written_out(read):
    (graph,) = read(
        written(
            'x: "f32[4, 3]", w: "f32[3, 3]"',
            'y: "bf16[4, 3]" = x @ w',
            'z: "f32[4, 3]" = y.softmax(-1)',  # The CPU's autocast would leave this in bf16.
            "return (z,)",
        )
    )
    x, w = graph.arguments()
    assert torch.equal(graph.module(x, w)[0], (x.bfloat16() @ w.bfloat16()).float().softmax(-1))


def test_results_that_have_names_keep_them(read):
    assert_reads_as(read, "torch.max(a, dim=1).values + torch.sort(a).indices[:, 0]", torch.randn(3, 4))
    (graph,) = read(written('a: "f32[3, 4]"', "return torch.max(a, dim=1)"))
    torch.testing.assert_close(graph.module(x := torch.randn(3, 4)), tuple(x.max(1)))
