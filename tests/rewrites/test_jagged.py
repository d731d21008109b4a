import pytest
import torch
from harness import Lambda, assert_matches_eager
from torch import nn

import rowforge
from rowforge.core.errors import OutOfRange

KEYS = 3


def keyed_bags(m, dense, ids, lengths, weights=None):
    """As TorchRec takes a KeyedJaggedTensor apart."""
    lengths = lengths.view(KEYS, dense.shape[0] if m.by_dense else lengths.numel() // KEYS)
    counts = lengths.sum(1).tolist()
    offsets = torch.cat([lengths.new_zeros(KEYS, 1), lengths.cumsum(-1).to(lengths.dtype)], -1).unbind()
    parts = zip(
        m.bags, ids.split(counts), offsets, [None] * KEYS if weights is None else weights.split(counts), strict=True
    )
    return torch.cat([dense, *(bag(*arguments) for bag, *arguments in parts)], 1)


def build(mode="sum", by_dense=False):
    bags = (nn.EmbeddingBag(10, 5, mode=mode, include_last_offset=True) for _ in range(KEYS))
    model = Lambda(keyed_bags, bags=nn.ModuleList(bags))
    model.by_dense = by_dense
    return model


def draw(rows, weighted=False):
    lengths = torch.randint(4, (KEYS * rows,), dtype=torch.int32)
    ids = torch.randint(10, (int(lengths.sum()),))
    return torch.randn(rows, 2), ids, lengths, *[torch.rand(len(ids))] * weighted


@pytest.mark.parametrize(("mode", "weighted", "example"), [("sum", True, 6), ("mean", False, 1)])
def test_lengths_need_no_sizes_from_the_data(mode, weighted, example):
    plan = assert_matches_eager(build(mode), lambda rows: draw(rows, weighted), (1, 2, 70), example)
    assert plan.fallback_ops == []


@pytest.mark.parametrize("by_dense", [False, True])
def test_one_id_a_bag_in_the_example_binds_no_later_call(by_dense):
    example = torch.randn(4, 2), torch.randint(10, (4 * KEYS,)), torch.ones(4 * KEYS, dtype=torch.int32)
    model = build(by_dense=by_dense)
    assert rowforge.compile(model, example, strict=True).check(model, [draw(5), draw(9)]).passed


@pytest.mark.parametrize(("lengths", "message"), [([1, 1, 2], "add up to 4, but there are 3"), ([3, -1, 1], "order")])
def test_bad_lengths_are_refused(lengths, message):
    fast = rowforge.compile(build(), draw(4))
    with pytest.raises(OutOfRange, match=message):
        fast(torch.randn(1, 2), torch.tensor([1, 2, 3]), torch.tensor(lengths, dtype=torch.int32))


@pytest.mark.slow
def test_torchrecs_own_model_takes_its_own_input():
    torchrec = pytest.importorskip("torchrec")
    from torchrec.models.dlrm import DLRM

    keys = list("abc")
    tables = [torchrec.EmbeddingBagConfig(10, 8, name=key, feature_names=[key]) for key in keys]
    model = DLRM(torchrec.EmbeddingBagCollection(tables, device=torch.device("cpu")), 2, [8], [16, 1]).eval()

    def keyed(rows):
        dense, ids, lengths = draw(rows)
        return dense, torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths)

    assert rowforge.compile(model, keyed(6), strict=True).check(model, [keyed(1), keyed(40)]).passed
