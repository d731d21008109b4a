"""The syntax of TorchScript IR: blocks, nodes, types and constants."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from rowforge.readers import annotations, devices
from rowforge.readers.listing import BadLine, TensorType
from rowforge.readers.text import MAX_NESTING, Line, punctuation, split_commas, statement, without_return

NOT_PRINTED = "<not printed>"
_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool, "QInt8": torch.int8, "QUInt8": torch.uint8, "QInt32": torch.int32,
}  # fmt: skip
_HEADER = re.compile(r"(?:^with (\S+) = |^|\s)graph\((?=%)")
_NODE = re.compile(r"(?:(%.*?) )?= (\w+::\w+)")
_STARTS_NODE = re.compile(r" = \w+::|^return")


@dataclass(frozen=True)
class Node:
    line: int
    outputs: list[tuple[str, str]]  # Names and types.
    op: str
    attributes: dict[str, str]
    inputs: list[str]
    blocks: list["Block"] = field(default_factory=list)


@dataclass
class Block:
    line: int
    inputs: list[tuple[str, str]]
    nodes: list[Node] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    last_line: int = 0


def graphs(lines: list[Line]) -> list[tuple[Block, dict[str, Block]]]:
    """Each graph, with the fusion groups printed after it."""
    found: list[tuple[Block, dict[str, Block]]] = []
    if any("= onnx::" in line.text for line in lines):
        return found
    at = 0
    while at < len(lines):
        if "graph(%" in lines[at].text and (header := _HEADER.search(lines[at].text)):
            block, at = _block(lines, at)
            if header[1] and found:
                found[-1][1][header[1]] = block
            else:
                found.append((block, {}))
        else:
            at += 1
    return found


def _block(lines: list[Line], at: int) -> tuple[Block, int]:
    header, at = statement(lines, at, stop=_STARTS_NODE)
    if not header.text.endswith("):"):
        raise BadLine(header.number, "the graph's inputs are cut off, and nothing else gives their order.")
    block = Block(header.number, _typed_names(Line(header.number, header.text.partition("graph(")[2][:-2])))
    return block, _fill(block, lines, at, depth=0)


def _fill(block: Block, lines: list[Line], at: int, depth: int) -> int:
    if depth > MAX_NESTING:
        raise BadLine(block.line, f"blocks may nest at most {MAX_NESTING} deep.")
    while at < len(lines):
        line, at = statement(lines, at, stop=_STARTS_NODE)
        if line.text.startswith("->" if depth else "return"):
            block.results, block.last_line = re.findall(r"%([\w.]+)", line.text), line.number
            return at
        if re.match(r"block\d+\(", line.text) and block.nodes:
            block.nodes[-1].blocks.append(inner := Block(line.number, []))
            at = _fill(inner, lines, at, depth + 1)
        elif line.text:
            block.nodes.append(_node(line))
    raise without_return(lines, block.line)


def _node(line: Line) -> Node:
    if not (match := _NODE.match(line.text)):
        raise BadLine(line.number, f"`{line.text[:80]}` isn't a TorchScript node.")
    rest = line.text[match.end() :]
    ends = [at for at, mark, depth in punctuation(Line(line.number, rest)) if mark in ")]" and depth == 0]
    attributes = {}
    if rest.startswith("[") and ends:
        entries = (entry.partition("=") for entry in split_commas(Line(line.number, rest[1 : ends[0]])))
        attributes = {name: value.strip() for name, _, value in entries}
        rest = rest[ends[0] + 1 :]
    if not (inputs := re.match(r"\(([^()]*)\)", rest)):
        raise BadLine(line.number, f"the inputs of {match[2]} are cut off.")
    outputs = _typed_names(Line(line.number, match[1] or ""))
    return Node(line.number, outputs, match[2], attributes, re.findall(r"%([\w.]+)", inputs[1]))


def _typed_names(line: Line) -> list[tuple[str, str]]:
    entries = (entry.partition(":") for entry in split_commas(line))
    return [(name.strip("% "), kind.strip()) for name, _, kind in entries]


def tuple_members(kind: Line) -> list[str]:
    return split_commas(Line(kind.number, kind.text[1:-1])) if kind.text.startswith("(") else []


def tensor_type(kind: Line) -> TensorType | None:
    name, bracket, rest = kind.text.partition("(")
    if name not in _DTYPES or not bracket:
        return None
    entries = split_commas(Line(kind.number, rest[:-1]))
    sizes = [entry.partition(":")[0] for entry in entries if "=" not in entry]
    options = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    shape = annotations.sizes(Line(kind.number, ",".join(sizes)))
    known = all(isinstance(size, int) for size in shape)
    return TensorType(_DTYPES[name], shape if known else None, None, devices.parse(options.get("device", "")))


def constant(line: Line, kind: str) -> Any:
    text = line.text
    if text.startswith('"'):
        return (devices.parse(text[1:-1]) if kind == "Device" else None) or text[1:-1]
    if text.startswith("annotate(") and text.endswith("[])"):
        return []
    if text.startswith("[") and text.endswith("]"):
        items = split_commas(Line(line.number, text[1:-1]))
        return [constant(Line(line.number, item), kind.removesuffix("[]")) for item in items]
    # A small tensor is printed in full, such as `1 2 [ CPUFloatType{2} ]`, or `{1}`.
    if small := re.fullmatch(r"(?:(\S+) \* )?([-+\de. ]+)\[ \w+\{[\d,]+\} \]", text):
        factor, *numbers = (_number(word) for word in (small[1] or "1", *small[2].split()))
        return NOT_PRINTED if NOT_PRINTED in (factor, *numbers) else [factor * number for number in numbers]
    if text in ("None", "True", "False"):
        return {"None": None, "True": True, "False": False}[text]
    number = _number(text.strip("{}"))
    return bool(number) if kind == "bool" else number


def _number(text: str) -> Any:
    try:
        return int(text) if re.fullmatch(r"-?[0-9]{1,19}", text) else float(text)
    except ValueError:
        return NOT_PRINTED
