import pytest
import torch
from harness import Lambda, assert_matches_eager, floats
from torch import nn

import rowforge


def reading(**options):
    def forward(m, x):
        states, (h, c) = m.cell(x)
        return states, h.transpose(0, 1), c[-1]

    return Lambda(forward, cell=nn.LSTM(5, 9, batch_first=True, **options))


@pytest.mark.parametrize(
    ("steps", "options"), [(4, {}), (1, {"bias": False}), (3, {"bidirectional": True, "num_layers": 2})]
)
def test_a_short_lstm_is_native(steps, options):
    plan = assert_matches_eager(reading(**options), floats((steps, 5)), (0, 1, 6))
    assert not any("rnn" in fallback.op for fallback in plan.fallback_ops)


def test_a_loaded_one_is_too_and_a_long_one_is_not(tmp_path):
    for steps, native in ((3, True), (300, False)):
        model, example = reading(), (torch.randn(4, steps, 5),)
        rowforge.compile(model, example).save(tmp_path / "lstm.rowforge")
        fast = rowforge.load(tmp_path / "lstm.rowforge")
        fast.check(model, [example])
        assert native == all("lstm" not in fallback.op for fallback in fast.explain().fallback_ops)
