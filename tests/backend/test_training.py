import copy
import csv

import pytest
import torch
import torch.nn.functional as F
from gradients import GradientReference, with_gradients
from harness import Lambda
from torch import nn
from torch.utils.checkpoint import checkpoint

from rowforge.backend import backend, cpu, training
from rowforge.cpu.kernel import NativeKernel
from rowforge.models import dcn, dlrm, shape_tokenizer
from rowforge.models.tabular import DCNRanker, Field, WukongRanker, example_inputs


@pytest.fixture(autouse=True)
def native_calls(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(cpu, "FEWEST_ROWS", 1)
    calls, run = [], NativeKernel.run
    monkeypatch.setattr(NativeKernel, "run", lambda self, *args: calls.append(self) or run(self, *args))
    return calls


@pytest.fixture
def frozen_parts(monkeypatch):
    found, find = [], training._frozen_part
    monkeypatch.setattr(training, "_frozen_part", lambda *args: found.append(find(*args)) or found[-1])
    return lambda: [cut for cut, _ in filter(None, found)]


def assert_gradients_match(model, batches, autocast=None, **options):
    fast = torch.compile(model, backend=backend, fullgraph=True, **options)
    verdict = GradientReference.of(model, batches, autocast).judge(with_gradients(model, fast, autocast))
    assert verdict.passed, verdict.reason


def draws(*counts, width=8):
    return [(torch.randn(count, width),) for count in counts]


@pytest.mark.parametrize(("kind", "sizes"), [(dlrm, (64, 64)), (dcn, (33, 400))])
def test_every_gradient_of_the_rankers_passes_the_check(kind, sizes, native_calls):
    small = kind.PRESETS["small"]
    batches = [kind.example_inputs(small, size, seed) for seed, size in enumerate(sizes)]
    assert_gradients_match(kind.build(small).train(), batches)
    assert len(native_calls) >= 2 * len(batches)


def test_wukong(native_calls):
    fields = [Field("id", 9, shared=True), Field("dense", 3), Field("bag", 7)]
    assert_gradients_match(WukongRanker(fields, 8), [example_inputs(fields, 24, seed) for seed in range(2)])
    assert native_calls


def test_large_weight_gradients_are_native_and_small_batches_are_left_to_pytorch(monkeypatch, native_calls):
    monkeypatch.setattr(cpu, "FEWEST_ROWS", 300)
    model = nn.Sequential(nn.Linear(330, 321), nn.ReLU(), nn.Linear(321, 3), nn.Softmax(1))
    counts = []
    for batch in draws(350, 9, 340, width=330):
        assert_gradients_match(model, [batch, (-batch[0],)])
        counts.append(len(native_calls) // 2)
        native_calls.clear()
    assert counts == [3, 0, 2]  # Once the batch varies, it is no depth to pack.


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_norms_and_activations(autocast):
    activations = nn.GELU(), nn.SiLU(), nn.LeakyReLU(), nn.Sigmoid(), nn.RMSNorm(24, 1e-6)
    model = nn.Sequential(nn.Linear(8, 24), nn.LayerNorm(24), *activations, nn.Linear(24, 3), nn.Softmax(1))
    assert_gradients_match(model, draws(40, 40), autocast)


def test_the_loss_follows_eagers_over_200_steps_on_real_ratings(shared):
    with (shared / "data/movielens/ratings.csv").open() as file:
        table = torch.tensor([[float(row[k]) for k in ("userId", "movieId", "rating")] for row in csv.DictReader(file)])
    ids = [table[:, k].unique(return_inverse=True)[1] for k in range(2)]
    labels, order = (table[:, 2] >= 4).float(), torch.randperm(len(table))[: 200 * 400].view(200, 400)
    model = DCNRanker([Field("id", int(column.max()) + 1) for column in ids], 16)

    def losses(model, run):
        optimizer = torch.optim.Adam(model.parameters(), 4e-3, fused=True)  # It leaves version counters alone.
        for batch in order:
            loss = F.binary_cross_entropy_with_logits(run(*(column[batch] for column in ids)), labels[batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    twin = copy.deepcopy(model)
    eager, ours = (
        torch.tensor([*losses(*run)]) for run in [(twin, twin), (model, torch.compile(model, backend=backend))]
    )
    assert eager[-20:].mean() < eager[:5].mean() - 0.1
    assert (ours - eager)[:20].abs().max() < 1e-4 and (ours - eager).abs().max() < 5e-3


def test_the_frozen_tokenizer_takes_the_inference_path_and_draws_are_eagers(frozen_parts):
    small = shape_tokenizer.PRESETS["small"]
    model, inputs = shape_tokenizer.build(small).train(), shape_tokenizer.example_inputs(small)
    results = []
    for run in (model, torch.compile(model, backend=backend)):
        torch.manual_seed(1)
        found = run(*inputs)
        results.append(
            (found, torch.autograd.grad(found["inputs_embeds"].square().sum(), [*model.adapter.parameters()]))
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-4)
    (cut,) = frozen_parts()
    assert len(cut.rest.inputs) < 20 < len(cut.first.inputs)


def in_place(m, x):
    return m.head(m.base(x.detach()).relu_())


def written_after(m, x):
    y = m.base(x.detach())
    before = m.head(y * 1)
    y[0] = 1
    return before + m.head(y)


def viewed(m, x):
    left, right = m.base(x.detach()).T.chunk(2)
    return m.head(torch.cat([right.T, left.T], 1)), left


def teacher(m, x):
    with torch.no_grad():
        target = m.head(x).max(1, keepdim=True).values
    return m.head(x) * target


def noisy(m, x):
    noise = torch.rand(x.shape).to(x.dtype)
    return m.head(m.base(noise) * x + noise)


@pytest.mark.parametrize(
    ("function", "cuts"), [(in_place, None), (written_after, False), (viewed, True), (teacher, True), (noisy, False)]
)
def test_a_frozen_part_is_cut_off_only_where_that_changes_nothing(function, cuts, frozen_parts):
    model = Lambda(function, base=nn.Linear(8, 8).requires_grad_(False), head=nn.Linear(8, 3))
    assert_gradients_match(model, draws(5, 6, 9))
    assert cuts is None or bool(frozen_parts()) == cuts


@pytest.mark.parametrize("freeze", [False, True])
def test_freeze_snapshots_only_the_weights_that_are_not_trained(freeze):
    def function(m, x):
        return teacher(m, m.base(x))

    model, x = Lambda(function, base=nn.Linear(8, 8).requires_grad_(False), head=nn.Linear(8, 3)), torch.randn(4, 8)
    fast = torch.compile(model, backend=backend, options={"freeze": freeze})
    fast(x)
    model.head.weight.data.mul_(2)
    torch.testing.assert_close(fast(x), before := model(x))
    model.base.weight.data.mul_(2)
    torch.testing.assert_close(fast(x), before if freeze else model(x))


@pytest.mark.parametrize("trained", [0, 1])
def test_running_statistics_are_updated_once_in_frozen_and_trained_norms(trained):
    model = nn.Sequential(
        nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), *[nn.BatchNorm1d(8)] * trained, nn.Tanh()
    )
    model[:2].requires_grad_(False)
    twin, fast = copy.deepcopy(model), torch.compile(model, backend=backend)
    for (x,) in draws(9, 9, 12):
        for run in (fast, twin):
            run(x).sum().backward()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(model[2].weight.grad, twin[2].weight.grad)


@pytest.mark.parametrize("late", [False, True])
def test_sparse_gradients_stay_sparse(late, native_calls):
    def function(m, x, ids):
        return m.head(x + m.bags(ids % 9) + m.table(m.head(x).argmax(1) if late else ids[:, 0])).tanh()

    tables = {"table": nn.Embedding(20, 8, sparse=True), "bags": nn.EmbeddingBag(9, 8, sparse=True)}
    model = Lambda(function, head=nn.Linear(8, 3), **tables)
    batches = [(x, torch.randint(20, (len(x), 3))) for (x,) in draws(5, 7)]
    assert_gradients_match(model, batches)
    assert late or native_calls
    torch.compile(model, backend=backend)(*batches[0]).sum().backward()
    assert model.table.weight.grad.is_sparse and model.bags.weight.grad.is_sparse


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: Reversed.apply(m.layer(x)).tanh(),
        lambda m, x: checkpoint(lambda y: m.layer(y).sigmoid(), x, use_reentrant=False),
        lambda m, x: (y := m.layer(x)) * y.detach(),
        lambda m, x: m.layer(x) + x,
        lambda m, x: F.cross_entropy(m.layer(x), x.argmax(1), reduction="none"),
    ],
)
def test_what_models_tell_autograd_is_kept(function):
    assert_gradients_match(Lambda(function, layer=nn.Linear(8, 8)), draws(5, 5))


def test_a_checkpointed_block_with_dropout_draws_what_eager_draws():
    block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2))
    model, x = Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block).train(), torch.randn(9, 8)
    found = []
    for run in (model, torch.compile(model, backend=backend)):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(run(x).square().sum(), block[0].weight))
    torch.testing.assert_close(*found)


def test_gradients_accumulate_over_calls_that_are_in_flight_together():
    model = Lambda(lambda m, x: (m.layer(x) + m.a + m.b).tanh(), layer=nn.Linear(8, 8))
    model.a, model.b = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
    twin, batches = copy.deepcopy(model), draws(4, 4)
    for run in (torch.compile(model, backend=backend), twin):
        for loss in [run(*batch).sum() for batch in batches]:
            loss.backward()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)))


def test_under_distributed_data_parallel_which_cuts_the_graph_into_buckets(tmp_path, monkeypatch, native_calls):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(cpu, "FEWEST_ROWS", 6)
    layers = nn.Sequential(nn.Linear(8, 600), nn.ReLU(), nn.Linear(600, 600), nn.ReLU(), nn.Linear(600, 600), nn.Tanh())
    layers[0].requires_grad_(False)
    model = Lambda(lambda m, x: m.layers(x), layers=layers)
    twin = copy.deepcopy(model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fast = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
        for batch in draws(9, 9, 5, 7):
            for run in (fast, twin):
                run(*batch).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, twin)), atol=1e-4, rtol=1e-4)
    assert native_calls
