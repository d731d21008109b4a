"""The recorder takes the usual models without torch.export, and leaves the others to it."""

import sys
import threading
from types import SimpleNamespace

import numpy
import pytest
import torch
from harness import Lambda, assert_matches_eager, floats
from torch import nn

import rowforge
from rowforge.core.errors import CaptureError


@pytest.fixture
def no_export(monkeypatch):
    monkeypatch.delattr(torch.export, "export")


def written_through_a_view(m, x):
    y = x * 2
    part = y[:, 1:]
    y.relu_()
    return part + y[:, :1]


def written_twice(m, x):
    y = m.layer(x[:, None])
    before = y + 1
    y += 3
    return before * y.relu_() + m.layer(x[:, None]).relu_()


def same_call_on_other_operands(m, x):
    a, b = x.tanh(), x.sin()
    return a * a, a * b, b * b, a * 2, a * 2.5, (a > 0) * 2, (a > 0) * 2.0, a + torch.tensor(1.0), a + torch.tensor(2.0)


def numbers_from_elsewhere(m, x):
    y = x + m.layer.weight.data[0]
    return y.mul_(numpy.float32(2)).mul_(numpy.float32(3)) * torch.tensor(1).add_(1).add_(1).item()


def inside_and_outside_autocast(m, x):
    with torch.autocast("cpu"):
        narrow = m.layer(x)
    return narrow, m.layer(x)


@pytest.mark.parametrize(
    "function",
    [
        written_through_a_view,
        written_twice,
        same_call_on_other_operands,
        numbers_from_elsewhere,
        inside_and_outside_autocast,
    ],
)
def test_a_repeated_call_keeps_its_own_meaning(function, no_export):
    model = Lambda(function, layer=nn.Linear(3, 4))
    assert rowforge.compile(model, floats([3])(4)).check(model, map(floats([3]), (1, 9))).passed


def test_sizes_that_only_happen_to_be_equal_stay_free(no_export):
    def draw(users, ads):
        return torch.randn(users, 4), torch.randn(ads, 4), torch.randint(users, (ads,))

    model = Lambda(lambda m, user, ad, owner: user.tanh().index_select(0, owner) * ad)
    for example in (draw(5, 5), draw(2, 4)):
        assert rowforge.compile(model, example).check(model, [draw(3, 8), draw(1, 2)]).passed


def test_a_model_that_keeps_part_of_a_call_is_left_with_real_tensors():
    def forward(m, x):
        m.seen[:] = [x.tanh()]
        return x * 2

    model = Lambda(forward)
    model.seen = []
    assert torch.equal(rowforge.compile(model, floats([3])(4))(torch.ones(1, 3)), torch.full((1, 3), 2))
    assert type(model.seen[0]) is torch.Tensor


def test_other_threads_can_write_while_a_model_is_exported(capfd):
    def forward(m, x):
        if torch.compiler.is_exporting():
            thread = threading.Thread(target=lambda: print("from another thread", file=sys.stderr))
            thread.start()
            thread.join()
        return x if x.sum() > 0 else -x

    with pytest.raises(CaptureError):
        rowforge.compile(Lambda(forward), floats([3])(4))
    assert set(capfd.readouterr().err.splitlines()) == {"from another thread"}


def test_a_write_to_a_part_of_unbind_leaves_the_batch_free():
    def forward(_, x):
        y = x * 2
        y.unbind(1)[2].add_(1)
        return y

    assert_matches_eager(Lambda(forward), floats([4]))


@pytest.mark.parametrize("dynamic_shapes", [None, {"args": ({0: torch.export.Dim.AUTO},)}])
def test_no_fake_stays_on_a_helper_object(dynamic_shapes):
    def forward(model, x):
        model.notes.last = x * 2
        return model.notes.last + 1

    model, x = Lambda(forward), torch.randn(5, 4)
    model.notes = SimpleNamespace()
    rowforge.compile(model, (x,), dynamic_shapes=dynamic_shapes)
    assert type(model.notes.last) is torch.Tensor and model.notes.last.shape == x.shape
