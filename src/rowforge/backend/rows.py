"""Training on the CPU: AOTAutograd makes a forward and a backward graph, and each is compiled as for inference."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from functorch.compile import default_partition, make_boxed_func
from torch import fx

from rowforge.backend.dynamo import Compiled, Piece, ancestors, example, needs_gradient, shape
from rowforge.backend.inference import ROWS_WORTH_PACKING, Options, compile_graph
from rowforge.capture.normalize import Parameter, normalize
from rowforge.core.graph import (
    derived_from,
    family,
    has_effect,
    is_static,
    is_tensor,
    is_view,
    size,
    sizes,
    value,
    view_chain,
)
from rowforge.torch_compat import is_module_state, outside_tracing, tensors_of, with_aot_autograd

aten = torch.ops.aten

# A step packs each weight twice and calls through AOTAutograd. With fewer rows, that costs more than the kernels save.
FEWEST_ROWS = 2048
_WRITTEN_OUT = (
    *(aten.threshold_backward, aten.sigmoid_backward, aten.tanh_backward, aten.silu_backward, aten.gelu_backward),
    *(aten.leaky_relu_backward, aten._softmax_backward_data),
)
_SUM_ROWS = aten.embedding_dense_backward, aten._embedding_bag_backward, aten.index_add, aten.index_put


def with_backward(piece: Piece, options: Options) -> Compiled:
    """Where rowforge wouldn't be faster, PyTorch's own autograd runs the graph."""
    graph, eager = piece.module.graph, piece.module.forward
    heights = _heights(graph)
    if any(isinstance(height, int) and height >= FEWEST_ROWS for height in heights):
        return _through_aot_autograd(piece, options)
    given = [size(x) if isinstance(x, torch.SymInt) else None for x in map(example, graph.find_nodes(op="placeholder"))]
    if not (batches := [at for at, extent in enumerate(given) if extent in heights]):
        return eager
    compiled = _through_aot_autograd(piece, options)

    def run(*args: Any) -> Any:
        # A size is symbolic when DistributedDataParallel rehearses the call, which AOTAutograd has to see.
        small = all(isinstance(args[at], int) and args[at] < FEWEST_ROWS for at in batches)
        return (eager if small else compiled)(*args)

    return run


def _heights(graph: fx.Graph) -> set[Any]:
    """The numbers of rows of a ranker's linear layers. Sequences, images and 16-bit types have none that count."""
    layers = [node for node in graph.nodes if family(node) in (F.linear, aten.linear) and needs_gradient(node)]
    flat = all(len(shape(node)) == 2 and example(node).dtype is torch.float32 for node in layers)
    ranks = {x.ndim for x in tensors_of([example(node) for node in graph.nodes if needs_gradient(node)])}
    broken = any(node.target is F.batch_norm and needs_gradient(node) for node in graph.nodes)  # It mixes rows.
    return {shape(node)[0] for node in layers} if flat and not broken and max(ranks, default=0) <= 3 else set()


def _through_aot_autograd(piece: Piece, options: Options) -> Compiled:
    state = list(map(is_module_state, piece.module.graph.find_nodes(op="placeholder")))
    weights: set[str] = set()  # Nodes keep their names in both passes.

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        taken = zip(joint.graph.find_nodes(op="placeholder"), state, strict=False)
        weights.update(node.name for node in derived_from(joint.graph, [node for node, held in taken if held]))
        return default_partition(joint, *args, **kwargs)

    def compile_pass(module: fx.GraphModule, _: Sequence[Any]) -> Any:
        with outside_tracing():
            return make_boxed_func(_compile_pass(module, weights, replace(options, freeze=False)))

    return with_aot_autograd(piece.module, piece.inputs, _WRITTEN_OUT, fw_compiler=compile_pass, partition_fn=partition)


def _compile_pass(module: fx.GraphModule, weights: set[str], options: Options) -> Compiled:
    """What goes row by row is compiled together. The sums over rows, which give weights their gradients, follow."""
    graph, taken = module.graph, module.graph.find_nodes(op="placeholder")
    tail = _tail(graph, weights)
    body = [node for node in graph.nodes if node not in tail and node.op != "placeholder"]
    crossing = [node for node in body if not tail.isdisjoint(node.users)]
    whole = fx.Graph()
    copies = {node: whole.node_copy(node) for node in taken}

    def add(read: Sequence[fx.Node], nodes: list[fx.Node], results: list[fx.Node], packed: Collection[str]) -> None:
        run = _compile_nodes(module, read, nodes, results, packed, options)
        found = whole.call_function(run, tuple(map(copies.__getitem__, read)))
        copies.update({node: whole.call_function(operator.getitem, (found, at)) for at, node in enumerate(results)})

    if body:
        add([x for x in taken if not tail.issuperset(x.users) or not is_tensor(x)], body, crossing, weights)
    for node in filter(tail.__contains__, graph.nodes):
        if _has_zeros_to_skip(node):
            add(node.all_input_nodes, [node], [node], [node.all_input_nodes[-1].name])
        else:
            copies[node] = whole.node_copy(node, copies.__getitem__)
    return fx.GraphModule(module, whole).forward


def _has_zeros_to_skip(node: fx.Node) -> bool:
    """The gradient of a large weight before a ReLU. Each of the layer's outputs is then a row of the product."""
    if node.target is not aten.mm.default or value(node).dtype is not torch.float32:
        return False
    extents = [extent for x in node.all_input_nodes for extent in sizes(x)]
    masked = family(view_chain(node.all_input_nodes[0])[-1]) is aten.where
    return masked and is_static(extents) and min(extents) >= ROWS_WORTH_PACKING


def _tail(graph: fx.Graph, weights: set[str]) -> set[fx.Node]:
    """The sums over rows that no product waits for, all that follows them, and the views that only they read."""

    def sums_rows(node: fx.Node) -> bool:
        if node.target is aten.mm.default:
            return not any(x.name in weights for x in node.all_input_nodes)
        axes: Any = node.args[1] if node.target is aten.sum.dim_IntList else None
        return family(node) in _SUM_ROWS or 0 in (axes or ())

    waiting = [
        x for node in graph.nodes if family(node) in (aten.mm, aten.addmm, aten.bmm) for x in node.all_input_nodes
    ]
    needed = ancestors([*waiting, *(node for node in graph.nodes if node.op == "call_function" and has_effect(node))])
    tail = {graph.output_node()}
    for node in graph.nodes:
        if node not in needed and (sums_rows(node) or not tail.isdisjoint(node.all_input_nodes)):
            tail.add(node)
    for node in reversed(graph.nodes):
        if is_view(node) and tail.issuperset(node.users):
            tail.add(node)
    return tail


def _compile_nodes(
    module: fx.GraphModule,
    read: Sequence[fx.Node],
    nodes: list[fx.Node],
    results: list[fx.Node],
    weights: Collection[str],
    options: Options,
) -> Compiled:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in read}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in results])
    part = fx.GraphModule(module, graph)
    parameters = [Parameter("weight" if x.name in weights else "argument", x.name, value(x)) for x in read]
    return compile_graph(part, *normalize(part, parameters, "constant."), parameters, options)
