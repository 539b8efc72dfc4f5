"""Detecting and dropping a totals row below a table, which would double every sum if it were read as data."""

import re

import numpy as np
from msgspec import structs

from neurodl.errors import DataError
from neurodl.io.read.tabular.grid import CellGrid

_TOTAL_LABEL = (
    r"(?i)\W*(?:(?:grand |sub)?total(?:s|e|en)?|sum|summe|gesamt\w*|suma|somme"
    r"|итого|合[計计]|[總总総][計计])(?!\w).*"
)


def drop_footer(grid: CellGrid) -> CellGrid:
    """Remove the last row, which is in `grid.row_errors` if it has the wrong number of fields."""
    if grid.row_errors and (not grid.row_count or grid.row_errors[-1][0] > grid.get_row_number(grid.row_count - 1)):
        return structs.replace(grid, row_errors=grid.row_errors[:-1])
    row_indices = np.arange(max(grid.row_count - 1, 0))
    columns = [cells.take_rows(row_indices) for cells in grid.columns]
    return structs.replace(grid, columns=columns, row_count=len(row_indices))


def find_total_label(grid: CellGrid) -> str | None:
    """Return a cell of the last row that reads like `Total`."""
    return next((cell for cell in grid.last_row if re.fullmatch(_TOTAL_LABEL, cell)), None)


def check_total(label: str, column: np.ndarray, origin: str) -> None:
    """Raise DataError if the last value of `column` is the sum of the values before it."""
    values = column.astype(float)
    # The tolerance allows for a total of unrounded values.
    if len(values) > 1 and values[-1] and np.isclose(values[:-1].sum(), values[-1], rtol=1e-3, atol=0):
        raise DataError(
            f"{origin}, last row: the row {label!r} holds the sum of the rows above it. "
            "Set the `@file` option `footer = true` to skip it, or `footer = false` to read it as data"
        )
