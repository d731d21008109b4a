"""`rowforge score`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rowforge.cli.extras import Columns, Criteo, Decimal, Encoding, Names, columns, progress_bar, require_extra, split
from rowforge.cli.output import Json, print_json, results, working
from rowforge.core.errors import BadInput

_ADDRESS = "With --ray, the cluster to join. Without it, a local one is started."


def score(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .rowforge file that has its features.")],
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV, TSV or Parquet file, or a folder of them.")],
    out: Annotated[Path, typer.Option("--out", metavar="OUT", help="A .csv, .tsv or .parquet file, or a new folder.")],
    address: Annotated[str | None, typer.Argument(metavar="[ADDRESS]", help=_ADDRESS, show_default=False)] = None,
    keep: Annotated[Columns, columns("--keep", "Copied to the output, before the score.")] = None,
    names: Names = None,
    criteo: Criteo = False,
    encoding: Encoding = "utf-8",
    decimal: Decimal = ".",
    precision: Annotated[str | None, typer.Option(help="exact, bf16, int8 or fp8. By default, the file's.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. By default, where the model was saved.")] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Score on Ray Data. An ADDRESS may follow.")] = False,
    json: Json = False,
) -> None:
    """Score every row of a table with a saved model."""
    if address and not ray:
        raise BadInput(f"`{address}` is one argument too many. For several tables, pass their folder.")
    require_extra("pyarrow", "tables")
    if ray:
        require_extra("ray", "ray")
    # Arrow reads this once. Its own allocator keeps a second store of freed memory, which creeps up over a long run.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from rowforge.tools.score import run
    from rowforge.tools.train.options import CRITEO_NAMES
    from rowforge.tools.train.tables import Layout

    layout = Layout(split(names) or (CRITEO_NAMES if criteo else None), encoding, decimal)
    job = run.Job(file, table, out, split(keep), precision, device, layout, (address or "local") if ray else None)
    with working(), progress_bar() as progress:
        report = run.score(job, progress)
    if json:
        print_json(asdict(report))
        return
    results.print(f"Scored {report.rows:,} rows into {report.out}", soft_wrap=True)
    for note in report.notes:
        results.print(f"note: {note}", soft_wrap=True)
