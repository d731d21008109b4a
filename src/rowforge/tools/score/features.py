"""From columns to the arguments of any model. docs/features.md defines the description that `save` is given."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rowforge.core.errors import BadInput
from rowforge.runtime.structure import Slot, Structure
from rowforge.tools.train.encoding import Dense, Ids, Sparse, as_tensors, feature_from_json
from rowforge.tools.train.ids import UNKNOWN
from rowforge.tools.train.rows import Rows

VERSION = 2  # Version 1, which `train` writes, is a part of it.


@dataclass(frozen=True)
class Single:
    """A tensor with a fixed number of values a row: those of each part, side by side."""

    parts: tuple[Dense | Sparse | Ids, ...]
    length: int | None = None  # A column of several values keeps its last so many, and `padding` follows them.
    padding: int = 0

    def __post_init__(self) -> None:
        if any(getattr(part, "separator", None) for part in self.parts) and (self.length or 0) < 1:
            raise ValueError("a column with a separator needs a length")

    def encode(self, rows: Rows, slots: Iterator[Slot]) -> list[Tensor]:
        slot = next(slots)
        blocks = [_exactly(self._block(part, rows), slot.dtype, part, rows) for part in self.parts]
        matrix = blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)
        return [matrix.squeeze(1) if slot.rank == 1 else matrix]

    def _block(self, part: Dense | Sparse | Ids, rows: Rows) -> Tensor:
        encoded = part.encode(rows)
        if not pa.types.is_large_list(encoded.type):
            return as_tensors([encoded])[0].view(len(rows), len(part.numbers) if isinstance(part, Dense) else 1)
        length, bounds = self.length or 0, encoded.offsets.to_numpy()
        places = np.maximum(bounds[:-1], bounds[1:] - length)[:, None] + np.arange(length)
        ids = np.append(encoded.flatten().to_numpy(), self.padding)
        return torch.from_numpy(ids[np.where(places < bounds[1:, None], places, -1)])


@dataclass(frozen=True)
class Bag:
    """Two tensors: the ids of all rows, and the offset of each row's."""

    parts: tuple[Sparse | Ids]
    include_last_offset: bool = False

    def encode(self, rows: Rows, slots: Iterator[Slot]) -> list[Tensor]:
        ids, offsets = as_tensors([self.parts[0].encode(rows)])
        offsets = torch.cat([offsets, torch.tensor([len(ids)])]) if self.include_last_offset else offsets
        return [_exactly(ids, next(slots).dtype, self.parts[0], rows, offsets), offsets.to(next(slots).dtype)]


def _exactly(x: Tensor, dtype: torch.dtype, part: Dense | Sparse | Ids, rows: Rows, offsets: Any = None) -> Tensor:
    """An id that the model's dtype changes would be another id."""
    cast = x.to(dtype)
    if cast is not x and not (x.is_floating_point() and dtype.is_floating_point):
        for place in (cast.to(x.dtype) != x).nonzero()[:1].tolist():
            row = place[0] if offsets is None else int((offsets <= place[0]).sum()) - 1
            column = part.numbers[place[1]].column if isinstance(part, Dense) else part.column
            rows.refuse(column, np.arange(len(rows)) == row, f"doesn't fit the model's {dtype} input.")
    return cast


class Features:
    """`features(rows)` gives the model's tensors, in its own order."""

    def __init__(self, saved: Any, structure: Structure) -> None:
        if not isinstance(saved, dict) or "inputs" not in saved:
            raise BadInput("the model doesn't say which columns it reads. Save it with save(path, features=...).")
        if (version := saved.get("version", VERSION)) not in range(1, VERSION + 1):
            raise BadInput(f"its features are version {version}, and this rowforge reads up to {VERSION}.")
        self.structure = structure
        try:
            if unknown := sorted(saved.keys() - {"version", "inputs", "sigmoid", "scores"}) if version > 1 else []:
                raise ValueError(f"there is no field `{unknown[0]}`.")
            self._read(saved["inputs"], saved.get("sigmoid", version == 1), saved.get("scores"))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BadInput(f"its features can't be used: {error}") from None

    def _read(self, inputs: Any, sigmoid: bool, scores: Any = None) -> None:
        if not isinstance(sigmoid, bool):
            raise ValueError("`sigmoid` is true or false.")
        self.sigmoid, self.scores = sigmoid, [scores] if isinstance(scores, str) else list(map(str, scores or ()))
        labels = self.structure.labels
        self.inputs: dict[int, Single | Bag] = {}  # By the place of its first tensor.
        self._fed: list[int] = []
        for name, entry in inputs.items() if isinstance(inputs, dict) else ((None, entry) for entry in inputs):
            try:
                offsets, feature = _feature(entry)
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{error}, in {json.dumps(entry, default=repr):.120}") from None
            places = [len(self._fed)] if name is None else self._place(name)
            if isinstance(feature, Bag):
                places += [places[0] + 1] if offsets is None else self._place(offsets)
            self.inputs[places[0]] = feature
            self._fed += places
        if sorted(self._fed) != list(range(len(labels))):
            unfed = [label for at, label in enumerate(labels) if at not in self._fed]
            problem = f"Nothing feeds {', '.join(unfed):.300}" if unfed else f"They feed {len(self._fed)}"
            raise ValueError(f"the model takes {len(labels)} tensors. {problem}.")

    def _place(self, name: str) -> list[int]:
        if len(found := self.structure.find(name)) != 1:
            raise ValueError(
                f"`{name}` has to name one of the model's tensors: {', '.join(self.structure.labels):.400}"
            )
        return found

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(c for feature in self.inputs.values() for p in feature.parts for c in p.columns))

    def slice(self, tensors: list[Tensor], start: int, end: int) -> list[Tensor]:
        """The tensors of those rows."""
        sliced = [x[start:end] for x in tensors]
        for at, feature in self.inputs.items():
            if isinstance(feature, Bag):
                place = self._fed[self._fed.index(at) + 1]
                first, *last = tensors[place][start : end + 1 : end - start].tolist()
                sliced[at] = tensors[at][first : last[0] if last else None]
                sliced[place] = tensors[place][start : end + feature.include_last_offset] - first
        return sliced

    def unseen(self, rows: Rows) -> Iterator[str]:
        """Notes on columns that are mostly outside their vocabulary, as when their spelling has changed."""
        for part in (part for feature in self.inputs.values() for part in feature.parts):
            if isinstance(part, Sparse) and part.vocabulary and not part.buckets:
                ids, *_ = as_tensors([part.encode(rows)])
                if (share := float((ids == UNKNOWN).float().mean())) > 0.5:
                    yield f"In the first {len(rows):,} rows, {share:.0%} of the values of `{part.column}` are unseen."

    def __call__(self, rows: Rows) -> list[Tensor]:
        slots = (self.structure.slots[at] for at in self._fed)
        tensors = [tensor for feature in self.inputs.values() for tensor in feature.encode(rows, slots)]
        placed = dict(zip(self._fed, tensors, strict=True))
        return [placed[at].to(slot.device) for at, slot in enumerate(self.structure.slots)]


def _feature(entry: Any) -> tuple[str | None, Single | Bag]:
    """With the name of a bag's offsets, if it gives one."""
    fields = dict(entry)
    shape = {key: int(fields.pop(key)) for key in ("length", "padding") if key in fields}
    if fields.get("kind") == "packed":
        parts = tuple(feature_from_json(**part) for part in fields["parts"])
        return None, Single(parts, **shape)
    offsets, closed = fields.pop("offsets", None), bool(fields.pop("include_last_offset", False))
    part = feature_from_json(**{"separator": "|"} | fields if shape else fields)
    if isinstance(part, Dense) or part.separator is None or shape:
        return None, Single((part,), **shape)
    return offsets, Bag((part,), closed)
