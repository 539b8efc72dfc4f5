"""A vectorised memo table: it stores the output rows of a batch function for each distinct input row."""

from collections.abc import Callable, Sequence

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import concatenate_ranges
from neurodl.columns.row_sets import RowIdMap, sort_unique_keys
from neurodl.columns.table import Table

# For each output row, the index of its input row, in ascending order; and the output columns.
type OutputRows = tuple[np.ndarray, Sequence[np.ndarray]]


class MemoTable:
    """Maps each row of integer inputs to any number of output rows. It is not thread-safe."""

    def __init__(self, input_width: int) -> None:
        self._input_ids = RowIdMap(input_width)
        # By input id: the start and the count of its output rows. The count is -1 until they are computed.
        self._ranges = ColumnBuffer(2)
        self._outputs = ColumnBuffer(0)

    @property
    def size(self) -> int:
        return self._ranges.size + self._outputs.size

    @property
    def output_columns(self) -> list[np.ndarray]:
        return self._outputs.columns

    def find_outputs(
        self, inputs: Sequence[np.ndarray], row_count: int, compute: Callable[[Table], OutputRows]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the count of each input's rows in `output_columns`.

        `compute` receives the distinct inputs that have no stored outputs. If it raises, nothing is stored for them.
        """
        input_ids = self._input_ids.insert_rows(inputs, row_count)
        if new_count := self._input_ids.rows.size - self._ranges.size:
            self._ranges.append_rows([np.full(new_count, -1)] * 2, new_count)
        starts, counts = self._ranges.columns
        if len(missing := sort_unique_keys(input_ids[counts.take(input_ids) < 0], self._ranges.size)):
            new_inputs = Table([column.take(missing) for column in self._input_ids.rows.columns], len(missing))
            input_rows, columns = compute(new_inputs)
            counts[missing] = new_counts = np.bincount(input_rows, minlength=len(missing))
            starts[missing] = new_counts.cumsum() - new_counts + self._outputs.size
            if not self._outputs.size:
                self._outputs = ColumnBuffer(len(columns))
            if len(input_rows) or not self._outputs.size:
                self._outputs.append_rows(columns, len(input_rows))
        return starts.take(input_ids), counts.take(input_ids)

    def gather_outputs(
        self, inputs: Sequence[np.ndarray], row_count: int, compute: Callable[[Table], OutputRows]
    ) -> OutputRows:
        """Return the output rows of all `inputs`, computing the missing ones as `find_outputs` does."""
        starts, counts = self.find_outputs(inputs, row_count, compute)
        indices = concatenate_ranges(starts, counts)
        return np.arange(row_count).repeat(counts), [column.take(indices) for column in self.output_columns]
