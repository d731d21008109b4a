"""Back ends for the tests of `run --backend` and `minify`, right and wrong, and a graph for them."""

import os
import signal
import time
from functools import wraps
from pathlib import Path

import torch
from functorch.compile import make_boxed_func

from rowforge.rewrites.rule import REWRITES, Fidelity, Rewrite
from rowforge.tools.faults.backends import Backend

aten = torch.ops.aten

DUMP = """\
def forward(self, x: "f32[48, 24]", w: "f32[24, 24]", codes: "f32[24, 40]"):
    # File: /home/model.py:10 in forward, code: h = (x @ self.w).tanh()
    mm: "f32[48, 24]" = torch.ops.aten.mm.default(x, w)
    tanh: "f32[48, 24]" = torch.ops.aten.tanh.default(mm)
    # File: /home/model.py:11 in forward, code: scores = h.sigmoid() @ self.codes
    sigmoid: "f32[48, 24]" = torch.ops.aten.sigmoid.default(tanh)
    mm_1: "f32[48, 40]" = torch.ops.aten.mm.default(sigmoid, codes)
    # No stacktrace found for following nodes
    exp: "f32[48, 40]" = torch.ops.aten.exp.default(mm_1)
    return (exp,)
"""


def replacing(target, instead):
    """A back end that runs `instead` for `target`."""

    def backend(module, _):
        for node in module.graph.find_nodes(op="call_function", target=target):
            node.target = instead
        module.recompile()
        return module

    return backend


def _spike(x):
    return x.sigmoid() + ((x > 0.99) & (x < 0.999))


def _raising(x):
    raise ValueError(f"no kernel for {list(x.shape)}")


def _other_numbers(x):
    torch.rand(3)
    return torch.rand_like(x)


def _biased_numbers(x):
    return torch.rand_like(x) ** 2


def _last_of_ties(x, dim):
    return x.shape[dim] - 1 - x.flip(dim).argmin(dim)


def _near_ties(x, dim):
    return (x * (1 + 2**-8 * torch.randn(x.shape)).to(x.dtype)).argmin(dim)


def _fused_difference(a, b, c):
    return (a.double() + b.double() * c.double()).float()


hard_sigmoid = replacing(aten.sigmoid.default, aten.hardsigmoid.default)
rare_spike = replacing(aten.sigmoid.default, _spike)
raising = replacing(aten.sigmoid.default, _raising)
crashing = replacing(aten.sigmoid.default, lambda _: os.kill(os.getpid(), signal.SIGTERM))
hanging = replacing(aten.sigmoid.default, lambda _: time.sleep(60))
other_numbers = replacing(aten.rand_like.default, _other_numbers)
biased_numbers = replacing(aten.rand_like.default, _biased_numbers)
last_of_ties = replacing(aten.argmin.default, _last_of_ties)
near_ties = replacing(aten.argmin.default, _near_ties)
lazy_write = replacing(aten.mul_.Tensor, aten.mul.Tensor)
not_a_function = 3


def decomposing(module, inputs):
    """Right, but rounds otherwise: norms, attention and the like are written out in simpler operators."""
    return torch.export.export(module, tuple(inputs)).run_decompositions().module()


def contracting(module, _):
    """Fuses a - b * c, as compilers do, so that the product isn't rounded."""
    for node in module.graph.find_nodes(op="call_function", target=aten.sub.Tensor):
        node.target, node.args = _fused_difference, (node.args[0], *node.args[1].args)
        with module.graph.inserting_before(node):
            node.update_arg(1, module.graph.call_function(torch.neg, (node.args[1],)))
    module.recompile()
    return module


def boxed(module, _):
    return make_boxed_func(module)


def wrapped(module, inputs):
    """As Inductor's own entry point does, it takes its arguments apart and keeps the mark of the boxed function."""
    inner = boxed(module, inputs)
    return wraps(inner)(lambda *arguments: inner(list(arguments)))


def random_and_wrong(module, inputs):
    return other_numbers(hard_sigmoid(module, inputs), inputs)


def two_errors(module, inputs):
    """The graph without its tanh fails too, in another way."""
    if not module.graph.find_nodes(op="call_function", target=aten.tanh.default):
        raise KeyError("tanh")
    return raising(module, inputs)


def stalling(module, inputs):
    """Wrong, and once the tensors are small, stuck. It leaves its process id in the current folder."""
    if inputs[0].numel() < 48:
        Path("stalled").write_text(str(os.getpid()))
        time.sleep(60)
    return hard_sigmoid(module, inputs)


def sigmoid_as_tanh(site, x):
    return site.call(aten.tanh.default, x)


class Sabotaged(Backend):
    """rowforge, with one more rewrite in each worker."""

    def find(self):
        REWRITES[aten.sigmoid.default] = [Rewrite(sigmoid_as_tanh, Fidelity.EXACT)]


class Miscompiling(Backend):
    """rowforge, with code that is wrong after all its rewrites were right."""

    def compile_model(self, model, batches):
        return lambda *inputs: [2 * x for x in model(*inputs)]
