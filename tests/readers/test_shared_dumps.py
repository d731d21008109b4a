"""The four real dumps, as they were pasted."""

import pytest
import torch

import rowforge
from rowforge.tools.summary import summarize


def first(shared, name, **options):
    return rowforge.read(shared / "dumps" / f"{name}.txt", **options)[0]


def shapes(graph):
    return [None if x is None else tuple(x.shape) for x in graph.module(*graph.arguments())]


def test_dlrm_has_two_graphs_whose_ids_follow_the_batch(shared):
    graphs = rowforge.read(shared / "dumps" / "dlrm.txt", batch=3, device="meta")
    assert [shapes(graph) for graph in graphs] == [[(3, 1)]] * 2
    assert [tuple(x.shape) for x in graphs[0].inputs()] == [(3, 512), (8, 3), *[(300,)] * 8]
    assert any("_tensor_constant0" in note and "stand-ins" in note for note in graphs[0].notes)


@pytest.mark.slow
def test_dlrm_scores_vary(shared):
    model, inputs = first(shared, "dlrm", batch=64).as_model()
    (scores,) = model(*inputs)
    assert (scores > 0).float().mean() > 0.5 and scores.std() > 0.1 * scores.mean()


def test_wukong_recovers_its_arguments_and_autocast(shared):
    graph = first(shared, "wukong", device="meta")
    summary = summarize(graph)
    assert (len(graph.arguments()), summary.weight_tensors, summary.weights) == (180, 174, 1_317_989_728)
    assert round(summary.flops / 1e12, 1) == 11.7
    assert any("autocast" in note for note in graph.notes)


def test_wukong_keeps_widths_that_equal_its_batch(shared):
    graph = first(shared, "wukong", batch=2, device="meta")
    assert summarize(graph).weights == 1_317_989_728
    assert [shape[0] for shape in shapes(graph)] == [2] * 12


def test_the_shape_tokenizer_loses_one_output(shared):
    graph = first(shared, "shape_tokenizer", batch=1, device="meta")
    found = shapes(graph)
    assert (len(graph.arguments()), len(found), found.count(None)) == (184, 14, 1)
    assert (found[0], found[2], found[9], found[13]) == ((1, 642, 2048), None, (512, 32), (2048, 2048))
    assert any("Output 2" in note and "true_graph_0" in note for note in graph.notes)
    assert str(first(shared, "shape_tokenizer").device) == "cuda:7"


@pytest.mark.slow
def test_dcn_fills_the_range_of_every_int8_activation(shared):
    model, inputs = first(shared, "dcn", batch=16).as_model()
    interpreter = torch.fx.Interpreter(model, garbage_collect_values=False)
    interpreter.run(*inputs)
    computed = [x for node, x in interpreter.env.items() if node.op == "call_function" and torch.is_tensor(x)]
    activations = [x.float() for x in computed if x.dtype == torch.int8]
    assert len(activations) == 8
    for x in activations:
        assert x.std() > 10 and (x.abs() >= 127).float().mean() < 0.02
