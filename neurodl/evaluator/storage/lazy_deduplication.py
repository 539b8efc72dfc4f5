"""Lazy, sort-based deduplication for a linear recursion that rarely derives a row twice.

Hashing each new row causes cache misses and many short NumPy calls, which scale badly across threads. This relation
just appends rows. Every few rounds it removes the known rows from the delta by binary search in sorted runs, which
terminates any cycle. One final merge removes the remaining duplicates.
"""

import numpy as np

from neurodl import tuning
from neurodl.columns.distinct import deduplicate_sorted, unpack_keys
from neurodl.columns.groups import mark_run_starts
from neurodl.columns.key_packing import KeyPacking
from neurodl.columns.table import Table
from neurodl.evaluator.storage.relations import SemiNaiveRelation

_ROUNDS_PER_CHECK = 16


class LazyDeduplicationError(Exception):
    """There are too many duplicates, or a row is outside the packing. The recursion must restart with a `RowSet`."""


class LazyRelation(SemiNaiveRelation):
    """A growing relation that may hold duplicates until `get_table`. Clauses must read only its delta."""

    allows_duplicates = True

    def __init__(self, packing: KeyPacking) -> None:
        super().__init__(len(packing.bounds))
        self._packing = packing
        # Together these hold the keys of the first `_sorted_count` rows.
        self._sorted_runs: list[np.ndarray] = []
        self._sorted_count = self._unchecked_rounds = self._duplicate_count = 0
        self._rows.expected_rows = 2 * tuning.PARTITION_ROWS

    def add_rows(self, table: Table) -> None:
        is_too_large = self._rows.size + table.size > 8 * (self._sorted_count + 2 * tuning.PARTITION_DELTA)
        if is_too_large or self._packing.get_in_bounds_mask(table.columns) is not None:
            raise LazyDeduplicationError
        self._rows.append_rows(table.columns, table.size)

    def advance_round(self) -> int:
        self._unchecked_rounds += 1
        is_large = self._rows.size > 4 * (self._sorted_count + 2 * tuning.PARTITION_DELTA)
        if (is_large or self._unchecked_rounds >= _ROUNDS_PER_CHECK) and self._rows.size > self.size:
            self._deduplicate_delta()
        return super().advance_round()

    def _get_sorted_keys(self, start: int, stop: int) -> np.ndarray:
        keys = self._packing.pack_rows(self._rows.slice_columns(start, stop), stop - start)[0]
        keys.sort()
        return keys

    def _deduplicate_delta(self) -> None:
        if self._sorted_count < self.size:
            self._sorted_runs.append(self._get_sorted_keys(self._sorted_count, self.size))
        # Merging runs of similar size keeps their number logarithmic once the rounds have become small.
        while len(self._sorted_runs) > 16 and len(self._sorted_runs[-2]) < 4 * len(self._sorted_runs[-1]):
            self._sorted_runs[-2:] = [np.sort(np.concatenate(self._sorted_runs[-2:]))]
        new_keys = self._get_sorted_keys(self.size, self._rows.size)
        new_keys = new_keys.compress(mark_run_starts(new_keys))
        for sorted_run in self._sorted_runs:
            new_keys = new_keys.compress(sorted_run.take(sorted_run.searchsorted(new_keys), mode="clip") != new_keys)
        # Each unchecked round probably derived about as many duplicates as this one.
        self._duplicate_count += (self._rows.size - self.size - len(new_keys)) * self._unchecked_rounds
        if self._duplicate_count > self.size // 2 + tuning.PARTITION_DELTA:
            raise LazyDeduplicationError
        self._sorted_count, self._unchecked_rounds, self._rows.size = self.size, 0, self.size
        self._rows.append_rows(self._packing.unpack_keys(new_keys), len(new_keys))

    def get_table(self, start: int = 0) -> Table:
        assert not start
        keys = np.concatenate([*self._sorted_runs, self._get_sorted_keys(self._sorted_count, self.size)])
        # A stable sort detects and merges the runs, which takes half the time of a full sort.
        keys.sort(kind="stable")
        return unpack_keys(deduplicate_sorted(keys), self._packing)
