"""Twenty faults, each planted by a back end in a model, for `rowforge minify` and for PyTorch's own minifier.

    python benchmarks/planted_faults.py [NAME...]

Each function under `@planted` is also a back end for the commands: `--backend planted_faults:NAME`, from this folder.
"""

import contextlib
import copy
import io
import logging
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from rowforge.models import MODELS
from rowforge.tools.faults.backends import Backend
from rowforge.tools.faults.case import Case
from rowforge.tools.faults.minify import Size, minify
from rowforge.tools.faults.trials import trying
from rowforge.tools.faults.worker import Job
from rowforge.tools.static import operators

aten = torch.ops.aten
TIMEOUT_S = 3


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 96) for _ in range(3))
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        for layer in self.layers:
            q, k, v = layer(self.norm(x)).chunk(3, -1)
            x = x + (4 * q @ k.mT).softmax(-1) @ v
        return x.mean(1)


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.out = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), nn.Linear(8, 4)

    def forward(self, history):
        return self.out((self.score(history).sigmoid() * history).sum(1)).tanh()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = torch.native_dropout(layer(x + 0.1 * torch.randn_like(x)).tanh(), 0.25, True)[0]
        return x


def convolutions():
    blocks = [(nn.Conv2d(n, 8, 3, padding=pad), nn.BatchNorm2d(8), nn.ReLU()) for n, pad in ((3, 0), (8, 0), (8, 1))]
    return nn.Sequential(*sum(blocks, ()), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 10), nn.LogSoftmax(1))


OTHERS = {
    "encoder": (Encoder, (8, 20, 32)),
    "pooler": (Pooler, (8, 600, 8)),
    "noisy": (Noisy, (64, 32)),
    "convolutions": (convolutions, (4, 3, 16, 16)),
}


def case_of(name):
    torch.manual_seed(0)
    if name in MODELS:
        config = MODELS[name].PRESETS["small"]
        model, batches = MODELS[name].build(config), [MODELS[name].example_inputs(config, None, s) for s in range(2)]
    else:
        model, batches = OTHERS[name][0](), [(torch.randn(OTHERS[name][1]),) for _ in range(2)]
    return Case.of(model.eval(), batches, torch.device("cpu"))


@dataclass(frozen=True)
class Planted:
    """A back end that runs `instead` for each operator of one kind that passes `where`, or that is `compiling` it."""

    model: str
    op: object
    where: object
    instead: object
    kind: str
    compiling: bool

    def victims(self, graph):
        return [x for x in graph.nodes if getattr(x.target, "overloadpacket", None) is self.op and self.where(x)]

    def __call__(self, module, _inputs):
        for node in self.victims(module.graph):
            if self.compiling:
                self.instead(node)
            else:
                node.target = _named(partial(self.instead, node.target, {}))
        module.recompile()
        return module


def _named(function):
    def faulty(*args, **kwargs):
        return function(*args, **kwargs)

    return faulty


FAULTS = {}


def planted(model, op, where=lambda _: True, kind="wrong", compiling=False):
    """The function gets the operator, a dict that lasts between calls, and the operands. Or, compiling, the node."""

    def plant(instead):
        FAULTS[instead.__name__] = Planted(model, op, where, instead, kind, compiling)
        return FAULTS[instead.__name__]

    return plant


def operand(node, at=0):
    return node.args[at].meta["val"]


def follows(node, op):
    """Whether a compiler could fuse the node with the operator that makes its first operand."""
    return getattr(node.args[0].target, "overloadpacket", None) is op and len(node.args[0].users) == 1


@planted("dlrm", aten.embedding_bag)
def off_by_one(op, _, table, ids, offsets, *rest):
    return op(table, ids[:-1], offsets.clamp(max=len(ids) - 1), *rest)


@planted("dlrm", aten.bmm)
def low_precision(op, _, a, b):
    return op(a.bfloat16().float(), b.bfloat16().float())


@planted("dlrm", aten.linear, lambda node: operand(node).shape[-1] > 16 and operand(node).shape[-1] % 16)
def lost_tail(op, _, x, weight, *bias):
    whole = x.shape[-1] // 16 * 16
    return op(x[..., :whole], weight[:, :whole], *bias)


@planted("dlrm", aten.index, kind="crash")
def segfault(*_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


@planted("dcn", aten.add, lambda node: follows(node, aten.mul), compiling=True)
def bad_fusion(node):
    (a, b), c = node.args[0].args, node.args[1]
    node.target, node.args = aten.addcmul.default, (b, a, c)


@planted("dcn", aten.cat, lambda node: len(node.args[0]) > 2)
def swapped_operands(op, _, parts, *rest):
    return op([*parts[:-2], parts[-1], parts[-2]], *rest)


@planted("dcn", aten.linear, lambda node: len(node.args) < 3, kind="exception", compiling=True)
def missing_lowering(node):
    raise NotImplementedError(f"no kernel for {node.name} of {list(operand(node).shape)} without a bias")


@planted("wukong", aten.rms_norm)
def wrong_constant(op, _, x, shape, weight=None, _eps=None):
    return op(x, shape, weight, 1e-2)


@planted("wukong", aten.matmul, lambda node: not operand(node, 1).is_contiguous())
def ignored_strides(op, _, a, b):
    return op(a, b.mT.contiguous().view(b.shape))


@planted("wukong", aten.index_select)
def stale_cache(op, memory, x, *rest):
    return op(memory.setdefault("x", x.clone()), *rest)


@planted("wukong", aten.silu, lambda node: follows(node, aten.rms_norm), kind="hang", compiling=True)
def endless_pass(_):
    while True:
        time.sleep(1)


@planted("shape_tokenizer", aten.argmin)
def second_best(_op, _, x, dim):
    return x.topk(2, dim, largest=False).indices.select(dim, 1)


@planted("shape_tokenizer", aten.gelu)
def approximation(op, _, x):
    return op(x, approximate="tanh")


@planted("shape_tokenizer", aten.scaled_dot_product_attention)
def missing_scale(op, _, *operands, **options):
    return op(*operands, **options | {"scale": 1.0})


@planted("shape_tokenizer", aten.cumsum)
def narrow_type(op, _, *operands):
    return op(*operands).int()


@planted("convolutions", aten.conv2d, lambda node: len(node.args) > 4 and any(node.args[4]))
def wrong_border(op, _, x, weight, bias, stride, padding):
    return op(functional.pad(x, [padding[0]] * 4, mode="replicate"), weight, bias, stride)


@planted("encoder", aten.softmax)
def rare_overflow(op, _, x, dim):
    return op(x, dim).masked_fill(x > 24, torch.nan)


@planted("encoder", aten.mean, lambda node: follows(node, aten.add) and follows_product(node.args[0]), kind="exception")
def three_in_a_row(*_):
    raise RuntimeError("out of shared memory in a fused kernel")


def follows_product(add):
    return any(getattr(x.target, "overloadpacket", None) is aten.matmul for x in add.all_input_nodes)


@planted("noisy", aten.native_dropout)
def unscaled_dropout(op, _, x, p, train):
    dropped, mask = op(x, p, train)
    return dropped * (1 - p), mask


@planted("pooler", aten.sum, lambda node: operand(node).shape[1] > 256)
def short_counter(op, _, x, *rest):
    return op(x[:, :256], *rest)


def ours(name, case, folder):
    """Whether the fault was located, and what `minify` did."""
    fault = FAULTS[name]
    with trying(Backend(f"planted_faults:{name}"), TIMEOUT_S if fault.kind == "hang" else 60, lambda _: None) as trials:
        result = minify(case, trials, folder / f"{name}.py")
    found = result.fault and (result.fault.kind, result.fault.node)
    return found == (fault.kind, fault.victims(case.graph)[0].name), result


def theirs(name, case, folder):
    """The size that PyTorch's minifier leaves, and its trials. Its own accuracy check decides what is wrong."""
    from torch._dynamo.debug_utils import backend_accuracy_fails
    from torch._functorch.fx_minifier import minifier

    backend, trials, left = Backend(f"planted_faults:{name}"), 0, None

    def compiler(module, inputs):
        return backend.compile(module, [inputs], ())

    def ending(module, inputs):
        def attempt():
            try:
                compiler(copy.deepcopy(module), inputs)(*inputs)
            except Exception:
                os._exit(1)

        child = multiprocessing.get_context("fork").Process(target=attempt)
        child.start()
        child.join(TIMEOUT_S)
        kind = {None: "hang", 0: "", 1: "exception"}.get(child.exitcode, "crash")
        child.kill()
        return kind

    def fails(module, inputs):
        nonlocal trials
        trials += 1
        if FAULTS[name].kind == "wrong":
            return backend_accuracy_fails(module, inputs, compiler, only_fwd=True)
        return ending(module, inputs) == FAULTS[name].kind

    job = Job.of(case, folder / "tensors")
    for inputs in job.arguments()[1]:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            if fails(job.module(), list(inputs)):
                left, inputs = minifier(job.module(), list(inputs), fails, lambda *_: None, skip_sanity=True)
                return Size(len(operators(left.graph)), sum(x.numel() for x in inputs)), trials
    return None, trials


def main(names):
    torch.set_num_threads(1)  # PyTorch's side forks.
    logging.disable(logging.ERROR)  # Its accuracy check logs each mismatch.
    print("| Fault | Model | Operators | Located | rowforge: operators, values, trials | PyTorch: the same |")
    print("| --- " * 6 + "|")
    met = 0
    for name in names:
        case = case_of(FAULTS[name].model)
        with tempfile.TemporaryDirectory() as folder:
            located, result = ours(name, case, Path(folder))
            size, trials = theirs(name, case, Path(folder))
        after = result.after or result.before
        better = (
            not size or result.trials < trials or (after.operators, after.elements) < (size.operators, size.elements)
        )
        met += bool(located and result.reproduces and after.operators <= 3 and better)
        mine = f"{after.operators}, {after.elements:,}, {result.trials}" + " (the file passes)" * (
            not result.reproduces
        )
        other = f"{size.operators}, {size.elements:,}, {trials}" if size else "not seen"
        cells = name, FAULTS[name].model, result.before.operators, "yes" if located else "no", mine, other
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(
        f"\n{met} of {len(names)} are located, and shrunk to 3 operators or fewer, sooner or further than by PyTorch."
    )
    return met == len(names)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or list(FAULTS)))
