"""`CellGrid`, the result of every table reader: the unconverted cells that a relation takes from one file."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from msgspec import Struct

from neurodl.io.read.tabular.cells import CellColumn
from neurodl.io.read.tabular.headers import ColumnSelection


class CellGrid(Struct, eq=False):
    selection: ColumnSelection
    # One column for each of `selection.all_indices`.
    columns: list[CellColumn]
    row_count: int
    header: Sequence[str] | None
    # Maps a row's index to its one-based number in the file.
    get_row_number: Callable[[int], int] = lambda row: row + 1
    # The (row number, reason) pairs of the rows that the reader rejected.
    row_errors: Sequence[tuple[int, str]] = ()
    # Whether `1.200` may have a thousands separator instead of a decimal point.
    has_ambiguous_points: bool = False
    # Whether the format has only text cells, as CSV does.
    is_untyped: bool = False
    # Whether None is a null, which a plain String column rejects. Otherwise it is an empty cell.
    has_nulls: bool = True
    # Whether "" is the empty string in a `String?` column. Otherwise it is an empty cell, and so a null.
    has_empty_strings: bool = True
    # All cells of the last row, in a format that may have a totals row.
    last_row: Sequence[str] = ()
    # Text to append to the error of the row with a given number.
    get_hint: Callable[[int], str] = lambda number: ""


def transpose_rows(rows: Sequence[Any], keys: Sequence[int]) -> list[CellColumn]:
    return [CellColumn(list(map(itemgetter(key), rows))) for key in keys]


def format_width_error(actual_width: int, expected_width: int) -> str:
    return f"expected {expected_width} field{'s' * (expected_width != 1)}, got {actual_width}"
