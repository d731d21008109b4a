"""The `rowforge` command."""

from importlib import import_module
from importlib.util import find_spec

import typer

from rowforge.cli.output import reporting_errors

app = typer.Typer(
    help="Compile PyTorch ranking models, check them against PyTorch, and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.callback()(lambda: None)

for name in ("run", "show", "bench", "train", "tokenize"):
    if find_spec(f"rowforge.cli.{name}"):
        app.command()(reporting_errors(getattr(import_module(f"rowforge.cli.{name}"), name)))
