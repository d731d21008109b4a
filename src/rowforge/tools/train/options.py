"""What to learn from a table, and how."""

from dataclasses import dataclass, field
from pathlib import Path

from rowforge.core.errors import BadInput
from rowforge.tools.train.tables import Layout, folded, require_file

CRITEO_DENSE = tuple(f"I{k}" for k in range(1, 14))
CRITEO_SPARSE = tuple(f"C{k}" for k in range(1, 27))
CRITEO_NAMES = ("label", *CRITEO_DENSE, *CRITEO_SPARSE)


@dataclass(frozen=True)
class Task:
    label: str
    sparse: tuple[str, ...]
    dense: tuple[str, ...] = ()
    user: tuple[str, ...] = ()
    threshold: float | None = None
    separator: str = "|"
    buckets: int = 1 << 19

    def __post_init__(self) -> None:
        if not self.label or not self.sparse:
            raise BadInput("name a --label column and at least one --sparse column, or pass --criteo.")
        if not self.separator:
            raise BadInput("--separator is empty.")
        names = [folded(column) for column in self.columns]
        for column in self.columns:
            if names.count(folded(column)) > 1:
                raise BadInput(f"`{column}` is named twice among --label, --sparse and --dense.")
        for column in self.user:
            if folded(column) not in names[1:]:
                raise BadInput(f"--user names `{column}`, which is in neither --sparse nor --dense.")

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.label, *self.sparse, *self.dense)

    def is_shared(self, column: str) -> bool:
        return folded(column) in map(folded, self.user)


@dataclass(frozen=True)
class Recipe:
    width: int = 16
    batch: int | None = None  # None: by the size of the table.
    learning_rate: float = 4e-3
    epochs: int = 50
    patience: int = 3
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate <= 1:
            raise BadInput(f"--learning-rate must be above 0 and at most 1, not {self.learning_rate}.")

    def batch_for(self, rows: int) -> int:
        """About 100 steps an epoch, within the sizes that train well."""
        return self.batch or min(max(rows // 100, 32), 2048)


@dataclass(frozen=True)
class Job:
    model: str
    table: Path
    out: Path
    task: Task
    recipe: Recipe = field(default_factory=Recipe)
    layout: Layout = field(default_factory=Layout)
    test: Path | None = None
    restart: bool = False
    device: str = "cpu"

    def __post_init__(self) -> None:
        if self.out.is_dir() or not self.out.parent.is_dir():
            raise BadInput(f"--out {self.out} must name a file, in a folder that exists.")
        for table in filter(None, (self.table, self.test)):
            require_file(table)
            if self.out.exists() and self.out.samefile(table):
                raise BadInput(f"--out would overwrite the table {table}.")
