"""The one way in which tests compare with PyTorch: on the interpreter, and on every target that this machine runs."""

from functools import partial

import torch
from torch import nn
from walls import Walled

from rowforge.capture.variants import capture
from rowforge.core.accuracy import Reference
from rowforge.core.graph import verify
from rowforge.cpu.target import runnable
from rowforge.rewrites import optimize, simplify
from rowforge.rows.interpret import Interpreter
from rowforge.runtime.model import CompiledModel
from rowforge.runtime.regions import stage_regions


class Interpreted:
    name = "interpreter"
    kernel = Interpreter

    def pack(self, weight, bits):
        return weight


class Lambda(nn.Module):
    """`Lambda(lambda m, x: m.layer(x), layer=nn.Linear(3, 4))`. Tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            (self.add_module if isinstance(part, nn.Module) else self.register_buffer)(name, part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def floats(*shapes):
    return lambda rows: tuple(torch.randn(rows, *shape) for shape in shapes)


def captured(model, example):
    with torch.no_grad():
        result = model(*(x.clone() if isinstance(x, torch.Tensor) else x for x in example))
    found = capture(model, example, {}, result, None)
    for variant in found.variants:
        optimize(simplify(variant.graph, verify), verify)
    return found


def on_every_engine(model, example, *, threads=None, pack=True):
    found = captured(model, example)
    engines = [Interpreted(), *(Walled(target, threads) for target in runnable())]
    return {e.name: CompiledModel(found, partial(stage_regions, engine=e, pack=pack)) for e in engines}


def assert_matches_eager(model, draw, batches=(0, 1, 7, 131), example=11, **options):
    """`draw(rows)` makes a tuple of arguments. Returns the plan."""
    reference = Reference(model.eval(), [draw(rows) for rows in batches])
    for name, fast in on_every_engine(model, draw(example), **options).items():
        verdict = reference.judge(fast)
        assert verdict.passed, f"{name}: {verdict.reason}\n{fast.explain()}"
    return fast.explain()


def kinds(plan):
    return [line.step for line in plan.steps]
