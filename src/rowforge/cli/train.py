"""`rowforge train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rowforge.cli.extras import Columns, Criteo, Decimal, Encoding, Names, columns, progress_bar, require_extra, split
from rowforge.cli.output import Json, print_json, results, working


def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="dlrm, dcn or wukong.")],
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV, TSV or Parquet file.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .rowforge file to write.")],
    test: Annotated[Path | None, typer.Option(metavar="TABLE", help="Test on this, not on a random tenth.")] = None,
    label: Annotated[str, typer.Option(metavar="COL", help="What to predict.", rich_help_panel="Columns")] = "",
    sparse: Annotated[Columns, columns("--sparse", "Ids and categories.")] = None,
    dense: Annotated[Columns, columns("--dense", "Numbers.")] = None,
    user: Annotated[Columns, columns("--user", "Those of them that belong to the request.")] = None,
    names: Names = None,
    criteo: Criteo = False,
    threshold: Annotated[float | None, typer.Option(help="A label of this or more is positive.")] = None,
    separator: Annotated[str, typer.Option(help="Between the values of a multi-valued cell.")] = "|",
    encoding: Encoding = "utf-8",
    decimal: Decimal = ".",
    buckets: Annotated[int, typer.Option(min=1, max=1 << 28, help="Rows of a table whose ids are hashed.")] = 1 << 19,
    width: Annotated[int, typer.Option(min=2, max=1024, help="Of an embedding.")] = 16,
    batch: Annotated[int | None, typer.Option(min=1, help="Rows a step. By default, by the table's size.")] = None,
    learning_rate: Annotated[float, typer.Option(help="Of the layers above the embeddings.")] = 4e-3,
    epochs: Annotated[int, typer.Option(min=1, help="The most passes over the table.")] = 50,
    patience: Annotated[int, typer.Option(min=1, help="Stop after this many epochs without a gain.")] = 3,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of the split, the weights and the order.")] = 0,
    device: Annotated[str, typer.Option(help="cpu or cuda. Under torchrun, each process takes its own GPU.")] = "cpu",
    restart: Annotated[bool, typer.Option("--restart", help="Discard an interrupted run's checkpoint.")] = False,
    json: Json = False,
) -> None:
    """Train a ranker on a table, and save it compiled. Run it again to resume after an interruption."""
    require_extra("pyarrow", "tables")
    from rowforge.tools.train import options, run
    from rowforge.tools.train.tables import Layout

    chosen, header = (split(sparse), split(dense)), split(names)
    if criteo:
        label, header = label or options.CRITEO_NAMES[0], header or options.CRITEO_NAMES
        chosen = chosen if any(chosen) else (options.CRITEO_SPARSE, options.CRITEO_DENSE)
    job = options.Job(
        model,
        table,
        out,
        options.Task(label, *chosen, split(user), threshold, separator, buckets),
        options.Recipe(width, batch, learning_rate, epochs, patience, seed),
        Layout(header or None, encoding, decimal),
        test,
        restart,
        device,
    )
    with working(), progress_bar() as progress:
        report = run.train(job, progress)
    if report is None:
        return
    if json:
        print_json(asdict(report))
        return
    results.print(f"AUC {report.auc:.4f} and log loss {report.log_loss:.4f} on {report.rows['test']:,} test rows.")
    results.print(f"Saved epoch {report.best_epoch} of {report.epochs} to {report.out}", soft_wrap=True)
    for note in report.notes:
        results.print(f"note: {note}", soft_wrap=True)
