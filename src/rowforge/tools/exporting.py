"""Exports a module at the sizes of its inputs, for the tools that look at its graph."""

import warnings

import torch
from torch import nn
from torch.export import ExportedProgram

from rowforge.capture.variants import capturing
from rowforge.core.accuracy import Inputs
from rowforge.readers import Graph, Operand
from rowforge.torch_compat import quiet_export


def exported(model: nn.Module, inputs: Inputs, *, functional: bool) -> ExportedProgram:
    """Regions, such as autocast's, are written out."""
    with capturing(), quiet_export(), warnings.catch_warnings(action="ignore", category=FutureWarning):  # Torch's own.
        program = torch.export.export(model, inputs)
        return program.run_decompositions({}) if functional or any(program.graph_module.children()) else program


def sketch(model: nn.Module, inputs: Inputs, name: str, form: str, device: torch.device, batch: int) -> Graph:
    """So that a module is sized and summarized as a dump is."""
    program = exported(model, inputs, functional=False)
    taken = program.graph_signature.user_inputs
    operands = [
        Operand(node.name, "input" if node.name in taken else "weight", node.name in taken, node.meta["val"])
        for node in program.graph.find_nodes(op="placeholder")
    ]
    return Graph(name, form, device, batch, operands, [], program.graph)
