"""The `rowforge` command. Each cli/NAME.py that has a function NAME is one of its subcommands."""

import pkgutil
from importlib import import_module

import typer

from rowforge import cli
from rowforge.cli.output import reporting_errors

app = typer.Typer(
    help="Compile PyTorch ranking models, check them against PyTorch, and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for name in (module.name for module in pkgutil.iter_modules(cli.__path__)):
    if name != "main" and (command := getattr(import_module(f"{cli.__name__}.{name}"), name, None)):
        app.command()(reporting_errors(command))
