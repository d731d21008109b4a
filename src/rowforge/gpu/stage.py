"""The GPU pipeline: rewrite, fuse, compile, and wrap the result as one call."""

import operator
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import fx

from rowforge.core.graph import (
    Fallback,
    call,
    copy,
    depends_on_layout,
    derived_from,
    inputs,
    is_tensor,
    is_view,
    mutates,
    operator_name,
    outputs,
    view_chain,
    weights,
)
from rowforge.core.layouts import restore_layouts
from rowforge.gpu import attention, ops, packing, products, quantize, reductions, rewrites, tables
from rowforge.gpu.fuse import Fusion
from rowforge.gpu.program import Program
from rowforge.gpu.replay import Runner
from rowforge.rewrites import simplify
from rowforge.runtime.executable import Staged, unstaged
from rowforge.runtime.plan import Plan

aten = torch.ops.aten


def stage(
    graph: fx.Graph, device: torch.device, *, pack: bool = True, fp8: bool = False, live: Collection[str] = ()
) -> Staged:
    """What is made of `live` weights is part of the program. On the CPU, kernels run under Triton's interpreter."""
    if depends_on_layout(graph) or any(map(mutates, graph.nodes)):
        reason = "the model writes to an argument, or reads memory by address"
        calls = [node for node in graph.nodes if node.op == "call_function" and is_tensor(node)]
        return unstaged(graph, [Fallback(operator_name(node), node.name, reason) for node in calls])
    layouts = graph.output_node().meta
    graph = prepare(graph, device, pack=pack, fp8=fp8)
    changing = {node for node in weights(graph) if node.meta["weight"] in live}
    constant = derived_from(graph, set(weights(graph)) - changing) | changing
    returned = outputs(graph)
    # Views of weights stay outside, where the executable sees them and hands out copies.
    chains = (view_chain(x) for x in returned if isinstance(x, fx.Node))
    outer = sorted({view for chain in chains if chain[-1] in constant for view in chain} - constant)
    needed = [*returned, *(x for view in outer for x in view.all_input_nodes)]
    varying = list(dict.fromkeys(x for x in needed if isinstance(x, fx.Node) and x not in constant and x not in outer))
    graph.output_node().args, graph.output_node().meta = (varying,), {}
    fusion = Fusion(graph, constant, device)
    distinct = {kernel.source: kernel for kernel in fusion.kernels}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda kernel: kernel.load(device), distinct.values()))
    for kernel in fusion.kernels:
        kernel.load(device)

    torch.cuda.empty_cache()  # Or weights would settle in the large blocks that the check has left, and keep them.
    staged = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "placeholder" or node in constant:
            copies[node] = staged.node_copy(node, copies.__getitem__)
    program = Program(fusion, device, changing)

    def bind(*constants: Any) -> Runner:
        return Runner(program, *constants)

    runner = staged.call_function(bind, tuple(None if x in changing else copies[x] for x in fusion.constants))
    current = tuple(copies[fusion.constants[at]] for at in program.live)
    results = staged.call_function(Runner.run, (runner, current, *(copies[node] for node in inputs(graph))))
    copies |= {node: staged.call_function(operator.getitem, (results, at)) for at, node in enumerate(varying)}
    for view in outer:
        copies[view] = staged.node_copy(view, copies.__getitem__)
    staged.output(fx.map_arg(returned, copies.__getitem__)).meta.update(layouts)
    restore_layouts(staged)
    idle = fp8 and not graph.find_nodes(op="call_function", target=ops.scaled_linear)
    notes = ["Nothing runs in FP8, which takes the place of large bfloat16 linear layers only."] if idle else []
    return Staged(staged, Plan(fusion.steps, fusion.fallbacks, notes=notes))


def prepare(graph: fx.Graph, device: torch.device, *, pack: bool, fp8: bool = False) -> fx.Graph:
    """Returns a rewritten copy, which still runs in plain PyTorch."""
    graph = copy(graph)
    views = [is_tensor(x) and _is_strided(x) for x in outputs(graph)]
    rewrites.apply(
        graph,
        reductions.norm_as_arithmetic,
        reductions.variance_as_arithmetic,
        reductions.softmax_as_arithmetic,
        rewrites.number_on_device,
        rewrites.pad_as_cat,
        rewrites.plain_cast,
        rewrites.cast_before_viewing,
        rewrites.cast_before_cutting,
    )
    graph = simplify(graph)
    tables.merge_bags(graph, device)
    tables.merge_embeddings(graph, device)
    rewrites.apply(graph, rewrites.gather_as_take)
    graph = simplify(graph)
    rewrites.apply(
        graph,
        rewrites.join_neighbouring_slices,
        products.linear_over_middle_axis_as_mix,
        products.linear_on_a_matrix,
        products.chain_as_gram,
        products.extreme_of_linear_as_nearest,
        rewrites.trust_nearest,
        attention.narrow_attention_as_attend,
        reductions.thin_product_as_sum,
        reductions.reduce_last_axis,
    )
    graph = simplify(graph)
    if pack:
        rewrites.apply(graph, packing.drop_unused_outputs)
        products.merge_products(graph)
        rewrites.apply(graph, packing.gain_into_weight, packing.aligned_parts_first)
        rewrites.apply(graph, products.align_linear)
    if fp8:
        rewrites.apply(graph, partial(products.align_linear, multiple=quantize.ALIGNED), quantize.linear_in_fp8)
    rewrites.apply(graph, products.align_mix, products.activation_as_epilogue)
    graph = simplify(graph)
    rewrites.apply(graph, attention.attend_in_token_order)
    _own_outputs(graph, views)
    return graph


def _own_outputs(graph: fx.Graph, views: list[bool]) -> None:
    """An output must not have become a slice of a merged or padded product."""
    constant, results = derived_from(graph, weights(graph)), outputs(graph)
    for at, result in enumerate(results):
        if is_tensor(result) and result not in constant and _is_strided(result) and not views[at]:
            with graph.inserting_before(graph.output_node()):
                results[at] = call(graph, aten.clone.default, result, memory_format=torch.contiguous_format)
    graph.output_node().args = (results,)


def _is_strided(node: fx.Node) -> bool:
    return is_view(node) and (node.target is not aten.reshape.default or _is_strided(node.all_input_nodes[0]))
