"""The options that say what a command works on."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rowforge.core.errors import BadInput

if TYPE_CHECKING:
    from rowforge.tools.sources import Source

MOST_THREADS = 1024
MOST_ROWS = 2**31
SOURCE_HELP = "A dump, - for stdin, a .pt2 or .rowforge, FILE.py:FUNCTION, dlrm, dcn, wukong or shape_tokenizer."

SourceName = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Preset = Annotated[str | None, typer.Option(help="A built-in model's size: dump (the default) or small.")]
GraphNumber = Annotated[int | None, typer.Option(min=1, help="Which of a dump's graphs, counted from 1.")]
Batch = Annotated[int | None, typer.Option(min=1, max=MOST_ROWS, help="Rows a call. By default, the source's own.")]
BatchAxes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=AXIS", help="The batch axis of an argument, where a dump leaves it open. Repeatable."),
]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, the source's own.")]
Sizes = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=N", help="A symbolic size or a missing shape: s0=64, x=f32[8,16]. Repeatable."),
]
Weights = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A safetensors file of real values for a dump.")
]
Precision = Annotated[str, typer.Option(help="exact or bf16; on the CPU also int8, and on a GPU fp8.")]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse a graph of which ATen would run any part.")]
BackendName = Annotated[
    str, typer.Option(metavar="NAME", help="The compiler: rowforge, a back end of torch.compile, or module:function.")
]
TrialTimeout = Annotated[
    int, typer.Option(min=1, max=86400, help="Seconds that a back end may take over one graph before it has hung.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, max=MOST_THREADS, help="Threads a call. By default, as many as PyTorch's.")
]


def counts(flag: str, text: str | None, most: int = MOST_ROWS) -> list[int]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    # "20,480" is two numbers, as in any list, but "20,000" can only be a thousands separator.
    if not all(part.isdecimal() and part[0] != "0" and int(part) <= most for part in parts):
        raise BadInput(f"{flag} takes whole numbers from 1 to {most} with commas between them, not {text!r}.")
    return list(dict.fromkeys(map(int, parts)))


def assignments(flag: str, texts: list[str] | None, *, shapes: bool = False) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for text in texts or ():
        name, _, given = (part.strip() for part in text.partition("="))
        if not name or not (given.isdecimal() or (shapes and given.endswith("]"))):
            raise BadInput(f"{flag} takes a name, = and a whole number{' or a shape' * shapes}, not {text!r}.")
        value = int(given) if given.isdecimal() else given
        if values.setdefault(name, value) != value:
            raise BadInput(f"{flag} gives {name} two values, {values[name]} and {value}.")
    return values


def source_from(
    name: str,
    preset: str | None,
    graph: int | None,
    batch: int | None,
    batch_axis: list[str] | None,
    device: str | None,
    size: list[str] | None,
    weights: Path | None,
) -> "Source":
    batch_axes, sizes = assignments("--batch-axis", batch_axis), assignments("--size", size, shapes=True)
    from rowforge.tools.sources import Source

    return Source(name, preset, graph, batch, batch_axes, device, sizes, weights)
