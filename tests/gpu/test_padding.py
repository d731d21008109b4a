import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from rowforge.gpu.padding import bucket
from rowforge.gpu.replay import Recording, Runner, lane_of


@pytest.fixture
def runners(monkeypatch):
    made, make = [], Runner.__init__

    def recording(runner, program, *constants):
        made.append((program, constants))
        make(runner, program, *constants)

    monkeypatch.setattr(Runner, "__init__", recording)
    return made


def layers(w, x):
    for _ in range(3):
        x = F.linear(x, w[0]).sin()
    return x


def two_batches(w, users, ads, owner):
    users = layers(w, users * 2)
    x = layers(w, ads + 1) + users[owner]
    return (x.view(-1, 2) * 2).tanh(), users, x + ads


def draw(ads, users=None):
    users = users or ads // 2 + 1
    return torch.randn(users, 4), torch.randn(ads, 4), torch.randint(users, (ads,))


def test_buckets_are_few_and_nearly_full():
    assert len({bucket(rows) for rows in range(1, 2049)}) == 72
    assert all(rows <= bucket(rows) <= min(rows * 9 / 8, rows + 127) for rows in range(1, 10000))


def test_a_padded_body_gives_the_real_rows_whatever_ran_before(gpu, runners):
    model = gpu.model(two_batches, (4, 4))
    gpu.matches_eager(model, draw, batches=(9, 5))
    (program, constants), first = runners[0], gpu.put(draw(65, 33))
    rounded = program.padding.round_up(program.key(first))
    assert sorted(rounded) == [36, 72]
    recording = Recording(program, constants, first, rounded)
    for ads, users in ((72, 36), (65, 33), (70, 34)):
        inputs = gpu.put(draw(ads, users))
        recording.feed(constants, inputs)
        recording.results = program.body(lane_of(gpu.device), constants, *recording.crossing)
        torch.testing.assert_close(recording.collect(program.key(inputs)), list(model(*inputs)))


MIXING = {
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "count": lambda x: x / x.shape[0],
    "pairs": lambda x: x @ x.T @ x,
    "last": lambda x: x + x[-1],
    "flip": lambda x: x.flip(0),
    "repeat": lambda x: torch.cat([x, x]),
    "late ids": lambda x: x[(x[:, 0] > 0).long() - 1],
}


@pytest.mark.parametrize("case", MIXING)
def test_a_body_that_would_see_the_spare_rows_is_never_padded(gpu, runners, case):
    model = gpu.model(lambda w, x: MIXING[case](layers(w, x)).sin(), (4, 4))
    gpu.matches_eager(model, lambda rows: (torch.randn(rows, 4),), batches=(3, 5))
    assert runners[0][0].padding is None
