"""The `.rowforge` file: safetensors, with the graphs as JSON in its metadata. docs/format.md is its definition."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from rowforge.core.errors import BadInput
from rowforge.core.graph import is_tensor, value
from rowforge.core.graph import weights as graph_weights
from rowforge.rewrites.precision import DTYPES
from rowforge.rewrites.requests import Bags, Shared
from rowforge.runtime.captured import Captured, Variant
from rowforge.runtime.files import replacing
from rowforge.runtime.sizes import Sizes, is_symbol
from rowforge.runtime.stored_graphs import decode_graph, encode_graph
from rowforge.runtime.structure import Structure
from rowforge.runtime.terms import decode, encode
from rowforge.torch_compat import tree_flatten, tree_unflatten

VERSION = 2

_CPU = torch.device("cpu")
_CHECKED_WHOLE = 1 << 24  # Bytes. To read all of a larger table would take many times as long as the rest of loading.
_SAMPLES, _SAMPLE = 16, 1 << 16


def write(path: Path, captured: Captured, features: Any) -> None:
    model = {
        "args": encode(captured.structure.args),
        "kwargs": encode(captured.structure.kwargs),
        "ordered": captured.structure.ordered,
        "variants": [_encode_variant(variant, captured.weights) for variant in captured.variants],
        "state": captured.state,
        "ties": captured.ties,
        "notes": captured.notes,
        "shared": captured.shared and asdict(captured.shared),
        "precision": captured.precision,
        "layers": captured.layers,
        "gpus": {
            node.meta["weight"]: value(node).device.index
            for variant in captured.variants
            for node in graph_weights(variant.graph)
            if is_tensor(node) and value(node).is_cuda
        },
    }
    try:
        metadata = {"rowforge": str(VERSION), "model": json.dumps(model), "features": json.dumps(features)}
    except (TypeError, ValueError) as error:
        raise BadInput(f"features has to be plain JSON data: {error}.") from error
    tensors = {name: x for name, x in captured.weights.items() if isinstance(x, Tensor)}
    write_tensors(path, tensors, metadata | {"checksum": checksum(metadata, tensors)})


def checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32((metadata["model"] + metadata["features"]).encode())
    for tensor in (tensors[name] for name in sorted(tensors) if tensors[name].numel()):
        stored = tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        if len(stored) > _CHECKED_WHOLE:
            stored = stored.unfold(0, _SAMPLE, (len(stored) - _SAMPLE) // (_SAMPLES - 1)).flatten()
        total = zlib.crc32(stored.cpu().numpy().data, total)
    return f"{total:08x}"


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        with replacing(path) as temporary:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"{path} can't be written: {getattr(error, 'strerror', None) or error}.") from error


def read(path: Path, device: torch.device | None = None) -> tuple[Captured, Any]:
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
        if metadata["rowforge"] != "1" and metadata.get("checksum") != checksum(metadata, weights):
            raise ValueError("its checksum is wrong.")
        return _decode_model(json.loads(metadata["model"]), weights, device), json.loads(metadata["features"])
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Shape inference may raise anything on a graph that makes no sense.
        raise BadInput(f"{path} is damaged: {error}") from error


def _encode_variant(variant: Variant, weights: dict[str, Any]) -> dict[str, Any]:
    returns = tree_unflatten([None] * variant.returns.num_leaves, variant.returns)
    return {**asdict(variant.sizes), "graph": encode_graph(variant.graph, weights), "returns": encode(returns)}


def _decode_model(model: dict[str, Any], weights: dict[str, Any], device: torch.device | None) -> Captured:
    """Without a `device`, all stays where it was saved, or else goes to the first GPU, or to the CPU."""
    as_saved = Structure(decode(model["args"]), decode(model["kwargs"]), ordered=model["ordered"])
    gpus = {*model["gpus"].values(), *(slot.device.index for slot in as_saved.slots if slot.device.type == "cuda")}
    if device is None and any(gpu >= torch.cuda.device_count() for gpu in gpus):
        device = torch.device("cuda", 0) if torch.cuda.device_count() else _CPU
    moves = device is not None and (device.type == "cuda") != bool(gpus)

    def place(saved: torch.device) -> torch.device:
        return device if device and (moves or saved.type == "cuda") else saved

    for name, weight in weights.items():
        gpu = model["gpus"].get(name.removesuffix(":scales"))
        weights[name] = weight.to(place(_CPU if gpu is None else torch.device("cuda", gpu)))
    structure = Structure(*(decode(model[key], (), place) for key in ("args", "kwargs")), ordered=model["ordered"])
    variants = []
    for stored in model["variants"]:
        hints = {name: int(hint) for name, hint in stored["hints"].items() if is_symbol(name)}
        sizes = Sizes(tuple(map(tuple, stored["shapes"])), tuple(stored["conditions"]), hints)
        graph, sizes = decode_graph(stored["graph"], structure, sizes, weights, place, moves=moves)
        variants.append(Variant(sizes, graph, tree_flatten(decode(stored["returns"]))[1]))
    shared = _decode_shared(**model["shared"]) if model.get("shared") else None
    precision, layers = model.get("precision", "exact"), model.get("layers", {})
    if unknown := set(layers.values()) - DTYPES.keys():
        raise ValueError(f"there is no precision {unknown.pop()!r}.")
    state, notes, ties = tuple(model["state"]), tuple(model["notes"]), dict(model.get("ties", {}))
    return Captured(structure, tuple(variants), weights, state, notes, shared, precision, layers, ties)


def _decode_shared(rows: Any, inputs: Any, columns: Any, bags: Any) -> Shared:
    packed = tuple((at, tuple(chosen)) for at, chosen in columns)
    pooled = tuple(Bags(each["offsets"], tuple(each["flat"]), bool(each["closed"])) for each in bags)
    named = [*inputs, *(at for at, _ in packed), *(at for each in pooled for at in (each.offsets, *each.flat))]
    if len(set(named)) != len(named) or min(*named, *rows) < 0:
        raise ValueError("its shared inputs make no sense.")
    return Shared(tuple(rows), tuple(inputs), packed, pooled)
