"""Lines, brackets and commas, which every dialect has."""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from rowforge.readers.listing import BadLine

MAX_NESTING = 40

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[][(){},#]""")


class Line(NamedTuple):
    number: int
    text: str


def punctuation(line: Line, depth: int = 0) -> Iterator[tuple[int, str, int]]:
    """Each bracket, comma and # outside strings: its position, itself, and the depth after it."""
    for token in _TOKEN.finditer(line.text):
        mark = token[0][0]
        if mark not in "\"'":
            depth += (mark in "([{") - (mark in ")]}")
            if depth > MAX_NESTING:
                raise BadLine(line.number, f"brackets may nest at most {MAX_NESTING} deep.")
            yield token.start(), mark, depth


def split_commas(line: Line) -> list[str]:
    """Splits at the commas outside brackets."""
    cuts = [at for at, mark, depth in punctuation(line) if mark == "," and depth == 0]
    pieces = [line.text[start + 1 : end].strip() for start, end in pairwise([-1, *cuts, len(line.text)])]
    return pieces if pieces[-1] else pieces[:-1]


def statement(lines: list[Line], at: int, stop: re.Pattern[str] | None = None) -> tuple[Line, int]:
    """Joins lines from `at` until their brackets close or `stop` matches, less comments. Also gives the next index."""
    pieces: list[str] = []
    depth, first = 0, lines[at].number
    while at < len(lines) and not (pieces and (depth <= 0 or (stop and stop.search(lines[at].text)))):
        text = lines[at].text
        for position, mark, now in punctuation(lines[at], depth):
            if mark == "#":
                text = text[:position]
                break
            depth = now
        pieces.append(text)
        at += 1
    return Line(first, " ".join(pieces).strip()), at


def syntax_tree(line: Line) -> list[ast.stmt]:
    try:
        return ast.parse(line.text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise BadLine(line.number, f"`{line.text[:80]}` can't be read as Python. Is the line cut off?") from None


def without_return(lines: list[Line], start: int) -> BadLine:
    return BadLine(lines[-1].number, f"the graph that starts on line {start} is cut off before its `return`.")
