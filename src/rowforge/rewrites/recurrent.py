"""An LSTM over a short sequence, as the steps that it is. Tracing has already done so to a GRU."""

from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.graph import is_static, sizes, value
from rowforge.core.rowwise import fits_a_row
from rowforge.rewrites.rule import Fidelity, Site, optimization

aten = torch.ops.aten

_LSTM = 2  # oneDNN's number for it.
_MOST_STEPS = 128  # Each takes time to compile.


def lstm_layer(
    x: Tensor, w_input: Tensor, w_state: Tensor, b_input: Tensor, b_state: Tensor, h: Tensor, c: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """`aten.mkldnn_rnn_layer` on any device, and only for tensors whose sizes agree."""
    reverse, lengths, mode, width, _, biased, *_ = options
    weights = [w_input, w_state, *([b_input, b_state] if biased else [])]
    expected = [(4 * width, x.shape[-1]), (4 * width, width), (4 * width,), (4 * width,)]
    agree = all(weight.shape == shape for weight, shape in zip(weights, expected, strict=False))
    agree = agree and x.ndim == 3 and x.numel() > 0 and h.shape == c.shape == (1, x.shape[1], width)
    if mode != _LSTM or lengths or not agree:
        raise ValueError("the sizes of an LSTM's tensors don't agree.")
    y, *last = torch.lstm(x.flip(0) if reverse else x, (h, c), weights, biased, 1, 0.0, False, False, False)
    last = [state.reshape(h.shape) for state in last]  # Without oneDNN, shape inference gives them an axis too many.
    return y.flip(0) if reverse else y, *last, x.new_empty(0, dtype=torch.uint8)


@optimization(Fidelity.REASSOCIATES, aten.mkldnn_rnn_layer.default, lstm_layer)
def lstm_as_steps(site: Site, x: fx.Node, *args: Any) -> fx.Node | None:
    *_, mode, width, _, _, _, _, _ = args
    steps, batch, depth = sizes(x)
    if mode != _LSTM or site.index == 3 or value(x).dtype is not torch.float32 or not is_static([steps]):
        return None
    if steps > _MOST_STEPS or not fits_a_row((batch, steps, depth + 4 * width)):
        return None
    if "steps" not in site.producer.meta:  # For each of its results.
        with site.node.graph.inserting_before(site.producer):
            site.producer.meta["steps"] = _unrolled(site, x, *args)
    return site.reshape(site.producer.meta["steps"][site.index], sizes(site.node))


def _unrolled(site: Site, x: fx.Node, w_input: fx.Node, w_state: fx.Node, *args: Any) -> list[fx.Node]:
    b_input, b_state, h, c, reverse, _, _, width, _, biased, *_ = args
    steps, batch, _ = sizes(x)
    bias = site.call(aten.add.Tensor, b_input, b_state) if biased else None
    fed = site.call(aten.linear.default, site.call(aten.permute.default, x, [1, 0, 2]), w_input, bias)
    h, c = (site.reshape(state, (batch, width)) for state in (h, c))
    states = {}
    for step in reversed(range(steps)) if reverse else range(steps):
        own = site.call(aten.select.int, fed, 1, step)
        gates = site.call(aten.add.Tensor, site.call(aten.linear.default, h, w_state, None), own)
        let_in, keep, new, let_out = (
            site.call(squash, site.call(aten.slice.Tensor, gates, 1, at * width, (at + 1) * width))
            for at, squash in enumerate([*[aten.sigmoid.default] * 2, aten.tanh.default, aten.sigmoid.default])
        )
        c = site.call(aten.add.Tensor, site.call(aten.mul.Tensor, keep, c), site.call(aten.mul.Tensor, let_in, new))
        states[step] = h = site.call(aten.mul.Tensor, let_out, site.call(aten.tanh.default, c))
    joined = site.call(aten.cat.default, [states[step] for step in range(steps)], 1)
    return [site.call(aten.permute.default, site.reshape(joined, (batch, steps, width)), [1, 0, 2]), h, c]
