"""The rows that an execution receives from files or from Python."""

import numpy as np
from msgspec import Struct


class InputRows(Struct, eq=False):
    """Columns of encoded values, which may contain duplicate rows."""

    columns: list[np.ndarray]
    size: int
    # The source of the rows in messages: a path, or "the facts passed for `edge`".
    origin: str
    # NaN for an untagged row.
    weights: np.ndarray | None = None
    # Each row's exclusion group, as any integer.
    groups: np.ndarray | None = None
    # Whether duplicate rows are separate records, as in a file, so that a `sum` must not merge them silently.
    are_records: bool = False
    # The number of leading columns that only identify a copy of the relation. Event hashes exclude them.
    copy_column_count: int = 0
    # Tags that the provenance has already created, one for each row. They replace the events of `weights`.
    tags: np.ndarray | None = None
