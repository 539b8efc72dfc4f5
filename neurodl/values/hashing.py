"""Content hashing of rows with SplitMix64. A hash depends only on values, never on dictionary codes."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from neurodl.values.dictionary import INTERNED_TYPES, WIDE_TYPES, ValueDictionary
from neurodl.values.tensor import Tensor
from neurodl.values.types import TEXTS, Type


def hash_rows(
    dictionary: ValueDictionary, columns: Sequence[np.ndarray], types: Sequence[Type], row_count: int, seed: int
) -> np.ndarray:
    """Return a uint64 hash for each row of the encoded `columns`."""
    hashes = apply_splitmix64(np.array([seed % 2**64], dtype=np.uint64))
    for encoded, type_ in zip(columns, types, strict=True):
        hashes = apply_splitmix64(hashes ^ _get_hash_inputs(dictionary, encoded.astype(np.int64, copy=False), type_))
    return hashes if len(hashes) == row_count else hashes.repeat(row_count)


def get_hash_sort_keys(dictionary: ValueDictionary, encoded: np.ndarray, type_: Type, seed: int) -> np.ndarray:
    """Return int64 keys that sort a column in a seeded random order, which depends only on its values.

    `any` and an unordered `limit` sort rows lexicographically by these keys. Unlike a hash of the whole row, that
    order ranks candidates by their leading columns before a model has computed the others.
    """
    return hash_rows(dictionary, [encoded], [type_], len(encoded), seed).view(np.int64)


def get_quick_sort_keys(
    dictionary: ValueDictionary, columns: Sequence[np.ndarray], types: Sequence[Type], row_count: int, seed: int
) -> np.ndarray:
    """Like `hash_rows`, but int64, and with CRC-32 for texts. It is faster, and suits orders that tolerate ties."""
    from zlib import crc32

    columns, types = list(columns), list(types)
    for index in (index for index, type_ in enumerate(types) if type_ in TEXTS):
        codes, inverse = np.unique(columns[index], return_inverse=True)
        contents = map(str.encode, dictionary.get_objects(codes).tolist(), repeat("utf-8"), repeat("surrogatepass"))
        columns[index], types[index] = np.fromiter(map(crc32, contents), np.int64, len(codes))[inverse], Type.I64
    return hash_rows(dictionary, columns, types, row_count, seed).view(np.int64)


def compute_fingerprints(objects: Sequence[Any]) -> np.ndarray:
    """Return a 64-bit BLAKE2b digest of each string, tensor or integer."""
    from hashlib import blake2b

    contents = (
        item.digest if isinstance(item, Tensor) else str(item).encode(errors="surrogatepass") for item in objects
    )
    return np.frombuffer(b"".join([blake2b(content, digest_size=8).digest() for content in contents]), "<u8")


def _get_hash_inputs(dictionary: ValueDictionary, encoded: np.ndarray, type_: Type) -> np.ndarray:
    """Return a uint64 for each value: its own bits if it fits in 64, else its fingerprint."""
    if type_ in INTERNED_TYPES:
        if len(encoded) == 1:
            return compute_fingerprints(dictionary.decode_constants(encoded, type_))
        distinct, inverse = np.unique(encoded, return_inverse=True)
        return compute_fingerprints(dictionary.decode_constants(distinct, type_))[inverse]
    if type_ in WIDE_TYPES and (values := dictionary.decode_values(encoded, type_)).dtype == object:
        large_mask = (values < -(2**63)) | (values >= 2**63)
        encoded = np.where(large_mask, 0, values).astype(np.int64)
        encoded[large_mask] = compute_fingerprints(values[large_mask].tolist()).view(np.int64)
    return encoded.view(np.uint64)


def apply_splitmix64(state: np.ndarray) -> np.ndarray:
    """One step of SplitMix64, in place: a bijection in which each bit affects all others."""
    state += 0x9E3779B97F4A7C15
    state ^= state >> 30
    state *= 0xBF58476D1CE4E5B9
    state ^= state >> 27
    state *= 0x94D049BB133111EB
    state ^= state >> 31
    return state
