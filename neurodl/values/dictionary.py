"""Dictionary encoding, and the conversions between the three representations that `neurodl.values` defines.

*Constants* are Python objects, *values* are the arrays that expressions compute on, and *encoded* columns are the
integer arrays that relations store.
"""

import threading
from bisect import bisect
from collections.abc import Sequence
from itertools import count, repeat
from typing import Any

import numpy as np

from neurodl.values.types import MEAN_MONTH, MONTH, RANGES, TEXTS, Type

INTERNED_TYPES = TEXTS | {Type.TENSOR}
# These types exceed 64 bits. A value in [-2**62, 2**62) encodes itself, and any other is 2**62 plus its code.
WIDE_TYPES = frozenset({Type.I128, Type.U128, Type.DATETIME, Type.DURATION})
_INLINE_LIMIT = 2**62
# These types use all 64 bits, so a negative encoded value represents a value of 2**63 or more.
_UINT64_TYPES = frozenset({Type.U64, Type.USIZE, Type.ENTITY})
# The number of objects per C-level call, during which Ctrl-C and the limits cannot interrupt.
_BATCH_SIZE = 2**17
# The number of objects per batch that are sampled to choose the splitters of a sample sort.
_SAMPLES_PER_BATCH = 32


def build_integer_array(constants: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return an int64 array if all `constants` fit, else an object array."""
    try:
        return np.array(constants, dtype=np.int64)
    except OverflowError:
        return np.array(constants, dtype=object)


def find_out_of_range(values: np.ndarray, type_: Type) -> np.ndarray | None:
    """Return a mask of the `values` that `type_` cannot store, or None if there are none."""
    limits = RANGES.get(type_)
    if limits is None or not len(values):
        return None
    low, high = limits
    if values.dtype == np.int32 and low <= -(2**31) and high >= 2**31 - 1:
        return None
    if low <= int(values[values.argmin()]) and int(values[values.argmax()]) <= high:
        return None
    return (values < low) | (values > high)


def get_duration_lengths(durations: np.ndarray) -> np.ndarray:
    """Convert Durations to nanoseconds, at `MEAN_MONTH` for each month."""
    if durations.dtype != object:
        return durations
    return durations - (durations + MONTH // 2) // MONTH * (MONTH - MEAN_MONTH)


def get_duration_sort_keys(durations: np.ndarray) -> np.ndarray:
    """Return Python ints that order Durations by length, and those of equal length by their months."""
    durations = durations.astype(object)
    return get_duration_lengths(durations) * 2**33 + (durations + MONTH // 2) // MONTH


def _argsort_objects(objects: np.ndarray) -> np.ndarray:
    """Return the sorting permutation. A large array uses a sample sort, so that no `sorted` call runs for long."""
    if len(objects) <= 4 * _BATCH_SIZE:
        return np.array(sorted(range(len(objects)), key=objects.tolist().__getitem__), dtype=np.int64)
    splitters = sorted(objects[:: _BATCH_SIZE // _SAMPLES_PER_BATCH])[_SAMPLES_PER_BATCH::_SAMPLES_PER_BATCH]
    batches = np.array_split(objects, len(objects) // _BATCH_SIZE)
    buckets = np.concatenate([np.fromiter(map(bisect, repeat(splitters), batch), int) for batch in batches])
    members = np.split(buckets.argsort(kind="stable"), np.bincount(buckets).cumsum()[:-1])
    return np.concatenate([rows[_argsort_objects(objects[rows])] for rows in members])


class ValueDictionary:
    """Assigns consecutive codes, from 0, to distinct strings, tensors and integers too large to encode inline."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = {}
        self._objects = np.empty(16, dtype=object)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._codes)

    def intern_objects(self, objects: Sequence[Any]) -> np.ndarray:
        """Return the code of each of `objects`, adding the new ones. Thread-safe."""
        code_by_object, size = self._codes, len(objects)
        if size > _BATCH_SIZE:
            batches = (objects[offset : offset + _BATCH_SIZE] for offset in range(0, size, _BATCH_SIZE))
            return np.concatenate(list(map(self.intern_objects, batches)))
        with self._lock:
            start = len(code_by_object)
            # One pass suffices if all objects are known or all are new. Otherwise the new codes have gaps to close.
            codes = np.fromiter(map(code_by_object.setdefault, objects, count(start)), dtype=np.int64, count=size)
            if (stop := len(code_by_object)) == start:
                return codes
            if stop > len(self._objects):
                self._objects = np.concatenate([self._objects[:start], np.empty(stop, dtype=object)])
            new_objects = np.fromiter(objects, dtype=object, count=size)
            if stop - start < size:
                is_first = codes == np.arange(start, start + size)
                new_objects, is_new = new_objects[is_first], codes >= start
                code_by_object.update(zip(new_objects.tolist(), range(start, stop), strict=True))
                codes[is_new] = is_first.cumsum()[codes[is_new] - start] + (start - 1)
            self._objects[start:stop] = new_objects
        return codes

    def get_objects(self, codes: np.ndarray) -> np.ndarray:
        return self._objects[codes]

    def from_constants(self, constants: Sequence[Any], type_: Type) -> np.ndarray:
        """Convert constants to a column of values."""
        if type_ in INTERNED_TYPES:
            return self.intern_objects(constants)
        if type_ in RANGES:
            return build_integer_array(constants)
        with np.errstate(over="ignore"):
            return np.array(constants, dtype={Type.BOOL: bool, Type.F32: np.float32}.get(type_, np.float64))

    def to_constants(self, values: np.ndarray, type_: Type) -> list[Any]:
        return (self.get_objects(values) if type_ in INTERNED_TYPES else values).tolist()

    def encode_values(self, values: np.ndarray, type_: Type) -> np.ndarray:
        """Convert a column of values to its int encoding. `values` must fit `type_`: see `find_out_of_range`."""
        if type_ in WIDE_TYPES:
            large_mask = (values < -_INLINE_LIMIT) | (values >= _INLINE_LIMIT)
            encoded = np.where(large_mask, 0, values).astype(np.int64)
            if large_mask.any():
                encoded[large_mask] = self.intern_objects(values[large_mask].tolist()) + _INLINE_LIMIT
            return encoded
        if values.dtype.kind == "i":
            return values
        if type_ is Type.F32 or type_ is Type.F64:
            # Adding zero turns -0.0 into 0.0, so that equal floats have equal bits.
            floats, bits = ("f4", "i4") if type_ is Type.F32 else ("f8", "i8")
            return (values.astype(floats, copy=False) + 0.0).view(bits)
        if type_ in _UINT64_TYPES:
            return values.astype(np.uint64, copy=False).view(np.int64)
        return values.astype(np.int64)

    def decode_values(self, encoded: np.ndarray, type_: Type) -> np.ndarray:
        if type_ is Type.F32:
            return encoded.astype(np.int32, copy=False).view(np.float32)
        if type_ is Type.BOOL:
            return encoded.astype(bool)
        encoded = encoded.astype(np.int64, copy=False)
        if type_ is Type.F64:
            return encoded.view(np.float64)
        if type_ in _UINT64_TYPES and len(encoded) and encoded[encoded.argmin()] < 0:
            return encoded.view(np.uint64)
        if type_ in WIDE_TYPES and len(encoded) and encoded[encoded.argmax()] >= _INLINE_LIMIT:
            large_mask = encoded >= _INLINE_LIMIT
            values = encoded.astype(object)
            values[large_mask] = self.get_objects(encoded[large_mask] - _INLINE_LIMIT)
            return values
        return encoded

    def encode_constants(self, constants: Sequence[Any], type_: Type) -> np.ndarray:
        return self.encode_values(self.from_constants(constants, type_), type_)

    def decode_constants(self, encoded: np.ndarray, type_: Type) -> list[Any]:
        return self.to_constants(self.decode_values(encoded, type_), type_)

    def get_comparable_values(self, values: np.ndarray, type_: Type) -> np.ndarray:
        """Return an array on which `<` gives the order of `values`. Python compares strings by code point."""
        if type_ in TEXTS:
            return self.get_objects(values)
        return get_duration_lengths(values) if type_ is Type.DURATION else values

    def get_sort_keys(self, encoded: np.ndarray, type_: Type) -> np.ndarray:
        """Return signed integers in the order of the values. Keys from different calls are not comparable."""
        if type_ in INTERNED_TYPES:
            used_mask = np.zeros(len(self), dtype=bool)
            used_mask[encoded] = True
            codes = used_mask.nonzero()[0]
            ranks = np.empty(len(used_mask), dtype=np.int64)
            ranks[codes[_argsort_objects(self.get_objects(codes))]] = np.arange(len(codes))
            return ranks[encoded]
        if type_ is Type.F32 or type_ is Type.F64:
            # Negative floats sort backwards as integers, unless their other bits are flipped.
            keys = np.right_shift(encoded, 63, dtype=np.int64)
            keys &= 2**31 - 1 if type_ is Type.F32 else 2**63 - 1
            keys ^= encoded
            return keys
        if type_ in WIDE_TYPES or type_ in _UINT64_TYPES:
            values = self.decode_values(encoded, type_)
            if values.dtype == np.uint64:
                return encoded ^ np.int64(-(2**63))
            if values.dtype == object:
                keys = get_duration_sort_keys(values) if type_ is Type.DURATION else values
                return np.unique(keys, return_inverse=True)[1]
        return encoded
