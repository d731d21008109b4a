"""Reads FX graphs printed as Python, at any level: `def forward` up to its `return`, and the classes nested in it."""

import ast
import re
from dataclasses import replace
from typing import Any

from rowforge.core.trees import leaves
from rowforge.readers import annotations, repro, script
from rowforge.readers.expressions import OPERATORS, Expressions, dotted
from rowforge.readers.listing import Annotation, Argument, Attribute, BadLine, Listing, Ref, Step
from rowforge.readers.text import MAX_NESTING, Line, punctuation, split_commas, statement, syntax_tree, without_return

_FORWARD = re.compile(r"def forward ?\(")
_CLASS = re.compile(r"\bclass ([\w<>.]{1,200})\(torch\.nn\.Module\):")
_BODY = re.compile(r"^(?:\w+(?:: [^=]*)? = .*[^,]$|return\b|def |class )")
_UNQUOTED_SCALAR = re.compile(r": (\w+\[\])(?= =|;|$)")  # Older releases print `f32[]`, which isn't Python.
_PARAMETER = re.compile(r"\*{0,2}([^\W\d]\w*) ?(?:: ?([^=]*))?(?:=.*)?")
_RANGE = re.compile(r"\b(s\d+): VR\[(\d{1,18}), (?:(\d{1,18})|int_oo)\]")
_TRACED_SYMBOL = re.compile(r'\{"create_symbol": \{"symbol": "(s\d+)", "val": "(\d{1,18})"')
_SIGNATURE_ENTRY = re.compile(r"(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR|USER_INPUT)(?: target='([^']*)')?")
_OLD_SIGNATURE_ENTRY = re.compile(
    r"InputKind\.(\w+): \d+>, arg=TensorArgument\(name='(\w+)'\), target=(?:'([^']*)'|None)"
)


def read(lines: list[Line]) -> list[Listing]:
    starts = [at for at, line in enumerate(lines) if _FORWARD.match(line.text)]
    graphs: list[Listing] = []
    enclosing: list[tuple[Listing, set[str]]] = []  # With the attributes that each one uses.
    hints: dict[str, int] = {}  # A structured trace logs the size that each symbol was traced at.
    end = 0
    for start, following in zip(starts, [*starts[1:], len(lines)], strict=False):
        before = lines[end:start]
        body = lines[start:following]
        names = [match[1] for line in before if (match := _CLASS.search(line.text))]
        hints.update({match[1]: int(match[2]) for line in before if (match := _TRACED_SYMBOL.match(line.text))})
        if _is_source_code(before, body):
            end = start
            continue
        listing, length = _function(body)
        end = start + length
        # Indentation may be gone, so a class is nested in the nearest graph that is still waiting for it.
        while enclosing and not (names and names[-1] in enclosing[-1][1] - enclosing[-1][0].bodies.keys()):
            enclosing.pop()
        if enclosing:
            enclosing[-1][0].bodies[names[-1]] = listing
        else:
            graphs.append(listing)
            listing.sizes.update(hints)
            repro.read_preamble(before, listing)
        used = {leaf.name for step in listing.steps for leaf in leaves(step.args) if isinstance(leaf, Attribute)}
        enclosing.append((listing, used))
        if len(enclosing) > MAX_NESTING:
            raise BadLine(listing.line, f"graphs may nest at most {MAX_NESTING} deep.")
        repro.read_arguments(lines[end:following], graphs[-1])
        _read_signature(lines[end:following], graphs[-1])
        script.read_operands(lines[end:following], graphs[-1])
    return graphs


def _is_source_code(before: list[Line], body: list[Line]) -> bool:
    """Bug reports show the model's own `forward` too. It has no annotated shapes, and never frees a value."""
    if any(re.search(r"class (Repro|GraphModule|<lambda>)\(", line.text) for line in before[-1:]):
        return False
    for line in body:
        if re.search(r"; \w[\w =]* = None$|torch\.ops\.\w+\.\w+\.\w+\(|: ?[\"']?[a-z]{1,2}\d{1,3}\[", line.text):
            return False
        if line.text.startswith("return"):
            break
    return not any(line.text.startswith("class Repro(") for line in before)


def _function(lines: list[Line]) -> tuple[Listing, int]:
    signature, at = statement(lines, 0, stop=_BODY)
    listing = _signature(signature)
    defined = {argument.name for argument in listing.arguments}
    declared: dict[str, Annotation] = {}
    while at < len(lines):
        line, at = statement(lines, at)
        line = Line(line.number, _UNQUOTED_SCALAR.sub(r': "\1"', line.text))
        for node in syntax_tree(line):
            expressions = Expressions(line.number, listing.steps, defined)
            if isinstance(node, ast.Return):
                listing.result, listing.last_line = _result(node.value, expressions), line.number
                return listing, at
            _statement(node, expressions, listing, declared)
    raise without_return(lines, listing.line)


def _signature(line: Line) -> Listing:
    opening = line.text.index("(")
    closing = next((at for at, mark, depth in punctuation(line) if mark == ")" and depth == 0), None)
    parameters = split_commas(Line(line.number, line.text[opening + 1 : closing]))
    if closing is None and not line.text.endswith(","):
        parameters = parameters[:-1]
    listing = Listing(line.number, "FX", cut_off=closing is None)
    for text in parameters:
        if match := _PARAMETER.fullmatch(text):
            if match[1] != "self":
                annotation = annotations.parse(Line(line.number, match[2] or ""))
                listing.arguments.append(Argument(match[1], line.number, annotation))
        elif text in ("...", "\u2026"):
            listing.cut_off = True
        else:
            raise BadLine(line.number, f"`{text[:80]}` isn't an argument.")
    return listing


def _statement(node: ast.stmt, expressions: Expressions, listing: Listing, declared: dict[str, Annotation]) -> None:
    line = expressions.line
    match node:
        case ast.Assign(value=ast.Constant(value=None)) | ast.Pass() | ast.Expr(value=ast.Constant()):
            pass
        case ast.AnnAssign(target=ast.Name(id=name), value=None):
            declared[name] = _annotation(node.annotation, line)
        case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
            _assign(name, expressions.value(value), _annotation(node.annotation, line), expressions)
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Call(func=function)) if dotted(function).endswith(
            "tree_flatten_spec"
        ):
            listing.arguments = [Argument(name, line, declared.get(name)) for name in map(dotted, targets)]
            expressions.defined.update(map(dotted, targets))
        case ast.Assign(targets=[ast.Tuple(elts=targets)]):
            whole = expressions.value(node.value)
            for index, name in enumerate(map(dotted, targets)):
                _assign(name, expressions.emit("operator.getitem", whole, index), declared.get(name), expressions)
        case ast.Assign(targets=[ast.Name(id=name)]):
            _assign(name, expressions.value(node.value), None, expressions)
        case ast.Assign(targets=[ast.Subscript(value=target, slice=index)]):
            expressions.emit("operator.setitem", *map(expressions.value, (target, index, node.value)))
        case ast.AugAssign(target=ast.Name(id=name)):
            result = expressions.emit(f"operator.i{OPERATORS[type(node.op)]}", Ref(name), expressions.value(node.value))
            _assign(name, result, None, expressions)
        case ast.Expr(value=value):
            expressions.value(value)
        case _:
            raise BadLine(line, f"a Python {type(node).__name__} statement isn't a tensor operation.")


def _assign(name: str, value: Any, annotation: Annotation, expressions: Expressions) -> None:
    steps = expressions.steps
    if steps and value == Ref(f"#{len(steps) - 1}"):
        steps[-1] = replace(steps[-1], name=name, annotation=annotation)
    else:
        steps.append(Step(expressions.line, name, "alias", (value,), annotation=annotation))
    expressions.defined.add(name)


def _annotation(node: ast.expr, line: int) -> Annotation:
    if isinstance(node, ast.Constant):
        return annotations.parse(Line(line, str(node.value)))
    return annotations.parse(Line(line, ast.unparse(node)))


def _result(node: ast.expr | None, expressions: Expressions) -> Any:
    # The structure that a pytree restores isn't printed, so its leaves are returned.
    if isinstance(node, ast.Call) and dotted(node.func).endswith("tree_unflatten") and node.args:
        node = node.args[0]
    return expressions.value(node)


def _read_signature(lines: list[Line], listing: Listing) -> None:
    """An exported program says which arguments are weights, and what the model calls them."""
    entries = {}
    for line in lines:
        if match := _SIGNATURE_ENTRY.match(line.text):
            entries[match[1]] = match[2], match[3]
        elif line.text.startswith("Range constraints:"):
            listing.ranges = {s: (int(low), float(high or "inf")) for s, low, high in _RANGE.findall(line.text)}
        elif line.text.startswith("Graph signature:"):
            entries.update({name: (kind, path) for kind, name, path in _OLD_SIGNATURE_ENTRY.findall(line.text)})
    if entries:
        listing.form = "exported program"
        listing.signature = {name: None if kind == "USER_INPUT" else path for name, (kind, path) in entries.items()}
