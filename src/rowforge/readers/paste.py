"""Turns a pasted file into numbered lines, free of what logs, web pages and editors add."""

import re
import sys
from itertools import pairwise
from pathlib import Path

from rowforge.core.errors import BadInput
from rowforge.readers.text import Line

MAX_BYTES = 64 << 20
_COLOUR = re.compile(r"(?:\x1b|\^\[|␛)\[[0-9;]*[A-Za-z]")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u200b": "", "\ufeff": ""})
_PREFIX = re.compile(
    r"""(?:\ ?(?:
      >                                                        # quoting
    | \[(?:rank|default)\ ?(?P<rank>\d+)\]:?                   # torchrun
    | \(\w+(?:\ \w+)?\ pid=\d+[^)]{0,80}\)                     # Ray, vLLM
    | [VDIWEC]\d{4}\ [\d:.]+\ \d+\ \S+:\d+\]                   # glog
    | \[?\d{4}-\d\d-\d\d[\ T][\d:.,]+Z?\]?(?:\ \[[\d/_]+\])?(?:\ torch[\w.]*:)?
    | \[(?:DUMP|DEBUG|UPDATE)\ \S+:\d+\]                       # the JIT's log
    | \[(?:DEBUG|INFO|WARNING)\] | (?:DEBUG|INFO|WARNING):[\w.]+:
    | \[!?\d+/[\d/_-]+\] | \[__\w+\]                           # compile id, artifact
    ))*""",
    re.VERBOSE,
)
_LINE_NUMBER = re.compile(r"(\d{1,9})(?: ?[:|] ?| |$)")
# What is refused by name: a mark, what it is, and what to capture instead.
_NOT_GRAPHS = (
    (r"async_compile\.|@triton\.jit|extern \"C\"", "generated kernel code", "the log of TORCH_LOGS=post_grad_graphs"),
    (r"= onnx::|^ir_version:|opset_import|^graph [\w-]+ \($", "ONNX text", "print(torch.export.export(model, inputs))"),
    (r"^opcode name target args", "the table of print_tabular", "gm.print_readable()"),
    (r"torch\.export\.load\(|repro\.aoti", "an AOTInductor repro that points at a binary", "print(exported_program)"),
)


def load(source: str | Path) -> str:
    try:
        if source == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(source, "rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{source}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{source}: a dump may hold at most {MAX_BYTES >> 20} MiB. Cut it down to the graph you want.")
    return data.decode("utf-8-sig", errors="replace")


def clean(text: str) -> list[Line]:
    """The lines that aren't blank, without indentation, which no reader relies on."""
    text = _COLOUR.sub("", text).translate(_TYPOGRAPHY)
    lines = [Line(n, " ".join(line.split())) for n, line in enumerate(re.split(r"\r*\n|\r", text), 1)]
    return _without_prefixes(_without_numbers(_without_prefixes(lines)))


def _without_prefixes(lines: list[Line]) -> list[Line]:
    ranks: dict[str | None, list[Line]] = {}  # Ranks write at once, so their lines interleave.
    for number, text in lines:
        prefix = _PREFIX.match(text)
        assert prefix
        rest = text[prefix.end() :].lstrip()
        if rest and not rest.startswith(("```", "~~~")):
            ranks.setdefault(prefix["rank"], []).append(Line(number, rest))
    return [line for rank in ranks.values() for line in rank]


def _without_numbers(lines: list[Line]) -> list[Line]:
    """Strips numbers that count up from line to line, which no printed graph has."""
    marks = [_LINE_NUMBER.match(line.text) for line in lines]
    counted: set[int] = set()
    for at, (this, following) in enumerate(pairwise(marks)):
        if this and following and int(following[1]) == int(this[1]) + 1:
            counted |= {at, at + 1}
    return [
        Line(line.number, line.text[mark.end() :]) if mark and at in counted else line
        for at, (line, mark) in enumerate(zip(lines, marks, strict=True))
    ]


def why_no_graph(lines: list[Line]) -> str:
    text = "\n".join(line.text for line in lines)
    if "\0" in text:
        return "this isn't UTF-8 text. Save the printed graph as UTF-8."
    for mark, what, instead in _NOT_GRAPHS:
        if re.search(mark, text, re.MULTILINE):
            return f"this is {what}, which can't be read. Capture {instead} instead."
    return "no graph was found. Paste what gm.print_readable() or TORCH_LOGS=aot_graphs prints, from `def forward` on."
