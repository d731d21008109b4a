"""Reads the main graph of a `.rowforge` file."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from rowforge.core.errors import Unsupported
from rowforge.core.graph import is_tensor, value
from rowforge.core.trees import map_leaves
from rowforge.readers.listing import Argument, Listing, Ref, Step, TensorType
from rowforge.runtime import saved
from rowforge.runtime.reloading import at_precision
from rowforge.runtime.terms import encode_operator
from rowforge.torch_compat import OpOverload


def read(path: Path) -> tuple[Listing, dict[str, Tensor]]:
    stored, _ = saved.read(path, torch.device("cpu"))
    captured = at_precision(stored, "exact", has_fp8=False)
    variant, listing = captured.variants[0], Listing(1, "saved model")
    weights: dict[str, Tensor] = {}
    shapes = iter(variant.sizes.at({}))
    if stored.shared or stored.precision != "exact":
        listing.notes.append("This is the model as it was captured: the file's precision and sharing are left out.")

    def refer(term: Any) -> Any:
        return Ref(names[term]) if isinstance(term, fx.Node) else term

    names: dict[fx.Node, str] = {}
    for line, node in enumerate(variant.graph.nodes, 1):
        names[node] = node.name
        if node.op == "output":
            listing.result, listing.last_line = map_leaves(refer, tuple(node.args[0])), line
        elif node.op == "placeholder" and is_tensor(node):
            weight = node.meta.get("weight")
            name = re.sub(r"\W+", "_", weight or node.meta["argument"]).strip("_")
            names[node] = name if name.isidentifier() and name not in listing.signature else node.name
            shape = tuple(value(node).shape if weight else next(shapes))
            listing.arguments.append(Argument(names[node], line, TensorType(value(node).dtype, shape)))
            listing.signature[names[node]] = weight
            weights |= {names[node]: captured.weights[weight]} if weight else {}
        elif node.op == "call_function" and not getattr(node.target, "__module__", "").startswith("rowforge"):
            op = f"torch.ops.{node.target}" if isinstance(node.target, OpOverload) else encode_operator(node.target)
            listing.steps.append(Step(line, node.name, op, *map_leaves(refer, (node.args, dict(node.kwargs)))))
        else:
            raise Unsupported(f"{path} has an LSTM or a torch.cond, which rowforge.load takes but a SOURCE can't.")
    return listing, weights
