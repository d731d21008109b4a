"""Compiles a graph that needs gradients: its frozen part, then its lookups, then the rest with its backward pass."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx

from rowforge.backend import cpu
from rowforge.backend.cut import Compiled, Cut, Piece
from rowforge.backend.dynamo import changes, example, is_plain
from rowforge.backend.frozen import cut_frozen
from rowforge.backend.inference import Inference, Options
from rowforge.backend.lookups import can_go_first, is_sparse
from rowforge.core.graph import ancestors, copy, is_random, mutates
from rowforge.devices import gpu_among
from rowforge.torch_compat import FakeTensor, is_module_state, tensors_of, with_aot_autograd, with_inductor


def for_training(piece: Piece, options: Options) -> Compiled:
    graph = piece.module.graph
    tensors = tensors_of([example(node) for node in graph.nodes])
    gpu, plain = gpu_among(tensors), is_plain(graph)
    if not gpu and not all(x.is_cpu for x in tensors):
        return _in_pytorch(piece)
    bucketed = [at for at, x in enumerate(piece.inputs) if isinstance(x, FakeTensor)]
    ahead: list[tuple[Cut, Compiled]] = []
    # AOTAutograd guards against aliases among arguments that are written, but only in the graph that Dynamo gave it.
    if plain and not any(changes(x) and not is_module_state(x) for x in graph.find_nodes(op="placeholder")):
        if frozen := _frozen_part(piece, options):
            ahead.append(frozen)
            piece = frozen[0].rest
        if cut := _lookups(piece, gpu):
            ahead.append((cut, cut.first.module.forward))
            piece = cut.rest
    if any(map(is_sparse, piece.module.graph.nodes)):
        run = _in_pytorch(piece)
    elif gpu:
        from rowforge.backend.gpu.rewrites import rewrite  # Imports Triton.

        if plain:
            rewrite(piece.module)
        run = with_inductor(piece.module, piece.inputs)
    else:
        run = cpu.with_backward(piece, options) if plain else _in_pytorch(piece)
    whole = run
    for cut, first in reversed(ahead):
        whole = cut.joined(first, whole)
    if not ahead or not bucketed:
        return whole
    # DistributedDataParallel rehearses each bucket's graph on fake tensors, which only AOTAutograd can take.
    return lambda *args: run(*piece.inputs) if isinstance(args[bucketed[0]], FakeTensor) else whole(*args)


def _in_pytorch(piece: Piece) -> Compiled:
    """Dynamo's form of a checkpoint leaves it to AOTAutograd to draw the same random numbers when it recomputes."""
    if not any("checkpoint" in str(node.target) for node in piece.module.graph.nodes if node.op == "call_function"):
        return piece.module.forward
    stages = {
        "fw_compiler": lambda module, _: make_boxed_func(module.forward),
        "partition_fn": min_cut_rematerialization_partition,
    }
    return with_aot_autograd(piece.module, piece.inputs, (), **stages)


def _frozen_part(piece: Piece, options: Options) -> tuple[Cut, Compiled] | None:
    if not (cut := cut_frozen(piece)):
        return None
    frozen = Inference.of(cut.first, options, training=True)
    # Updates of running statistics, and random draws, have to keep their order.
    return None if any(mutates(x) or is_random(x) for x in frozen.graph.nodes) else (cut, frozen.compiled())


def _lookups(piece: Piece, gpu: torch.device | None) -> Cut | None:
    # Merging leaves the graph out of order, and Dynamo goes on using its own.
    piece = Piece(fx.GraphModule({}, copy(piece.module.graph)), piece.inputs)
    early = [node for node in piece.module.graph.nodes if is_sparse(node) and can_go_first(node)]
    if gpu:
        from rowforge.backend.gpu.bags import merge_bags  # Imports Triton.

        early += merge_bags(piece.module.graph)
    return Cut(piece, ancestors(early)) if early else None
