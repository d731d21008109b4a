"""The `.rowforge` file: safetensors, with the graphs as JSON in its metadata. docs/format.md is its definition."""

import json
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor, fx

from rowforge.core.errors import BadInput, Unsupported
from rowforge.core.graph import call, prune, value
from rowforge.core.graph import weights as graph_weights
from rowforge.rewrites.precision import DTYPES
from rowforge.rewrites.requests import Bags, Shared
from rowforge.runtime.captured import Captured, Variant
from rowforge.runtime.files import replacing
from rowforge.runtime.sizes import Sizes, evaluate, is_symbol
from rowforge.runtime.structure import Structure
from rowforge.runtime.terms import decode, decode_operator, encode, encode_operator
from rowforge.torch_compat import symbolic_mode, tree_flatten, tree_unflatten

VERSION = 2


class _NoGpu(Unsupported):
    """The file is sound, but not for this machine."""


def write(path: Path, captured: Captured, features: Any) -> None:
    if odd := [name for name, weight in captured.weights.items() if not isinstance(weight, Tensor)]:
        raise Unsupported(f"A model with control flow such as torch.cond can't be saved yet ({odd[0]}).")
    model = {
        "args": encode(captured.structure.args),
        "kwargs": encode(captured.structure.kwargs),
        "ordered": captured.structure.ordered,
        "variants": list(map(_encode_variant, captured.variants)),
        "state": captured.state,
        "notes": captured.notes,
        "shared": captured.shared and asdict(captured.shared),
        "precision": captured.precision,
        "layers": captured.layers,
        "gpus": {
            node.meta["weight"]: value(node).device.index
            for variant in captured.variants
            for node in graph_weights(variant.graph)
            if value(node).is_cuda
        },
    }
    try:
        metadata = {"rowforge": str(VERSION), "model": json.dumps(model), "features": json.dumps(features)}
    except (TypeError, ValueError) as error:
        raise BadInput(f"features has to be plain JSON data: {error}.") from error
    write_tensors(path, captured.weights, metadata)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        with replacing(path) as temporary:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"{path} can't be written: {getattr(error, 'strerror', None) or error}.") from error


def read(path: Path) -> tuple[Captured, Any]:
    """The weights are mapped from the file, so processes that load it share them."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except OSError as error:
        raise BadInput(f"{path} can't be read: {error}.") from error
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is cut off, damaged, or not a .rowforge file: {error}.") from error
    if "rowforge" not in metadata:
        raise BadInput(f"{path} has weights but no model. It wasn't written by rowforge's save().")
    if metadata["rowforge"] not in map(str, range(1, VERSION + 1)):
        raise BadInput(f"{path} has format version {metadata['rowforge']}, and this is {VERSION}. Upgrade rowforge.")
    try:
        return _decode_model(json.loads(metadata["model"]), weights), json.loads(metadata["features"])
    except _NoGpu:
        raise
    except Exception as error:  # Shape inference may raise anything on a graph that makes no sense.
        raise BadInput(f"{path} is damaged: {error}") from error


def _encode_variant(variant: Variant) -> dict[str, Any]:
    returns = tree_unflatten([None] * variant.returns.num_leaves, variant.returns)
    return {**asdict(variant.sizes), "graph": _encode_graph(variant.graph), "returns": encode(returns)}


def _encode_graph(graph: fx.Graph) -> list[Any]:
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    inputs = count()
    nodes: list[Any] = []
    for node in graph.nodes:
        if node.op == "placeholder":
            named = "weight" in node.meta and {"weight": node.meta["weight"], "dtype": encode(value(node).dtype)}
            nodes.append(named or {"input": next(inputs)})
        elif node.op == "output":
            nodes.append({"output": encode(list(node.args[0]), numbers)})
        else:
            args, kwargs = encode(list(node.args), numbers), {k: encode(v, numbers) for k, v in node.kwargs.items()}
            nodes.append({"op": encode_operator(node.target), "args": args, "kwargs": kwargs})
    return nodes


def _decode_model(model: dict[str, Any], weights: dict[str, Tensor]) -> Captured:
    for name, gpu in model["gpus"].items():
        if gpu >= torch.cuda.device_count():
            raise _NoGpu(f"The model was saved from cuda:{gpu}, and this machine has no such GPU.")
        weights[name] = weights[name].cuda(gpu)
    structure = Structure(decode(model["args"]), decode(model["kwargs"]), ordered=model["ordered"])
    variants = []
    for stored in model["variants"]:
        hints = {name: int(hint) for name, hint in stored["hints"].items() if is_symbol(name)}
        sizes = Sizes(tuple(map(tuple, stored["shapes"])), tuple(stored["conditions"]), hints)
        graph = _decode_graph(stored["graph"], structure, sizes, weights)
        variants.append(Variant(sizes, graph, tree_flatten(decode(stored["returns"]))[1]))
    shared = _decode_shared(**model["shared"]) if model.get("shared") else None
    precision, layers = model.get("precision", "exact"), model.get("layers", {})
    if unknown := set(layers.values()) - DTYPES.keys():
        raise ValueError(f"there is no precision {unknown.pop()!r}.")
    state, notes = tuple(model["state"]), tuple(model["notes"])
    return Captured(structure, tuple(variants), weights, state, notes, shared, precision, layers)


def _decode_shared(rows: Any, inputs: Any, columns: Any, bags: Any) -> Shared:
    packed = tuple((at, tuple(chosen)) for at, chosen in columns)
    return Shared(
        tuple(rows), tuple(inputs), packed, tuple(Bags(b["offsets"], tuple(b["flat"]), b["closed"]) for b in bags)
    )


def _decode_graph(stored: list[Any], structure: Structure, sizes: Sizes, weights: dict[str, Tensor]) -> fx.Graph:
    """Every shape is inferred again, from the inputs' and the weights'."""
    mode, symbols = symbolic_mode(dict(sizes.hints))
    for condition in sizes.conditions:
        bool(evaluate(condition, symbols))  # Asking records it, and shape inference may need it.
    shapes = sizes.at(symbols)
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    for entry in stored:
        if "op" in entry:
            kwargs = {name: decode(term, nodes) for name, term in entry["kwargs"].items() if name.isidentifier()}
            nodes.append(call(graph, decode_operator(entry["op"]), *decode(entry["args"], nodes), **kwargs))
        elif "output" in entry:
            graph.output(decode(entry["output"], nodes))
        else:
            nodes.append(node := graph.placeholder(f"given{len(nodes)}"))
            if "weight" in entry:
                fake: Tensor = mode.from_tensor(weights[entry["weight"]], static_shapes=True)
                node.meta |= {"weight": entry["weight"], "val": fake.to(decode(entry.get("dtype")) or fake.dtype)}
                continue
            slot = structure.slots[entry["input"]]
            with mode:
                fake = torch.empty(shapes[entry["input"]], dtype=slot.dtype, device=slot.device)
            node.meta |= {"argument": structure.labels[entry["input"]], "val": fake}
    prune(graph)
    return graph
