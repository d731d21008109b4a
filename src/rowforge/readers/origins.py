"""Ties each operator to the line of the model that PyTorch's comments name."""

import re

from rowforge.readers.text import Line

_HEADING = re.compile(r"# File: (.+?:\d+)(?: in \S+)?, code: ?(.*)")  # FX: it holds until the next one.
_END = re.compile(r"# No stacktrace found|def forward|graph\(")
_TRAILING = re.compile(r" # (\S+:\d+):\d+$")  # TorchScript.


def origins(lines: list[Line]) -> dict[int, str]:
    """By line of the dump, such as `model.py:12: return self.top(x)`."""
    found, current = {}, ""
    for number, text in lines:
        if heading := _HEADING.match(text):
            current = f"{heading[1]}: {heading[2]}".removesuffix(": ")
        elif _END.match(text):
            current = ""
        elif origin := (trailing[1] if (trailing := _TRAILING.search(text)) else current):
            found[number] = origin
    return found
