import pytest
import torch
import torch.nn.functional as F

from rowforge.core.errors import OutOfRange


def jagged(batch, closed=False, dtype=torch.int64):
    lengths = torch.randint(12, (batch,))
    lengths[-1] += 2
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return torch.randint(20, (int(offsets[-1]),), dtype=dtype), (offsets if closed else offsets[:-1]).to(dtype)


def two_bags(gpu, **options):
    def model(w, ids, offsets, more_ids, more_offsets):
        first = F.embedding_bag(ids, w[0], offsets, **options)
        return torch.cat([first, F.embedding_bag(more_ids, w[1], more_offsets, **options)], 1)

    closed = options.get("include_last_offset", False)
    return gpu.model(model, (20, 12), (30, 12)), lambda batch: (*jagged(batch, closed), *jagged(batch, closed))


@pytest.mark.parametrize(
    "options", [{"mode": "sum"}, {"mode": "mean", "padding_idx": 3}, {"mode": "sum", "include_last_offset": True}]
)
def test_tables_share_one_launch(gpu, options):
    fast = gpu.matches_eager(*two_bags(gpu, **options))
    assert gpu.steps(fast).count("bags") == 1 and fast.explain().fallback_ops == []


def test_weighted_bags_of_int32_ids(gpu):
    def draw(batch):
        ids, offsets = jagged(batch, dtype=torch.int32)
        return ids, offsets, torch.randn(len(ids))

    model = gpu.model(lambda w, i, o, s: F.embedding_bag(i, w[0], o, mode="sum", per_sample_weights=s), (20, 5))
    assert gpu.steps(gpu.matches_eager(model, draw)) == ["bags"]


def test_bags_of_one_size(gpu):
    model = gpu.model(lambda w, ids: F.embedding(ids, w[0]).mean(1), (20, 8))
    assert gpu.steps(gpu.matches_eager(model, lambda batch: (torch.randint(20, (batch, 11)),))) == ["bags"]


@pytest.mark.parametrize(
    ("position", "at", "bad", "message"),
    [
        (0, 1, 20, "id 20 is out of range for a table of 20 rows"),
        (2, 0, -1, "id -1 is out of range for a table of 30 rows"),
        (2, 0, 2**62, "or beyond"),
        (1, 0, 1, "offset"),
        (1, 3, -5, "offset -5"),
        (3, 2, 10**9, "offset 1000000000"),
    ],
)
def test_a_bad_id_or_offset_raises_and_the_next_call_works(gpu, position, at, bad, message):
    model, draw = two_bags(gpu, mode="sum")
    fast, good = gpu.matches_eager(model, draw, batches=(4, 5)), gpu.put(draw(5))
    wrong = [x.clone() for x in good]
    wrong[position][at] = bad
    with pytest.raises(OutOfRange, match=message):
        fast(*wrong)
    torch.testing.assert_close(fast(*good), model(*good))


def fields(w, x):
    """As many rankers take them: ids in the columns of a float matrix."""
    looked_up = [F.embedding(x[:, at : at + 1].long(), table) for at, table in enumerate(w)]
    return torch.cat([torch.cat(looked_up, 1).flatten(1), x[:, -1:]], 1)


def test_embeddings_of_one_width_share_one_launch_which_checks_their_ids(gpu):
    model = gpu.model(fields, (9, 5), (7, 5), (8, 5), (7, 5))
    fast = gpu.matches_eager(model, lambda n: (torch.rand(n, 5) * 7,), batches=(1, 200))
    assert gpu.steps(fast) == ["embeddings", "rowwise"] and len(fast.explain().fallback_ops) == 1
    x = gpu.put(torch.rand(200, 5) * 7)
    for bad in (7, -1, 2**40):
        wrong = x.clone()
        wrong[199, 1] = bad
        with pytest.raises(OutOfRange, match=f"id {bad} is out of range for a table of 7 rows"):
            fast(wrong)
    assert torch.equal(fast(x), model(x)) and fast(x[:0]).shape == (0, 21)


def test_an_embedding_waits_for_the_one_that_gives_its_ids(gpu):
    def model(w, ids):
        first = F.embedding(ids[:, 0], w[0])
        return first + F.embedding(first.argmax(1), w[1]) + F.embedding(ids[:, 1], w[1])

    fast = gpu.matches_eager(gpu.model(model, (9, 4), (9, 4)), lambda n: (torch.randint(9, (n, 2)),))
    assert gpu.steps(fast) == ["embeddings", "checked", "rowwise"]


GATHERS = {
    "embedding": (lambda w, x, ids: F.embedding(ids, w[0]) + x, -1),
    "index_select": (lambda w, x, ids: x.sin().index_select(0, ids) + x, -1),
    "index": (lambda w, x, ids: x[ids] * 2, -10),
    "columns": (lambda w, x, ids: x.view(-1, 2, 2)[:, ids[:2] % 2, ids[:2] // 4] * 2, -20),
}


@pytest.mark.parametrize("case", GATHERS)
def test_gathers_check_their_ids(gpu, case):
    function, too_low = GATHERS[case]
    model = gpu.model(
        lambda w, x, ids: (function(w, x, ids) @ w[1][: 2 if case == "columns" else 4]).sin(), (9, 4), (4, 4)
    )
    fast = gpu.matches_eager(model, lambda n: (torch.randn(n, 4), torch.randint(min(n, 8), (n,))), batches=(9, 3))
    x, ids = gpu.put((torch.randn(9, 4), torch.arange(9) % 8))
    for bad in (too_low, 9, 2**40):
        with pytest.raises(OutOfRange, match="out of range"):
            fast(x, ids.index_fill(0, ids[1:2], bad))
    torch.testing.assert_close(fast(x, ids), model(x, ids))


def test_one_hot_refuses_a_bad_id_and_goes_on(gpu):
    model = gpu.model(lambda w, ids: F.one_hot(ids, 20).float() @ w[0], (20, 8))
    fast, ids = gpu.matches_eager(model, lambda batch: (torch.randint(20, (batch,)),)), gpu.put(torch.tensor([3, 19]))
    with pytest.raises(OutOfRange, match="index 20"):
        fast(ids + 1)
    assert torch.allclose(fast(ids), model(ids))
