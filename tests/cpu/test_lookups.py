import pytest
import torch
from harness import Lambda, assert_matches_eager, on_every_engine
from torch import nn
from walls import against_a_wall

from rowforge.core.errors import OutOfRange
from rowforge.cpu.lookups import fetched_together


class Bags(nn.Module):
    def __init__(self, width=20, **options):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, width, **{"mode": "sum"} | options)
        self.eval()

    def forward(self, ids, offsets, weights=None):
        return self.bag(ids, offsets, weights)


def ragged(rows, closed=False, dtype=torch.int64):
    """A third of the bags are empty."""
    offsets = torch.cat([torch.zeros(1), (torch.randint(3, (rows,)) * 20).cumsum(0)]).to(dtype)
    return torch.randint(50, (int(offsets[-1]),), dtype=dtype), offsets if closed else offsets[:-1]


@pytest.mark.parametrize(
    ("width", "mode", "padding", "closed", "dtype"),
    [
        (1, "sum", None, False, torch.int64),
        (64, "sum", 7, True, torch.int32),
        (13, "mean", 7, False, torch.int32),
        (500, "mean", None, True, torch.int64),
        (33, "max", 7, False, torch.int64),
    ],
)
def test_bags_of_every_kind(width, mode, padding, closed, dtype):
    model = Bags(width, mode=mode, padding_idx=padding, include_last_offset=closed)
    model.bag.weight.data.normal_()  # The padding row too, which has to be left out rather than added.
    assert assert_matches_eager(model, lambda rows: ragged(rows, closed, dtype), threads=2).fallback_ops == []


def test_per_sample_weights():
    def draw(rows):
        ids, offsets = ragged(rows)
        return ids, offsets, torch.randn(len(ids))

    assert assert_matches_eager(Bags(), draw).fallback_ops == []


def test_strided_inputs():
    ids, offsets = ragged(9)
    model = Bags()
    for fast in on_every_engine(model, (ids, offsets)).values():
        spread = [x.repeat_interleave(3)[::3] for x in (ids, offsets)]
        torch.testing.assert_close(fast(*spread), model(ids, offsets))


@pytest.fixture(scope="module")
def engines():
    return on_every_engine(Bags(), (torch.arange(6), torch.tensor([0, 2, 4])), threads=2).values()


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([1, 50, 2], [0, 1], "ids: id 50 is out of range for a table of 50 rows"),
        ([1, 2, -1], [0, 1], "ids: id -1 "),
        ([2**62], [0], f"ids: id {2**62} "),
        ([1, 2, 3], [0, 4], "offsets: offset 4 "),
        ([1, 2, 3], [0, -1], "offsets: offset -1 "),
        ([1, 2, 3], [0, 2, 1, 3], "offsets: offset 1 "),
        ([1, 2, 3], [0, 2**62, -(2**62)], "offsets: offset "),
        ([1, 2, 3], [1, 2], "offsets: the first offset has to be 0"),
    ],
)
@pytest.mark.parametrize("after", [True, False])
def test_bad_ids_and_offsets_are_named_and_the_next_call_works(engines, ids, offsets, message, after):
    for fast in engines:
        with pytest.raises(OutOfRange, match=message) as raised:
            fast(*(against_a_wall(torch.tensor(x), after=after) for x in (ids, offsets)))
        assert isinstance(raised.value, IndexError) and isinstance(raised.value, RuntimeError)
        assert fast(torch.tensor([3]), torch.tensor([0, 0]))[0].eq(0).all()


def test_one_bad_id_in_a_large_threaded_batch(engines):
    ids, offsets = ragged(3000)
    ids[-5] = 77
    for fast in engines:
        with pytest.raises(OutOfRange, match="id 77"):
            fast(ids, offsets)


def test_weights_of_the_wrong_length():
    ids, offsets = ragged(9)
    for name, fast in on_every_engine(Bags(), (ids, offsets, torch.ones(len(ids)))).items():
        with pytest.raises((ValueError, RuntimeError), match=None if name == "interpreter" else "weights"):
            fast(ids, offsets, torch.ones(len(ids) - 1))


@pytest.mark.parametrize("bad", [10.0, -1.0, 1e30, torch.nan])
@pytest.mark.parametrize(
    "function", [lambda m, x: m.table(x.long()), lambda m, x: x.gather(1, x.long())], ids=["embedding", "gather"]
)
def test_a_bad_id_cast_from_a_float(function, bad):
    x = torch.ones(4, 10)
    for fast in on_every_engine(Lambda(function, table=nn.Embedding(10, 3)), (x,)).values():
        with pytest.raises(OutOfRange, match="argument 0"):
            fast(x.index_put((torch.tensor(2), torch.tensor(9)), torch.tensor(bad)))


@pytest.mark.parametrize("after", [True, False])
def test_odd_widths_read_nothing_beyond_their_inputs(after):
    model = Lambda(
        lambda m, x, ids: (m.layer(x), x.sum(1), x.tanh(), m.table(ids)),
        layer=nn.Linear(13, 9),
        table=nn.Embedding(9, 3),
    )
    x, ids = torch.randn(5, 13), torch.randint(9, (5, 3), dtype=torch.int32)
    for fast in on_every_engine(model, (x, ids)).values():
        torch.testing.assert_close(fast(*(against_a_wall(t, after=after) for t in (x, ids))), model(x, ids))


def test_sibling_lookups_fetch_together_once_their_ids_exist():
    def forward(m, x, ids, offsets):
        found = [m.a(x[:, 0].long()), m.b(x[:, 1].long()), m.bags(ids, offsets)]
        return torch.cat([*found, m.c((found[0].sum(1) > 0).long())], 1)

    model = Lambda(forward, **{name: nn.Embedding(50, 20) for name in "abc"}, bags=Bags())
    plan = assert_matches_eager(model, lambda rows: (torch.rand(rows, 2) * 50, *ragged(rows)), (1, 2, 4, 5), threads=2)
    ((_, kernel),) = plan.regions
    assert max(map(len, fetched_together(kernel.program.steps).values())) >= 3
