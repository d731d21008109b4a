"""`update_rows`."""

import threading

import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge
from rowforge.core.errors import BadArgument, BadInput, OutOfRange

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.arange(300, device=DEVICE).view(-1, 3) % 50


def ranker(tied=False):
    def score(m, ids):
        y = m.top(torch.cat([m.users(ids[:, 0]), m.bags(ids[:, 1:])], 1))
        return y + (m.users(ids[:, 0]) @ m.users.weight.T)[:, :16] if tied else y

    return Lambda(score, users=nn.Embedding(50, 32), bags=nn.EmbeddingBag(50, 32), top=nn.Linear(64, 16)).to(DEVICE)


@pytest.mark.parametrize(
    ("tied", "precision", "scale"),
    [(False, "exact", 1), (True, "exact", 1), (False, "bf16", 1), (False, "int8", 0.2), (False, "int8", 5)],
)
def test_new_rows_go_live_and_the_file_stays_as_it_is(tmp_path, tied, precision, scale):
    if (DEVICE, precision) == ("cuda", "int8"):
        pytest.skip("int8 is for the CPU")
    model, path = ranker(tied), tmp_path / "ranker.rowforge"
    rowforge.compile(model, (IDS,), precision=precision, calibration=[(IDS,)] if precision == "int8" else None).save(
        path
    )
    fast, stored = rowforge.load(path), path.read_bytes()
    before = [fast(IDS) for _ in range(3)][-1]
    for name, module in (("users", model.users), ("bags.weight", model.bags)):
        values = torch.randn(3, 32, device=DEVICE) * scale
        fast.update_rows(name, [3, 7, 3], values)
        module.weight.data[[7, 3]] = values[1:]
    assert path.read_bytes() == stored and not torch.equal(fast(IDS), before)
    assert fast.check(model, [(IDS,)]).passed
    fast.save(path)
    assert torch.equal(rowforge.load(path)(IDS), fast(IDS))


def test_a_call_sees_all_of_an_update_or_none():
    model = Lambda(lambda m, ids: m.table(ids), table=nn.Embedding.from_pretrained(torch.zeros(2000, 64))).to(DEVICE)
    ids, seen, done = torch.arange(2000, device=DEVICE), [], threading.Event()
    fast = rowforge.compile(model, (ids,))

    def serve():
        while not done.is_set():
            seen.append(tuple(map(float, fast(ids).aminmax())))

    callers = [threading.Thread(target=serve) for _ in range(2)]
    for caller in callers:
        caller.start()
    for step in range(1, 60):
        fast.update_rows("table", ids.flip(0), torch.full((2000, 64), float(step)))
    done.set()
    for caller in callers:
        caller.join()
    assert seen and all(low == high for low, high in seen) and fast(ids).min() == 59
    assert not model.table.weight.any()


def test_a_bad_update_changes_nothing():
    fast = rowforge.compile(ranker(), (IDS,))
    before, values = fast(IDS), torch.ones(2, 32)
    for table, ids, rows, error, message in [
        ("user", [0, 1], values, BadInput, "no table 'user'.*users.weight"),
        ("users", [0, 50], values, OutOfRange, "none is 50"),
        ("users", [0, -1], values, OutOfRange, "none is -1"),
        ("users", [0.0, 1.5], values, BadArgument, "integers"),
        ("users", [0], values, BadArgument, r"\[1, 32\]"),
        ("users", ["a"], values, BadArgument, "numbers"),
    ]:
        with pytest.raises(error, match=message):
            fast.update_rows(table, ids, rows)
    fast.update_rows("users", [], values[:0])
    assert torch.equal(fast(IDS), before)


def test_a_tied_table_answers_to_each_of_its_names(tmp_path):
    model = ranker()
    model.bags.weight = model.users.weight
    rowforge.compile(model, (IDS,)).save(tmp_path / "a")
    for fast in (rowforge.compile(model, (IDS,)), rowforge.load(tmp_path / "a")):
        for row, name in enumerate(["users", "bags", "bags.weight"]):
            model.users.weight.data[row] = row
            fast.update_rows(name, [row], model.users.weight.data[row : row + 1])
        assert fast.check(model, [(IDS,)]).passed
