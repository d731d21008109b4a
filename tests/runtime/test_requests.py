"""`shared=`: the ways to name inputs and to pass them, and what is refused."""

import pytest
import torch
from harness import Lambda
from torch import nn
from torch.testing import assert_close

import rowforge
from rowforge.core.errors import BadArgument, BadInput, OutOfRange, Unsupported

pytestmark = pytest.mark.filterwarnings("error")


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bag, self.top = nn.Embedding(20, 4), nn.EmbeddingBag(20, 4, mode="sum"), nn.Linear(17, 6)

    def forward(self, ids, dense, history, offsets, *, weights):
        vectors = [self.table(ids["user"]), self.table(ids["item"]), self.bag(history, offsets, weights)]
        return self.top(torch.cat([*vectors, dense], 1))


USERS, CONTEXT = torch.tensor([3, 7, 7]), torch.tensor([[0.5, -1], [2, 0.25], [2, 0.25]])
HISTORIES = [[1, 2, 3], [], [4, 4]]
SHARED = ["user", (1, [0, 3]), "history", 3, "weights"]


def inputs(rows, requests=None):
    """`rows` has each row's user. Shared inputs are given for `requests`, or else on every row."""
    requests, generator = rows if requests is None else requests, torch.Generator().manual_seed(len(rows))
    dense = torch.randn(len(rows), 5, generator=generator)
    dense[:, [0, 3]] = CONTEXT[rows]
    ids = {"user": USERS[requests], "item": torch.randint(20, (len(rows),), generator=generator)}
    history = torch.tensor([each for user in requests for each in HISTORIES[user]], dtype=torch.int64)
    offsets = torch.tensor([0, *(len(HISTORIES[user]) for user in requests)]).cumsum(0)[:-1]
    return (ids, dense, history, offsets), {"weights": history / 4}


def call(function, given, *first):
    with torch.no_grad():
        return function(*first, *given[0], **given[1])


@pytest.fixture(scope="module")
def model():
    return Ranker().eval()


@pytest.fixture(scope="module", params=["compiled", "loaded"])
def fast(request, model, tmp_path_factory):
    args, kwargs = inputs([0] * 9)
    fast = rowforge.compile(model, args, example_kwargs=kwargs, shared=SHARED)
    fast.save(path := tmp_path_factory.mktemp("shared") / "ranker.rowforge")
    return fast if request.param == "compiled" else rowforge.load(path)


@pytest.mark.parametrize("rows", [0, 1, 2, 130])
@pytest.mark.parametrize("user", [0, 1, 2])
def test_shared_inputs_have_one_row(fast, model, user, rows):
    assert_close(call(fast, inputs([user] * rows, [user])), call(model, inputs([user] * rows)))


@pytest.mark.parametrize("rows", [[2, 0, 2, 1, 0], [1, 1], [2], []])
def test_grouped_rows_come_in_any_order(fast, model, rows):
    index = torch.tensor(rows, dtype=torch.int32)
    assert_close(call(fast.grouped, inputs(rows, [0, 1, 2]), index), call(model, inputs(rows)))


@pytest.mark.parametrize("rows", [[0, 0, 1, 1, 2, 2, 0], [1, 2], [1, 1], []])
def test_the_models_own_inputs_give_the_models_results(fast, model, rows):
    assert_close(call(fast, inputs(rows)), call(model, inputs(rows)))


def test_a_packed_matrix_is_never_taken_on_trust(fast, model):
    one, every = inputs([0] * 4, [0]), inputs([0] * 4)
    one[0][1][2, 3] = every[0][1][2, 3] = 9
    assert_close(call(fast, one), call(model, every))
    with pytest.raises(BadArgument, match="of dense have the same request, but differ"):
        call(fast.grouped, one, torch.zeros(4, dtype=torch.int64))


def test_check_takes_either_form(fast, model):
    batches = [(*args, *kwargs.values()) for args, kwargs in (inputs([2] * 5, [2]), inputs([0, 0, 1]))]
    assert fast.check(model, batches).passed


def test_it_all_runs_natively(fast):
    assert fast.explain().fallback_ops == []
    assert "Done once a request: 60 of 102 multiply-adds, and 8 of 12 values looked up." in str(fast.explain())


def test_bad_calls_are_refused(fast):
    given = inputs([0, 1, 2, 2], [0, 1, 2])
    with pytest.raises(BadArgument, match=r"3 requests for 4 rows.*grouped"):
        call(fast, given)
    for index in ([0, 1, 2, 2], torch.zeros(3, dtype=torch.int64), torch.zeros(4)):
        with pytest.raises(BadArgument, match="int64 tensor with a value for each of 4 rows"):
            call(fast.grouped, given, index)
    for bad in (3, -1):
        with pytest.raises(OutOfRange, match="request_of_each_row"):
            call(fast.grouped, given, torch.tensor([0, 1, 2, bad]))
    given[0][0]["user"] = USERS[:2]
    with pytest.raises(BadArgument, match="has 2 requests and offsets has 3"):
        call(fast, given)
    given = inputs([0, 2])
    given[0][3][1] = 99
    with pytest.raises(OutOfRange, match="offsets has to rise"):
        call(fast, given)


@pytest.mark.parametrize(
    ("shared", "message"),
    [
        (["item"], r"ids\['item'\] is listed in shared=, but rows \d and \d of the example differ"),
        ([(1, [0, 1])], "dense is listed in shared="),
        (["usr"], r"'usr', which is no position.*ids\['user'\]"),
        ([7], "lists 7"),
        ([(1, [5])], r"columns \[5\] of dense"),
        (["history"], "ids and offsets are shared together"),
        (["offsets"], "offsets is listed in shared="),
        ([0, 1, 2, 3, "weights"], "leave an input to the rows"),
    ],
)
def test_a_wrong_list_is_refused(model, shared, message):
    args, kwargs = inputs([0] * 9)
    with pytest.raises(BadInput, match=message):
        rowforge.compile(model, args, example_kwargs=kwargs, shared=shared)


def test_offsets_that_the_model_also_reads_cant_be_shared():
    model = Lambda(lambda m, x, ids, offsets: m.bag(ids, offsets) + x * offsets[:, None], bag=nn.EmbeddingBag(9, 3))
    with pytest.raises(Unsupported, match="outside its bags"):
        rowforge.compile(model, (torch.randn(4, 3), torch.tensor([1, 2] * 4), torch.arange(0, 8, 2)), shared=[1, 2])


@pytest.mark.parametrize(
    "score",
    [
        lambda m, user, item: (m.top(torch.cat([user, item], 1))).squeeze(),
        lambda m, user, item: m.top(torch.cat([user, item], 1)) - user.sum(0).mean() + item.cumsum(0)[:, :1],
        lambda m, user, item: (m.top(torch.cat([user, item], 1).view(6, 7)), user, user.exp()),
    ],
    ids=["branches on the batch size", "mixes rows", "fixes the batch size"],
)
def test_awkward_models(score):
    model, users = Lambda(score, top=nn.Linear(7, 5)), torch.randn(2, 3)
    fast = rowforge.compile(model, (users[:1].repeat(6, 1), torch.randn(6, 4)), shared=0)
    for rows in [[1, 0, 0, 1, 1, 1], *([] if "fixes" in str(fast.explain()) else [[1]])]:
        index, item = torch.tensor(rows), torch.randn(len(rows), 4)
        assert_close(fast.grouped(index, users, item), call(model, ((users[index], item), {})))
    with pytest.raises(IndexError):
        fast.grouped(torch.full((6,), 2), users, torch.randn(6, 4))


@pytest.mark.parametrize(
    "score",
    [
        lambda m, user, item: (m.user(user), m.item(item)),
        lambda m, user, item: (m.item(item), m.user(user).relu()),
        lambda m, user, item: m.item(item) @ m.user(user[0]),
        lambda m, user, item: m.item(item) * m.user(user).mean(0),
        lambda m, user, item: (m.user(user).squeeze(0), m.item(item).squeeze(0)),
    ],
)
def test_an_input_that_never_meets_the_rows_one_to_one(score, tmp_path):
    model = Lambda(score, user=nn.Linear(8, 4), item=nn.Linear(6, 4))
    fast = rowforge.compile(model, (torch.randn(1, 8).repeat(5, 1), torch.randn(5, 6)), shared=[0])
    fast.save(tmp_path / "a")
    users, items, index = torch.randn(2, 8), torch.randn(7, 6), torch.tensor([1, 0, 0, 1, 1, 1, 0])
    for each in (fast, rowforge.load(tmp_path / "a")):
        assert_close(each.grouped(index, users, items), model(users[index], items))
        for rows in (1, 2, 7):
            assert_close(each(users[:1], items[:rows]), model(users[:1].repeat(rows, 1), items[:rows]))
