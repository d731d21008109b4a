import pytest
import torch
import torch.nn.functional as F
from harness import Lambda, on_every_engine

import rowforge
from rowforge.core.errors import OutOfRange


def test_ids_are_checked_where_their_result_is_not_used():
    fast = rowforge.compile(Lambda(lambda m, ids: F.one_hot(ids, 5)[:, 0]), (torch.randint(5, (4, 3)),))
    with pytest.raises(OutOfRange, match="index 7"):
        fast(torch.tensor([[0, 1, 7], [1, 1, 1]]))


def test_one_hot_checks_its_ids_natively():
    model = Lambda(lambda m, ids: torch.cat([F.one_hot(ids[:, 0], 3), F.one_hot(ids[:, 1], 11)], 1).float())
    ids = torch.tensor([[0, 10], [2, 0], [1, 5]])
    for fast in on_every_engine(model, (ids,)).values():
        assert fast.explain().fallback_ops == [] and torch.equal(fast(ids), model(ids))
        for bad, message in (([3, 0], "index 3 .* axis of 3"), ([0, -1], "index -1 .* axis of 11")):
            with pytest.raises(OutOfRange, match=message):
                fast(torch.tensor([[0, 0], bad]))


def test_one_hot_is_checked_through_export_and_the_backend():
    model, ids = Lambda(lambda m, ids: F.one_hot(ids, 3).float() * 2), torch.tensor([0, 2, 1])
    exported = rowforge.compile(torch.export.export(model, (ids,)).module(), (ids,))
    for fast in (exported, torch.compile(model, backend="rowforge")):
        with torch.no_grad():
            assert torch.equal(fast(ids), model(ids))
            with pytest.raises(OutOfRange, match="index 3"):
                fast(ids + 1)
