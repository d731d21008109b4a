import pytest
import torch
from printing import traced, written
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from rowforge.core.errors import BadInput


def arguments(read, function, *examples, seed=0):
    (graph,) = read(traced(function, *examples).text)
    assert graph.module(*graph.arguments(seed)).isfinite().all()
    return graph.arguments(seed)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (lambda table, ids: functional.embedding(ids.view(10, -1).int(), table), 50),
        (lambda table, ids: table[ids + 10], 40),
        (lambda table, ids: table.t().index_select(1, ids) + table[:20][ids].t(), 20),
        (lambda table, ids: table.gather(1, ids.view(50, -1)), 7),
        (lambda table, ids: functional.nll_loss(table.repeat(20, 1), ids), 7),
    ],
)
def test_ids_cover_their_table_and_stay_within_it(read, function, limit):
    _, ids = arguments(read, function, torch.randn(50, 7), zeros(1000))
    assert ids.unique().tolist() == list(range(limit))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [0, 5, 2000])
def test_offsets_are_sorted_and_bags_about_even(read, count, seed):
    examples = zeros(count), torch.randn(50, 4), zeros(20)
    *_, offsets = arguments(read, lambda *args: functional.embedding_bag(*args), *examples, seed=seed)
    sizes = offsets.diff(append=torch.tensor([count]))
    assert offsets[0] == 0 and sizes.min() >= count // 40 and sizes.max() <= 1.5 * count / 20 + 1


def test_variances_are_positive_and_masks_are_zeros_and_ones(read):
    def function(x, mean, variance, bare, mask, keep):
        return functional.batch_norm(x, mean, variance) / (bare + 1e-5).sqrt() * keep + (1 - mask) * -100

    x, vector = torch.ones(3, 99), torch.ones(99)
    _, _, variance, bare, mask, keep = arguments(read, function, x, vector, vector + 1, vector + 2, x + 1, zeros(3, 99))
    assert variance.min() > 0 and bare.min() > 0
    assert mask.unique().tolist() == keep.unique().tolist() == [0, 1]


@pytest.mark.parametrize("seed", range(5))
def test_a_deep_network_neither_dies_nor_explodes(read, seed):
    def function(x, *weights):
        for weight in weights:
            x = functional.linear(x, weight).relu()
        return x

    weights = [torch.ones(128, 128) for _ in range(12)]
    (graph,) = read(traced(function, torch.ones(64, 128), *weights, torch.ones(1, 128)).text)
    scores = graph.module(*graph.arguments(seed))
    assert 0.02 < scores.std() < 20 and (scores > 0).any()


def test_stand_ins_depend_on_the_seed_alone(read):
    pasted = written('x: "f32[4, 3][1, 4]cpu", w: "f32[3, 3]"', "return (x @ w,)")
    (graph,), (rebatched,) = read(pasted), read(pasted, batch=9)
    state = torch.get_rng_state()
    x, w = graph.arguments(1)
    assert torch.equal(torch.get_rng_state(), state) and x.stride() == (1, 4)
    torch.rand(3)
    assert torch.equal(graph.inputs(1)[0], x) and torch.equal(rebatched.arguments(1)[1], w)
    assert not torch.equal(graph.inputs(2)[0], x)


DYNAMO = written(
    'L_self_modules_net_modules_0_parameters_weight_: "f32[2, 3]", L_x_: "f32[4, 3]"',
    "return (torch._C._nn.linear(L_x_, L_self_modules_net_modules_0_parameters_weight_),)",
)


def test_a_weights_file_is_matched_by_the_names_of_the_state_dict(read, tmp_path):
    original = nn.ModuleDict({"net": nn.Sequential(nn.Linear(3, 2, bias=False))})
    save_file({**original.state_dict(), "spare": torch.ones(1)}, tmp_path / "w.safetensors")
    (graph,) = read(DYNAMO, weights=tmp_path / "w.safetensors")
    model, (x,) = graph.as_model()
    torch.testing.assert_close(model(x)[0], original["net"](x))
    assert graph.notes == ["spare in the weights match nothing in the dump."]


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        ({"net.0.weight": torch.ones(3, 2)}, r"f32\[2, 3\], but `net.0.weight` in the weights is f32\[3, 2\]"),
        ({"other": torch.ones(2, 3)}, "no name in the weights"),
        (__file__, "safetensors"),
    ],
)
def test_weights_that_do_not_fit(read, weights, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(DYNAMO, weights=weights)
