import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from rowforge.backend import backend
from rowforge.core.errors import OutOfRange
from rowforge.torch_compat import drop_cublas_workspaces


def ranker(w, x, ids, offsets):
    hidden = F.linear(torch.cat([x, F.embedding_bag(ids, w[0], offsets, mode="sum")], 1), w[1]).relu()
    return F.linear(F.silu(F.linear(hidden, w[2])), w[3])


def draw(batch, ids=None):
    return torch.randn(batch, 8), torch.randint(20, (ids or 3 * batch + 1,)), torch.arange(batch) * 2


def build(gpu):
    return gpu.model(ranker, (20, 8), (16, 16), (16, 16), (3, 16))


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    return graphs


def test_a_graph_outlives_other_graphs_and_the_workspaces_of_cublas(real_gpu, replays):
    """So deep a product of so few rows is split along its depth, and its parts meet in the workspace."""
    model = real_gpu.model(lambda w, x: F.linear(F.linear(x.sin(), w[0]).sin(), w[1]), (64, 16384), (8, 64))
    fast, other = (real_gpu.matches_eager(model, lambda n: (torch.randn(n, 16384),), batches=(8,)) for _ in range(2))
    x = real_gpu.put(torch.randn(8, 16384))
    del other
    replays.clear()
    gc.collect()
    drop_cublas_workspaces()
    torch.cuda.empty_cache()
    torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-4)
    assert len(replays) == 1


def test_results_outlive_later_replays_with_any_number_of_ids(real_gpu, replays):
    model = build(real_gpu)
    fast = real_gpu.matches_eager(model, draw)
    batches = [real_gpu.put(draw(9, ids)) for ids in range(20, 26)]
    replays.clear()
    with torch.inference_mode():
        results = [fast(*batch) for batch in batches[:3]]
    results += [fast(*batch) for batch in batches[3:]]
    assert len(replays) == 5 and len(set(replays)) == 1
    torch.testing.assert_close(results, [model(*batch) for batch in batches])


def test_no_size_compiles_and_graphs_are_bounded(real_gpu, replays, monkeypatch):
    from rowforge.gpu import launch, replay

    model = build(real_gpu)
    fast = real_gpu.matches_eager(model, draw)
    monkeypatch.setattr(replay, "MOST_BUCKETS", 6)
    monkeypatch.delattr(launch.triton, "compile")
    for batch in 2 * [*range(1, 40)]:
        inputs = real_gpu.put(draw(batch))
        torch.testing.assert_close(fast(*inputs), model(*inputs))
    assert len(set(replays)) == replay.MOST_GRAPHS + 6


def test_sizes_that_never_recur_share_a_bucket(real_gpu, replays):
    model = build(real_gpu)
    fast = real_gpu.matches_eager(model, draw)
    replays.clear()
    for batch in (270, 257, 288, 260, 281):
        inputs = real_gpu.put(draw(batch))
        torch.testing.assert_close(fast(*inputs), model(*inputs))
    assert len(replays) == 4 and len(set(replays)) == 1


def test_a_bad_id_reaches_only_its_own_caller_on_any_stream(real_gpu):
    model = build(real_gpu)
    fast = real_gpu.matches_eager(model, draw)
    batches = [real_gpu.put(draw(4 + number % 3)) for number in range(96)]
    expected = [model(*batch).cpu() for batch in batches]
    for _, ids, _ in batches[::7]:
        ids[0] = 20
    torch.cuda.synchronize()

    def score(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            try:
                return fast(*batch).cpu()
            except OutOfRange:
                return None

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(score, batches))
    torch.testing.assert_close(results, [x if number % 7 else None for number, x in enumerate(expected)])


def test_refresh_replaces_weights_and_their_graphs(gpu):
    fast, other = gpu.matches_eager(build(gpu), draw), build(gpu)
    fast.refresh(other.state_dict())
    gc.collect()
    assert fast.check(other, [gpu.put(draw(37)) for _ in range(3)]).passed


@pytest.mark.parametrize("freeze", [False, True])
def test_the_backend_follows_live_weights_unless_frozen(gpu, freeze):
    torch.compiler.reset()
    model = build(gpu)
    fast = torch.compile(model, backend=backend, options={"freeze": freeze})
    with torch.no_grad():
        for batch in (5, 7, 7, 7):
            inputs = gpu.put(draw(batch))
            torch.testing.assert_close(fast(*inputs), before := model(*inputs))
        model.weights[3].data.mul_(2)
        torch.testing.assert_close(fast(*inputs), before if freeze else 2 * before)


def test_graphs_follow_live_weights_that_change_move_or_are_another_models(real_gpu, replays):
    torch.compiler.reset()
    first, second = build(real_gpu), build(real_gpu)
    inputs = real_gpu.put(draw(7))

    def agrees(model):
        with torch.no_grad(), real_gpu.autocast():
            for _ in range(3):
                torch.testing.assert_close(fast(model, *inputs), model(*inputs), atol=0.03, rtol=0.03)

    fast = torch.compile(lambda model, *inputs: model(*inputs), backend=backend)
    agrees(first)
    first.weights[2].data.neg_()
    agrees(first)
    assert len(set(replays)) == 1
    old = first.weights[1].data
    first.weights[1].data = -old
    agrees(first)
    agrees(second)
    assert len(set(replays)) == 3
    storage = weakref.ref(second.weights[0].untyped_storage())
    second.cpu()
    assert storage() is None


def test_a_model_without_ids_can_be_part_of_the_callers_own_graph(real_gpu):
    model = real_gpu.model(lambda w, x: F.linear(F.linear(x * 2, w[0]).sin(), w[0]).cos(), (8, 8))
    fast, x = real_gpu.matches_eager(model, lambda n: (torch.randn(n, 8),)), real_gpu.put(torch.randn(37, 8))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(x)
    x.neg_()
    graph.replay()
    torch.testing.assert_close(result, model(x))


@pytest.mark.parametrize("users", [1, 3])
def test_a_requests_layers_run_beside_those_of_its_ads(real_gpu, monkeypatch, users):
    from rowforge.gpu import streams

    def layers(w, x):
        return F.linear(F.linear(x * 2, w).sin(), w).cos()

    found, aside = [], streams._aside
    monkeypatch.setattr(streams, "_aside", lambda *args: found.append(aside(*args)) or found[-1])
    model = real_gpu.model(lambda w, user, ads, of: layers(w[0], ads) + layers(w[1], user)[of], (8, 8), (8, 8))
    real_gpu.matches_eager(
        model, lambda n: (torch.randn(users, 8), torch.randn(n, 8), torch.randint(users, (n,))), [64]
    )
    assert found and all(sum("linear" in str(node.target) for node in nodes) == 2 for nodes in found)
