"""Writes a graph as a script that needs PyTorch alone, and that `read` reads back."""

import inspect
import textwrap

import torch
from torch import Tensor, fx

from rowforge.readers import Graph, Operand, annotations, cost
from rowforge.readers.draw import stand_in
from rowforge.readers.graph import on_device


def is_boxed(function: object) -> bool:
    """Whether a compiled graph takes its arguments in one list. Wrappers that take them apart copy the mark too."""
    if not (callable(function) and getattr(function, "_boxed_call", False)):
        return False
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return all(parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters)


_SCRIPT = '''\
"""A PyTorch graph, written out by rowforge. It runs eagerly, unless it is given a --backend to compare with."""

{notes}
import argparse
import inspect
import pkgutil
import random
import sys
from math import inf, nan

import torch
from torch import device

DEVICE = {device!r}


class Model(torch.nn.Module):
{forward}


{stand_in}

def arguments(seed=0):
    """The graph's own arguments, then the constants of its module."""
    inputs, weights = {{}}, {{}}
{operands}
    values = [{values}]
    return [value.to(DEVICE) if isinstance(value, torch.Tensor) else value for value in values]


def describe(value):
    if isinstance(value, (tuple, list)):
        return "\\n".join(map(describe, value))
    return f"{{value.dtype}} {{list(value.shape)}}" if isinstance(value, torch.Tensor) else repr(value)


{is_boxed}

def compare(backend):
    if ":" in backend:
        sys.path.append("")
        graph = torch.export.export(Model(), tuple(arguments())).graph_module
        compiled = pkgutil.resolve_name(backend)(graph, arguments())
    else:
        compiled = torch.compile(Model(), backend=backend, fullgraph=True, dynamic=False)
    for seed in range(2):
        results = []
        for function in (compiled, Model()):
            torch.manual_seed(0)
            results.append(function(arguments(seed)) if is_boxed(function) else function(*arguments(seed)))
        torch.testing.assert_close(*results, equal_nan=True)
    print(f"{{backend}} agrees with eager PyTorch")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="compare with a back end of torch.compile, or with module:function")
    with torch.no_grad():
        if backend := parser.parse_known_args()[0].backend:
            compare(backend)
        else:
            print(describe(Model()(*arguments())))
'''


def script(graph: Graph) -> str:
    notes = list(graph.notes)
    if any(operand.supplied for operand in graph.operands):
        notes.append("The values passed with --weights aren't copied here: they are stand-ins too.")
    # Notes quote the dump, so whatever could end a comment is escaped.
    comments = [f"# {line}\n" for note in notes for line in textwrap.wrap(ascii(note)[1:-1], 118)]
    tensors = [operand for operand in graph.operands if isinstance(operand.example, Tensor)]
    return _SCRIPT.format(
        notes="".join(comments),
        device=str(graph.device),
        forward=textwrap.indent(_forward(graph.traced, [x.name for x in graph.operands], graph.device), "    "),
        is_boxed=inspect.getsource(is_boxed),
        stand_in=inspect.getsource(stand_in),
        operands="\n".join(f"    {_entry(operand)} = {_value(operand)}" for operand in tensors),
        values=", ".join(_entry(x) if isinstance(x.example, Tensor) else repr(x.example) for x in graph.operands),
    )


def _forward(traced: fx.Graph, parameters: list[str], device: torch.device) -> str:
    """With the type of each argument in its signature."""
    examples = {node.name: node.meta["val"] for node in traced.find_nodes(op="placeholder")}
    body = on_device(traced, parameters, device).python_code("self").src.strip().partition("\n")[2]
    signature = "".join(f"    {name}{_annotation(examples[name], device)},\n" for name in parameters)
    return f"def forward(\n    self,\n{signature}):\n{body}"


def _annotation(example: object, device: torch.device) -> str:
    if isinstance(example, Tensor):
        strides = "" if example.is_contiguous() else list(example.stride())
        return f': "{annotations.describe(example.dtype, example.shape)}{strides}{device}"'
    return "" if example is None else f': "Sym({example!r})"'


def _entry(operand: Operand) -> str:
    return f"{'inputs' if operand.role == 'input' else 'weights'}[{operand.name!r}]"


def _value(operand: Operand) -> str:
    options = ", ".join(f"{name}={value!r}" for name, value in (operand.recipe or {}).items())
    drawn = f"stand_in({operand.name!r}, {'seed' if operand.is_argument else 0}, {options})"
    if operand.printed is None:
        return drawn
    x = operand.printed
    memory = x.as_strided((cost.span(x),), (1,)).tolist()
    spelt = f"torch.tensor({memory}, dtype={x.dtype}).as_strided({tuple(x.shape)}, {x.stride()})"
    return f"{drawn} if seed else {spelt}" if operand.role == "input" else spelt
