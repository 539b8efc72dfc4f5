"""Vectorized text output: turns columns into lines without a Python call per row.

A line is a sequence of fragments. For a block of rows, each fragment gives a matrix with one row of UTF-8 bytes per
line, padded with `PAD`, a byte that UTF-8 never uses. Joining the matrices and deleting the padding leaves the text.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import msgspec
import numpy as np
from msgspec import Struct

from neurodl.columns.groups import get_bounds

PAD = 0xFF
# Replaces a text of more than `_MAX_INLINE_BYTES` bytes, which would widen every row of its matrix.
_LONG_TEXT_MARKER = b"\xfe"
_MAX_INLINE_BYTES = 63
_BLOCK_ROWS = 1 << 15


class LineFragment(Struct):
    get_matrix: Callable[[slice], np.ndarray]
    # Gives each row's text if its matrix row holds `_LONG_TEXT_MARKER`, and None otherwise.
    get_long_texts: Callable[[slice], np.ndarray] | None = None


def render_lines(fragments: Sequence[LineFragment | str], line_count: int, separator: str = "") -> Iterator[bytes]:
    """Yield `line_count` lines, joined by `separator`, in blocks. A `str` fragment is the same on every line."""
    layout = [_to_fragment(fragment) for fragment in (*fragments, separator) if fragment != ""]
    for start in range(0, line_count, _BLOCK_ROWS):
        rows = slice(start, min(start + _BLOCK_ROWS, line_count))
        matrices = [fragment.get_matrix(rows) for fragment in layout]
        # With a structured dtype, NumPy copies each matrix row as one item instead of byte by byte.
        block = np.empty(rows.stop - start, dtype=[("", f"V{matrix.shape[1]}") for matrix in matrices])
        for field, matrix in zip(block.dtype.names or (), matrices, strict=True):
            block[field] = matrix.view(block.dtype[field])[:, 0]
        text = block.tobytes().translate(None, bytes([PAD]))
        if long_texts := [fragment.get_long_texts(rows) for fragment in layout if fragment.get_long_texts]:
            cells = np.column_stack(long_texts).ravel()
            chunks = [b""] * (2 * text.count(_LONG_TEXT_MARKER) + 1)
            chunks[::2], chunks[1::2] = text.split(_LONG_TEXT_MARKER), cells[cells.astype(bool)].tolist()
            text = b"".join(chunks)
        yield text[: -len(separator)] if separator and rows.stop == line_count else text


def interleave_separator(fragments: Sequence[LineFragment | str], separator: str) -> list[LineFragment | str]:
    return [item for fragment in fragments for item in (separator, fragment)][1:]


def build_text_fragment(distinct: Sequence[str], codes: np.ndarray) -> LineFragment:
    """Write `distinct[code]` for each of `codes`."""
    encoded = np.array([text.encode(errors="backslashreplace") for text in distinct], dtype=object)
    is_long = np.fromiter(map(len, encoded), dtype=np.int64, count=len(encoded)) > _MAX_INLINE_BYTES
    table = _pad_cells(np.where(is_long, _LONG_TEXT_MARKER, encoded).tolist())
    fragment = LineFragment(lambda rows: table.take(codes[rows], axis=0))
    if is_long.any():
        encoded[~is_long] = None
        fragment.get_long_texts = lambda rows: encoded[codes[rows]]
    return fragment


def build_integer_fragment(values: np.ndarray) -> LineFragment:
    """Write 32-bit or 64-bit integers in decimal, with one table look-up per group of four digits."""
    low, high = get_bounds(values)
    group_count = -(-len(str(max(-low, high))) // 4)
    unsigned = np.uint32 if max(-low, high) < 2**32 else np.uint64

    def get_matrix(rows: slice) -> np.ndarray:
        block = values[rows]
        digit_groups = np.empty((len(block), group_count + (low < 0)), dtype="<u4")
        if low < 0:
            digit_groups[:, 0] = np.where(block < 0, 0x2DFFFFFF, 0xFFFFFFFF)
            block = np.abs(block, dtype=np.int64)
        remainder: np.ndarray = block.astype(unsigned)
        for position in range(1, group_count + 1):
            quotient = remainder // 10_000
            group = (remainder - quotient * 10_000).astype(np.intp)
            group += (quotient == 0) * (10_000 if position == 1 else 20_000)
            digit_groups[:, -position] = _build_digit_table()[group]
            remainder = quotient
        return digit_groups.view(np.uint8)

    return LineFragment(get_matrix)


def build_float_fragment(
    values: np.ndarray, format_fallback: Callable[[float], str], keep_point: bool = False
) -> LineFragment:
    """Write the shortest digits that round-trip. `format_fallback` formats tiny, huge and non-finite values."""

    def get_matrix(rows: slice) -> np.ndarray:
        block = widen_floats(values[rows])
        text = msgspec.json.encode(block.tolist())[1:-1] + b","
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(","))
        starts = np.concatenate([[0], ends[:-1] + 1])
        lengths = ends - starts - (0 if keep_point else 2 * (block == np.floor(block)))
        magnitudes = np.abs(block)
        fallback_mask = ~((magnitudes >= 1e-4) & (magnitudes < 1e15) | (magnitudes == 0))
        if fallback_mask.any():
            fallback_texts = [format_fallback(value).encode() for value in block[fallback_mask].tolist()]
            lengths[fallback_mask] = list(map(len, fallback_texts))
            starts[fallback_mask] = len(text) + lengths[fallback_mask].cumsum() - lengths[fallback_mask]
            text += b"".join(fallback_texts)
        return gather_padded_slices(text, starts, lengths)

    return LineFragment(get_matrix)


def widen_floats(values: np.ndarray) -> np.ndarray:
    """Convert float32 to the float64 that has the same shortest digits, so that 0.1 still prints as 0.1."""
    return values.astype(bytes).astype(float) if values.dtype == np.float32 else values


def mask_fragments(mask: np.ndarray, *fragments: LineFragment | str) -> list[LineFragment]:
    """Restrict `fragments`, which must have no long texts, to the lines where `mask` is true."""

    def mask_fragment(fragment: LineFragment) -> LineFragment:
        return LineFragment(lambda rows: np.where(mask[rows, None], fragment.get_matrix(rows), np.uint8(PAD)))

    return list(map(mask_fragment, map(_to_fragment, fragments)))


def replace_lines(fragment: LineFragment, mask: np.ndarray | None, text: str) -> LineFragment:
    """Write `text` instead of `fragment`, which must have no long texts, on the lines where `mask` is true."""
    if mask is None:
        return fragment
    alternatives = mask_fragments(~mask, fragment) + mask_fragments(mask, text)
    return LineFragment(lambda rows: np.hstack([alternative.get_matrix(rows) for alternative in alternatives]))


def _to_fragment(fragment: LineFragment | str) -> LineFragment:
    if not isinstance(fragment, str):
        return fragment
    row = _pad_cells([fragment.encode()])
    return LineFragment(lambda rows: row)


def _pad_cells(cells: list[bytes]) -> np.ndarray:
    lengths = np.fromiter(map(len, cells), dtype=np.int64, count=len(cells))
    return gather_padded_slices(b"".join(cells), lengths.cumsum() - lengths, lengths)


def gather_padded_slices(text: bytes, starts: np.ndarray, lengths: np.ndarray, width: int = 0) -> np.ndarray:
    """Return a matrix with one slice of `text` per row, padded to `width`, which defaults to the longest slice."""
    width = width or int(lengths.max(initial=1))

    def gather_windows(source: bytes, offsets: np.ndarray) -> np.ndarray:
        windows = np.ndarray(len(source) - width + 1, f"V{width}", source, strides=(1,))
        return windows[offsets].view(np.uint8).reshape(len(offsets), width)

    padding = gather_windows(bytes(width) + bytes([PAD]) * width, width - lengths)
    return gather_windows(text + bytes(width), starts) | padding


@cache
def _build_digit_table() -> np.ndarray:
    """Return three tables for 0 to 9999: zero-padded, without leading zeros, and the latter with 0 left empty."""
    numbers, units = np.arange(10_000, dtype=np.int16)[:, None], np.array([1000, 100, 10, 1], dtype=np.int16)
    zero_padded = (numbers // units % 10 + ord("0")).astype(np.uint8)
    unpadded = np.where(numbers >= units, zero_padded, np.uint8(PAD))
    table = np.concatenate([zero_padded, unpadded, unpadded])
    table[10_000, -1] = ord("0")
    return table.view("<u4").ravel()
