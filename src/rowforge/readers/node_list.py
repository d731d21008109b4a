"""Reads what `print(gm.graph)` prints. It has no shapes, and its strings have no quotes."""

import re
from typing import Any

from rowforge.readers import devices
from rowforge.readers.expressions import NAMED_VALUES
from rowforge.readers.listing import Argument, Attribute, BadLine, Listing, NumberType, Ref, Step
from rowforge.readers.text import Line, split_commas, without_return

_NODE = re.compile(
    r"%(?P<name>\w+) : (?P<type>\S*) ?\[(?:num_|#)users=\d+\] = (?P<kind>\w+)\[target=(?P<target>[^]]+)\]"
    r"(?:\(args = (?P<args>\(.*\)), kwargs = (?P<kwargs>\{.*\})\)|\(default=.*\))?"
)
_WORDS = {"None": None, "True": True, "False": False, "-inf": -NAMED_VALUES["inf"], **NAMED_VALUES}


def read(lines: list[Line]) -> list[Listing]:
    starts = [
        at for at, line in enumerate(lines[:-1]) if line.text.endswith("graph():") and _NODE.match(lines[at + 1].text)
    ]
    return [_graph(lines[start:end]) for start, end in zip(starts, [*starts[1:], len(lines)], strict=False)]


def _graph(lines: list[Line]) -> Listing:
    listing = Listing(lines[0].number, "node list")
    for number, text in lines[1:]:
        if text.startswith("return"):
            # Outputs are printed without their %.
            listing.result, listing.last_line = _value(Line(number, text[6:].strip()), word=Ref), number
            return listing
        if not (node := _NODE.fullmatch(text)):
            raise BadLine(number, f"`{text[:80]}` isn't a node. Is the line cut off?")
        name, target = node["name"], node["target"]
        args, kwargs = (_value(Line(number, node[part] or empty)) for part, empty in (("args", "()"), ("kwargs", "{}")))
        match node["kind"]:
            case "placeholder":
                listing.arguments.append(Argument(name, number, NumberType(name) if "SymInt" in node["type"] else None))
                continue
            case "get_attr":
                target, args = "alias", (Attribute(target),)
            case "call_module":
                target, args = "call", (Attribute(target), *args)
            case "call_method":
                target = f"Tensor.{target}"
        if "einsum" in target:  # The commas of its equation look like those between arguments.
            terms = [arg for arg in args if isinstance(arg, str)]
            args = (",".join(terms), *args[len(terms) :])
        listing.steps.append(Step(number, name, target, args, kwargs))
    raise without_return(lines, listing.line)


def _value(line: Line, word: Any = str) -> Any:
    def items(inner: str) -> list[Any]:
        return [_value(Line(line.number, item), word) for item in split_commas(Line(line.number, inner))]

    text = line.text
    if text in _WORDS:
        return _WORDS[text]
    if re.fullmatch(r"-?[0-9]{1,19}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?", text):
        return float(text)
    match text[:1] + text[-1:]:
        case "()":
            return tuple(items(text[1:-1]))
        case "[]":
            return items(text[1:-1])
        case "{}":
            entries = (entry.partition(": ") for entry in split_commas(Line(line.number, text[1:-1])))
            return {key.strip("'"): _value(Line(line.number, value), word) for key, _, value in entries}
        case "''":
            return text[1:-1]
    if text.startswith("slice(") and len(bounds := items(text[6:-1])) == 3:
        return slice(*bounds)
    return Ref(text[1:]) if text.startswith("%") else devices.parse(text) or word(text)
