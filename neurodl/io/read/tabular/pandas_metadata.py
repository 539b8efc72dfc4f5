"""Restores the index and the period columns that pandas records in the metadata of an Arrow table."""

import json
from collections.abc import Mapping

import pyarrow as pa

from neurodl.errors import DataError

PERIOD_EXTENSION = "pandas.period"


def get_index_levels(schema: pa.Schema) -> dict[str, range | None]:
    """Map the name of each named index level to its range, or to None if it is stored as a column."""
    levels: dict[str, range | None] = {}
    for level in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(level, str):
            if level in schema.names and not level.startswith("__index_level_"):
                levels[level] = None
        elif level.get("name") is not None and str(level["name"]) not in schema.names:
            levels[str(level["name"])] = range(level["start"], level["stop"], level["step"])
    return levels


def get_value_column_names(schema: pa.Schema) -> list[str]:
    levels = get_index_levels(schema)
    return [name for name in schema.names if name not in levels and not name.startswith("__index_level_")]


def restore_column(table: pa.Table, name: str, levels: Mapping[str, range | None]) -> pa.ChunkedArray:
    """Return the column or index level `name`, where `levels` is the result of `get_index_levels`."""
    if (index_range := levels.get(name)) is not None:
        if len(index_range) != table.num_rows:
            raise ValueError(f"the pandas index `{name}` has {len(index_range)} values for {table.num_rows} rows")
        return pa.chunked_array([pa.arange(index_range.start, index_range.stop, index_range.step)])
    # Unless pandas has registered the extension type, it survives only as field metadata.
    metadata = table.field(name).metadata or {}
    if metadata.get(b"ARROW:extension:name") == PERIOD_EXTENSION.encode():
        return convert_periods(table[name], metadata[b"ARROW:extension:metadata"])
    return table[name]


def restore_columns(table: pa.Table) -> tuple[list[str], list[pa.ChunkedArray], int]:
    """Return the names and the columns of `table`, index levels first, and the number of those levels."""
    if len(set(table.column_names)) < table.num_columns:
        return table.column_names, table.columns, 0
    # Slicing or filtering a table keeps its metadata, which then describes other rows.
    levels = {
        name: index_range
        for name, index_range in get_index_levels(table.schema).items()
        if index_range is None or len(index_range) == table.num_rows
    }
    names = [*levels, *get_value_column_names(table.schema)]
    return names, [restore_column(table, name, levels) for name in names], len(levels)


def convert_periods(ordinals: pa.ChunkedArray, serialized_type: bytes) -> pa.ChunkedArray:
    """Return the timestamp at which each period starts."""
    try:
        import pandas as pd
    except ImportError:
        raise DataError("reading a column of pandas periods needs pandas: `pip install pandas`") from None
    frequency = json.loads(serialized_type)["freq"]
    periods = pd.PeriodIndex.from_ordinals(ordinals.fill_null(pd.NaT.value).to_numpy(), freq=frequency)
    return pa.chunked_array([pa.array(periods.start_time)])
