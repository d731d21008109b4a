"""Assertions that ids are in range, as `one_hot` makes. Over a whole batch, each would be two calls to ATen."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from rowforge.core import ops
from rowforge.core.graph import call, is_returned, label, prune, value

aten = torch.ops.aten

_BOUNDS = aten.ge.Scalar, aten.lt.Scalar


def check_by_row(graph: fx.Graph) -> None:
    """What uses the ids afterwards gets them checked."""
    found: dict[Any, list[tuple[Any, Any, fx.Node]]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten._assert_async.msg):
        if node.args[0].target is aten.all.default and (test := node.args[0].args[0]).target in _BOUNDS:
            found[test.args[0]].append((test.target, test.args[1], node))
    for ids, asserts in found.items():
        tests, bounds, nodes = zip(*asserts, strict=True)
        times, limit = len(asserts) // 2, bounds[-1]
        if (tests, bounds) != (_BOUNDS * times, (0, limit) * times) or not isinstance(limit, int) or limit <= 0:
            continue
        later = [user for user in ids.users if nodes[1] < user and user.target not in _BOUNDS]
        if later and value(ids).dtype is torch.int64 and not is_returned(ids):
            with graph.inserting_after(nodes[1]):
                checked = call(graph, ops.checked, ids, limit, False, label(ids))
            ids.replace_all_uses_with(checked, later.__contains__)
            for node in nodes:
                graph.erase_node(node)
    prune(graph)
