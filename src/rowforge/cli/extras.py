"""What the commands that read users' data share: optional libraries, and a progress bar."""

from importlib.util import find_spec

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rowforge.cli.output import messages
from rowforge.core.errors import Unsupported


def require_extra(library: str, extra: str) -> None:
    if not find_spec(library):
        raise Unsupported(f"this command needs {library}. Install rowforge with its extra: rowforge[{extra}].")


def progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal)
