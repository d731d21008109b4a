"""Turns whole columns into ids, without a Python step for each value."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

UNKNOWN = 0  # The id of every value that is not in the vocabulary.

_WIDEST_SPAN = 1 << 22  # Of integers that get a direct table.
_LONGEST_IN_STEP = 40  # Bytes. zlib is quicker on longer values, one at a time.
_CRC = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)], np.uint32)


def crc32(text: pa.StringArray) -> np.ndarray:
    """`zlib.crc32` of each value. Values of one length go together, a byte at a time."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets or b"", np.int32)[text.offset : text.offset + len(text) + 1]
    lengths, content = np.diff(bounds), np.frombuffer(data or b"", np.uint8)
    sums = np.zeros(len(text), np.int64)
    for length in np.flatnonzero(np.bincount(np.minimum(lengths, _LONGEST_IN_STEP + 1))):
        if length > _LONGEST_IN_STEP:
            long = lengths >= length
            sums[long] = list(map(zlib.crc32, text.filter(long).cast(pa.binary()).to_pylist()))
            continue
        chosen = np.flatnonzero(lengths == length)
        starts = bounds[chosen].astype(np.intp)
        state: np.ndarray = np.full(len(chosen), 0xFFFFFFFF, np.uint32)
        for at in range(length):
            state = _CRC.take(content[at:].take(starts) ^ state.astype(np.uint8)) ^ (state >> 8)
        sums[chosen] = ~state
    return sums


def parse_integers(text: pa.StringArray) -> tuple[pa.Int64Array, np.ndarray]:
    """Null where a value is no int64, and where it is one."""
    digits = pc.if_else(pc.match_substring_regex(text, r"^-?[0-9]{1,30}$"), text, None).cast(pa.decimal128(38))
    fits = pc.and_(pc.greater_equal(digits, -(2**63)), pc.less_equal(digits, 2**63 - 1)).fill_null(False)
    return pc.if_else(fits, digits, None).cast(pa.int64()), fits.to_numpy(zero_copy_only=False)


class IntegerIds:
    """Looks integers up in a vocabulary, as if they were text."""

    def __init__(self, vocabulary: pa.StringArray) -> None:
        integers, _ = parse_integers(vocabulary)
        spelled = pc.equal(integers.cast(pa.string()), vocabulary).fill_null(False)  # 007 is not 7.
        self._values = integers.filter(spelled)
        self._ids = np.append(np.flatnonzero(spelled.to_numpy(zero_copy_only=False)) + 1, UNKNOWN)
        self._missing = pc.index(vocabulary, "").as_py() + 1
        self._table: np.ndarray | None = None
        values = self._values.to_numpy()
        if len(values) and (span := int(values.max()) - int(values.min())) < min(_WIDEST_SPAN, 64 * len(values)):
            self._lowest, self._table = values.min(), np.full(span + 2, UNKNOWN, np.int32)
            self._table[values[::-1] - self._lowest] = self._ids[-2::-1]  # Of two equal values, the first counts.

    def find(self, integers: pa.Int64Array) -> pa.Int64Array:
        if self._table is None:
            ids = self._ids.take(pc.index_in(integers, self._values).fill_null(-1).to_numpy())
        else:
            places = (integers.fill_null(0).to_numpy() - self._lowest).view(np.uint64)
            ids = self._table.take(np.minimum(places, len(self._table) - 1).view(np.int64)).astype(np.int64)
        if integers.null_count:
            ids[integers.is_null().to_numpy(zero_copy_only=False)] = self._missing
        return pa.array(ids)
