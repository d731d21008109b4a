"""The `rowforge` command."""

import typer

from rowforge.cli.bench import bench
from rowforge.cli.output import reporting_errors
from rowforge.cli.run import run
from rowforge.cli.show import show
from rowforge.cli.tokenize import tokenize
from rowforge.cli.train import train

app = typer.Typer(
    help="Compile PyTorch ranking models, check them against PyTorch, and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in (run, show, bench, train, tokenize):
    app.command()(reporting_errors(command))
