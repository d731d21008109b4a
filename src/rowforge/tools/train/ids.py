"""Turns whole columns into ids, without a Python step for each value."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

UNKNOWN = 0  # The id of every value that is not in the vocabulary.

_WIDEST_SPAN = 1 << 22  # Of integers that get a direct table.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, which spreads regular ids evenly.
_LAST = pa.scalar(-1, pa.int32())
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
        values, firsts = np.unique(integers.filter(spelled).to_numpy(), return_index=True)
        ids = np.flatnonzero(spelled.to_numpy(zero_copy_only=False))[firsts] + 1
        close = len(values) and int(values[-1]) - int(values[0]) < min(_WIDEST_SPAN, 64 * len(values))
        self._table = _DirectTable(values, ids) if close else _HashTable(values, ids)
        self._missing = pc.index(vocabulary, "").as_py() + 1

    def find(self, integers: pa.Int64Array) -> pa.Int64Array:
        ids = self._table.find((integers.fill_null(0) if integers.null_count else integers).to_numpy())
        if integers.null_count:
            ids[integers.is_null().to_numpy(zero_copy_only=False)] = self._missing
        return pa.array(ids)


class _DirectTable:
    def __init__(self, values: np.ndarray, ids: np.ndarray) -> None:
        self._lowest, self._ids = values[0], np.full(values[-1] - values[0] + 2, UNKNOWN, np.int32)
        self._ids[values - self._lowest] = ids

    def find(self, values: np.ndarray) -> np.ndarray:
        places = np.minimum((values - self._lowest).view(np.uint64), len(self._ids) - 1)
        return self._ids.take(places.view(np.int64)).astype(np.int64)


class _HashTable:
    """Arrow's `index_in` builds its table anew for each batch, so it gets only the few values that collide here."""

    def __init__(self, values: np.ndarray, ids: np.ndarray) -> None:
        self._bits = len(values).bit_length() + 2
        self._ids = np.full(1 << self._bits, UNKNOWN, np.int32)
        self._ids[self._slots(values)] = ids
        self._values = np.zeros(ids.max(initial=UNKNOWN) + 1, np.int64)
        self._values[ids] = values
        left_out = self._ids[self._slots(values)] != ids
        self._other_values, self._other_ids = pa.array(values[left_out]), np.append(ids[left_out], UNKNOWN)

    def _slots(self, values: np.ndarray) -> np.ndarray:
        slots = values.view(np.uint64) * _GOLDEN
        slots >>= np.uint64(64 - self._bits)
        return slots.view(np.int64)

    def find(self, values: np.ndarray) -> np.ndarray:
        ids = self._ids.take(self._slots(values)).astype(np.int64)
        if len(others := np.flatnonzero(self._values.take(ids) != values)):
            places = pc.coalesce(pc.index_in(values.take(others), self._other_values), _LAST)
            ids[others] = self._other_ids.take(places.to_numpy())
        return ids
