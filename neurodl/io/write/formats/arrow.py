"""Conversion of a relation to an Arrow table, and the Parquet writer.

Arrays are built from raw buffers, because `pyarrow.array` and `pyarrow.compute` import pandas if it is installed.
"""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from neurodl.columns.groups import get_bounds
from neurodl.io.write import WriteOptions
from neurodl.io.write.cells import format_for_storage, format_tag, is_numeric_tensor
from neurodl.io.write.output import OutputRelation
from neurodl.values.types import BITS, FLOATS, SIGNED, Type


def write_parquet(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    import pyarrow.parquet as parquet

    (output,) = outputs
    table = _build_arrow_table(output, options)
    text_names = [field.name for field in table.schema if pa.types.is_dictionary(field.type)]
    # A stored Arrow schema makes readers load strings as categoricals, but it is the only way to mark a duration.
    has_durations = any(pa.types.is_duration(field.type) for field in table.schema)
    parquet.write_table(table, stream, use_dictionary=text_names, store_schema=has_durations)


def to_arrow(output: OutputRelation) -> pa.Table:
    table = _build_arrow_table(output, WriteOptions())
    columns = [
        column.cast(pa.large_string()) if pa.types.is_dictionary(column.type) else column for column in table.columns
    ]
    return pa.Table.from_arrays(columns, names=table.column_names)


def _build_arrow_table(output: OutputRelation, options: WriteOptions) -> pa.Table:
    """Return the rows and tags of `output` as a table whose text columns are dictionary-encoded."""
    arrays = [_convert_column(output, index, options.enum_names) for index in range(len(output.schema))]
    if output.shows_tags:
        for tags in output.get_tag_columns().values():
            if tags.dtype == object:
                arrays.append(_build_dictionary_array(list(map(format_tag, tags.tolist())), np.arange(len(tags))))
            else:
                arrays.append(_build_numeric_array(tags, valid_mask=tags == tags))
    return pa.Table.from_arrays(arrays, names=output.get_headings())


def _convert_column(output: OutputRelation, index: int, enum_names: bool) -> pa.Array:
    column, encoded = output.schema[index], output.table.columns[index]
    type_, null_mask = column.type, output.get_null_mask(index)
    valid_mask = None if null_mask is None else ~null_mask
    if BITS.get(type_, 128) < 128 and not (enum_names and column.members):
        return _build_numeric_array(encoded.astype(f"{'i' if type_ in SIGNED else 'u'}{BITS[type_] // 8}"), valid_mask)
    if type_ in FLOATS or type_ is Type.BOOL:
        return _build_numeric_array(output.dictionary.decode_values(encoded, type_), valid_mask)
    if type_ is Type.DATETIME or type_ is Type.DURATION:
        values = output.dictionary.decode_values(encoded, type_)
        for unit, nanoseconds in (("us", 1000), ("ns", 1)):
            ticks = values // nanoseconds
            low, high = get_bounds(ticks)
            if low > -(2**63) and high < 2**63 and not (values % nanoseconds).any():
                arrow_type = pa.timestamp(unit, "UTC") if type_ is Type.DATETIME else pa.duration(unit)
                return _build_numeric_array(ticks.astype(np.int64), valid_mask).view(arrow_type)
    constants, type_, codes = output.factorize_column(index, enum_names)
    if type_ is Type.TENSOR and all(map(is_numeric_tensor, constants)):
        arrays = [tensor.array for tensor in constants]
        if len({array.ndim for array in arrays}) == 1:
            return _build_list_array(arrays).take(_build_numeric_array(codes, valid_mask))
    return _build_dictionary_array([format_for_storage(constant, type_) for constant in constants], codes, valid_mask)


def _build_list_array(arrays: list[np.ndarray]) -> pa.Array:
    """Convert `arrays`, which have the same number of dimensions, to nested Arrow lists."""
    nested = _build_numeric_array(np.concatenate(arrays, axis=None))
    shapes = np.array([array.shape for array in arrays], dtype=np.int64)
    for depth in reversed(range(shapes.shape[1])):
        lengths = shapes[:, depth].repeat(shapes[:, :depth].prod(axis=1))
        nested = pa.LargeListArray.from_arrays(_build_numeric_array(np.append(0, lengths.cumsum())), nested)
    return nested


def _build_numeric_array(values: np.ndarray, valid_mask: np.ndarray | None = None) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    bitmap = None
    if valid_mask is not None and not valid_mask.all():
        bitmap = pa.py_buffer(np.packbits(valid_mask, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [bitmap, pa.py_buffer(data)])


def _build_dictionary_array(distinct: list[str], codes: np.ndarray, valid_mask: np.ndarray | None = None) -> pa.Array:
    encoded = [text.encode(errors="backslashreplace") for text in distinct]
    offsets = np.zeros(len(encoded) + 1, dtype=np.int64)
    np.cumsum(np.fromiter(map(len, encoded), dtype=np.int64, count=len(encoded)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    dictionary = pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)
    indices = _build_numeric_array(codes.astype(np.int32, copy=False), valid_mask)
    return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)
