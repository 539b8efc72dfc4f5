"""`Table`: rows stored column by column, with an optional provenance tag for each row."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

# `JoinIndex` and `RowIdMap` store row indices in 32 bits.
MAX_ROWS = 2**31 - 2


class TooManyRowsError(Exception):
    """An index would have more than `MAX_ROWS` rows."""


class Table(Struct, eq=False):
    """`size` rows, as one array of codes per column. `tags` is None if every row is certain."""

    columns: list[np.ndarray]
    size: int
    tags: np.ndarray | None = None

    @staticmethod
    def create_empty(width: int) -> Table:
        return Table([np.empty(0, dtype=np.int64)] * width, 0)

    def slice_rows(self, start: int, stop: int) -> Table:
        tags = None if self.tags is None else self.tags[start:stop]
        return Table([column[start:stop] for column in self.columns], stop - start, tags)

    def take_rows(self, rows: np.ndarray) -> Table:
        tags = None if self.tags is None else self.tags[rows]
        return Table([column[rows] for column in self.columns], len(rows), tags)


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate one or more tables. Either all of them have tags, or none has."""
    if len(tables) == 1:
        return tables[0]
    columns = [np.concatenate(chunks) for chunks in zip(*(table.columns for table in tables), strict=True)]
    tags = [table.tags for table in tables if table.tags is not None]
    return Table(columns, sum(table.size for table in tables), np.concatenate(tags) if tags else None)
