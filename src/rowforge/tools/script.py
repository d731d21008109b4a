"""Writes a dump as a script that needs PyTorch alone, with the same stand-ins as `graph.arguments`."""

import inspect
import textwrap

from torch import Tensor

from rowforge.readers import Graph, Operand
from rowforge.readers.draw import stand_in

_SCRIPT = '''\
"""A PyTorch graph, recovered from its printed form by rowforge."""

{notes}
import random
from math import inf, nan

import torch
from torch import device

DEVICE = {device!r}


class Model(torch.nn.Module):
{forward}


{stand_in}

def arguments(seed=0):
    """The graph's own arguments, then the constants of its module."""
    values = [
{values}
    ]
    return [value.to(DEVICE) if isinstance(value, torch.Tensor) else value for value in values]


def describe(value):
    if isinstance(value, (tuple, list)):
        return "\\n".join(map(describe, value))
    return f"{{value.dtype}} {{list(value.shape)}}" if isinstance(value, torch.Tensor) else repr(value)


if __name__ == "__main__":
    with torch.no_grad():
        print(describe(Model()(*arguments())))
'''


def script(graph: Graph) -> str:
    notes = list(graph.notes)
    if any(operand.supplied for operand in graph.operands):
        notes.append("The values passed with --weights aren't copied here: they are stand-ins too.")
    # Notes quote the dump, so whatever could end a comment is escaped.
    comments = [f"# {line}\n" for note in notes for line in textwrap.wrap(ascii(note)[1:-1], 118)]
    forward = graph.program(graph.operands).python_code("self").src.strip()
    return _SCRIPT.format(
        notes="".join(comments),
        device=str(graph.device),
        forward=textwrap.indent(forward, "    "),
        stand_in=inspect.getsource(stand_in),
        values="\n".join(f"        {_value(operand)}," for operand in graph.operands),
    )


def _value(operand: Operand) -> str:
    if not isinstance(operand.example, Tensor):
        return repr(operand.example)
    if operand.printed is not None:
        shape = tuple(operand.printed.shape)
        return f"torch.tensor({operand.printed.flatten().tolist()}, dtype={operand.printed.dtype}).reshape({shape})"
    options = ", ".join(f"{name}={value!r}" for name, value in (operand.recipe or {}).items())
    return f"stand_in({operand.name!r}, {'seed' if operand.is_argument else 0}, {options})"
