"""Reads the arguments of a script that rowforge wrote: which are weights, and any values that are spelt out."""

import ast
import re

from rowforge.readers.expressions import Expressions, dotted
from rowforge.readers.listing import Listing
from rowforge.readers.text import Line, statement, syntax_tree

_OPERAND = re.compile(r"""(inputs|weights)\[["'](\w+)["']\] = """)


def read_operands(lines: list[Line], listing: Listing) -> None:
    arguments, at = {argument.name: argument for argument in listing.arguments}, 0
    while at < len(lines):
        if not ((match := _OPERAND.match(lines[at].text)) and match[2] in arguments):
            at += 1
            continue
        line, at = statement(lines, at)
        listing.form = "script"
        listing.signature[match[2]] = match[2] if match[1] == "weights" else None
        for part in ast.walk(syntax_tree(line)[0]):
            if isinstance(part, ast.Call) and dotted(part.func) == "torch.tensor" and part.args:
                arguments[match[2]].values = Expressions(line.number, [], set()).value(part.args[0])
