"""Hive-style partitions: a directory named `year=2029` supplies the column `year` to the files below it."""

from collections.abc import Callable
from pathlib import PurePath
from urllib.parse import unquote

import numpy as np
from msgspec import structs

from neurodl.io.read.tabular.cells import CellColumn
from neurodl.io.read.tabular.grid import CellGrid
from neurodl.io.read.tabular.headers import ReadSpec, find_name

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


def read_partitioned_grid(read_grid: Callable[[ReadSpec], CellGrid], path: PurePath, spec: ReadSpec) -> CellGrid:
    """Call `read_grid`, and add the columns of `spec` that the file lacks and its directories supply."""
    values = _get_partition_values(path, spec)
    if not values:
        return read_grid(spec)
    grid = read_grid(_remove_columns(spec, values))
    if grid.header is None and grid.row_errors and not grid.row_count:
        # Every row has another width, so the file holds the partition columns itself.
        return read_grid(spec)
    missing_values = {
        index: value for index, value in values.items() if not find_name(grid.header or (), spec.names[index])
    }
    if missing_values != values:
        grid = read_grid(_remove_columns(spec, missing_values))
    header, value_indices = list(grid.header or ()), list(grid.selection.value_indices)
    for index, value in missing_values.items():
        grid.columns.insert(index, CellColumn([value][: grid.row_count], np.zeros(grid.row_count, dtype=np.int32)))
        value_indices.insert(index, len(header) if grid.header else len(value_indices))
        header.append(spec.names[index])
    grid.selection = structs.replace(grid.selection, value_indices=value_indices)
    grid.header = grid.header and header
    return grid


def _get_partition_values(path: PurePath, spec: ReadSpec) -> dict[int, str | None]:
    """Map indices in `spec.names` to the values that the directories of `path` give them."""
    pairs = [segment.split("=", 1) for segment in path.parent.parts if "=" in segment]
    keys = [unquote(key) for key, _ in pairs]
    values: dict[int, str | None] = {}
    for index, name in enumerate(spec.options.get("keys", spec.names)):
        if key_indices := find_name(keys, name):
            value = pairs[key_indices[-1]][1]
            values[index] = None if value == _NULL_VALUE else unquote(value)
    return values


def _remove_columns(spec: ReadSpec, values: dict[int, str | None]) -> ReadSpec:
    columns = tuple(column for index, column in enumerate(spec.columns) if index not in values)
    options = dict(spec.options)
    if spec.has_explicit_names or not columns:
        option = "keys" if "keys" in options else "fields"
        options[option] = [name for index, name in enumerate(options.get(option, ())) if index not in values]
    return structs.replace(spec, columns=columns, options=options)
