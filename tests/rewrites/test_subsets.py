import pytest
import torch
from harness import Lambda, assert_matches_eager, floats, on_every_engine
from torch import nn

import rowforge
from rowforge.core.errors import OutOfRange


def with_experts(function):
    experts = [nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 8)) for _ in range(3)]
    for expert in experts:
        for x in (expert[1].running_mean, expert[1].running_var, *expert[1].parameters()):
            x.data.uniform_(0.5, 1.5)
    return Lambda(function, experts=nn.ModuleList(experts), table=nn.Embedding(20, 8))


def by_mask(m, x):
    chosen, out = x[:, :3].argmax(1), torch.zeros_like(x)
    for at, expert in enumerate(m.experts):
        out[chosen == at] = expert(x[chosen == at])
    return out


def two_for_each_row(m, x):
    weights, chosen = x[:, :3].softmax(1).topk(2)
    out, masks = torch.zeros_like(x), nn.functional.one_hot(chosen, 3).permute(2, 1, 0)
    for mask, expert in zip(masks, m.experts, strict=True):
        ranks, rows = torch.where(mask)
        out.index_add_(0, rows, expert(x[None, rows].reshape(-1, 8)) * weights[rows, ranks, None])
    return out


def one_after_another(m, x):
    out = x.clone()
    for at, expert in enumerate(m.experts):
        rows = (x[:, at] > 0).nonzero().squeeze(1)
        out[rows] += expert(out[rows])
    return out


def real_positions_only(m, x):
    ids = (x * 9).long().clamp(0, 19)
    hidden = torch.zeros(*ids.shape, 8)
    hidden[ids > 0] = m.experts[0](m.table(ids[ids > 0]))
    return m.experts[1](hidden.sum(1))


def each_id_once(m, x):
    ids, places = (x[:, 0] * 9).long().clamp(0, 19).unique(return_inverse=True)
    return m.experts[0](m.table(ids))[places] * x


def a_subset_of_a_subset(m, x):
    kept = m.experts[0](x[x[:, 0] > 0])
    return m.experts[1](kept[kept[:, 1] > 0]).sum(0) + x


def none_at_all(m, x):
    return x.tanh().index_put((x[:, 0] > 99,), m.experts[0](x[x[:, 0] > 99]), accumulate=True)


@pytest.mark.parametrize(
    "function",
    [
        by_mask,
        two_for_each_row,
        one_after_another,
        real_positions_only,
        each_id_once,
        a_subset_of_a_subset,
        none_at_all,
    ],
)
def test_picked_rows_are_a_batch_of_their_own(function):
    plan = assert_matches_eager(with_experts(function), floats((8,)))
    assert [x for x in plan.fallback_ops if "linear" in x.op or "relu" in x.op] == []


def by_columns(m, x):
    masks = x[:, :3] > 0
    return x + sum((expert(x[masks[:, at]]) * x.cos()[masks[:, at]]).sum(0) for at, expert in enumerate(m.experts))


@pytest.mark.parametrize("function", [by_columns, two_for_each_row])
def test_masks_that_look_alike_pick_their_own_rows_in_a_loaded_file(function, tmp_path):
    rowforge.compile(model := with_experts(function), (torch.randn(11, 8),)).save(tmp_path / "model.rowforge")
    uneven = torch.randn(300, 8) + torch.tensor([9.0, -9, 0, 0, 0, 0, 0, 0])
    assert rowforge.load(tmp_path / "model.rowforge").check(model, [(uneven,), (-uneven,), (uneven[:1],)]).passed


def test_a_mask_may_come_from_the_weights():
    model = with_experts(lambda m, x: (x @ m.experts[0](m.table.weight[m.table.weight[:, 0] > 0]).T).sum(1))
    assert rowforge.compile(model, (torch.randn(11, 8),)).check(model, map(floats((8,)), (1, 9))).passed


def still_needed(m, x):
    before, mask = x.tanh(), x[:, 0] > 0
    after = before.index_put((mask,), m.experts[0](x[mask]))
    return after.index_put((~mask,), m.experts[1](before[~mask])), after, m.experts[2](after - before)


def into_the_argument(m, x):
    return x.index_put((x[:, 0] > 0,), m.experts[0](x[x[:, 0] > 0]))


def into_blank_rows(m, x):
    rows = x[:, 0].nonzero().squeeze(1)
    return torch.ones_like(x).index_add(0, rows, m.experts[0](x[rows]), alpha=2)


@pytest.mark.parametrize("function", [still_needed, into_the_argument, into_blank_rows])
def test_an_assignment_leaves_alone_what_is_read_again(function):
    model = with_experts(function)
    for fast in on_every_engine(model, (torch.randn(11, 8),)).values():
        for rows in (1, 1, 1, 9, 9):
            given = (x := torch.randn(rows, 8)).clone()
            torch.testing.assert_close(fast(given), model(x))
            assert torch.equal(given, x)


def test_rows_of_another_batch_count_from_the_end_too_and_are_checked():
    model = with_experts(lambda m, users, ads, whose: m.experts[0](users)[whose] * ads)
    users, ads = torch.randn(4, 8), torch.randn(3, 8)
    for fast in on_every_engine(model, (torch.randn(5, 8), torch.randn(7, 8), torch.randint(5, (7,)))).values():
        assert fast.explain().fallback_ops == []
        torch.testing.assert_close(fast(users, ads, whose := torch.tensor([-4, 3, -1])), model(users, ads, whose))
        for bad in (4, -5):
            with pytest.raises(OutOfRange, match=f"argument 2: id {bad} "):
                fast(users, ads, torch.tensor([0, bad, 0]))


@pytest.mark.parametrize("precision", ["exact", "bf16", "int8"])
def test_masked_experts_are_narrowed_and_saved(precision, tmp_path):
    model, batches = (
        Lambda(by_mask, experts=nn.ModuleList(nn.Linear(32, 32) for _ in range(3))),
        [(torch.randn(64, 32),)],
    )
    options = {"calibration": batches} if precision == "int8" else {}
    rowforge.compile(model, batches[0], precision=precision, **options).save(tmp_path / "model.rowforge")
    assert (
        rowforge.load(tmp_path / "model.rowforge").check(model, [(torch.randn(rows, 32),) for rows in (1, 50)]).passed
    )


def test_norms_are_left_as_they_were_by_a_trace_that_dynamo_makes():
    model = with_experts(lambda m, x: m.experts[0](x.view(len(x), 8)))
    assert rowforge.compile(model, (torch.randn(11, 8),)).check(model, map(floats((8,)), (1, 9))).passed
    assert "forward" not in vars(model.experts[0][1])
