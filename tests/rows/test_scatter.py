import pytest
import torch
from harness import Lambda, assert_matches_eager, kinds, on_every_engine
from torch import nn

from rowforge.core.errors import OutOfRange


def draw(rows):
    return torch.randn(rows, 8), torch.randint(7, (rows, 5))


def unseen_by_index(m, x, seen):
    scores = m.items(x)
    scores[:, 0] = -torch.inf
    scores[torch.arange(x.shape[0])[:, None], seen - 3] = -torch.inf
    return scores.topk(4).values


@pytest.mark.parametrize(
    "best", [unseen_by_index, lambda m, x, seen: m.items(x).scatter(1, seen, 9.0).topk(9)[0]], ids=["index", "scatter"]
)
def test_seen_items_are_hidden_between_the_product_and_the_ranking(best):
    plan = assert_matches_eager(Lambda(best, items=nn.Linear(8, 70_001)), draw, batches=(1, 37), threads=2)
    assert plan.fallback_ops == [] and len(plan.regions) == 1 and "scatter" in kinds(plan)


def test_the_last_write_stays_and_what_is_written_over_keeps_its_other_uses():
    def both(m, x, places):
        y = m.layer(x).tanh()
        once = y.scatter(1, places, x[:, :5])
        return once, y, once.scatter(1, places[:, :1], 2.0) + y

    assert assert_matches_eager(Lambda(both, layer=nn.Linear(8, 7)), draw).fallback_ops == []


@pytest.mark.parametrize("bad", [-1, 8])
def test_nothing_is_written_out_of_range(bad):
    x, places = draw(3)
    for fast in on_every_engine(Lambda(lambda m, x, places: x.scatter(1, places, 0.0)), (x, places)).values():
        with pytest.raises(OutOfRange, match=f"index {bad} "):
            fast(x, places.index_fill(1, torch.tensor(4), bad))
