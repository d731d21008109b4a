"""Request sharing gives the model's results, and does the request's work once."""

import os
import random
import re

import pytest
import torch
from harness import Lambda
from random_models import RandomModel
from torch import nn

import rowforge
from rowforge.core.accuracy import Reference

SEEDS = range(*map(int, os.environ.get("ROWFORGE_TEST_SEEDS", "0:8").split(":")))


def shared_work(model, draw, shared):
    """Checks one request, runs of them and rows that share nothing. Gives the multiply-adds and lookups done once."""
    fast = rowforge.compile(model.eval(), draw(torch.zeros(11, dtype=torch.int64)), shared=shared)
    groups = [[], [0], [0] * 7, [0, 0, 1, 2, 2, 2], range(5)]
    fast.check(model, [draw(torch.tensor(group, dtype=torch.int64)) for group in groups])
    products, _, lookups, _ = (int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", fast.explain().notes[0]))
    return products, lookups


def user_and_item(user, item):
    return lambda requests: (torch.randn(9, *user)[requests], torch.randn(len(requests), *item))


def fields(count, columns):
    def draw(requests):
        ids = torch.randint(20, (len(requests), count))
        ids[:, columns] = torch.randint(20, (9, count))[requests][:, columns]
        return (ids,)

    return draw


def test_a_tower_and_its_part_of_a_linear_layer_over_a_concatenation_run_once():
    norm = nn.BatchNorm1d(13)
    norm.running_mean.normal_()
    model = Lambda(
        lambda m, user, item: m.top(m.norm(torch.cat([item[:, :2], m.tower(user).relu(), item[:, 2:]], 1))),
        tower=nn.Linear(6, 8),
        norm=norm,
        top=nn.Linear(13, 10),
    )
    assert shared_work(model, user_and_item([6], [5]), [0]) == (6 * 8 + 8 * 10, 0)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_linear_layer_splits_after_stack_and_flatten(axis):
    model = Lambda(lambda m, u, x: m.top(torch.stack([u, x, u.tanh()], axis).flatten(1)), top=nn.Linear(120, 7))
    assert shared_work(model, user_and_item([40], [40]), [0]) == (80 * 7, 0)


def test_a_layer_for_each_field_runs_once_for_the_requests_fields():
    model = Lambda(lambda m, u, x: m.each(torch.cat([u, x], 1)).softmax(1), each=nn.Linear(4, 6))
    assert shared_work(model, user_and_item([5, 4], [2, 4]), [0]) == (5 * 4 * 6, 0)


def test_a_factorization_machine_sums_the_requests_fields_once():
    def score(m, ids):
        vectors = m.table(ids + torch.arange(5))
        return (vectors.sum(1) ** 2 - (vectors**2).sum(1)).sum(1) + m.first(ids).mean(1)[:, 0] + vectors.amax((1, 2))

    model = Lambda(score, table=nn.Embedding(25, 8), first=nn.Embedding(20, 1))
    assert shared_work(model, fields(5, [0, 1, 3]), [(0, [0, 1, 3])]) == (0, 3 * 8 + 1)


@pytest.mark.parametrize("mirrored", [True, False])
def test_dot_products_between_the_requests_fields_are_taken_once(mirrored):
    def score(m, ids):
        vectors = torch.stack([m.table(column) for column in ids.unbind(1)], 1)
        rows, columns = torch.triu_indices(6, 6, 1)
        return m.top((vectors @ (vectors if mirrored else vectors.tanh()).mT)[:, rows, columns])

    model = Lambda(score, table=nn.Embedding(20, 8), top=nn.Linear(15, 7))
    assert shared_work(model, fields(6, [0, 2, 3, 5]), [(0, [0, 2, 3, 5])]) == (4 * 4 * 8 + 6 * 7, 4 * 8)


def test_elementwise_products_of_pairs_split_too():
    def score(m, ids):
        vectors, (first, second) = m.table(ids), torch.triu_indices(5, 5, 1)
        return m.top((vectors[:, first] * vectors[:, second]).flatten(1))

    model = Lambda(score, table=nn.Embedding(20, 4), top=nn.Linear(40, 7))
    assert shared_work(model, fields(5, [0, 1, 2]), [(0, slice(3))]) == (3 * 4 * 7, 3 * 4)


def test_indices_that_refresh_can_replace_are_not_compiled_in():
    model = Lambda(lambda m, u, x: m.top(torch.cat([u, x], 1)[:, m.picks]), picks=torch.arange(5), top=nn.Linear(5, 6))
    draw = user_and_item([4], [4])
    example = draw(torch.zeros(9, dtype=torch.int64))
    fast = rowforge.compile(model, example, shared=[0])
    model.picks += 3
    fast.refresh(model.state_dict())
    assert fast.check(model, [example]).passed


def test_a_value_may_be_its_own_index():
    model = Lambda(lambda m, ids: m.table(ids.gather(1, ids)).flatten(1), table=nn.Embedding(20, 3))
    assert shared_work(model, fields(20, [0, 1, 3]), [(0, [0, 1, 3])]) == (0, 0)


def test_attention_over_a_history_reads_it_once():
    def score(m, history, item):
        past, target = m.table(history), m.table(item)[:, None].expand(-1, 6, -1)
        scores = m.attend(torch.cat([target, past, target * past], -1).view(-1, 12)).sum(1).view(-1, 6)
        return (scores.masked_fill(history == 3, -9).softmax(1)[..., None] * past).sum(1)

    def draw(requests):
        return torch.randint(20, (9, 6))[requests], torch.randint(20, (len(requests),))

    model = Lambda(score, table=nn.Embedding(20, 4), attend=nn.Linear(12, 5))
    assert shared_work(model, draw, [0]) == (6 * 4 * 5, 6 * 4)


@pytest.mark.parametrize(
    ("tower", "layer"),
    [
        (lambda m, x: m.layer(x).mean(1), lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        (lambda m, x: m.layer(x)[1][0][0], lambda: nn.LSTM(8, 8, batch_first=True)),
        (lambda m, x: nn.functional.max_pool1d(m.layer(x.mT), 2).amax(2), lambda: nn.Conv1d(8, 8, 3)),
        (lambda m, x: m.layer(x.topk(3, 1).values.flip(1)[:, 0] + x.sort(1).values.prod(1)), lambda: nn.Linear(8, 8)),
    ],
    ids=["transformer", "lstm", "convolution", "sort"],
)
def test_nothing_of_a_tower_is_left_to_the_rows(tower, layer):
    model = Lambda(lambda m, u, x: m.top(torch.cat([tower(m, u), x], 1)), layer=layer(), top=nn.Linear(12, 5))
    assert shared_work(model, user_and_item([6, 8], [4]), [0])[0] >= 8 * 5


def test_attention_over_a_history_and_its_candidate_projects_the_history_once():
    def score(m, history, item):
        x = torch.cat([history, item], 1).transpose(0, 1)
        return m.attend(x, x, x)[0].sum(0)

    model = Lambda(score, attend=nn.MultiheadAttention(8, 2))
    assert shared_work(model, user_and_item([5, 8], [1, 8]), [0])[0] >= 5 * 8 * 24


def test_a_sort_across_the_rows_stays_with_them():
    model = Lambda(lambda m, u, x: m.top(torch.cat([u.sort(0).values, u.flip(0), x], 1)), top=nn.Linear(10, 5))
    assert shared_work(model, user_and_item([3], [4]), [0]) == (0, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_models(seed):
    inner, choose = RandomModel(seed), random.Random(seed)
    model = Lambda(lambda m, *x: [*m.inner(*x), x[0][:, 0] + x[1][:, 0, 0] + x[2][:, 0]], inner=inner)
    widths = [shape[0] for shape in inner.shapes] + [inner.slots]
    shares = choose.choices((0.6, 0.8, 1), k=3)
    columns = [[c for c in range(n) if choose.random() < share] for n, share in zip(widths, shares, strict=True)]
    columns[2] = columns[2][: inner.slots - 1]

    def draw(*lengths):
        batch = inner.draw(sum(lengths))
        firsts = torch.tensor([sum(lengths[:at]) for at, n in enumerate(lengths) for _ in range(n)], dtype=torch.int64)
        for x, chosen in zip(batch, columns, strict=False):
            x[:, chosen] = x[firsts][:, chosen]
        return batch

    shared = [at if len(chosen) == widths[at] else (at, chosen) for at, chosen in enumerate(columns)]
    fast = rowforge.compile(model, draw(11), shared=shared)
    verdict = Reference(model, [draw(1), draw(7), draw(3, 1, 9), draw()]).judge(fast)
    assert verdict.passed, f"{verdict.reason}\n{fast.explain()}"
