import torch
import torch.nn.functional as F


def rows(*widths):
    return lambda batch: tuple(torch.randn(batch, width) for width in widths)


def test_a_gain_goes_into_the_weight(gpu):
    model = gpu.model(lambda w, x: F.linear((x * w[0]).bfloat16(), w[1].bfloat16()), (16,), (8, 16))
    assert gpu.matches_eager(model, rows(16)).explain().steps[0].detail == "cast"


def test_a_gain_stays_ahead_of_a_cast_to_integers(gpu):
    model = gpu.model(
        lambda w, x: F.linear((x * (w[0] * 9)).to(torch.int8).bfloat16(), w[1].bfloat16()), (16,), (8, 16)
    )
    assert "mul" in gpu.matches_eager(model, rows(16)).explain().steps[0].detail


def test_odd_parts_go_last(gpu):
    def model(w, x, y, z):
        return F.linear(torch.cat([torch.cat([x, y.sin()], 1), z.cos()], 1), w[0], w[1])

    fast = gpu.matches_eager(gpu.model(model, (8, 35), (8,)), rows(3, 16, 16))
    assert gpu.steps(fast) == ["rowwise", "aten.linear.default"]
    assert fast.explain().steps[0].detail == "sin cos cat"


def test_outputs_that_nothing_uses_are_not_computed(gpu):
    def model(w, x):
        y = F.linear(x, w[0], w[1])
        return y[:, :24].view(-1, 3, 8)[:, :, 1:3].sin(), y[:, 24:]

    fast = gpu.matches_eager(gpu.model(model, (40, 5), (40,)), rows(5))
    assert [line.size for line in fast.explain().steps if line.place == "library"] == ["22"]
