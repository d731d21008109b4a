"""Reads the graphs that PyTorch prints, however they were pasted. A dump is data: none of it is executed."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch

from rowforge.core.errors import BadInput
from rowforge.readers import fx_code, node_list, paste, torchscript
from rowforge.readers.build import Options, build
from rowforge.readers.given import Given, Sizes, Weights
from rowforge.readers.graph import Graph, Operand
from rowforge.readers.listing import BadLine, Incomplete, few
from rowforge.readers.origins import origins
from rowforge.readers.text import Line

__all__ = ["Graph", "Operand", "read"]


def read(
    path: str | Path,
    batch: int | None = None,
    device: str | torch.device | None = None,
    *,
    sizes: Sizes | None = None,
    weights: Weights | None = None,
    batch_axes: Mapping[str, int] | None = None,
) -> list[Graph]:
    """The graphs in a file, or on standard input for "-", in the order printed. `None` means as printed.

    `sizes` gives symbolic sizes their values, and shapes to arguments that have none. `weights` is a safetensors file
    or a mapping with real values. `batch_axes` names the batch axis of inputs where the graph leaves it open.
    """
    options = Options.of(Given(sizes, weights), batch, device, batch_axes)
    lines, source = paste.clean(paste.load(path)), "<stdin>" if path == "-" else str(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # About the dump's Python or its operators, not the user's code.
            graphs = _graphs(lines, source, options)
    except BadLine as error:
        raise BadInput(f"{source}:{error.line}: {error}") from None
    if spare := [name for name in options.given.values if name not in options.given.used]:
        if not options.given.used:
            names = [operand.name for operand in graphs[0].with_role("weight")]
            raise BadInput(f"{source}: no name in the weights ({few(spare)}) is one of the graph's ({few(names)}).")
        for graph in graphs:
            graph.notes.append(f"{few(spare)} in the weights match nothing in the dump.")
    return graphs


def _graphs(lines: list[Line], source: str, options: Options) -> list[Graph]:
    listings = [listing for dialect in (fx_code, node_list, torchscript) for listing in dialect.read(lines)]
    if not listings:
        raise BadInput(f"{source}: {paste.why_no_graph(lines)}")
    graphs, skipped = [], {}
    for listing in sorted(listings, key=lambda listing: listing.line):
        try:
            graphs.append(build(listing, source, options))
        except Incomplete as error:
            skipped[listing.line] = error
    if not graphs:
        raise next(iter(skipped.values()))
    comments = origins(lines)
    for graph in graphs:
        for node in graph.traced.nodes:
            node.meta["origin"] = comments.get(node.meta.get("line", 0))
        graph.notes.extend(
            f"The graph on line {line} is left out: {error}" for line, error in list(skipped.items())[:5]
        )
    return graphs
