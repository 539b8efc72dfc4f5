"""The Parquet reader. It loads only the selected columns, and keeps string columns dictionary-encoded."""

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from neurodl.errors import DataError
from neurodl.io.read.content import FileContent
from neurodl.io.read.tabular.arrow import convert_arrow_column, open_native_file
from neurodl.io.read.tabular.grid import CellGrid
from neurodl.io.read.tabular.headers import ReadSpec, find_name, select_columns
from neurodl.io.read.tabular.pandas_metadata import get_index_levels, get_value_column_names, restore_column
from neurodl.runtime.execution import Execution


def read_parquet(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:

    try:
        source = open_native_file(content)
        schema = ParquetFile(source).schema_arrow
        levels, header = get_index_levels(schema), get_value_column_names(schema)
        if len(header) < spec.width or any(find_name(list(levels), name) for name in spec.names):
            header = [*levels, *header]
        selection = select_columns(header, len(header), spec)
        names = [header[index] for index in selection.all_indices]
        stored_names = [name for name in names if name in schema.names]
        table = _read_parquet_columns(source, schema, stored_names, use_threads=execution.options.threads != 1)
        columns = [convert_arrow_column(restore_column(table, name, levels)) for name in names]
    except (pa.ArrowException, KeyError, ValueError, OverflowError) as error:
        raise DataError(f"cannot read {content.origin} as Parquet: {error}") from None
    return CellGrid(selection=selection, columns=columns, row_count=table.num_rows, header=header)


def _read_parquet_columns(source: pa.NativeFile, schema: pa.Schema, names: list[str], use_threads: bool) -> pa.Table:

    text_types = (pa.string(), pa.large_string(), pa.string_view())
    text_names = [name for name in names if schema.field(name).type in text_types]
    # In nanoseconds, the default unit, an INT96 timestamp outside the years 1678 to 2261 overflows.
    file = ParquetFile(source, read_dictionary=text_names, coerce_int96_timestamp_unit="us")
    table = file.read(names, use_threads=use_threads)
    for name in {column.path for column in file.schema if column.physical_type == "INT96"} & set(names):
        try:
            table[name].cast(schema.field(name).type)
        except pa.ArrowInvalid:
            continue
        table = table.set_column(table.column_names.index(name), name, ParquetFile(source).read([name])[name])
    return table
