"""What the commands that read users' data share: options, optional libraries, and a progress bar."""

from importlib.util import find_spec
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rowforge.cli.output import messages
from rowforge.core.errors import Unsupported


def require_extra(library: str, extra: str) -> None:
    if not find_spec(library):
        raise Unsupported(f"this command needs {library}. Install rowforge with its extra: rowforge[{extra}].")


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal)


Columns = list[str] | None


def columns(flag: str, about: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar="A,B", help=about, rich_help_panel="Columns")


def split(lists: Columns) -> tuple[str, ...]:
    return tuple(name.strip() for names in lists or () for name in names.split(",") if name.strip())


Names = Annotated[Columns, columns("--names", "All the columns of a file that has no header.")]
Criteo = Annotated[bool, typer.Option("--criteo", help="No header: label, I1 to I13, C1 to C26.")]
Encoding = Annotated[str, typer.Option(help="Of a text file.")]
Decimal = Annotated[str, typer.Option(help="The decimal mark.")]
