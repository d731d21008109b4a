"""Merges lookups of one kind into one launch, which writes them side by side."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from rowforge.core import ops as core_ops
from rowforge.core.graph import ancestors, call, family, has_effect, is_returned, is_static, sizes, value
from rowforge.gpu import ops
from rowforge.gpu.formulas import FLOATS, IDS
from rowforge.gpu.lookups import MOST_TABLES, WIDEST_TABLE
from rowforge.gpu.rewrites import hoist
from rowforge.rewrites.rule import Site, replace

aten = torch.ops.aten


def merge_bags(graph: fx.Graph, device: torch.device) -> None:
    groups: dict[Any, list[list[fx.Node]]] = defaultdict(list)
    for node in graph.nodes:
        if node.target is not core_ops.bag or value(node).ndim != 2 or value(node).device != device:
            continue
        table, ids, offsets, weights, mode, _, closed = node.args
        if mode == "max" or not _suits(table):
            continue
        kind = sizes(node), mode, closed, *(x and value(x).dtype for x in (table, ids, offsets, weights))
        runs = groups[kind]
        # The launch takes the place of the last lookup, so no earlier one may have been used by then.
        if not runs or len(runs[-1]) == MOST_TABLES or any(not node < user for x in runs[-1] for user in x.users):
            runs.append([])
        runs[-1].append(node)
    for run in (run for runs in groups.values() for run in runs):
        with graph.inserting_before(run[-1]):
            _share_out(call(graph, ops.bags, [list(node.args) for node in run]), run)


def merge_embeddings(graph: fx.Graph, device: torch.device) -> None:
    """Those of one id a row. A lone one is better gathered by the kernel that uses it."""
    groups: dict[Any, list[fx.Node]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        table, ids = node.args[:2]
        single = value(ids).ndim and set(sizes(ids)[1:]) <= {1} and value(ids).dtype in IDS
        if single and _suits(table) and value(ids).device == value(table).device == device and not is_returned(node):
            needed = [x for x in ancestors([table, ids]) if x.op != "placeholder"]
            if not any(has_effect(x) or family(x) is aten.embedding for x in needed):  # Then they can go first.
                groups[sizes(ids)[0], sizes(table)[1], value(table).dtype, value(ids).dtype].append(node)
    runs = (group[at : at + MOST_TABLES] for group in groups.values() for at in range(0, len(group), MOST_TABLES))
    for run in (run for run in runs if len(run) > 1):
        tables, ids = ([node.args[at] for node in run] for at in range(2))
        for operand in (*tables, *ids):
            hoist(operand, min(run))
        with graph.inserting_before(min(run)):
            _share_out(call(graph, ops.embeddings, tables, ids), run)


def _suits(table: Any) -> bool:
    shape = sizes(table)
    return value(table).dtype in FLOATS and is_static(shape) and 0 not in shape and shape[1] <= WIDEST_TABLE


def _share_out(merged: fx.Node, run: list[fx.Node]) -> None:
    site, width = Site.at(merged), sizes(run[0])[-1]
    parts = [site.call(aten.slice.Tensor, merged, 1, at * width, (at + 1) * width) for at in range(len(run))]
    for node, part in [(node, site.reshape(part, sizes(node))) for node, part in zip(run, parts, strict=True)]:
        replace(node, part)
