"""The one graph IR: `torch.fx` with functional ATen operators, and a fake value on every node.

A placeholder is a weight, if its meta has "weight" (its name), or else an input, with "argument" (what to call it).
"""

import gc
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from rowforge.torch_compat import (
    FakeTensor,
    OpOverload,
    alias_of_fake,
    named_arguments,
    python_dispatcher,
    schema,
    tree_leaves,
    without_autocast,
)

Size = Any  # An int, or a SymPy expression where it varies from call to call.


@dataclass(frozen=True)
class Fallback:
    """An operator that ATen runs."""

    op: str
    node: str
    reason: str


def value(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(value(node), Tensor)


def size(extent: int | torch.SymInt) -> Size:
    """Comparing these adds no guard, as comparing SymInts would."""
    if isinstance(extent, int):
        return extent
    expression = extent.node.expr
    return int(expression) if expression.is_Integer else expression


def sizes(node: fx.Node) -> tuple[Size, ...]:
    return tuple(map(size, value(node).shape))


def is_static(shape: Iterable[Size]) -> bool:
    return all(isinstance(extent, int) for extent in shape)


@lru_cache(4096)
def quotient(extent: Size, divisor: Size) -> int | None:
    """The whole number that `extent / divisor` always is, if any."""
    if isinstance(extent, int) and isinstance(divisor, int):
        return extent // divisor if divisor and extent % divisor == 0 else None
    if getattr(extent, "free_symbols", None) != getattr(divisor, "free_symbols", None):
        return None
    ratio = extent / divisor
    ratio = ratio if ratio.is_Number else sympy.cancel(ratio)
    return int(ratio) if ratio.is_Integer else None


def arguments(node: fx.Node) -> dict[str, Any]:
    if isinstance(node.target, OpOverload):
        return named_arguments(node.target, node.args, node.kwargs)
    return {str(index): argument for index, argument in enumerate(node.args)}


def family(node: Any) -> Any:
    """The operator without its overload, such as `aten.add`."""
    return getattr(node.target, "overloadpacket", node.target) if isinstance(node, fx.Node) else None


def operator_name(node: fx.Node) -> str:
    return str(node.target) if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.name)


def inputs(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if "weight" not in node.meta]


def weights(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.find_nodes(op="placeholder") if "weight" in node.meta]


def outputs(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def is_random(node: fx.Node) -> bool:
    drops = arguments(node).get("dropout_p", 1)  # Attention is tagged as random, with or without dropout.
    return isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags and drops != 0


def has_effect(node: fx.Node) -> bool:
    """Such a node is never dropped, merged or folded."""
    if node.op != "call_function":
        return True
    return mutates(node) or is_random(node) or (isinstance(node.target, OpOverload) and not schema(node.target).returns)


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def view_chain(node: fx.Node) -> list[fx.Node]:
    """`node`, what it is a view of, and so on to the node that owns the memory."""
    chain = [node]
    while _shares_memory(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def seen_through_views(node: fx.Node) -> Iterator[fx.Node]:
    """The users of `node` and of its views."""
    for user in node.users:
        yield user
        if _shares_memory(user) and user.all_input_nodes[0] is node:
            yield from seen_through_views(user)


def is_returned(node: fx.Node) -> bool:
    """Whether the caller gets this memory, and so could tell a copy from the original."""
    return any(user.op == "output" for user in seen_through_views(node))


def _shares_memory(node: fx.Node) -> bool:
    return is_view(node.all_input_nodes[0] if node.target is operator.getitem else node)


def depends_on_layout(graph: fx.Graph) -> bool:
    """`as_strided` reads memory by address, so a change to any layout could change its result."""
    return any("as_strided" in str(node.target) for node in graph.nodes)


def derived_from(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """`sources`, and every node that needs nothing else."""
    found = set(sources)
    for node in graph.nodes:
        if not has_effect(node) and all(argument in found for argument in node.all_input_nodes):
            found.add(node)
    return found


def ancestors(nodes: Collection[fx.Node], through: Callable[[fx.Node], bool] = lambda _: True) -> set[fx.Node]:
    """`nodes` and what they need, followed only `through` some."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        if through(node := waiting.pop()):
            waiting += (new := [x for x in node.all_input_nodes if x not in found])
            found.update(new)
    return found


def label(node: fx.Node) -> str:
    """Names the arguments of the model that `node` comes from, or else the weights, for an error message."""
    sources = ancestors([node], lambda x: x is node or isinstance(value(x), Tensor | tuple | list))
    seen = [x.meta for x in sources if is_tensor(x)]
    arguments, weights = (sorted(meta[role] for meta in seen if role in meta) for role in ("argument", "weight"))
    return ", ".join(arguments or weights) or node.name


def prune(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)


def copy(graph: fx.Graph) -> fx.Graph:
    duplicate = fx.Graph()
    duplicate.output(duplicate.graph_copy(graph, {})).meta.update(graph.output_node().meta)
    return duplicate


def subgraph(read: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Any) -> fx.Graph:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in read}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(fx.map_arg(results, copies.__getitem__)))
    return graph


@contextmanager
def building() -> Iterator[None]:
    """Pauses Python's collector. So many small objects would have it walk all of torch's, again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def fake_mode(graph: fx.Graph) -> Any:
    leaves = (leaf for node in graph.nodes for leaf in tree_leaves(value(node)))
    return next(leaf.fake_mode for leaf in leaves if isinstance(leaf, FakeTensor))


def call(graph: fx.Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a node, with its fake value."""
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = _infer(node)
    return node


def verify(graph: fx.Graph) -> None:
    """Asserts that the graph is well formed and that every node's value is what its operator gives."""
    graph.lint()
    for node in graph.nodes:
        if node.op == "call_function" and is_tensor(node) and is_repeatable(node):
            inferred = _infer(node)
            stated = sizes(node), value(node).dtype
            assert (tuple(map(size, inferred.shape)), inferred.dtype) == stated, f"{node.name} is not {stated}"


def signature(fake: Tensor) -> str:
    """All that inferring a shape can depend on."""
    if (known := vars(fake).get("rowforge_signature")) is None:
        facts = *map(size, (*fake.shape, *(fake.stride() if fake.layout == torch.strided else ()))), fake.dtype
        held = getattr(fake, "constant", None)  # Small literal tensors keep their values.
        known = vars(fake)["rowforge_signature"] = f"{facts} {fake.device} {fake.layout} {held is None or id(fake)}"
    return known


def is_repeatable(node: fx.Node) -> bool:
    """Whether the sizes of its result follow from those of its arguments."""
    reads = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    if family(node) is torch.ops.aten.index:
        return all(x is None or value(x).dtype in (torch.int64, torch.int32) for x in arguments(node)["indices"])
    return not (mutates(node) or reads.intersection(getattr(node.target, "tags", ())))


def _infer(node: fx.Node) -> Any:
    """Each kind of call is inferred once, since that takes milliseconds with symbolic sizes."""
    mode = fake_mode(node.graph)
    known, key = vars(mode).setdefault("rowforge_inferred", {}), None
    if isinstance(node.target, OpOverload) and is_repeatable(node):
        key = node.target, repr(fx.map_arg((_from_start(node), node.kwargs), _described)), torch.get_default_dtype()
    if key is None or key not in known:
        args, kwargs = fx.map_arg(
            (node.args, node.kwargs), value if is_repeatable(node) or mutates(node) else _own_value
        )
        with mode, python_dispatcher(), without_autocast():
            known[key] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[key]


def _own_value(node: fx.Node) -> Any:
    """A fake remembers how many rows it picked as a mask, and nodes that merely look alike share their fake."""
    fake = value(node)
    if not isinstance(fake, FakeTensor) or fake.constant is not None:
        return fake
    return vars(fake).setdefault("rowforge_aliases", {}).setdefault(node, alias_of_fake(fake))


def _from_start(node: fx.Node) -> tuple[Any, ...]:
    """The arguments, but for where a piece starts, which changes no size."""
    if node.target not in (torch.ops.aten.slice.Tensor, torch.ops.aten.select.int) or len(node.args) < 3:
        return node.args
    args: Any = node.args
    x, axis, *bounds = args
    if not is_static(terms := [*bounds, sizes(x)[axis]]):
        return node.args
    start, *rest, extent = terms
    if len(rest) == 1 and 0 <= start <= rest[0] <= extent:
        return x, axis, 0, rest[0] - start
    return (x, axis, 0) if node.target is torch.ops.aten.select.int and 0 <= start < extent else node.args


def _described(node: fx.Node) -> Any:
    return signature(value(node)) if is_tensor(node) else value(node)
