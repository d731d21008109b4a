import pytest
import torch
from harness import assert_matches_eager, floats, kinds, on_every_engine
from torch import nn


@pytest.mark.parametrize(("depth", "columns"), [(1, 5), (63, 47), (64, 96), (65, 129), (200, 300), (9000, 3)])
@pytest.mark.parametrize("pack", [True, False])
def test_every_share_of_zeros_and_every_remainder_of_rows(depth, columns, pack):
    def draw(rows):
        return (torch.randn(rows, depth) * (torch.rand(rows, depth) < rows % 5 / 4),)

    assert_matches_eager(nn.Linear(depth, columns), draw, (1, 2, 3, 4, 9, 62, 64, 65, 133, 270), pack=pack)


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize("pack", [True, False])
def test_a_team_splits_the_columns_of_a_small_batch(threads, pack, monkeypatch):
    monkeypatch.setattr("rowforge.cpu.schedule._WORTH_A_THREAD", 1)
    model = nn.Sequential(nn.Linear(500, 410), nn.LayerNorm(410), nn.Linear(410, 90), nn.ReLU(), nn.Linear(90, 1))
    plan = assert_matches_eager(model, floats([500]), (1, 2, 5, 31, 300), threads=threads, pack=pack)
    assert ("product" in kinds(plan)) == pack


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_zeros_are_skipped_only_against_finite_weights(poison):
    layer = nn.Linear(128, 128).eval()
    layer.weight.data[5, 7] = poison
    x = torch.zeros(10, 128)
    for fast in on_every_engine(layer, (x,)).values():
        assert torch.equal(fast(x).isnan(), layer(x).isnan()) and fast(x)[:, 5].isnan().all()


def test_nan_and_infinity_pass_through_relu_and_stay_in_their_rows():
    model = nn.Sequential(nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 100)).eval()
    x = torch.randn(8, 100)
    x[1, 3], x[4, 99], x[6, 0] = torch.nan, torch.inf, -torch.inf
    for fast in on_every_engine(model, (x,)).values():
        torch.testing.assert_close(fast(x), model(x), equal_nan=True)
        assert fast(x).isfinite().all(1).tolist() == [row not in (1, 4) for row in range(8)]
