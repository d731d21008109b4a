import pytest
import torch
from harness import Lambda
from torch import nn

from rowforge.core.accuracy import Reference
from rowforge.core.errors import BadInput


@pytest.fixture
def layer():
    return nn.Linear(40, 30).eval()


def judge(model, candidate, *example):
    return Reference(model, [example]).judge(candidate)


def test_another_order_of_summation_passes(layer):
    verdict = judge(layer, lambda x: (x[:, None] * layer.weight).sum(-1) + layer.bias, torch.randn(9, 40))
    assert verdict.passed and 0 < verdict.eager_error < 1e-6


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * (1 + 1e-4),
        lambda y: y.bfloat16().float(),
        lambda y: y.index_put((torch.tensor(3), torch.tensor(4)), torch.tensor(torch.nan)),
        lambda y: y.index_put((torch.tensor(3), torch.tensor(4)), y[3, 4] + 1e-3),
        lambda y: y.double(),
        lambda y: y[:, :-1],
        lambda y: (y,),
    ],
)
def test_a_wrong_result_fails(layer, spoil):
    reference = Reference(layer, [(torch.randn(9, 40),)])
    assert reference.judge(lambda x: spoil(layer(x))).wrong
    assert reference.screen(lambda x: spoil(layer(x))).wrong


@pytest.mark.parametrize(
    ("function", "reason"), [(lambda x: x.abs().neg().relu(), "no output changes"), (torch.log, "isn't finite")]
)
def test_a_check_that_shows_nothing_does_not_pass(function, reason):
    verdict = judge(function, function, torch.randn(9, 4))
    assert not verdict.passed and not verdict.wrong and reason in verdict.reason


def test_no_batches_is_an_error(layer):
    with pytest.raises(BadInput):
        Reference(layer, [])


def test_an_integer_may_differ_only_at_a_near_tie():
    x = torch.randn(300, 4)
    x[0], x[1] = torch.tensor([5.3, 5.3000005, 0, 0]), torch.tensor([5.3, 5.4, 0, 0])
    reference = Reference(lambda x: x.argmax(1), [(x,), (x.flip(1),)])

    def missing(row):
        return lambda y: y.argmax(1).index_fill(0, torch.tensor(row), 0) if torch.equal(x, y) else y.argmax(1)

    assert reference.judge(missing(0)).passed
    assert reference.judge(missing(1)).wrong


@pytest.mark.parametrize(
    "model",
    [
        nn.RMSNorm(8).eval(),
        Lambda(lambda m, x: x.abs().clamp(min=1e3 * torch.finfo(x.dtype).eps).log()),
        Lambda(lambda m, x: x + torch.rand_like(x) + torch.randn(8)),
        Lambda(lambda m, x: torch.dropout(x + torch.ops.aten.uniform(x), 0.5, True)),
        Lambda(lambda m, x: m.gru(x)[0], gru=nn.GRU(8, 8)),
    ],
    ids=["rms_norm", "finfo", "random", "dropout", "gru"],
)
def test_the_wide_run_computes_the_same_function(model):
    verdict = judge(model, model, torch.randn(6, 8) * 1e-4)
    assert verdict.passed and verdict.eager_error < 1e-6


def test_inputs_are_left_as_they_were():
    x = torch.ones(5, 5)
    assert judge(lambda x: x.mul_(2), lambda x: x.mul_(2), x).passed and x.eq(1).all()


def test_in_sixteen_bits_a_tie_is_wider_and_what_it_selects_is_excused_with_it():
    codes, x = torch.randn(64, 32), torch.randn(2000, 32)

    def nearest(x, noise=0.0):
        scores = (x.bfloat16() @ codes.bfloat16().T).float()
        tokens = (scores + noise * torch.randn(scores.shape)).argmax(1)
        return tokens, codes[tokens]

    def other_rounding(x):
        tokens = (x @ codes.bfloat16().float().T).argmax(1)
        return tokens, codes[tokens]

    reference = Reference(nearest, [(x,)])
    assert not torch.equal(other_rounding(x)[0], nearest(x)[0]) and reference.judge(other_rounding).passed
    assert reference.judge(lambda x: nearest(x, noise=0.5)).wrong
    assert reference.judge(lambda x: (nearest(x)[0], nearest(x)[1] * 1.2)).wrong


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_when_eager_is_far_from_its_float64_run_only_eagers_result_passes():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])

    def model(x):
        return encoder(x, src_key_padding_mask=padding)

    reference = Reference(model, [(torch.randn(3, 5, 8),)])
    assert reference.judge(model).passed and not reference.judge(torch.zeros_like).passed
    assert reference.judge(lambda x: torch.enable_grad()(model)(x).detach()).wrong


def test_made_up_batches_keep_lengths_positive():
    def last(values, lengths):
        return values.gather(1, lengths[:, None] - 1)

    example = torch.arange(60).view(20, 3), torch.arange(20) % 3 + 1
    assert Reference(last, [example]).judge(last).passed


@pytest.mark.parametrize(("gap", "excused"), [(1e-6, True), (1e-4, False)])
def test_neighbours_in_a_ranking_may_swap_only_at_a_near_tie(gap, excused):
    def best(x):
        return x.topk(300).indices

    torch.manual_seed(0)
    batches = [(torch.stack([torch.randperm(1000) for _ in range(40)]) + 1000.0,) for _ in range(2)]
    for x in (batch[0] for batch in batches):
        pairs = best(x).gather(1, torch.arange(40)[:, None] + torch.arange(2))
        x.scatter_(1, pairs[:, 1:], x.gather(1, pairs[:, :1]) * (1 - gap))

    def swapped(x):
        order, rows = best(x), torch.arange(40)
        order[rows, rows], order[rows, rows + 1] = order[rows, rows + 1], order[rows, rows]
        return order

    assert Reference(best, batches).judge(swapped).passed == excused
