import pytest
import torch
from harness import Lambda, assert_matches_eager, captured, floats
from torch import nn

from rowforge.rewrites import optimize, simplify


def chunked(function, join=torch.cat):
    return Lambda(lambda m, x: join([function(m, part) for part in x.chunk(3)]), layer=nn.Linear(4, 4))


def is_rejoined(model):
    assert_matches_eager(model, floats([4]), batches=(2, 11, 12, 131))
    graph = optimize(simplify(captured(model, floats([4])(11)).variants[0].graph))
    return not graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default)


def test_chunks_of_the_batch_that_are_treated_alike_are_one_batch_again():
    assert is_rejoined(chunked(lambda m, x: (m.layer(x).relu() + x).softmax(1)))


@pytest.mark.parametrize(
    "model",
    [
        chunked(lambda m, x: x.softmax(0)),
        chunked(lambda m, x: x - x.mean(0)),
        chunked(lambda m, x: x * x.shape[0]),
        chunked(lambda m, x: x * 2, lambda parts: torch.cat(parts[::-1])),
        chunked(lambda m, x: x * 2, lambda parts: torch.cat(parts[:2])),
        chunked(lambda m, x: x, lambda parts: torch.cat([part * at for at, part in enumerate(parts)])),
        chunked(lambda m, x: x, lambda parts: torch.cat([parts[0] * 0, *(part * part for part in parts[1:])])),
    ],
    ids=["softmax", "mean", "size", "reversed", "some", "unalike", "literal"],
)
def test_other_chunks_stay_apart(model):
    assert not is_rejoined(model)
