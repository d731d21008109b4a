"""A model and its features: from rows of a table to their scores."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

import rowforge
from rowforge.core.errors import BadArgument, BadInput, OutOfRange
from rowforge.runtime.model import CompiledModel
from rowforge.tools.score.features import Features, Single
from rowforge.tools.train.encoding import Dense
from rowforge.tools.train.rows import Rows
from rowforge.tools.train.tables import BATCH_ROWS, position
from rowforge.torch_compat import tensors_of

CALL_ROWS = 1 << 13  # With more, what passes between native calls is too large for the allocator to reuse.


class Scorer:
    """`scorer(data)` gives the scores of an Arrow batch or table, or of a DataFrame. Safe from several threads."""

    def __init__(self, model: CompiledModel | str | os.PathLike[str], features: Any = None, **options: Any) -> None:
        """`options` are `rowforge.load`'s, except that `calibration` is a sample of the data."""
        sample = options.pop("calibration", None)
        if isinstance(model, CompiledModel):
            if options or sample is not None:
                raise BadInput("A Scorer takes options only with the path of a file.")
            self._take(model, features, "")
            return
        calibrates = sample is not None and options.get("precision") == "int8"
        self._take(
            rowforge.load(model, **options | ({"precision": None} if calibrates else {})), features, f"{model}: "
        )
        if calibrates and self.model.precision != "int8":
            parts = sample if isinstance(sample, list) else self._split(sample)
            batches = [self._calibration_batch(rows) for rows in parts]
            del self.model
            self._take(rowforge.load(Path(model), calibration=batches, **options), features, f"{model}: ")

    def _take(self, model: CompiledModel, features: Any, place: str) -> None:
        self.model = model
        try:
            self.features = Features(model.features if features is None else features, model.structure)
        except BadInput as error:
            raise BadInput(f"{place}{error}") from None

    @property
    def columns(self) -> list[str]:
        """Those that it reads."""
        return self.features.columns

    def __call__(self, data: Any) -> np.ndarray:
        """[rows], or [rows, scores] if the model gives several for each."""
        scores = np.concatenate([self.score(rows) for rows in self._split(data)])
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def names(self, count: int) -> list[str]:
        names = self.features.scores or (["score"] if count == 1 else [f"score_{k}" for k in range(count)])
        if len(set(names)) != count:
            raise BadInput(f"The model gives {count} scores a row, but its features name them {names}.")
        return names

    def score(self, rows: Rows) -> np.ndarray:
        """[rows, scores]."""
        scores = self._checked_run(rows)
        return (scores.sigmoid() if self.features.sigmoid else scores).cpu().numpy()

    def _run(self, tensors: list[Tensor], rows: int = 1) -> Tensor:
        if rows > CALL_ROWS and not tensors[0].is_cuda:
            spans = [(start, min(start + CALL_ROWS, rows)) for start in range(0, rows, CALL_ROWS)]
            return torch.cat([self._run(self.features.slice(tensors, start, end), end - start) for start, end in spans])
        args, kwargs = self.model.structure.unflatten(tensors)
        outputs = tensors_of(self.model(*args, **kwargs))
        if not outputs or any(x.shape[:1] != (rows,) and not (rows == 1 and x.ndim < 2) for x in outputs):
            raise BadInput(f"The model has to give scores for each row, not shapes {[list(x.shape) for x in outputs]}.")
        columns = [x.reshape(rows, -1) if rows else x.unsqueeze(-1).flatten(1) for x in outputs]
        return torch.cat([x.float() if x.is_floating_point() and x.itemsize < 4 else x for x in columns], 1)

    def _checked_run(self, rows: Rows) -> Tensor:
        try:
            return self._run(self.features(rows), len(rows))
        except (OutOfRange, IndexError) as error:
            if len(rows) < 2:
                columns = " or ".join(f"`{column}`" for column in self._suspects(rows, str(error)))
                raise BadInput(f"{rows.source}: row {rows.first}, column {columns}: {error}") from None
            for half in (rows.slice(0, len(rows) // 2), rows.slice(len(rows) // 2, len(rows))):
                self._checked_run(half)
            raise
        except BadArgument as error:
            raise BadInput(f"The model doesn't take what its features give it. {error}") from None

    def _suspects(self, row: Rows, message: str) -> list[str]:
        """The column whose id the message is about is the one without which it changes."""
        tensors, suspects = self.features(row), []
        for at, feature in self.features.inputs.items():
            start = 0
            for part in feature.parts:
                for column in [number.column for number in part.numbers] if isinstance(part, Dense) else part.columns:
                    several = getattr(part, "separator", None)
                    width = (feature.length or 1) if isinstance(feature, Single) and several else 1
                    changed = tensors[at].clone()
                    changed.view(-1)[start : start + width if isinstance(feature, Single) else None] = 0
                    start += width
                    try:
                        self._run([*tensors[:at], changed, *tensors[at + 1 :]])
                    except (OutOfRange, IndexError) as error:
                        if str(error) == message:
                            continue
                    suspects.append(column)
        return list(dict.fromkeys(suspects)) or self.columns

    def _calibration_batch(self, rows: Rows) -> tuple[Any, ...]:
        self._checked_run(rows)
        args, kwargs = self.model.structure.unflatten(self.features(rows))
        return *args, *kwargs.values()

    def _split(self, data: Any) -> Iterator[Rows]:
        """Only the columns that are read are converted: the others may hold anything."""
        arrow = isinstance(data, pa.Table | pa.RecordBatch)
        if not (arrow or isinstance(data, dict) or hasattr(data, "columns")):
            raise BadInput(
                f"A Scorer takes an Arrow batch or table, a DataFrame or a dict, not a {type(data).__name__}."
            )
        keys = list(data.column_names if arrow else getattr(data, "columns", data))
        arrays = []
        for column in self.columns:
            values = data[keys[position(column, list(map(str, keys)), "The data")]]
            try:
                arrays.append(values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values))
            except (pa.ArrowException, TypeError, OverflowError) as error:
                raise BadInput(f"The data's column `{column}` can't be used: {error}") from None
        if len(set(map(len, arrays))) > 1:
            raise BadInput("The data's columns differ in length.")
        table = pa.table(arrays, self.columns)
        for start in range(0, max(len(table), 1), BATCH_ROWS):
            columns = [column.combine_chunks() for column in table.slice(start, BATCH_ROWS).columns]
            yield Rows(pa.record_batch(columns, self.columns), "The data", start + 1)
