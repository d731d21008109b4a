import pytest
import torch
from harness import Lambda, assert_matches_eager, floats, kinds
from torch import nn

import rowforge
from rowforge.core.rowwise import MIXES


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x.softmax(0),
        lambda x: (x @ x.T).sum(1, keepdim=True) + x,
        lambda x: torch.cat([x[1:], x[:1]]),
        lambda x: x.T.reshape(-1, 8),
    ],
)
def test_an_operator_that_mixes_rows_ends_a_region(mix):
    model = Lambda(lambda m, x: m.b(mix(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    plan = assert_matches_eager(model, floats([8]), (2, 8, 70), example=8)
    assert MIXES in {fallback.reason for fallback in plan.fallback_ops}
    assert kinds(plan).count("product") == 2


@pytest.mark.parametrize("function", [lambda x: x.T + x, lambda x: x @ x, lambda x: x.softmax(0) * x.softmax(1)])
def test_a_width_that_equals_a_fixed_batch_is_not_taken_for_it(function):
    plan = assert_matches_eager(Lambda(lambda m, x: function(x.view(6, 6).tanh())), floats([6]), (6, 6), example=6)
    assert plan.fallback_ops


def test_the_batch_is_followed_through_reshapes_and_to_other_axes():
    def forward(m, x):
        return m.layer(x.transpose(0, 1).reshape(-1, 4)).view(3, -1, 9).sum(0)

    assert assert_matches_eager(Lambda(forward, layer=nn.Linear(4, 9)), floats([3, 4])).fallback_ops == []


def test_a_result_may_have_its_batch_on_another_axis():
    assert_matches_eager(Lambda(lambda m, x: (x.tanh().permute(2, 0, 1).flatten(0, 1), x.exp().mT)), floats([3, 4]))


def test_requests_are_a_batch_of_their_own():
    model = Lambda(
        lambda m, users, ads, of: m.ads(ads) + m.users(users).index_select(0, of),
        users=nn.Linear(5, 16),
        ads=nn.Linear(6, 16),
    )

    def draw(rows):
        return torch.randn(rows // 3 + 1, 5), torch.randn(rows, 6), torch.randint(rows // 3 + 1, (rows,))

    plan = assert_matches_eager(model, draw)
    assert plan.fallback_ops == [] and len({line.place for line in plan.steps}) == 2


def test_a_row_does_not_depend_on_the_values_of_the_others():
    """Not even in its rounding, though the other rows' zeros decide which kernel runs."""
    model = Lambda(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(300, 200), b=nn.Linear(200, 100))
    x = torch.randn(64, 300)
    fast = rowforge.compile(model, (x,))
    for others in (torch.zeros(63, 300), torch.full((63, 300), torch.nan), 1e30 * torch.randn(63, 300)):
        assert torch.equal(fast(torch.cat([x[:1], others]))[0], fast(x)[0])
