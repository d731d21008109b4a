"""Has PyTorch print a model in each of its forms, and damages the text as pasting does."""

import contextlib
import io
import re
import subprocess
import sys
import warnings
from dataclasses import dataclass, field

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.repro.after_aot import save_graph_repro
from torch._dynamo.repro.after_dynamo import generate_dynamo_fx_repro_string
from torch._functorch.aot_autograd import aot_export_module
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves


@dataclass
class Printed:
    text: str
    arguments: list  # The printed graph's own.
    expected: list
    options: dict = field(default_factory=dict)  # What `read` has to be told.


def printed(module, arguments, text=None, **options):
    with torch.no_grad():
        expected = tree_leaves(module(*arguments))
    return Printed(text or readable(module), list(arguments), expected, options)


def readable(module, detailed=False):
    return module.print_readable(print_output=False, include_stride=detailed, include_device=detailed)


def captured(model, inputs, aot=False, dynamic=False):
    """The graph that torch.compile hands a backend, and the arguments that it is called with."""
    seen = []

    def backend(module, _):
        def call(*arguments):
            seen.append((module, arguments))
            return module(*arguments)

        return call

    torch.compiler.reset()
    chosen = aot_autograd(fw_compiler=backend, decompositions=select_decomp_table()) if aot else backend
    with torch.no_grad():
        torch.compile(model, backend=chosen, fullgraph=True, dynamic=dynamic)(*inputs)
    return seen[0]


def dynamo(model, inputs):
    module, arguments = captured(model, inputs)
    return printed(module, arguments, readable(module, detailed=True))


def aten(model, inputs):
    return printed(*captured(model, inputs, aot=True))


def aten_unquoted(model, inputs):
    sample = aten(model, inputs)
    sample.text = re.sub(r'"(\w+\[[^"]*\])"', r"\1", sample.text[sample.text.index("def forward") :])
    return sample


def repro_after_aot(model, inputs):
    module, arguments = captured(model, inputs, aot=True)
    text = io.StringIO()
    save_graph_repro(text, module, arguments, "inductor")
    return printed(module, arguments, text.getvalue())


def old_repro(model, inputs):
    sample = repro_after_aot(model, inputs)
    described = [(tuple(x.shape), x.stride(), x.dtype, "cpu") for x in sample.arguments]
    tail = f"args = {described}\nargs = [rand_strided(sh, st, dt, dev) for (sh, st, dt, dev) in args]\n"
    sample.text = sample.text[: sample.text.index("def load_args")] + tail
    return sample


def repro_after_dynamo(model, inputs):
    module, arguments = captured(model, inputs)
    return printed(module, arguments, generate_dynamo_fx_repro_string(module, arguments, "inductor"))


def _exported(model, inputs):
    program = torch.export.export(model, inputs)
    state = {**program.state_dict, **program.constants}
    weights = [state[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    return program, [*weights, *tree_leaves(inputs)]


def exported(model, inputs):
    program, arguments = _exported(model, inputs)
    return printed(program.graph_module, arguments, str(program))


def node_list(model, inputs):
    program, arguments = _exported(model, inputs)
    names = [node.name for node in program.graph.find_nodes(op="placeholder")]
    return printed(
        program.graph_module, arguments, str(program.graph), weights=dict(zip(names, arguments, strict=True))
    )


def torchscript(model, inputs):
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(model, inputs, check_trace=False)
    sample = printed(model, inputs, str(traced.inlined_graph), weights=model.state_dict())
    sample.arguments = tree_leaves(inputs)
    return sample


def joint(model, inputs):
    module, _ = aot_export_module(model, inputs, trace_joint=True, output_loss_index=0)
    return printed(module, [*model.parameters(), *model.buffers(), *inputs])


def traced(function, *arguments, **options):
    with contextlib.redirect_stderr(io.StringIO()):
        return printed(make_fx(function, **options)(*arguments), arguments)


def each_line(change):
    return lambda text: "\n".join(change(number, line) for number, line in enumerate(text.splitlines(), 1))


def _among_prose(text):
    numbers = "\n".join(map(str, range(1, 40)))
    source = "class Net(torch.nn.Module):\n  def forward(self, x):\n    if x.any():\n      print(x)\n    return x"
    return f"It's slow (see below\n{source}\nRaw\n{numbers}\n{text}\nSign up for free, it's \"easy\nreturn to top"


def _two_ranks(text):
    prefix = "[rank{}]:V0102 04:43:23.845000 4515 torch/_dynamo/output_graph.py:2835] [0/0] [__graph_code] "
    return "\n".join(prefix.format(rank) + line for line in text.splitlines() for rank in (0, 1))


def _reformatted(text):
    """ruff formats as black does."""
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "--line-length", "60", "-"]
    return subprocess.run(
        command, input=text.replace("<lambda>", "Lambda"), capture_output=True, text=True, check=True
    ).stdout


DAMAGE = {
    "none": lambda text: text,
    "no indentation": each_line(lambda _, line: line.strip()),
    "prose": _among_prose,
    "numbered lines": each_line(lambda number, line: f"{number:4}\t{line}"),
    "fences": lambda text: f"```python\n{text}\n```",
    "quoted": each_line(lambda _, line: f"> > {line}"),
    "two ranks": _two_ranks,
    "old log": each_line(lambda _, line: f"[2023-11-02 10:00:01,123] [0/0] torch._dynamo.__graph_code: [DEBUG] {line}"),
    "colour": lambda text: re.sub(r"(torch|%\w+)", "\x1b[2m\\1\x1b[0m", text),
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "collapsed spaces": lambda text: re.sub(" +", " ", text),
    "non-breaking spaces": lambda text: text.replace(" ", "\xa0"),
    "twice": lambda text: f"before:\n{text}\nafter:\n{text}",
}
PYTHON_DAMAGE = {"black": _reformatted}


def assert_computes(graph, sample):
    with torch.no_grad():
        results = tree_leaves(graph.module(*sample.arguments))
    torch.testing.assert_close(results, sample.expected)


def written(signature, *lines):
    """A graph by hand. `aten.` is short for `torch.ops.aten.`, and the body starts on line 3."""
    body = "\n".join(re.sub(r"(?<![.\w])aten\.", "torch.ops.aten.", line) for line in lines)
    return f"class GraphModule(torch.nn.Module):\ndef forward(self, {signature}):\n{body}\n"
