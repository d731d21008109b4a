import math
from collections import namedtuple

import pytest
import torch
from harness import Lambda, assert_matches_eager, floats, kinds
from torch import nn
from torch.export import Dim

import rowforge
from rowforge.core.errors import BadArgument, CaptureError


@pytest.mark.parametrize("example", [1, 3, 200])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x + 1,
        lambda x: x * 2 if x.shape[0] > 100 else x + 1,
        lambda x: x * 2 if x.shape[0] % 2 else x + 1,
        lambda x: x.sum(1, keepdim=True).squeeze(),
        lambda x: x / x.shape[0],
        lambda x: x.view(len(x), 2, 2).sum(1),
    ],
    ids=["one", "range", "parity", "squeeze", "size", "len"],
)
def test_every_side_of_a_branch_on_the_batch_size(function, example):
    model = Lambda(lambda m, x: function(x))
    fast = rowforge.compile(model, (torch.randn(example, 4),))
    assert fast.check(model, map(floats([4]), (1, 2, 3, 100, 101, 500))).passed


def test_a_batch_of_one_is_covered_when_the_model_refuses_an_empty_one():
    def flat(m, x):
        if x.shape[0] < 3:  # It leaves a condition, but the same graph.
            pass
        return x.view(x.shape[0], -1) * 2

    assert_matches_eager(Lambda(flat), floats([2, 2]), batches=(1, 2, 3))


@pytest.mark.parametrize(
    "cut", [lambda x: x.chunk(math.ceil(x.shape[0] / 16)), lambda x: x.split(16)], ids=["ceil", "split"]
)
def test_a_loop_over_chunks_is_captured_for_the_first_few_counts_and_says_so(cut, tmp_path):
    model = Lambda(lambda m, x: torch.cat([m.norm(part) for part in cut(x)]), norm=nn.BatchNorm1d(3))
    rowforge.compile(model, (torch.randn(9, 3),), strict=True).save(tmp_path / "ghost.rowforge")
    fast = rowforge.load(tmp_path / "ghost.rowforge")
    assert fast.check(model, map(floats([3]), range(1, 50))).passed
    with pytest.raises(BadArgument, match=r'8 ways or more.*backend="rowforge"'):
        fast(torch.randn(1000, 3))


def flat_history(m, ids, mask):
    x = m.table(ids).view(mask.shape[0], -1, 16)
    return (x[:, -1:] @ x[:, :-1].mT / 4).masked_fill(mask[:, None] == 0, -9)


@pytest.mark.parametrize("example", [1, 8])
def test_flat_ids_that_have_to_be_so_many_to_a_row_are_cut_into_rows(example):
    def draw(rows):
        return torch.randint(50, (rows * 21,)), torch.randint(2, (rows, 20))

    model = Lambda(flat_history, table=nn.Embedding(50, 16))
    assert assert_matches_eager(model, draw, batches=(1, 2, 33), example=example).fallback_ops == []
    fast = torch.compile(model, backend="rowforge")
    with torch.no_grad():
        for batch in map(draw, (8, 9)):
            torch.testing.assert_close(fast(*batch), model(*batch))


def test_flat_ids_stay_free_where_a_row_may_have_any_number(tmp_path):
    model = Lambda(lambda m, ids, x: m.table(ids).view(x.shape[0], -1, 4).sum(1) * x, table=nn.Embedding(50, 4))
    fast = rowforge.compile(model, (torch.randint(50, (8 * 5,)), torch.randn(8, 4)))
    batches = [(torch.randint(50, (rows * n,)), torch.randn(rows, 4)) for rows in (1, 3, 5) for n in (2, 5, 7)]
    assert fast.check(model, batches).passed
    assert kinds(fast.explain())[0] == "lookup"
    with pytest.raises(BadArgument, match=r"captured for calls with .* % .* == 0"):
        fast(torch.randint(50, (7,)), torch.randn(3, 4))
    fast.save(tmp_path / "flat.rowforge")
    assert rowforge.load(tmp_path / "flat.rowforge").check(model, batches).passed


def test_python_may_read_a_constant_that_is_no_part_of_the_state():
    def signed(m, x):
        return torch.stack([x[:, at] if keep else -x[:, m.order[at]] for at, keep in enumerate(~m.flip)], 1)

    model = Lambda(signed)
    model.flip, model.order = torch.tensor([True, False, True]), torch.tensor([2, 1, 0])
    assert assert_matches_eager(model, floats([3])).fallback_ops == []
    with pytest.raises(CaptureError, match="values in a tensor"):
        rowforge.compile(Lambda(signed, flip=model.flip, order=model.order), (torch.randn(4, 3),))


def test_a_constant_that_was_written_to_is_not_read_as_it_was():
    def flipped(m, x):
        flags = torch.zeros(2)
        flags[1:].add_(x.sum())
        return x if flags[1] > 0 else -x

    with pytest.raises(CaptureError, match="values in a tensor"):
        rowforge.compile(Lambda(flipped), (torch.randn(4, 3),))


def test_a_constant_mask_selects_natively_unless_refresh_can_change_it():
    mask, x = torch.arange(8).view(2, 4) % 3 == 0, torch.randn(7, 2, 4)
    model = Lambda(lambda m, x: (x * 2)[:, m.mask].sum(1) / x[:, m.mask].shape[1] + x[:, ~m.mask].sum(1))
    model.mask = mask
    assert assert_matches_eager(model, floats([2, 4])).fallback_ops == []
    fast = rowforge.compile(Lambda(lambda m, x: x[:, m.mask].sum(1), mask=mask), (x,))
    fast.refresh({"mask": ~mask})
    torch.testing.assert_close(fast(x), x[:, ~mask].sum(1))


def test_a_branch_on_another_size_being_one():
    model = Lambda(lambda m, x, y: x + (y.sum(0) if y.shape[0] > 1 else -y))
    fast = rowforge.compile(model, (torch.randn(9, 4), torch.randn(3, 4)))
    assert fast.check(model, [(torch.randn(a, 4), torch.randn(b, 4)) for a in (1, 5) for b in (1, 6)]).passed


@pytest.mark.parametrize("example", [1, 3])
def test_the_batch_may_be_the_second_axis_and_as_long_as_the_first(example):
    model = Lambda(lambda m, x, ids: x + m.table(ids[0]) * m.table(ids[2]), table=nn.Embedding(9, 4))
    plan = assert_matches_eager(model, lambda n: (torch.randn(n, 4), torch.randint(9, (3, n))), example=example)
    assert plan.fallback_ops == []


def test_a_fixed_batch_is_noted_and_held_to():
    fast = rowforge.compile(Lambda(lambda m, x: x.view(6, 2, 2).sum(1)), (torch.randn(6, 4),))
    assert "fixes its batch size" in str(fast.explain())
    with pytest.raises(BadArgument, match="axis 0 has to be 6"):
        fast(torch.randn(7, 4))


def test_dynamic_shapes_free_other_axes_and_set_limits():
    model = nn.Linear(4, 9).eval()
    shapes = ({0: Dim("batch", max=50), 1: Dim("history")},)
    fast = rowforge.compile(model, (torch.randn(3, 5, 4),), dynamic_shapes=shapes)
    assert fast.check(model, [(torch.randn(a, b, 4),) for a, b in [(1, 1), (1, 7), (50, 2)]]).passed
    with pytest.raises(BadArgument, match=r"input has shape \[51, .*calls with input.shape\[0\] <= 50"):
        fast(torch.randn(51, 5, 4))


Scores = namedtuple("Scores", "click rest")


class Nested(nn.Module):
    def forward(self, features, pair, scale, *, shift):
        total = features["a"] * scale + features["b"][1] - pair.click
        return {"scores": Scores(total + shift, None), "count": 3}


def test_arguments_and_results_nest():
    def draw(rows):
        a, b, c, d = floats([2], [2], [2], [2])(rows)
        return {"b": [None, b], "a": a}, Scores(c, "text"), 2.0, d

    model, (*args, shift) = Nested().eval(), draw(4)
    fast = rowforge.compile(model, tuple(args), example_kwargs={"shift": shift})
    assert fast.check(model, [draw(1), draw(9)]).passed
    with pytest.raises(BadArgument, match=r"scale has to be 2\.0"):
        fast(*args[:2], 3.0, shift=shift)


def test_one_tensor_passed_twice_in_the_example():
    model, x = Lambda(lambda m, a, b: a - 2 * b), torch.randn(4, 3)
    assert rowforge.compile(model, (x, x)).check(model, [floats([3], [3])(4)]).passed


def test_a_write_to_an_input_shows():
    fast = rowforge.compile(Lambda(lambda m, x: x[:, 1:].mul_(2).sum(1) + x.sum(1)), (torch.randn(4, 3),))
    x = torch.ones(2, 3)
    assert fast(x).tolist() == [9, 9] and x.tolist() == [[1, 2, 2]] * 2


def test_a_model_that_changes_itself_is_refused():
    with pytest.raises(CaptureError, match="changes its own calls"):
        rowforge.compile(Lambda(lambda m, x: x + m.calls.add_(1), calls=torch.zeros(1)), (torch.randn(4, 3),))


def test_a_break_is_placed_and_points_to_the_backend(capfd):
    with pytest.raises(CaptureError, match=r'(?s)test_variants\.py:\d+: .* values in a tensor.*backend="rowforge"'):
        rowforge.compile(Lambda(lambda m, x: x if x.sum() > 0 else -x), (torch.randn(4, 3),))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x[x[:, 0] > 0].tanh().sum(0) + x,
        lambda m, x: torch.cond(x.sum() > 0, torch.cos, torch.sin, (x.tanh(),)) * 2,
        lambda m, x: x * torch.tensor([1.0, 2, 3]) + torch.arange(3),
    ],
    ids=["mask", "cond", "literal"],
)
def test_data_dependent_sizes_control_flow_and_literals(function):
    model = Lambda(function)
    assert rowforge.compile(model, (torch.randn(4, 3),)).check(model, map(floats([3]), (1, 2, 30))).passed


def test_an_enclosing_autocast_is_compiled_in():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)).eval(), torch.randn(4, 8)
    plain = rowforge.compile(nn.Sequential(nn.Conv1d(4, 4, 1)).eval(), (x[None],))
    with torch.autocast("cpu"):
        fast = rowforge.compile(model, (x,))
        expected = model(x)
        assert plain(x[None]).dtype is torch.float32
    assert expected.dtype is torch.bfloat16
    torch.testing.assert_close(fast(x), expected)


def test_a_float32_island_inside_autocast_stays_float32():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.layer(x).tanh()

    model, x = Lambda(forward, layer=nn.Linear(8, 8)), torch.randn(4, 8)
    with torch.autocast("cpu"):
        assert rowforge.compile(model, (x,), strict=True).check(model, [(x,)]).error < 1e-6


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, a, b: x + m.table(a).sum(0) / max(a.shape[0], 1) + m.table(b).sum(0),
        lambda m, x, a, b: x + m.table(a).sum(0) + (m.table(b).mean(0) if b.numel() else 0),
        lambda m, x, a, b: m.lstm(x[:, None])[0] + m.table(a).sum() + m.table(b).sum(),
    ],
    ids=["max", "branch", "lstm"],
)
def test_a_size_of_zero(function):
    def draw(rows, a, b):
        return torch.randn(rows, 4), torch.randint(9, (a,)), torch.randint(9, (b,))

    model = Lambda(function, table=nn.Embedding(9, 4), lstm=nn.LSTM(4, 4, batch_first=True))
    fast = rowforge.compile(model, draw(3, 5, 6))
    assert fast.check(model, [draw(*sizes) for sizes in [(3, 0, 2), (3, 2, 0), (2, 0, 0), (0, 2, 2)]]).passed


def test_more_branches_than_can_be_captured():
    model = Lambda(lambda m, x: torch.cat([part - part.mean(0) for part in x.split(4)]))
    fast = rowforge.compile(model, (torch.randn(6, 3),))
    assert fast.check(model, [(torch.randn(6, 3),)]).passed
    with pytest.raises(BadArgument, match="depends on its sizes in 8 ways or more"):
        fast(torch.randn(1000, 3))


def test_halves_of_the_batch():
    model = Lambda(lambda m, x: torch.cat(x.chunk(2)[::-1]))
    assert rowforge.compile(model, (torch.randn(6, 3),)).check(model, map(floats([3]), (1, 6, 9))).passed


def test_the_order_of_a_dict_is_held_to_only_if_it_matters():
    example = {"a": torch.randn(4, 2), "b": torch.randn(4, 2)}
    other = dict(reversed(example.items()))
    by_key = rowforge.compile(Lambda(lambda m, d: d["a"] - d["b"]), (example,))
    assert torch.equal(by_key(other), by_key(example))
    with pytest.raises(BadArgument, match="example's order"):
        rowforge.compile(Lambda(lambda m, d: torch.cat([*d.values()], 1)), (example,))(other)


@pytest.mark.parametrize("dynamic_shapes", [None, {"args": ({0: Dim.AUTO},)}])
def test_the_order_that_opt_einsum_chooses_leaves_the_batch_free(dynamic_shapes):
    pytest.importorskip("opt_einsum")
    model = Lambda(lambda m, x: torch.einsum("bfk,kn,bgk->bfgn", x, m.weight, x), weight=torch.randn(4, 3))
    fast = rowforge.compile(model, (torch.randn(6, 2, 4),), dynamic_shapes=dynamic_shapes)
    assert fast.check(model, map(floats([2, 4]), (1, 50))).passed


def test_a_convolution_beside_a_write_takes_any_size_of_any_input():
    def forward(m, x, y):
        z = x * 2
        z[:, 0] = 1
        return z, m.layer(y)

    assert_matches_eager(Lambda(forward, layer=nn.Conv1d(3, 5, 1)), floats([4], [3, 7]))
