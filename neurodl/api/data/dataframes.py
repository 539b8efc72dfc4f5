"""Adapts the tables of pandas, Polars, Arrow, DuckDB and NumPy, and dicts of columns, to one columnar interface."""

from collections.abc import Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.errors import DataError
from neurodl.io.read.tabular.cells import CellColumn
from neurodl.values.python import get_loaded_class

_SERIES_CLASSES = (("polars", "Series"), ("pyarrow", "Array"), ("pyarrow", "ChunkedArray"))
# Prefixes of the pandas and Polars dtypes that Arrow rejects, or converts to plain integers.
_NON_ARROW_DTYPE_PREFIXES = ("Object", "Int128", "UInt128", "Sparse", "interval")


class ExternalTable(Struct):
    """A table of any library, whose columns are converted only if they are used."""

    names: list[str]
    row_count: int
    columns: list[Any]
    # The number of leading columns that are the named levels of a pandas index.
    index_level_count: int = 0
    # Whether each row was a dict.
    from_dicts: bool = False

    def get_cells(self, index: int) -> CellColumn:
        column = self.columns[index]
        if isinstance(column, get_loaded_class("pandas", "Series")) and isinstance(column.dtype, np.dtype):
            column = column.to_numpy()
        if isinstance(column, np.ndarray):
            return convert_array(column)
        exports_arrow = hasattr(column, "__arrow_c_stream__") or hasattr(column, "__arrow_c_array__")
        if not exports_arrow or str(getattr(column, "dtype", "")).startswith(_NON_ARROW_DTYPE_PREFIXES):
            return CellColumn(list(column))
        import pyarrow as pa

        from neurodl.io.read.tabular.arrow import convert_arrow_column

        if isinstance(column, get_loaded_class("polars", "Series")) and "pandas.period" in str(column.dtype):
            from neurodl.io.read.tabular.pandas_metadata import restore_column

            column = restore_column(pa.table(column.to_frame()), column.name, {})
        try:
            cells = convert_arrow_column(pa.chunked_array([column] if isinstance(column, pa.Array) else column))
        except pa.ArrowException:
            # Arrow rejects categories of mixed types, for example. Converting each value reports the invalid row.
            return CellColumn(list(column))
        if cells.codes is not None:
            # Drop unused categories, which need not be valid for the column's type.
            is_used = np.bincount(cells.codes, minlength=len(cells.values)).astype(bool)
            if not is_used.all():
                used_values = [cells.values[code] for code in is_used.nonzero()[0].tolist()]
                return CellColumn(used_values, (is_used.cumsum() - 1)[cells.codes])
        return cells


def wrap_table(rows: Any) -> ExternalTable | None:
    """Wrap `rows` if it is a table or a list of dicts. Return None for rows without column names."""
    if isinstance(rows, list | tuple):
        if not rows or not all(isinstance(row, Mapping) for row in rows):
            return None
        keys = dict.fromkeys(chain.from_iterable(rows))
        columns = [[row.get(key) for row in rows] for key in keys]
        return ExternalTable(list(map(str, keys)), len(rows), columns, from_dicts=True)
    if isinstance(rows, get_loaded_class("pandas", "DataFrame")):
        return _wrap_with_index(list(map(str, rows.columns)), [column for _, column in rows.items()], rows.index)
    if isinstance(rows, get_loaded_class("pandas", "Series")):
        return _wrap_with_index([""], [rows], rows.index)
    if isinstance(rows, get_loaded_class("polars", "LazyFrame")):
        rows = rows.collect()
    if isinstance(rows, get_loaded_class("polars", "DataFrame")):
        return ExternalTable(rows.columns, len(rows), rows.get_columns())
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        return ExternalTable(list(rows.dtype.names), len(rows), [rows[name] for name in rows.dtype.names])
    if any(isinstance(rows, get_loaded_class(*name)) for name in _SERIES_CLASSES):
        return ExternalTable([""], len(rows), [rows])
    if isinstance(rows, get_loaded_class("duckdb", "DuckDBPyRelation")):
        from neurodl.io.read.formats.databases import export_duckdb_columns

        columns = export_duckdb_columns(rows)
        return ExternalTable(rows.columns, len(columns[0]), columns)
    if hasattr(rows, "__arrow_c_stream__"):
        import pyarrow as pa

        from neurodl.io.read.tabular.pandas_metadata import restore_columns

        table = pa.table(rows)
        names, columns, level_count = restore_columns(table)
        return ExternalTable(names, table.num_rows, columns, level_count)
    if isinstance(rows, Mapping):
        columns = list(rows.values())
        are_lists = all(isinstance(column, Sized) and not isinstance(column, str) for column in columns)
        if not are_lists or len(set(map(len, columns))) > 1:
            raise DataError("a dict of facts must map each column's name to a list, and all must be of one length")
        return ExternalTable(list(map(str, rows)), len(columns[0]) if columns else 0, columns)
    return None


def _wrap_with_index(names: list[str], columns: list[Any], index: Any) -> ExternalTable:
    """Prepend the named levels of the pandas `index` as columns, since `groupby` and `set_index` move columns there."""
    levels = {
        str(name): index.get_level_values(level).to_series()
        for level, name in enumerate(index.names)
        if name is not None and str(name) not in names
    }
    return ExternalTable([*levels, *names], len(index), [*levels.values(), *columns], len(levels))


def convert_array(array: np.ndarray) -> CellColumn:
    if array.dtype.kind not in "biufmM" or array.ndim > 1 or np.ma.is_masked(array):
        return CellColumn(list(array) if array.ndim > 1 else array.tolist())
    # Copy, because a result may share the memory of its input, which the caller may mutate later.
    return CellColumn(np.array(array))
