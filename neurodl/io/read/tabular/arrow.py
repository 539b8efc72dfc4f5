"""Conversion of Arrow arrays to `CellColumn`s, whole or in batches on a thread pool.

Buffers are read directly, because `to_numpy` imports pandas if it is installed.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from neurodl.io.read.content import FileContent
from neurodl.io.read.tabular.cells import CellColumn
from neurodl.io.read.tabular.dictionary_encoding import TextEncoder
from neurodl.io.read.tabular.pandas_metadata import PERIOD_EXTENSION, convert_periods
from neurodl.values.python import Duration

# A batch of this size stays in the CPU cache while its strings are dictionary-encoded.
_BATCH_ROWS = 1 << 16
_TENSOR_EXTENSIONS = ("arrow.fixed_shape_tensor", "arrow.variable_shape_tensor")


def open_native_file(content: FileContent) -> pa.NativeFile:
    return pa.OSFile(os.fsencode(content.path)) if content.data is None else pa.BufferReader(content.data)


def convert_arrow_column(column: pa.ChunkedArray, thread_count: int = 1) -> CellColumn:
    type_ = column.type
    if not len(column):
        return CellColumn([])
    extension_name = getattr(type_, "extension_name", None)
    if extension_name == PERIOD_EXTENSION:
        return convert_arrow_column(convert_periods(column.cast(pa.int64()), type_.__arrow_ext_serialize__()))
    if extension_name == "arrow.opaque":
        return CellColumn([ValueError(f"the type {type_.type_name} is not supported")] * len(column))
    if pa.types.is_string_view(type_):
        return convert_arrow_column(column.cast(pa.large_string()), thread_count)
    if _is_text(type_):
        return convert_table(pa.Table.from_arrays([column], names=[""]), thread_count)[0][0]
    if pa.types.is_dictionary(type_):
        if pa.types.is_string_view(type_.value_type):
            column = column.cast(pa.dictionary(type_.index_type, pa.large_string()))
        column = column.unify_dictionaries()
        index_chunks = [chunk.indices for chunk in column.chunks]
        codes, empty_mask = _concatenate_chunks(index_chunks, _get_numpy_dtype(type_.index_type))
        return _build_dictionary_cells(column.chunk(0).dictionary.to_pylist(), codes, empty_mask)
    if pa.types.is_date32(type_):
        days, empty_mask = _concatenate_chunks(column.chunks, "i4")
        return CellColumn(days.astype("M8[D]"), empty_mask=empty_mask)
    if pa.types.is_interval(type_):
        return CellColumn([interval and _convert_interval(*interval) for interval in column.to_pylist()])
    if _is_list(type_) or extension_name in _TENSOR_EXTENSIONS:
        with suppress(ValueError):
            return _convert_tensors(column)
    if (dtype := _get_numpy_dtype(type_)) is None:
        return CellColumn(column.to_pylist())
    numbers, empty_mask = _concatenate_chunks(column.chunks, dtype)
    return CellColumn(numbers, empty_mask=empty_mask)


def _convert_interval(months: int, days: int, nanoseconds: int) -> Duration:
    return Duration(months, timedelta(days, microseconds=nanoseconds // 1000))


def _convert_tensors(column: pa.ChunkedArray) -> CellColumn:
    non_null = column.drop_null() if column.null_count else column
    tensors = (row for chunk in non_null.chunks if len(chunk) for row in _extract_arrays(chunk))
    if not column.null_count:
        return CellColumn(list(tensors))
    return CellColumn([next(tensors) if is_valid else None for is_valid in column.is_valid().to_pylist()])


def _reshape_tensor(elements: np.ndarray, shape: Sequence[int], permutation: Sequence[int] | None) -> np.ndarray:
    return np.ascontiguousarray(elements.reshape(shape).transpose(permutation or range(len(shape))))


def _extract_arrays(chunk: pa.Array) -> list[np.ndarray] | np.ndarray:
    """Convert each tensor or nested list in `chunk` to an array. Raises ValueError unless it holds only numbers."""
    if isinstance(type_ := chunk.type, pa.FixedShapeTensorType):
        return [_reshape_tensor(row, type_.shape, type_.permutation) for row in _extract_arrays(chunk.storage)]
    if getattr(type_, "extension_name", None) in _TENSOR_EXTENSIONS:
        rows, shapes = _extract_arrays(chunk.storage.field("data")), chunk.storage.field("shape").to_pylist()
        # pyarrow exposes the parameters of this type only in its string form.
        match = re.search(r"permutation=\[([\d,]+)", str(type_))
        permutation = list(map(int, match[1].split(","))) if match else None
        return [_reshape_tensor(row, shape, permutation) for row, shape in zip(rows, shapes, strict=True)]
    dtype = _get_numpy_dtype(chunk.type)
    if chunk.null_count or not len(chunk) or not (_is_list(chunk.type) or (dtype and dtype[0] in "iuf?")):
        raise ValueError
    if dtype:
        return _view_values(chunk, np.dtype(dtype)).copy()
    items, ends = _extract_arrays(chunk.flatten()), np.cumsum([0, *chunk.value_lengths().to_pylist()])
    return [np.asarray(items[start:stop]) for start, stop in pairwise(ends.tolist())]


def convert_table(table: pa.Table, thread_count: int) -> tuple[list[CellColumn], int]:
    """Return the columns and the row count of a `table` of strings, numbers and nulls."""
    batches = [table.slice(start, _BATCH_ROWS) for start in range(0, table.num_rows, _BATCH_ROWS)]
    return collect_columns(lambda batch: batch, batches, table.schema.types, thread_count)


def collect_columns(
    load_batch: Callable[[Any], pa.Table], batches: Sequence[Any], types: Sequence[pa.DataType], thread_count: int
) -> tuple[list[CellColumn], int]:
    """Concatenate the tables that `load_batch` gives for `batches`, with only a few of them in memory at once."""
    builders = [_ColumnBuilder(type_) for type_ in types]

    def prepare_batch(batch: Any) -> tuple[int, list[list[Any]]]:
        table = load_batch(batch)
        return table.num_rows, [
            [builder.prepare_chunk(chunk) for chunk in chunks.chunks if len(chunk)]
            for builder, chunks in zip(builders, table.columns, strict=True)
        ]

    row_count = 0
    for batch_count, (batch_size, prepared) in enumerate(_map_in_order(prepare_batch, batches, thread_count), 1):
        row_count += batch_size
        for builder, chunks in zip(builders, prepared, strict=True):
            builder.reserve_capacity(row_count, row_count * len(batches) // batch_count)
            for chunk in chunks:
                builder.append_chunk(*chunk)
    return [builder.build_cells() for builder in builders], row_count


def _map_in_order(function: Callable[[Any], Any], batches: Sequence[Any], thread_count: int) -> Iterator[Any]:
    if thread_count == 1 or len(batches) < 2:
        yield from map(function, batches)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, batches, buffersize=2 * thread_count)


class _ColumnBuilder:
    """A growing column. `prepare_chunk` may run on any thread, and the other methods on only one."""

    def __init__(self, type_: pa.DataType) -> None:
        self._text_encoder = TextEncoder() if _is_text(type_) else None
        self._is_null = pa.types.is_null(type_)
        self._values = np.empty(0, dtype=_get_numpy_dtype(type_) or "i4")
        self._row_count = 0
        self._null_indices: list[np.ndarray] = []

    def prepare_chunk(self, chunk: pa.Array) -> tuple[Any, np.ndarray | None]:
        if self._is_null:
            return self._values[:0], None
        null_indices = np.flatnonzero(~_unpack_bitmap(chunk, 0)) if chunk.null_count else None
        values = self._text_encoder.look_up(chunk) if self._text_encoder else _view_values(chunk, self._values.dtype)
        return values, null_indices

    def reserve_capacity(self, required_count: int, estimated_count: int) -> None:
        if required_count > len(self._values):
            # Pages that are never written take no memory, so an overestimate is free.
            values = np.empty(estimated_count + estimated_count // 2, dtype=self._values.dtype)
            values[: self._row_count] = self._values[: self._row_count]
            self._values = values

    def append_chunk(self, prepared: Any, null_indices: np.ndarray | None) -> None:
        values = self._text_encoder.assign_codes(prepared) if self._text_encoder else prepared
        if null_indices is not None:
            self._null_indices.append(null_indices + self._row_count)
        self._values[self._row_count : self._row_count + len(values)] = values
        self._row_count += len(values)

    def build_cells(self) -> CellColumn:
        values, empty_mask = self._values[: self._row_count], None
        if not self._row_count:
            return CellColumn([])
        if self._null_indices:
            empty_mask = np.zeros(self._row_count, dtype=bool)
            empty_mask[np.concatenate(self._null_indices)] = True
        if not self._text_encoder:
            return CellColumn(values, empty_mask=empty_mask)
        texts = self._text_encoder.get_texts()
        if values.min() < 0:
            values %= len(texts)
        return _build_dictionary_cells(texts, values, empty_mask)


def _build_dictionary_cells(values: list[Any], codes: np.ndarray, empty_mask: np.ndarray | None) -> CellColumn:
    if empty_mask is None:
        return CellColumn(values, codes)
    return CellColumn([*values, None], np.where(empty_mask, np.int32(len(values)), codes))


def _is_text(type_: pa.DataType) -> bool:
    return bool(pa.types.is_string(type_) or pa.types.is_large_string(type_))


def _is_list(type_: pa.DataType) -> bool:
    return isinstance(type_, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(type_)


def _get_numpy_dtype(type_: pa.DataType) -> str | None:
    if pa.types.is_timestamp(type_) or pa.types.is_duration(type_):
        return f"{'M' if pa.types.is_timestamp(type_) else 'm'}8[{type_.unit}]"
    kinds = {"i": pa.types.is_signed_integer, "u": pa.types.is_unsigned_integer, "f": pa.types.is_floating}
    kind = next((kind for kind, is_kind in kinds.items() if is_kind(type_)), None)
    return f"{kind}{type_.byte_width}" if kind else "?" if pa.types.is_boolean(type_) else None


def _concatenate_chunks(chunks: list[pa.Array], dtype: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    chunks = [chunk for chunk in chunks if len(chunk)]
    values = np.concatenate([_view_values(chunk, np.dtype(dtype)) for chunk in chunks])
    if not any(chunk.null_count for chunk in chunks):
        return values, None
    valid = [_unpack_bitmap(chunk, 0) if chunk.null_count else np.ones(len(chunk), dtype=bool) for chunk in chunks]
    return values, ~np.concatenate(valid)


def _view_values(chunk: pa.Array, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return _unpack_bitmap(chunk, 1)
    return np.frombuffer(chunk.buffers()[1], dtype, chunk.offset + len(chunk))[chunk.offset :]


def _unpack_bitmap(chunk: pa.Array, buffer_index: int) -> np.ndarray:
    byte_offset, bit_offset = divmod(chunk.offset, 8)
    packed = np.frombuffer(chunk.buffers()[buffer_index], np.uint8)[byte_offset:]
    return np.unpackbits(packed, count=bit_offset + len(chunk), bitorder="little")[bit_offset:].view(bool)
