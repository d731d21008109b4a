"""A `.pt2` or `.rowforge` file as a SOURCE. Each is read as a dump is, as data, and brings its real weights."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from rowforge.core.errors import BadInput
from rowforge.readers import Graph
from rowforge.readers.build import Options, build
from rowforge.readers.given import Given, Sizes
from rowforge.readers.listing import BadLine
from rowforge.tools.archives import exported, saved

READERS = {".pt2": exported.read, ".rowforge": saved.read}


def read_archive(
    path: Path, batch: int | None, device: str | None, sizes: Sizes, axes: Mapping[str, int]
) -> list[Graph]:
    listing, weights = READERS[path.suffix.lower()](path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return [build(listing, str(path), Options.of(Given(sizes, weights), batch, device, axes))]
    except BadLine as error:
        raise BadInput(f"{path}, operator {error.line}: {error}") from None
