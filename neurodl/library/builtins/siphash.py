"""`$hash`: SipHash-1-3 (Aumasson and Bernstein) with a zero key, vectorised across messages."""

from collections.abc import Sequence

import numpy as np

from neurodl.foreign.function import FailureKind, Function, KernelResult
from neurodl.foreign.signatures import CallSite, Generic, Signature
from neurodl.library.builtins.kernels.distinct import deduplicate_rows, scatter_results
from neurodl.values.dictionary import ValueDictionary, find_out_of_range
from neurodl.values.types import ANY, BITS, FLOATS, Type

# The hash state of this many rows fits in the CPU cache.
_BLOCK_SIZE = 8192
_INITIAL_STATE = b"somepseudorandomlygeneratedbytes"
_BIT_WIDTHS = {**BITS, Type.ENTITY: 64, Type.DATETIME: 128, Type.DURATION: 192}

# One argument's bytes for all messages, concatenated, and the number of bytes for each message.
type Fragment = tuple[bytes, np.ndarray | int]


def _hash_values(call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    rows, inverse = deduplicate_rows(arguments)
    row_count, types = len(rows[0]) if rows else 1, call_site.types[:-1]
    valid_mask = None
    for values, type_ in zip(rows, types, strict=True):
        # An integer outside its type's range has no representation in that width.
        if (overflow_mask := find_out_of_range(values, type_)) is not None:
            valid_mask = ~overflow_mask if valid_mask is None else valid_mask & ~overflow_mask
    hashes = np.empty(row_count, dtype=np.uint64)
    for start in range(0, row_count, _BLOCK_SIZE):
        count = min(row_count - start, _BLOCK_SIZE)
        fragments: list[Fragment] = [(len(rows).to_bytes(8, "little") * count, 8)]
        for values, type_ in zip(rows, types, strict=True):
            fragments.append(_serialize_column(call_site.run.dictionary, values[start : start + count], type_))
        hashes[start : start + count] = compute_siphash(fragments, count)
    return scatter_results((hashes, valid_mask), inverse)


def _serialize_column(dictionary: ValueDictionary, values: np.ndarray, type_: Type) -> Fragment:
    if type_ is Type.STRING or type_ is Type.SYMBOL:
        encoded = [text.encode(errors="surrogatepass") for text in dictionary.get_objects(values)]
        return b"\xff".join([*encoded, b""]), np.fromiter(map(len, encoded), dtype=np.int64) + 1
    if type_ is Type.CHAR:
        return "".join(dictionary.get_objects(values)).encode("utf-32-le", "surrogatepass"), 4
    if type_ is Type.TENSOR:
        digests = [tensor.digest for tensor in dictionary.get_objects(values)]
        return b"".join(digests), np.fromiter(map(len, digests), dtype=np.int64)
    if type_ in FLOATS or type_ is Type.BOOL:
        return (values + values.dtype.type(0)).tobytes(), values.itemsize
    bits = _BIT_WIDTHS[type_]
    limbs = [values >> shift for shift in range(0, bits, 64)]
    if values.dtype == object:
        limbs = [limb & (2**64 - 1) for limb in limbs]
    return np.stack([limb.astype("<u8") for limb in limbs], 1).view("u1")[:, : bits // 8].tobytes(), bits // 8


def compute_siphash(fragments: Sequence[Fragment], row_count: int) -> np.ndarray:
    """Return the hash of each message, which is the concatenation of its slices of all `fragments`."""
    words, lengths = _pack_messages(fragments, row_count)
    starts = lengths.cumsum() - lengths
    # When the messages are sorted by decreasing length, those with words left always form a prefix.
    order = (-lengths).argsort(kind="stable")
    starts, lengths = starts[order], lengths[order]
    state = np.frombuffer(_INITIAL_STATE, dtype=">u8").astype(np.uint64)[:, None].repeat(row_count, axis=1)
    for step, active_count in enumerate(np.searchsorted(-lengths, -np.arange(lengths[0])).tolist()):
        word = words[starts[:active_count] + step]
        v0, v1, v2, v3 = state[:, :active_count]
        v3 ^= word
        _apply_sipround(v0, v1, v2, v3)
        v0 ^= word
    state[2] ^= 0xFF
    for _ in range(3):
        _apply_sipround(*state)
    hashes = np.empty(row_count, dtype=np.uint64)
    hashes[order] = np.bitwise_xor.reduce(state)
    return hashes


def _pack_messages(fragments: Sequence[Fragment], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded, length-terminated messages as one array of 64-bit words, and their word counts."""
    sizes = np.empty((row_count, len(fragments) + 1), dtype=np.int64)
    totals = np.zeros(row_count, dtype=np.int64)
    for index, (_, size) in enumerate(fragments):
        sizes[:, index] = size
        totals += size
    sizes[:, -1] = 8 - totals % 8
    fragment_indices = np.arange(len(fragments) + 1, dtype=np.min_scalar_type(len(fragments)))
    fragment_ids = np.tile(fragment_indices, row_count).repeat(sizes.ravel())
    content = np.zeros(len(fragment_ids), dtype=np.uint8)
    for index, (data, _) in enumerate(fragments):
        content[fragment_ids == index] = np.frombuffer(data, dtype=np.uint8)
    lengths = totals // 8 + 1
    content[lengths.cumsum() * 8 - 1] = totals.astype(np.uint8)
    return content.view("<u8"), lengths


def _apply_sipround(v0: np.ndarray, v1: np.ndarray, v2: np.ndarray, v3: np.ndarray) -> None:
    _add_rotate_xor(v0, v1, 13)
    _rotate_left(v0, 32)
    _add_rotate_xor(v2, v3, 16)
    _add_rotate_xor(v0, v3, 21)
    _add_rotate_xor(v2, v1, 17)
    _rotate_left(v2, 32)


def _add_rotate_xor(total: np.ndarray, other: np.ndarray, bits: int) -> None:
    total += other
    _rotate_left(other, bits)
    other ^= total


def _rotate_left(words: np.ndarray, bits: int) -> None:
    carried = words >> (64 - bits)
    words <<= bits
    words |= carried


HASH = Function(
    "$hash",
    (Signature((), Type.U64, rest=Generic("", ANY)),),
    _hash_values,
    "SipHash-1-3 of the arguments, with a zero key: the same in every run and on every machine",
    failure_kind=FailureKind.ARITHMETIC,
)
