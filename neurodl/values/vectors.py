"""Cosine similarity between columns of tensors, computed in cache-sized blocks of unit vectors."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from neurodl.errors import DataError, Span
from neurodl.values.dictionary import ValueDictionary

# A block of this many elements stays in the CPU cache.
_BLOCK_ELEMENTS = 1 << 15


def get_tensor_arrays(dictionary: ValueDictionary, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an object array with each tensor's array, and an id for each tensor's shape."""
    arrays = np.fromiter(map(attrgetter("array"), dictionary.get_objects(codes)), dtype=object, count=len(codes))
    return arrays, ValueDictionary().intern_objects(list(map(attrgetter("shape"), arrays)))


def normalize_vectors(arrays: Sequence[np.ndarray] | np.ndarray, dtype: type) -> np.ndarray:
    """Flatten `arrays`, which have one shape, to unit vectors. A zero or infinite norm gives a row of NaN."""
    width = arrays[0].size
    if not width:
        return np.full((len(arrays), 1), np.nan, dtype=dtype)
    units: np.ndarray = np.empty((len(arrays), width), dtype=dtype)
    step = _BLOCK_ELEMENTS // width + 1
    with np.errstate(all="ignore"):
        for start in range(0, len(arrays), step):
            block = np.array(list(arrays[start : start + step]), dtype=np.float64).reshape(-1, width)
            lengths = np.sqrt(np.vecdot(block, block))
            lengths[(lengths == 0) | (lengths == np.inf)] = np.nan
            block *= 1 / lengths[:, None]
            units[start : start + step] = block
    return units


def find_shape_mismatches(dictionary: ValueDictionary, left: np.ndarray, right: np.ndarray) -> list[tuple[int, str]]:
    """Return the index of each pair of tensors whose shapes differ, with a message that names both shapes."""
    codes, tensor_indices = np.unique(np.concatenate([left, right]), return_inverse=True)
    arrays, shape_ids = get_tensor_arrays(dictionary, codes)
    left, right = tensor_indices[: len(left)], tensor_indices[len(left) :]
    return [
        (row, f"the tensors have different shapes, {arrays[left[row]].shape} and {arrays[right[row]].shape}")
        for row in (shape_ids[left] != shape_ids[right]).nonzero()[0].tolist()
    ]


def require_equal_shapes(dictionary: ValueDictionary, left: np.ndarray, right: np.ndarray, location: Span) -> None:
    if mismatches := find_shape_mismatches(dictionary, left, right):
        raise DataError(f"{location}: cannot compute a cosine: {min(message for _, message in mismatches)}")


def compute_cosines(dictionary: ValueDictionary, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the cosine of each pair of tensors, or NaN if their shapes differ or one is all zeros."""
    codes, tensor_indices = np.unique(np.concatenate([left, right]), return_inverse=True)
    left, right = tensor_indices[: len(left)], tensor_indices[len(left) :]
    arrays, shape_ids = get_tensor_arrays(dictionary, codes)
    results = np.full(len(left), np.nan)
    for shape_id in np.unique(shape_ids):
        members = shape_ids == shape_id
        units, row_by_tensor = normalize_vectors(arrays[members], np.float64), members.cumsum() - 1
        pairs = (members[left] & members[right]).nonzero()[0]
        step = _BLOCK_ELEMENTS // units.shape[1] + 1
        for start in range(0, len(pairs), step):
            block = pairs[start : start + step]
            results[block] = np.vecdot(units[row_by_tensor[left[block]]], units[row_by_tensor[right[block]]])
    return results.clip(-1, 1)
