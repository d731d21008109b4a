"""`rowforge score`, from the files given to the file written."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from time import perf_counter

import numpy as np
from rich.progress import Progress

from rowforge.core.errors import BadInput
from rowforge.runtime.files import replacing
from rowforge.tools.score import writers
from rowforge.tools.score.parts import Piece, pieces_of, sample
from rowforge.tools.score.work import Recipe, on_threads
from rowforge.tools.train.rows import Rows, tracked
from rowforge.tools.train.tables import Layout


@dataclass(frozen=True)
class Job:
    file: Path
    table: Path
    out: Path
    keep: tuple[str, ...] = ()
    precision: str | None = None  # None: the file's own, as for `device`.
    device: str | None = None
    layout: Layout = field(default_factory=Layout)
    ray: str | None = None  # A cluster's address, or "local".

    def __post_init__(self) -> None:
        out = self.out
        if not self.table.exists():
            raise BadInput(f"{self.table}: no such file or folder.")
        if not out.resolve().parent.is_dir():
            raise BadInput(f"--out {out}: its folder doesn't exist.")
        if out.resolve().is_relative_to(self.table.resolve()) or out.resolve() == self.file.resolve():
            raise BadInput(f"--out {out} would overwrite or join what this command reads.")
        if out.is_dir() and any(out.iterdir()):
            raise BadInput(f"--out {out} is a folder with files in it. Remove it, or choose another.")
        if out.exists() and not out.is_dir() and (self.writes_folder or not out.is_file()):
            raise BadInput(f"--out {out} exists, and isn't a .csv, .tsv or .parquet file.")
        if not self.writes_folder and not writers.format_of(out):
            raise BadInput(f"--out {out} has to end in .csv, .tsv or .parquet, or in nothing for a folder.")

    @property
    def writes_folder(self) -> bool:
        return self.out.is_dir() or not self.out.suffix


@dataclass
class Report:
    out: str
    precision: str
    device: str
    rows: int = 0
    columns: list[str] = field(default_factory=list)
    seconds: float = 0
    notes: list[str] = field(default_factory=list)


def score(job: Job, progress: Progress | None = None) -> Report:
    progress, start = progress or Progress(disable=True), perf_counter()
    recipe = Recipe(job.file.resolve(), tuple(dict.fromkeys(job.keep)), {"device": job.device})
    calibrates = job.precision == "int8"
    recipe = recipe if calibrates else replace(recipe, options=recipe.options | {"precision": job.precision})
    # A cluster's driver needs the columns' names, but may have no GPU.
    scorer = (replace(recipe, options={"device": "cpu"}) if job.ray else recipe).scorer()
    columns = list(dict.fromkeys([*scorer.columns, *recipe.keep]))
    pieces = pieces_of(job.table.resolve() if job.ray else job.table, columns, job.layout, split=bool(job.ray))
    counts = [piece.rows for piece in pieces]
    total = None if None in counts else sum(filter(None, counts))
    if calibrates and scorer.model.precision != "int8":
        drawn = sample(tracked((rows for piece in pieces for rows in piece), progress, "Sampling", total))
        _require_rows(job, len(drawn))
        recipe = replace(recipe, options=recipe.options | {"precision": "int8", "calibration": drawn})
        scorer = scorer if job.ray else recipe.scorer()
    if job.ray:
        from rowforge.tools.score.cluster import on_ray  # Imports Ray.

        batches = on_ray(job.ray, recipe, pieces)
    else:
        batches = on_threads(scorer, recipe.keep, pieces)
    device = job.device or str(scorer.model.structure.slots[0].device)
    report = Report(str(job.out), job.precision or scorer.model.precision, device)
    for rows in islice((rows for piece in pieces for rows in piece if len(rows)), 1):
        report.notes += scorer.features.unseen(rows)
    try:
        with closing(batches), replacing(job.out) as temporary:
            counted = _counted(tracked(batches, progress, "Scoring", total), job, report)
            if job.writes_folder:
                _write_folder(temporary, job, pieces, counted)
            else:
                writers.write(
                    temporary, str(writers.format_of(job.out)), (x.batch for x in counted), job.layout.decimal
                )
    except OSError as error:
        raise BadInput(f"{job.out} can't be written: {error.strerror or error}. It is as it was.") from None
    report.seconds = perf_counter() - start
    return report


def _write_folder(folder: Path, job: Job, pieces: list[Piece], batches: Iterable[Rows]) -> None:
    """A file for each of the table's, with its name and format."""
    tables = {str(piece.table.path): piece.table for piece in pieces}
    root = job.table if job.table.is_dir() else job.table.parent
    for source, run in groupby(batches, lambda rows: rows.source):
        table = tables[source]
        path = folder / table.path.relative_to(root.resolve() if job.ray else root)
        path.parent.mkdir(parents=True, exist_ok=True)
        kind = ".parquet" if not table.header else ".tsv" if table.header.delimiter == "\t" else ".csv"
        writers.write(path, kind, (rows.batch for rows in run), job.layout.decimal)


def _counted(batches: Iterable[Rows], job: Job, report: Report) -> Iterator[Rows]:
    """Fills in the report. Rows have to come in order, each once, whatever befell the workers."""
    following: dict[str, int] = {}
    blank, undefined, first_undefined = 0, 0, ""
    for rows in batches:
        if rows.first != following.get(rows.source, 1):
            raise BadInput(f"{rows.source} changed while it was read: row {rows.first} came out of turn.")
        following[rows.source] = rows.first + len(rows)
        report.rows, report.columns, blank = report.rows + len(rows), rows.batch.schema.names, blank + rows.blank
        scores = rows.batch.columns[len(set(job.keep)) :]
        if (nan := np.any([np.isnan(column.to_numpy(zero_copy_only=False)) for column in scores], axis=0)).any():
            undefined += int(nan.sum())
            first_undefined = first_undefined or f"row {rows.first + int(nan.argmax())} of {rows.source}"
        if len(rows):
            yield rows
    _require_rows(job, report.rows)
    report.notes += [f"Rows with nothing in any column have no line in the output: {blank:,} of them."] * bool(blank)
    report.notes += [f"The model gave NaN for {undefined:,} rows. The first is {first_undefined}."] * bool(undefined)


def _require_rows(job: Job, rows: int) -> None:
    if not rows:
        raise BadInput(f"{job.table}: the table has no rows.")
