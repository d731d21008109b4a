"""`rowforge compare`"""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rowforge.cli.output import Json, print_json, results
from rowforge.core.errors import BadInput
from rowforge.tools.compare import saved, verdicts
from rowforge.tools.words import figure

Results = Annotated[Path, typer.Argument(help="What `rowforge bench --json` printed.", show_default=False)]
Drift = Annotated[
    float, typer.Option(metavar="PERCENT", help="How much a contender's time varies between runs of the same code.")
]

_MOST_DRIFT = 50


def compare(old: Results, new: Results, drift: Drift = 100 * verdicts.DRIFT, json: Json = False) -> None:
    """Say whether rowforge got slower between two saved runs of bench. Exits with 1 if so."""
    if not 0 <= drift <= _MOST_DRIFT:
        raise BadInput(f"--drift takes a percentage from 0 to {_MOST_DRIFT}, not {drift}.")
    found = verdicts.compare(saved.read(old), saved.read(new), drift / 100)
    if json:
        print_json(asdict(found))
    else:
        results.print(*_lines(found), sep="\n", soft_wrap=True)
    raise typer.Exit(0 if found.passed else 1)


def _lines(found: verdicts.Comparison) -> Iterator[str]:
    for change in found.changes:
        yield f"{change.case}: {change.contender}"
        if change.old_ms and change.new_ms:
            yield f"  time        {change.time}, from {figure(change.old_ms)} to {figure(change.new_ms)} ms"
        if change.eager:
            yield f"  eager       {change.eager}"
            yield f"  over eager  {change.relative}"
        yield f"  {change.verdict + ':':<11} {change.reason}"
    yield from (f"{key} changed from {old} to {new}" for key, (old, new) in found.setting.items())
    if not found.setting:
        yield "Versions, hardware and method are the same."
    yield from (f"Note: {note}" for note in found.notes)
