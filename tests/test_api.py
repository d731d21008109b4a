import gc
import threading
import weakref

import pytest
import torch
from harness import Lambda
from torch import nn

import rowforge
from rowforge.core.errors import BadArgument, BadInput, CheckFailed, Unsupported
from rowforge.models import dcn, dlrm

SMALL = dlrm.PRESETS["small"]


@pytest.fixture(scope="module")
def model():
    return dlrm.build(SMALL)


@pytest.fixture(scope="module")
def fast(model):
    return rowforge.compile(model, dlrm.example_inputs(SMALL), strict=True)


def test_dlrm_is_one_native_call_at_any_batch_size_without_compiling(model, fast, monkeypatch):
    monkeypatch.setattr("rowforge.cpu.jit.load", None)
    assert fast.check(model, [dlrm.example_inputs(SMALL, rows, rows) for rows in (0, 1, 2, 7, 513)]).passed
    assert len({line.place for line in fast.explain().steps}) == 1


def test_dcn_has_no_fallback():
    config = dcn.PRESETS["small"]
    assert rowforge.compile(dcn.build(config), dcn.example_inputs(config)).explain().fallback_ops == []


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d, o, i: (d.double(), o, i), "dense has to be a 2-dimensional float32 .* but it is .* float64"),
        (lambda d, o, i: (d.to("meta"), o, i), "dense has to be .* on cpu, .* on meta"),
        (lambda d, o, i: (d[0], o, i), "dense .* 1-dimensional"),
        (lambda d, o, i: (d.numpy(), o, i), "dense .* a ndarray"),
        (lambda d, o, i: (d.to_sparse(), o, i), "dense"),
        (lambda d, o, i: (d[:, 1:], o, i), r"dense has shape \[64, 12\], but its axis 1 has to be 13"),
        (lambda d, o, i: (d, o[:, 1:], i), "offsets .* axis 1 has to be 64, to go with axis 0 of dense"),
        (lambda d, o, i: (d, o, i[1:]), "ids has to be a list of 4"),
        (lambda d, o, i: (d, o, [*i[:3], i[3].int()]), r"ids\[3\] has to be .* int64"),
        (lambda d, o, i: (d, o, [*i[:3], i[3] + 1000]), r"ids\[3\]: id 1\d+ is out of range"),
        (lambda d, o, i: (d, o * 2, i), "offsets: offset"),
        (lambda d, o, i: (d, o), r"\(dense, offsets, ids\)"),
    ],
)
def test_a_bad_argument_is_named_and_the_next_call_works(model, fast, spoil, message):
    inputs = dlrm.example_inputs(SMALL)
    with pytest.raises(BadArgument, match=message):
        fast(*spoil(*inputs))
    torch.testing.assert_close(fast(*inputs), model(*inputs))


def test_strided_inputs_and_ones_that_need_gradients(model, fast):
    dense, offsets, ids = dlrm.example_inputs(SMALL)
    result = fast(dense.T.contiguous().T.requires_grad_(), offsets.T.contiguous().T, tuple(ids))
    torch.testing.assert_close(result, model(dense, offsets, ids))
    assert not result.requires_grad


def test_results_are_the_callers_own(fast):
    first = fast(*dlrm.example_inputs(SMALL, seed=1))
    kept = first.clone()
    fast(*dlrm.example_inputs(SMALL, seed=2))
    assert torch.equal(first, kept)
    x = torch.ones(3, 2)
    leaky = rowforge.compile(Lambda(lambda m, x: (x * m.w, m.w, m.w.expand_as(x)), w=torch.ones(2)), (x,))
    for result in leaky(x):
        result.zero_()
    assert all(result.eq(1).all() for result in leaky(x))


def test_it_takes_a_snapshot_and_keeps_no_hold_on_the_model():
    model, inputs = dlrm.build(SMALL), dlrm.example_inputs(SMALL)
    fast = rowforge.compile(model, inputs)
    before = fast(*inputs)
    held = [weakref.ref(x) for weight in model.parameters() for x in (weight, weight.untyped_storage())]
    for weight in model.parameters():
        weight.data.zero_()
    del model, weight
    gc.collect()
    assert torch.equal(fast(*inputs), before) and not any(reference() is not None for reference in held)


def test_tables_can_be_left_where_they_are():
    model, inputs = dlrm.build(SMALL), dlrm.example_inputs(SMALL)
    fast = rowforge.compile(model, inputs, copy_tables=False)
    model.bags[0].weight.data.mul_(2)
    torch.testing.assert_close(fast(*inputs), model(*inputs))


def test_refresh_swaps_weights_and_a_bad_one_changes_nothing(monkeypatch):
    old, new, inputs = dlrm.build(SMALL, 1), dlrm.build(SMALL, 2), dlrm.example_inputs(SMALL)
    fast = rowforge.compile(old, inputs)
    monkeypatch.setattr("rowforge.cpu.jit.load", None)
    with pytest.raises(BadInput, match=r"top\.0\.bias is .* \[3\]"):
        fast.refresh(new.state_dict() | {"top.0.bias": torch.zeros(3)})
    with pytest.raises(BadInput, match="has no tensor"):
        fast.refresh({})
    assert fast.check(old, [inputs]).passed
    fast.refresh(new.state_dict())
    assert fast.check(new, [inputs]).passed
    with pytest.raises(CheckFailed, match="output 0 is off by"):
        fast.check(old, [inputs])


def test_a_call_during_a_refresh_sees_old_weights_or_new():
    models = [nn.Sequential(nn.Linear(99, 200), nn.Linear(200, 200), nn.Linear(200, 9)).eval() for _ in range(2)]
    x = torch.randn(100, 99)
    fast = rowforge.compile(models[0], (x,))
    swapper = threading.Thread(target=lambda: [fast.refresh(models[n % 2].state_dict()) for n in range(200)])
    with torch.no_grad():
        expected = [model(x) for model in models]
    swapper.start()
    while swapper.is_alive():
        result = fast(x)
        assert any(torch.allclose(result, one, atol=1e-5) for one in expected)


def test_a_fallback_is_explained_and_strict_makes_it_an_error():
    model, x = Lambda(lambda m, x: x.tanh().cummax(1).values + 1), torch.randn(4, 3)
    plan = rowforge.compile(model, (x,)).explain()
    assert [fallback.op for fallback in plan.fallback_ops] == ["aten.cummax.default"] and "no native code" in str(plan)
    with pytest.raises(Unsupported, match=r"aten\.cummax"):
        rowforge.compile(model, (x,), strict=True)


def test_compile_checks_its_result(monkeypatch, tmp_path):
    monkeypatch.setenv("ROWFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(rowforge.cpu.expressions.OPERATIONS, "tanh", lambda x: x)
    with pytest.raises(CheckFailed):
        rowforge.compile(nn.Tanh().eval(), (torch.randn(4, 3),))


def test_an_example_that_shows_nothing_is_noted():
    assert "shows nothing" in str(rowforge.compile(nn.Tanh().eval(), (torch.zeros(4, 3),)).explain())


@pytest.mark.parametrize(
    ("model", "inputs", "options", "message"),
    [
        (nn.Tanh(), (torch.ones(2),), {}, r"model\.eval\(\)"),
        (torch.tanh, (torch.ones(2),), {}, "nn.Module"),
        (nn.Tanh().eval(), torch.ones(2), {}, "tuple"),
        (nn.Tanh().eval(), (torch.ones(2),), {"threads": 0}, "threads"),
        (nn.Tanh().eval(), (torch.ones(2),), {"precision": "int3"}, "int3"),
    ],
)
def test_misuse_is_explained(model, inputs, options, message):
    with pytest.raises((BadInput, Unsupported), match=message):
        rowforge.compile(model, inputs, **options)


def test_refresh_finds_weights_under_the_keys_that_a_hook_gives_them():
    def build():
        def rename(module, state, prefix, _):
            state["renamed"] = state.pop("weight")

        model = nn.Linear(9, 9).eval()
        model.register_state_dict_post_hook(rename)
        return model

    x, new = torch.randn(4, 9), build()
    fast = rowforge.compile(build(), (x,))
    fast.refresh(new.state_dict())
    assert fast.check(new, [(x,)]).passed


def test_refresh_refuses_when_a_view_of_a_weight_would_go_stale():
    model = Lambda(lambda m, x: x @ m.turned, layer=nn.Linear(9, 9))
    model.turned = model.layer.weight.detach().T
    with pytest.raises(BadInput, match="has no tensor"):
        rowforge.compile(model, (torch.randn(4, 9),)).refresh(model.state_dict())


def test_one_layer_left_in_training_mode_is_named_and_left_alone():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    model[1].train()
    with pytest.raises(BadInput, match="1 is in training mode"):
        rowforge.compile(model, (torch.randn(4, 3),))
    assert model[1].num_batches_tracked == 0


def test_large_tables_are_copied_whole():
    model, ids = nn.Sequential(nn.Embedding(70_001, 9)).eval(), torch.tensor([0, 35_000, 70_000])
    fast, expected = rowforge.compile(model, (ids,)), model(ids)
    model[0].weight.data.zero_()
    assert torch.equal(fast(ids), expected)
