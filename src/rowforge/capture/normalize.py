"""Brings a graph from torch.export or from Dynamo to the one form that the compiler takes."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from rowforge.core.errors import CaptureError
from rowforge.core.graph import (
    arguments,
    call,
    copy,
    fake_mode,
    is_tensor,
    mutates,
    prune,
    seen_through_views,
    signature,
    value,
    view_chain,
)
from rowforge.core.quantized import plain_form
from rowforge.torch_compat import OpOverload, interpreter, trace, tree_leaves

aten = torch.ops.aten

ONE_HOT = nn.functional.one_hot, aten.one_hot.default


@dataclass(frozen=True)
class Parameter:
    """A placeholder. `role` is "weight" or "argument", or None for a fixed value that is no longer passed."""

    role: str | None
    name: str
    fake: Any


def normalize(module: fx.GraphModule, parameters: Sequence[Parameter], prefix: str) -> tuple[fx.Graph, dict[str, Any]]:
    """Returns the graph, with the casts of any enclosing autocast written out, and the constants that it brought up."""
    passed = [parameter for parameter in parameters if parameter.role]

    def forward(*values: Any) -> list[Any]:
        rest = iter(values)
        with _Respelled() if any(_respelled(node.target) for node in module.graph.nodes) else nullcontext():
            return tree_leaves(interpreter(module).run(*(next(rest) if p.role else p.fake for p in parameters)))

    with torch.no_grad():
        fakes = [p.fake.detach() if getattr(p.fake, "requires_grad", False) else p.fake for p in passed]
        # Functionalizing doubles the time, so it is left out if no write shows before the trace or in it.
        plain = all(map(_is_pure, module.graph.nodes))
        traced = trace(forward, fakes, functionalize=not plain)
        if plain and not all(map(_is_pure, traced.graph.nodes)):
            traced = trace(forward, fakes, functionalize=True)
    for node in traced.graph.nodes:
        node.target = aten.view.default if node.target is aten._unsafe_view.default else node.target
    graph = copy(traced.graph)
    for node, parameter in zip(graph.find_nodes(op="placeholder"), passed, strict=True):
        node.meta |= {str(parameter.role): parameter.name, "val": node.meta.get("val", parameter.fake)}
    constants = {}
    for node in graph.find_nodes(op="get_attr"):
        name, constant = prefix + node.name, getattr(traced, str(node.target))
        with graph.inserting_before(next(iter(graph.nodes))):
            lifted = graph.placeholder(node.name)
        fake = fake_mode(graph).from_tensor(constant, static_shapes=True) if isinstance(constant, Tensor) else None
        lifted.meta |= {"weight": name, "val": fake}
        constants[name] = constant
        node.replace_all_uses_with(lifted)
        graph.erase_node(node)
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    prune(graph)
    return graph, constants


def checked_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """On fake tensors torch 2.11 leaves its checks out, and a bad id would give zeros."""
    if isinstance(num_classes, int) and num_classes > 0:
        for within in (tensor >= 0, tensor < num_classes):
            aten._assert_async.msg(within.all(), "one_hot: a class is out of range.")
    return nn.functional.one_hot(tensor, num_classes)


def _respelled(function: Any) -> Any:
    return checked_one_hot if function in ONE_HOT else plain_form(function)


class _Respelled(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_respelled(func) or func)(*args, **(kwargs or {}))


def _is_pure(node: fx.Node) -> bool:
    known = isinstance(node.target, OpOverload) or node.target in (operator.getitem, operator.mul)
    return node.op in ("placeholder", "output") or (known and not mutates(node))


def drop_private_writes(graph: fx.Graph) -> None:
    """Makes `x.relu_()` a `relu` where no other view could show the write. That usually saves functionalizing."""
    for node in list(filter(mutates, graph.nodes)):
        name, overload = node.target.overloadpacket.__name__, str(node.target).rpartition(".")[2]
        pure = getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
        if pure is None or torch.Tag.pointwise not in pure.tags or not is_tensor(written := node.args[0]):
            continue
        *_, owner = chain = view_chain(written)
        viewed = any(x < node and len(view_chain(x)) > len(chain) for x in seen_through_views(written))
        if owner.op == "placeholder" or viewed or any(len(x.users) > 1 for x in chain[1:]):
            continue
        with graph.inserting_before(node):
            result = call(graph, pure, *node.args, **node.kwargs)
        if signature(value(result)) == signature(value(written)):
            written.replace_all_uses_with(result, node.__lt__)
            graph.erase_node(node)


def unbind_as_selects(graph: fx.Graph) -> None:
    """Functionalizing a write to a part of `unbind` would fix every size."""
    for node in graph.find_nodes(op="call_function", target=aten.unbind.int):
        for part in [user for user in node.users if user.target is operator.getitem]:
            part.target, part.args = aten.select.int, (*arguments(node).values(), part.args[1])


def refuse_changing_weights(graph: fx.Graph) -> None:
    for node in filter(mutates, graph.nodes):
        written = view_chain(node.all_input_nodes[0])[-1]
        if "weight" in written.meta:
            raise CaptureError(
                f"The model changes its own {written.meta['weight']} when it is called, so a snapshot of it would be "
                "wrong. Call model.eval(), and don't use max_norm in an embedding."
            )
