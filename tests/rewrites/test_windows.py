import pytest
import torch
from harness import Lambda, assert_matches_eager, floats
from torch import nn

BATCHES = 0, 1, 5


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Conv1d(6, 17, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(17, 3, 2, 2, 2, 3)], (6, 21)),
        ([nn.Conv1d(6, 6, 5, padding="same", groups=6), nn.AvgPool1d(3, 2, 1), nn.AdaptiveMaxPool1d(1)], (6, 9)),
        ([nn.Conv2d(1, 8, (3, 10), bias=False), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d((3, 1))], (1, 11, 10)),
        ([nn.Conv2d(3, 3, 2, groups=3, bias=False), nn.Conv2d(3, 9, 1, 2), nn.MaxPool2d(2, 1, 1, 2)], (3, 8, 7)),
        ([nn.Conv3d(2, 5, (2, 1, 3), padding=(0, 1, 1))], (2, 3, 4, 5)),
    ],
)
def test_small_convolutions_and_pools_are_native(layers, shape):
    assert assert_matches_eager(nn.Sequential(*layers), floats(shape), BATCHES).fallback_ops == []


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 8, 3, groups=2),
        nn.ConvTranspose1d(4, 4, 3),
        nn.MaxPool1d(2, ceil_mode=True),
        nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        nn.AdaptiveAvgPool1d(4),
    ],
    ids=repr,
)
def test_uneven_windows_are_left_to_aten(layer):
    assert len(assert_matches_eager(layer, floats((4, 9)), BATCHES).fallback_ops) == 1


def test_a_small_convolution_stays_with_a_large_one():
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.MaxPool2d(16), nn.Conv2d(32, 4, 1))
    plan = assert_matches_eager(model, floats((3, 66, 66)), (1, 2), example=2)
    assert [fallback.op for fallback in plan.fallback_ops].count("aten.convolution.default") == 2


def test_windows_of_a_formula():
    model = Lambda(lambda m, x: x.exp().unfold(1, 3, 2) * x[:, :3, None, :].mT[:, :1, :, 0, None])
    assert assert_matches_eager(model, floats((9, 4)), BATCHES).fallback_ops == []


def test_a_pool_keeps_nan():
    def draw(rows):
        return (torch.randn(rows, 2, 8).index_fill(2, torch.tensor([1]), torch.nan),)

    assert_matches_eager(Lambda(lambda m, x: m.pool(x).nan_to_num(7), pool=nn.MaxPool1d(3, 2, 1)), draw, BATCHES)
