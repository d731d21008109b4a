"""What every command shares: results on standard output, all else on standard error, errors without tracebacks."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rowforge.core.errors import BadInput, RowforgeError

# Without markup, so that names from users' files stay text.
results = Console(markup=False, highlight=False, emoji=False)
messages = Console(markup=False, highlight=False, emoji=False, stderr=True)

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one self-contained web page.")]


def print_json(value: dict[str, Any]) -> None:
    # The round trip turns NaN and infinity, which JSON lacks, into null.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def check_destination(flag: str, path: Path | None, *read: str | Path | None) -> None:
    """Before the work starts, so that none is lost."""
    if path is None:
        return
    if not os.access(path.resolve().parent, os.W_OK) or not path.resolve().parent.is_dir():
        raise BadInput(f"{flag} {path}: its folder doesn't exist, or can't be written to.")
    if path.exists() and not path.is_file():
        raise BadInput(f"{flag} {path}: that isn't an ordinary file.")
    if path.exists() and any(name and Path(name).exists() and path.samefile(name) for name in read):
        raise BadInput(f"{flag} {path} would overwrite a file that this command reads.")


@contextmanager
def working() -> Iterator[None]:
    """Sends whatever libraries print, from Python or native code, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def guarded(**options: Any) -> None:
        try:
            command(**options)
        except (RowforgeError, OSError) as error:
            messages.print(f"error: {error}", soft_wrap=True)
            raise typer.Exit(getattr(error, "exit_status", 2)) from None

    return guarded
