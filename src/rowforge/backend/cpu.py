"""Training on the CPU: AOTAutograd makes a forward and a backward graph, and each is compiled as for inference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from functorch.compile import default_partition, make_boxed_func
from torch import fx

from rowforge.backend.cut import Compiled, Piece
from rowforge.backend.dynamo import example, needs_gradient, shape
from rowforge.backend.inference import Options
from rowforge.backend.passes import compile_pass
from rowforge.core.graph import derived_from, family, size
from rowforge.torch_compat import is_module_state, outside_tracing, tensors_of, with_aot_autograd

aten = torch.ops.aten

# A step packs each weight twice and calls through AOTAutograd. With fewer rows, that costs more than the kernels save.
FEWEST_ROWS = 2048
_WRITTEN_OUT = (
    *(aten.threshold_backward, aten.sigmoid_backward, aten.tanh_backward, aten.silu_backward, aten.gelu_backward),
    *(aten.leaky_relu_backward, aten._softmax_backward_data),
)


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

    def compiler(module: fx.GraphModule, _: Sequence[Any]) -> Any:
        with outside_tracing():
            return make_boxed_func(compile_pass(module, weights, replace(options, freeze=False)))

    return with_aot_autograd(piece.module, piece.inputs, _WRITTEN_OUT, fw_compiler=compiler, partition_fn=partition)
