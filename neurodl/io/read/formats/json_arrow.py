"""Parsing flat JSON objects into columns with Arrow, block by block, without a Python object per row.

The JSON reader uses this for large files, after it has chosen the keys to read from a sample of the records.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from neurodl.foreign.attribute import Column
from neurodl.io.read.content import FileContent
from neurodl.io.read.tabular.arrow import collect_columns
from neurodl.io.read.tabular.cells import CellColumn
from neurodl.runtime.execution import Execution
from neurodl.values.types import FLOATS

_MAX_BLOCK_BYTES = 2**31 - 2**10
# Where a list is split into blocks. A match inside a string gives a block that fails to parse.
_ITEM_END = rb"\}\s*,(?=\s*\{)"
# Arrow rejects a document of a megabyte or more, and each block of a list is parsed as one document.
_LIST_BLOCK_BYTES = 900_000
_ARROW_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


def parse_flat_records(
    content: FileContent, is_list: bool, schema: pa.Schema, keys: list[str], execution: Execution
) -> tuple[list[CellColumn], int]:
    """Return the columns `keys` and the row count. Raises ValueError if a record does not match `schema`."""
    byte_count = content.size
    document_schema = pa.schema({"": pa.list_(pa.struct(schema))}) if is_list else schema
    parse_options = arrow_json.ParseOptions(document_schema, newlines_in_values=True, unexpected_field_behavior="error")

    def parse_block(block: tuple[int, int]) -> pa.Table:
        execution.check_limits(f"reading {content.origin}")
        data = content.read(*block)
        if is_list:
            data = b'{"":%b%b}' % (b"[" if block[0] else b"", data[:-1] + b"]" if block[1] < byte_count else data)
        read_options = arrow_json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, _MAX_BLOCK_BYTES))
        table = arrow_json.read_json(pa.BufferReader(data), read_options, parse_options)
        if is_list:
            (lists,) = table.column(0).chunks
            if len(lists) != 1 or lists.values.null_count:
                raise ValueError("expected one list of objects")
            table = pa.Table.from_struct_array(lists.values)
        return table.select(keys)

    blocks = content.split_blocks(0, _ITEM_END, _LIST_BLOCK_BYTES) if is_list else content.split_blocks()
    types = [schema.field(key).type for key in keys]
    try:
        columns, row_count = collect_columns(parse_block, blocks, types, execution.options.threads or pa.cpu_count())
    except pa.ArrowException as error:
        raise ValueError(error) from None
    arrays = (cells.values for cells in columns if isinstance(cells.values, np.ndarray))
    if any(values.dtype.kind == "f" and not np.isfinite(values).all() for values in arrays):
        raise ValueError("a number is NaN or infinite")
    return columns, row_count


def infer_schema(records: list[dict[str, Any]], keys: list[str], columns: Sequence[Column]) -> pa.Schema:
    """Return the schema of `records`, whose `keys` are read into `columns`. Raises ValueError if they are not flat."""
    classes_by_key: dict[str, set[type]] = {}
    for record in records:
        for key, value in record.items():
            classes_by_key.setdefault(key, set()).add(type(value))
    types = {}
    for key, classes in classes_by_key.items():
        classes -= {type(None), int} if float in classes else {type(None)}
        if len(classes) != 1 or not classes <= _ARROW_TYPES.keys():
            raise ValueError(f"the values of {key!r} do not have one scalar type")
        types[key] = _ARROW_TYPES[classes.pop()]
    for key, column in zip(keys, columns, strict=False):
        if column.type in FLOATS and types[key] == pa.int64():
            types[key] = pa.float64()
        elif column.type not in FLOATS and types[key] == pa.float64():
            raise ValueError(f"as floats, large integers of {key!r} would lose digits")
    return pa.schema(types)
