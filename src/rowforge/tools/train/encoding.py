"""The feature encoding: which columns feed which inputs of a model, and how. It is saved with the model, as JSON."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from rowforge.core.errors import BadInput
from rowforge.tools.train.ids import UNKNOWN, IntegerIds, crc32, parse_integers
from rowforge.tools.train.rows import NO_NUMBER, Rows, canonical

VERSION = 1


@dataclass(frozen=True)
class Number:
    """A column through the piecewise-linear map from `knots` to `values`, flat past its ends. No knots: as it is."""

    column: str
    knots: tuple[float, ...] = ()
    values: tuple[float, ...] = ()
    missing: float = 0.0

    def __post_init__(self) -> None:
        if len(self.knots) != len(self.values) or not (np.diff(self.knots) > 0).all():
            raise ValueError(f"`{self.column}` needs rising knots, and a value for each")

    def encode(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(x), self.missing, np.interp(x, self.knots, self.values) if self.knots else x)


@dataclass(frozen=True)
class Dense:
    """One input: float32 [rows, numbers]."""

    numbers: tuple[Number, ...]
    shared: bool = False  # It belongs to the request.

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(number.column for number in self.numbers))

    def encode(self, rows: Rows) -> pa.Array:
        read = {column: rows.numbers(column) for column in self.columns}
        with np.errstate(over="ignore"):
            lines = np.array([number.encode(read[number.column]) for number in self.numbers], np.float32)
        for number, line in zip(self.numbers, lines, strict=True):
            rows.refuse(number.column, np.isinf(line), "is too large for a float32.")
        matrix = lines.T
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), len(self.numbers))


@dataclass(frozen=True)
class Sparse:
    """One input: int64 ids [rows]. With a `separator`, two: the flat ids of all bags, and their offsets [rows].

    A value's id is 1 + its place in `vocabulary` or, given `buckets`, 1 + the CRC-32 of its UTF-8 modulo that number.
    """

    column: str
    vocabulary: tuple[str, ...] = ()
    buckets: int | None = None
    separator: str | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        if self.separator == "" or (self.buckets is not None and self.buckets < 1):
            raise ValueError(f"`{self.column}` has an empty separator, or no buckets")
        if not all(isinstance(value, str) for value in self.vocabulary):
            raise ValueError(f"the vocabulary of `{self.column}` must be strings")

    @property
    def columns(self) -> list[str]:
        return [self.column]

    @property
    def table_rows(self) -> int:
        return 1 + (self.buckets or len(self.vocabulary))

    @cached_property
    def _known(self) -> pa.Array:
        return canonical(pa.array(self.vocabulary, pa.string()))

    @cached_property
    def _known_integers(self) -> IntegerIds:
        return IntegerIds(self._known)

    def encode(self, rows: Rows) -> pa.Array:
        if self.separator is None and (integers := rows.integers(self.column)) is not None:
            if self.buckets:
                return pa.array(1 + crc32(integers.cast(pa.string()).fill_null("")) % self.buckets)
            return self._known_integers.find(integers)
        values, row_of_each = rows.categories(self.column, self.separator)
        if self.buckets:
            places = pa.array(crc32(values.dictionary) % self.buckets)
        else:
            places = pc.index_in(values.dictionary, self._known).cast(pa.int64())
        ids = pc.add(places, 1).take(values.indices).fill_null(UNKNOWN)
        return ids if self.separator is None else _bags(ids, row_of_each, len(rows))


@dataclass(frozen=True)
class Ids:
    """As `Sparse`, for a column that has the model's own ids. Without `missing`, a row has to have one."""

    column: str
    separator: str | None = None
    missing: int | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        if self.separator == "" or not isinstance(self.missing, int | None):
            raise ValueError(f"`{self.column}` has an empty separator, or a missing id that is no integer")

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def encode(self, rows: Rows) -> pa.Array:
        if self.separator is not None or (ids := rows.integers(self.column)) is None:
            values, row_of_each = rows.categories(self.column, self.separator)
            text = pc.if_else(pc.is_in(pc.ascii_lower(values.dictionary), NO_NUMBER), None, values.dictionary)
            ids, whole = parse_integers(text)
            wrong = row_of_each[(~whole & text.is_valid().to_numpy(zero_copy_only=False))[values.indices.to_numpy()]]
            rows.refuse(self.column, np.isin(np.arange(len(rows)), wrong), "is not a whole number, as an id has to be.")
            ids = ids.take(values.indices)
            if self.separator is not None:
                return _bags(ids.drop_null(), row_of_each[ids.is_valid().to_numpy(zero_copy_only=False)], len(rows))
        if ids.null_count and self.missing is None:
            advice = "is no id. Fill it in, or give this feature a `missing` id."
            rows.refuse(self.column, ids.is_null().to_numpy(zero_copy_only=False), advice)
        return ids.fill_null(self.missing) if ids.null_count else ids


def _bags(ids: pa.Array, row_of_each: np.ndarray, rows: int) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.searchsorted(row_of_each, np.arange(rows + 1)), ids)


@dataclass(frozen=True)
class Encoding:
    """`model(*encoding(rows))` gives the rows' logits."""

    inputs: tuple[Dense | Sparse, ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for feature in self.inputs for column in feature.columns))

    def __call__(self, rows: Rows | pa.RecordBatch) -> tuple[Tensor, ...]:
        return as_tensors(self.encode(rows if isinstance(rows, Rows) else Rows(rows)))

    def encode(self, rows: Rows) -> list[pa.Array]:
        """An array for each input. Unlike tensors of bags, these can be sliced and shuffled by row."""
        return [feature.encode(rows) for feature in self.inputs]

    def to_json(self) -> dict[str, Any]:
        inputs = [{"kind": type(feature).__name__.lower(), **asdict(feature)} for feature in self.inputs]
        return {"version": VERSION, "inputs": inputs}

    @classmethod
    def from_json(cls, saved: dict[str, Any] | None) -> "Encoding":
        if not saved:
            raise BadInput("the model was saved without a feature encoding.")
        if saved.get("version") != VERSION:
            raise BadInput(f"the feature encoding is version {saved.get('version')}; this rowforge reads {VERSION}.")
        try:
            return cls(tuple(feature_from_json(**feature) for feature in saved["inputs"]))
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"the feature encoding is damaged: {error}") from None


def feature_from_json(kind: str, **fields: Any) -> Any:
    def frozen(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

    if kind == "dense":
        numbers = fields.pop("numbers")
        return Dense(tuple(Number(x) if isinstance(x, str) else Number(**frozen(x)) for x in numbers), **fields)
    if kind in ("sparse", "id"):
        return (Sparse if kind == "sparse" else Ids)(**frozen(fields))
    raise ValueError(f"no input is of the kind `{kind}`")


def as_tensors(encoded: list[pa.Array]) -> tuple[Tensor, ...]:
    arrays = []
    for array in encoded:
        if pa.types.is_fixed_size_list(array.type):
            arrays.append(array.flatten().to_numpy().reshape(len(array), array.type.list_size))
        elif pa.types.is_large_list(array.type):
            offsets = array.offsets.to_numpy()
            arrays += [array.flatten().to_numpy(), offsets[:-1] - offsets[0]]
        else:
            arrays.append(array.to_numpy())
    return tuple(torch.from_numpy(array.copy()) for array in arrays)
