import gc

import pytest
import torch
from harness import Lambda
from torch import nn

from rowforge.core.accuracy import Reference
from rowforge.core.errors import OutOfRange
from rowforge.cpu.kernel import NativeKernel
from rowforge.models import dlrm
from rowforge.rows.ir import Product

SMALL = dlrm.PRESETS["small"]
FROZEN = {"freeze": True}


@pytest.fixture(autouse=True)
def native_calls(monkeypatch):
    torch.compiler.reset()
    calls, run = [], NativeKernel.run
    monkeypatch.setattr(NativeKernel, "run", lambda self, *args: calls.append(self) or run(self, *args))
    with torch.no_grad():
        yield calls


@pytest.mark.parametrize("options", [None, FROZEN])
def test_dlrm_is_one_native_call_at_each_batch_size(options, native_calls):
    model = dlrm.build(SMALL)
    fast = torch.compile(model, backend="rowforge", options=options)
    batches = [dlrm.example_inputs(SMALL, rows, rows) for rows in (64, 1, 7, 300)]
    assert Reference(model, batches).judge(fast).passed and len(native_calls) == len(batches)
    dense, offsets, ids = batches[0]
    with pytest.raises(OutOfRange, match=r"ids\[2\]"):
        fast(dense, offsets, [ids[0], ids[1], -ids[2] - 1, ids[3]])


@pytest.mark.parametrize("rows", [3, 300])
def test_live_weights_are_read_on_every_call(rows):
    model, x = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40)).eval(), torch.randn(rows, 40)
    fast = torch.compile(model, backend="rowforge")
    fast(x)
    model[0].weight.data.mul_(2)
    model[1].running_mean.numpy()[:] = 1
    model[0].bias.data = torch.randn(40)
    torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("options", [None, FROZEN])
def test_instances_that_share_a_graph_keep_their_own_weights(options):
    x = torch.randn(3, 40)
    for _ in range(3):  # Later instances may get the addresses of earlier ones.
        models = [Lambda(lambda m, x: m.layer(x), layer=nn.Linear(40, 40)) for _ in range(2)]
        for model in models * 2:
            torch.testing.assert_close(torch.compile(model, backend="rowforge", options=options)(x), model(x))
        del models, model
        gc.collect()


def test_frozen_weights_are_a_snapshot():
    model, x = Lambda(lambda m, x: m.layer(x), layer=nn.Linear(40, 40)), torch.randn(3, 40)
    fast = torch.compile(model, backend="rowforge", options=FROZEN)
    before = fast(x)
    model.layer.weight.data.zero_()
    assert torch.equal(fast(x), before)


def test_the_pieces_around_a_break_are_compiled(native_calls):
    def function(x, scale):
        y = x.tanh() * scale
        return y.exp() if y.sum() > 0 else y.sigmoid()

    fast = torch.compile(function, backend="rowforge")
    for x, scale in [(torch.rand(3, 4), 2.0), (-torch.rand(5, 4), 3.0), (torch.rand(6, 4), 4)]:
        torch.testing.assert_close(fast(x, scale), function(x, scale))
    assert len(native_calls) >= 6


def test_writes_to_buffers_and_inputs_happen():
    model, x = Lambda(lambda m, x: x.add_(m.calls.add_(1)) * 2, calls=torch.zeros(1)), torch.zeros(2, 2)
    fast = torch.compile(model, backend="rowforge")
    assert [fast(x)[0, 0].item() for _ in range(2)] == [2, 6] and model.calls.item() == 2


def test_inference_mode_and_autocast():
    model, x = Lambda(lambda m, x: m.layer(x).tanh(), layer=nn.Linear(8, 8)), torch.randn(3, 8)
    fast = torch.compile(model, backend="rowforge")
    for mode in (torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            torch.testing.assert_close(fast(x), model(x))


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option or mode 'frozen'"):
        torch.compile(torch.tanh, backend="rowforge", options={"frozen": True})(torch.ones(2))


@pytest.mark.parametrize(("shape", "packed"), [((40, 256), False), ((40, 30, 256), True), ((230, 256), True)])
def test_live_weights_are_packed_for_enough_rows_or_tokens(shape, packed, native_calls):
    model, x = nn.Linear(256, 256).eval(), torch.randn(shape)
    torch.testing.assert_close(torch.compile(model, backend="rowforge")(x), model(x))
    assert any(isinstance(step, Product) for step in native_calls[0].program.steps) == packed
