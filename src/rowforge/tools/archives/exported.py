"""Reads what `torch.export.save` wrote. PyTorch's own loader unpickles parts of it, and evaluates others as Python."""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rowforge.core.errors import BadInput, RowforgeError, Unsupported
from rowforge.readers.listing import MAX_STEPS, Argument, Attribute, Listing, Ref, Step, TensorType
from rowforge.tools.memory import require_memory

_DTYPES = dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split(), 1))  # noqa: SIM905
_DTYPES |= {10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 29: "float8_e4m3fn", 30: "float8_e5m2"}
_FORMATS = {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"}
_ENUMS = {"as_scalar_type": _DTYPES, "as_memory_format": _FORMATS, "as_layout": {7: "strided"}}
_WEIGHTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_SYMBOL = re.compile(r"Symbol\('(s\d+)'[\w =,]*\)")
_KEYWORD = 2
_SCHEMA = 8
_LARGEST_JSON = 1 << 30

_PICKLED = (
    "Loading that could run any code, so it is refused. If you trust the file, load it with torch.export.load in a "
    "function of your own, and pass FILE.py:FUNCTION."
)


def read(path: Path) -> tuple[Listing, dict[str, Tensor]]:
    """The example inputs are always pickled. They are left unread, and drawn as a dump's are."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _Archive(path, archive).read()
    except (RowforgeError, MemoryError):
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise BadInput(f"{path} is cut off, damaged, or not a .pt2 file: {error}.") from None
    except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise BadInput(f"{path} is damaged: {error!r:.200}.") from None


class _Archive:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path, self.archive = path, archive
        self.members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        self.storages: dict[str, Tensor] = {}

    def read(self) -> tuple[Listing, dict[str, Tensor]]:
        if not (models := [name for name in self.members if re.fullmatch(r"models/[^/]+\.json", name)]):
            raise Unsupported(f"{self.path} has no graph: it is AOTInductor's, or from a PyTorch before 2.9.")
        model, program = Path(models[0]).stem, self._json(models[0])
        if (version := program["schema_version"]["major"]) != _SCHEMA:
            raise Unsupported(f"{self.path} has schema version {version}, and rowforge reads {_SCHEMA}.")
        stored = {}
        for kind in ("weights", "constants"):
            if (config := f"data/{kind}/{model}_{kind}_config.json") not in self.members:
                raise Unsupported(f"{self.path} has its {kind} pickled. {_PICKLED}")
            for name, entry in self._json(config)["config"].items():
                if entry["use_pickle"]:
                    raise Unsupported(f"{self.path} has {name:.80} pickled. {_PICKLED}")
                stored[name] = self._tensor(f"data/{kind}/{entry['path_name']}", entry["tensor_meta"])
        module, weights = program["graph_module"], {}
        listing = _listing(module["graph"])
        for kind, spec in map(_only, module["signature"]["input_specs"]):
            if kind in _WEIGHTS:
                listing.signature[spec["arg"]["name"]] = spec[_WEIGHTS[kind]]
                weights[spec["arg"]["name"]] = stored[spec[_WEIGHTS[kind]]]
        listing.signature |= {x.name: None for x in listing.arguments if x.name not in weights}
        kinds = [_only(spec)[0] for spec in module["signature"]["output_specs"]]
        listing.result = tuple(x for x, kind in zip(listing.result, kinds, strict=True) if kind == "user_output")
        for symbol, bounds in program["range_constraints"].items():
            listing.ranges[symbol] = int(bounds["min_val"] or 0), float(bounds["max_val"] or "inf")
        listing.notes += [f"It holds {len(models)} models, and this is `{model}`."] * (len(models) > 1)
        return listing, weights

    def _json(self, name: str) -> Any:
        if self.members[name].file_size > _LARGEST_JSON:
            raise BadInput(f"{self.path}: {name} is larger than 1 GiB.")
        return json.loads(self.archive.read(self.members[name]))

    def _tensor(self, member: str, meta: dict[str, Any]) -> Tensor:
        dtype, info = getattr(torch, _DTYPES[meta["dtype"]]), self.members[member]
        shape, strides = ([extent["as_int"] for extent in meta[key]] for key in ("sizes", "strides"))
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        if member not in self.storages:
            require_memory(info.file_size, f"{self.path}: {member}")
            self.storages[member] = torch.frombuffer(bytearray(self.archive.read(info)), dtype=torch.uint8)
        # It refuses strides that reach past the storage.
        return self.storages[member].view(dtype).as_strided(shape, strides, meta["storage_offset"]["as_int"])


def _only(union: dict[str, Any]) -> tuple[str, Any]:
    (pair,) = union.items()
    return pair


def _listing(graph: dict[str, Any]) -> Listing:
    listing = Listing(1, "exported program", last_line=len(graph["nodes"]))
    if len(graph["nodes"]) > MAX_STEPS:
        raise ValueError(f"it has more than {MAX_STEPS:,} operators")
    names = [x.name for x in (_term(each, listing) for each in graph["inputs"]) if isinstance(x, Ref)]
    metas = {name: graph["tensor_values"].get(name) for name in names}
    formulas = [x["as_expr"]["expr_str"] for meta in metas.values() if meta for x in meta["sizes"] if "as_expr" in x]

    def extent(stored: dict[str, Any]) -> int | str:
        """Symbols are kept unless a size is a formula. Then all have the example's values, and --batch resizes them."""
        if "as_int" in stored:
            return int(stored["as_int"])
        hint, symbol = int(stored["as_expr"]["hint"]["as_int"]), _SYMBOL.fullmatch(stored["as_expr"]["expr_str"])
        if not symbol or not all(map(_SYMBOL.fullmatch, formulas)):
            return hint
        listing.sizes[symbol[1]] = hint
        return symbol[1]

    for name, meta in metas.items():
        known = meta and all("as_int" in x or x["as_expr"]["hint"] for x in meta["sizes"])
        dtype, device = meta and getattr(torch, _DTYPES[meta["dtype"]]), meta and torch.device(**meta["device"])
        annotation = TensorType(dtype, tuple(map(extent, meta["sizes"])), None, device) if known else None
        listing.arguments.append(Argument(name, 1, annotation))
    for line, node in enumerate(graph["nodes"], 1):
        args = tuple(_term(x["arg"], listing) for x in node["inputs"] if x["kind"] != _KEYWORD)
        kwargs = {x["name"]: _term(x["arg"], listing) for x in node["inputs"] if x["kind"] == _KEYWORD}
        results = [_term(x, listing) for x in node["outputs"]]
        listed = "higher_order" in node["target"] and not node.get("is_hop_single_tensor_return")
        listing.steps.append(Step(line, f"#{line}", node["target"], args, kwargs))
        _name(listing.steps, line, f"#{line}", results if listed or len(results) != 1 else results[0])
    results = [_term(x, listing) for x in graph["outputs"]]
    listing.result = results[0] if graph.get("is_single_tensor_return") else tuple(results)
    return listing


def _name(steps: list[Step], line: int, whole: str, names: Any) -> None:
    """Gives each of an operator's results the name by which later ones take it."""
    if isinstance(names, Ref):
        steps.append(Step(line, names.name, "alias", (Ref(whole),)))
    for index, name in enumerate(names if isinstance(names, list) else ()):
        if name is not None:
            steps.append(Step(line, f"{whole}.{index}", "operator.getitem", (Ref(whole), index)))
            _name(steps, line, f"{whole}.{index}", name)


def _term(stored: Any, listing: Listing) -> Any:
    if isinstance(stored, list):
        return [_term(item, listing) for item in stored]
    if not isinstance(stored, dict):
        return stored
    kind, content = _only(stored)
    if kind in _ENUMS:
        return getattr(torch, _ENUMS[kind][content])
    match kind:
        case "name" | "as_name":
            return Ref(str(content))
        case "as_none":
            return None
        case "as_float":
            return float(content)
        case "as_floats":
            return list(map(float, content))
        case "as_device":
            return torch.device(**content)
        case "as_graph":
            listing.bodies[content["name"]] = _listing(content["graph"])
            return Attribute(content["name"])
        case "as_custom_obj" | "as_operator" | "as_complex" | "as_string_to_argument":
            raise Unsupported(f"A graph with an argument of the kind {kind} can't be read.")
    return _term(content, listing)
