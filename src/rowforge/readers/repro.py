"""Reads what the minifier prints round a graph: its layers and constants before it, and its arguments after."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch

from rowforge.readers import annotations, devices
from rowforge.readers.expressions import Expressions, dotted
from rowforge.readers.listing import Annotation, Argument, BadLine, Listing, NumberType, Size, Step, TensorType
from rowforge.readers.text import Line, statement, syntax_tree

_SIZE = re.compile(r"([su]\d+) = (\d{1,18})")
_MEMBER = re.compile(r"self\.([\w.]+) = (?=[\w.]+\()|self\.(?=register_buffer\()")
_ARGUMENTS = re.compile(r"(buf\d+ = )?reader\.\w+\(|args = \[ ?(\(|$)")
_NEXT_MEMBER = re.compile(r"^(self\.|def |reader\.|buf\d+ =)")


def read_preamble(lines: list[Line], listing: Listing) -> None:
    """The rest of the preamble is configuration, sometimes pickled and often not valid Python. It stays unread."""
    inside = False
    for at, line in enumerate(lines):
        if size := _SIZE.fullmatch(line.text):
            listing.sizes[size[1]] = int(size[2])
        elif line.text.startswith("class "):
            inside = line.text.startswith("class Repro(")
        elif inside and (member := _MEMBER.match(line.text)):
            whole, _ = statement(lines, at, stop=_NEXT_MEMBER)
            _member(member[1], Line(line.number, whole.text[member.end() :]), listing)
    if inside:
        listing.form = "repro"
        read_arguments(lines, listing, only="args")


def _member(name: str | None, line: Line, listing: Listing) -> None:
    if "<lambda>" in line.text or re.match(r"\w*GraphModule\w*\(", line.text):
        return
    call = _call(line)
    if name is None and len(call.args) == 2:
        name, made = str(_literal(call.args[0], line)), call.args[1]
    else:
        made = call
    device = None
    while isinstance(made, ast.Call) and name:
        function = dotted(made.func)
        if isinstance(made.func, ast.Attribute) and isinstance(made.func.value, ast.Call):
            device = torch.device("cuda") if made.func.attr == "cuda" else device
            made = made.func.value
        elif function.endswith("Parameter") and made.args:
            made = made.args[0]
        else:
            args, kwargs = Expressions(line.number, [], set()).arguments(made)
            if function in ("tensor", "torch.tensor") and args:
                printed = TensorType(_dtype(kwargs.get("dtype"), None), None)
                listing.constants[name] = Argument(name, line.number, printed, values=args[0])
            elif function in ("torch.randn", "torch.randint"):
                shape = _sizes(made.args[0] if function == "torch.randn" else _keyword(made, "size"), line)
                printed = TensorType(_dtype(kwargs.get("dtype"), torch.float32), shape, None, device)
                listing.constants[name] = Argument(name, line.number, printed)
            else:
                listing.layers[name] = Step(line.number, name, function, args, kwargs)
            return


def read_arguments(lines: list[Line], listing: Listing, only: str = "") -> None:
    found: list[tuple[int, Annotation]] = []
    storages: dict[str, Any] = {}  # The device of each.
    for line, buffer in _argument_lines(lines, only):
        if line.text.startswith("["):
            found += [(line.number, annotation) for annotation in _old_arguments(line)]
            continue
        call = _call(line)
        match dotted(call.func), call.args:
            case "reader.storage", _:
                storages[buffer] = _literal(_keyword(call, "device"), line)
            case "reader.tensor", [storage, shape, *rest]:
                strides = rest[0] if rest else _keyword(call, "stride")
                dtype, device = _literal(_keyword(call, "dtype"), line), storages.get(dotted(storage))
                found.append((line.number, _tensor(line, shape, strides, dtype, device)))
            case "reader.symint", [value]:
                symbol = _literal(_keyword(call, "expr"), line)
                (size,) = _sizes(ast.List([value]), line)
                if isinstance(symbol, str) and symbol.isidentifier() and isinstance(size, int):
                    listing.sizes[symbol], size = size, symbol
                found.append((line.number, NumberType(size)))
            case _:
                found.append((line.number, None))
    listing.autocast |= not only and any(re.search(r"\bautocast ?= ?True", line.text) for line in lines)
    if not found:
        return
    if len(found) < len(listing.arguments) or (len(found) > len(listing.arguments) and not listing.cut_off):
        raise BadLine(
            found[-1][0], f"{len(found)} arguments are described, but the graph takes {len(listing.arguments)}."
        )
    names = [argument.name for argument in listing.arguments]
    names += _lost_names(lines, listing, len(found))
    listing.form = "repro"
    listing.arguments = [Argument(name, *described) for name, described in zip(names, found, strict=False)]


def _lost_names(lines: list[Line], listing: Listing, count: int) -> list[str]:
    """Where the signature is cut off, the comment beside each argument still names it."""
    if count == len(listing.arguments):
        return []
    names = [match[1] for line in lines if (match := re.search(r"\) # (\w+)$", line.text))]
    if len(names) != count:
        raise BadLine(listing.line, "the signature is cut off, and no comments name the arguments that it lost.")
    return names[len(listing.arguments) :]


def _argument_lines(lines: list[Line], only: str) -> Iterator[tuple[Line, str]]:
    at = 0
    while at < len(lines) and not (lines[at].text.startswith("class ") and not only):
        if _ARGUMENTS.match(lines[at].text) and lines[at].text.startswith(only):
            line, at = statement(lines, at, stop=_NEXT_MEMBER)
            name, _, value = ("", "", line.text) if line.text.startswith("reader") else line.text.partition(" = ")
            if name != "args" or re.match(r"\[ ?\( ?\(", value):
                yield Line(line.number, value), name
        else:
            at += 1


def _old_arguments(line: Line) -> Iterator[TensorType]:
    match syntax_tree(line):
        case [ast.Expr(value=ast.List(elts=entries))]:
            for entry in entries:
                if not isinstance(entry, ast.Tuple) or len(entry.elts) < 4:
                    raise BadLine(line.number, "each argument should be (shape, strides, dtype, device).")
                shape, strides, dtype, device = entry.elts[:4]
                yield _tensor(line, shape, strides, _literal(dtype, line), _literal(device, line))


def _tensor(line: Line, shape: ast.expr, strides: ast.expr | None, dtype: Any, device: Any) -> TensorType:
    return TensorType(
        _dtype(dtype, torch.float32),
        _sizes(shape, line),
        _sizes(strides, line) if isinstance(strides, ast.Tuple | ast.List) else None,
        devices.parse(str(device)),
    )


def _call(line: Line) -> ast.Call:
    match syntax_tree(line):
        case [ast.Expr(value=ast.Call() as call)]:
            return call
    raise BadLine(line.number, f"`{line.text[:80]}` should be one call.")


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _literal(node: ast.expr | None, line: Line) -> Any:
    return Expressions(line.number, [], set()).value(node)


def _dtype(value: Any, default: torch.dtype | None) -> torch.dtype | None:
    return value if isinstance(value, torch.dtype) else default


def _sizes(node: ast.expr | None, line: Line) -> tuple[Size, ...]:
    if not isinstance(node, ast.Tuple | ast.List):
        raise BadLine(line.number, "a shape should be a list of sizes.")
    return annotations.sizes(Line(line.number, ", ".join(map(ast.unparse, node.elts))))
