"""`StopTracker`: counts the rows of a relation so far, to tell which groups its `StopCondition` has determined."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table, concatenate_tables
from neurodl.evaluator.storage.tagged_tables import ensure_tags
from neurodl.foreign.provenance import Provenance
from neurodl.plan.early_stopping import MIN_LAZY_COST, has_one_clause
from neurodl.plan.nodes import Clause, OrderKey, RelationSpec, get_literal_cost
from neurodl.values.hashing import get_hash_sort_keys


class CounterTable:
    """Assigns an id to each distinct row, and holds `counter_count` integers per id, which start at 0."""

    def __init__(self, width: int, counter_count: int) -> None:
        self._ids, self._counters = RowIdMap(width), ColumnBuffer(counter_count)

    @property
    def counters(self) -> list[np.ndarray]:
        return self._counters.columns

    def get_ids(self, columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
        ids = self._ids.insert_rows(columns, row_count)
        if new_count := self._ids.rows.size - self._counters.size:
            self._counters.append_rows([np.zeros(new_count, dtype=np.int64)] * len(self.counters), new_count)
        return ids


class StopTracker:
    """Receives every derived row of one relation. The tags of those rows must not depend on a growing relation."""

    def __init__(self, spec: RelationSpec, provenance: Provenance, is_single_clause: bool) -> None:
        assert spec.stop is not None
        self._stop, self._types, self._provenance = spec.stop, spec.types, provenance
        self.is_single_clause = is_single_clause
        # In a dry run: whether a call has had no answer, after which the derived rows determine nothing.
        self.has_missing_answers = False
        # By row: whether it is derived, is certain, and counts towards the thresholds.
        self.rows = CounterTable(len(spec.types), 3)
        # By group: the numbers of its derived and of its counted rows.
        self.groups = CounterTable(spec.stop.key_count, 2)
        # Under an order: the counted rows, each followed by its group id.
        self._counted_rows = ColumnBuffer(len(spec.types) + 1)
        self._pending: list[Table] = []

    def add_rows(self, table: Table) -> None:
        self._pending.append(copy(table))

    def update_counts(self) -> None:
        """Count the rows that were added since the last call."""
        tables, self._pending, provenance = self._pending, [], self._provenance
        if not tables or self.has_missing_answers:
            return
        if any(table.tags is not None for table in tables):
            tables = [ensure_tags(table, provenance) for table in tables]
        table = concatenate_tables(tables)
        is_derived = is_certain = is_counted = np.ones(table.size, dtype=bool)
        if table.tags is not None:
            is_certain = is_counted = ~self._get_possible_mask(provenance.negate_tags(table.tags))
            if self._stop.counted_rows == "possible":
                is_counted = self._get_possible_mask(table.tags)
            elif self._stop.counted_rows == "reported":
                report = provenance.report_tags(table.tags)
                is_counted = report.present & (report.values >= provenance.execution.options.min_probability)
        row_ids = self.rows.get_ids(table.columns, table.size)
        group_ids = self.groups.get_ids(table.columns[: self._stop.key_count], table.size)
        derived_flags, certain_flags, counted_flags = self.rows.counters
        certain_flags[row_ids[is_certain]] = 1
        np.add.at(self.groups.counters[0], group_ids[_set_flags(derived_flags, row_ids, is_derived)], 1)
        np.add.at(self.groups.counters[1], group_ids[new_rows := _set_flags(counted_flags, row_ids, is_counted)], 1)
        if self._stop.order:
            self._counted_rows.append_rows([column[new_rows] for column in (*table.columns, group_ids)], len(new_rows))

    def _get_possible_mask(self, tags: np.ndarray) -> np.ndarray:
        mask = self._provenance.get_possible_mask(tags)
        return np.ones(len(tags), dtype=bool) if mask is None else mask

    def is_certain(self, row_ids: np.ndarray) -> np.ndarray:
        return self.rows.counters[1][row_ids] > 0

    def get_sort_keys(self, key: OrderKey, codes: np.ndarray) -> np.ndarray:
        """Return integers that ascend in the order of `key`. Those of different calls are not comparable."""
        execution, type_ = self._provenance.execution, self._types[key.column]
        if key.is_hashed:
            return get_hash_sort_keys(execution.dictionary, codes, type_, execution.options.seed)
        keys = execution.dictionary.get_sort_keys(codes, type_)
        return ~keys if key.is_descending else keys

    def count_needed_rows(
        self, group_ids: np.ndarray, next_values: Sequence[np.ndarray], remaining_counts: np.ndarray | None
    ) -> np.ndarray:
        """Return a lower bound on the further rows that each group must try, which is 0 or less if it is determined.

        `group_ids` ascend. `next_values` has the leading order columns of each group's best remaining candidate, and
        `remaining_counts` bounds the number of rows that each group can still gain.
        """
        thresholds = np.array([*self._stop.thresholds, 0])
        if self._stop.order:
            return thresholds[0] - self._count_preceding_rows(group_ids, next_values)
        derived_counts, counts = (column[group_ids] for column in self.groups.counters)
        next_thresholds = thresholds[thresholds[:-1].searchsorted(counts, "right")]
        if remaining_counts is None or self.has_missing_answers:
            return next_thresholds - counts
        return np.minimum(next_thresholds - counts, derived_counts + remaining_counts - next_thresholds + 1)

    def _count_preceding_rows(self, group_ids: np.ndarray, next_values: Sequence[np.ndarray]) -> np.ndarray:
        """Return the number of counted rows in each group that strictly precede its `next_values`."""
        *columns, row_groups = self._counted_rows.get_table().columns
        positions = group_ids.searchsorted(row_groups)
        rows = (group_ids.take(positions, mode="clip") == row_groups).nonzero()[0]
        counts = np.zeros(len(group_ids), dtype=np.int64)
        for key, values in zip(self._stop.order, next_values, strict=False):
            if not len(rows):
                break
            keys = self.get_sort_keys(key, np.concatenate([values, columns[key.column][rows]]))
            row_keys, next_keys = keys[len(values) :], keys[positions[rows]]
            counts += np.bincount(positions[rows[row_keys < next_keys]], minlength=len(counts))
            rows = rows[row_keys == next_keys]
        return counts


def create_stop_tracker(
    spec: RelationSpec, clauses: Sequence[Clause], provenance: Provenance, is_tagged: bool
) -> StopTracker | None:
    """Return a tracker if one of `clauses` makes calls for `spec` that its stop condition may skip."""
    # Under other provenances, a further derivation can change the tag of a certain row.
    if not spec.stop or (is_tagged and not provenance.has_exact_negation):
        return None
    literals = (literal for clause in clauses if clause.relation == spec.name for literal in clause.body)
    has_calls = any(get_literal_cost(literal) >= MIN_LAZY_COST for literal in literals)
    return StopTracker(spec, provenance, has_one_clause(spec, clauses)) if has_calls else None


def _set_flags(flags: np.ndarray, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Set `flags` for the `ids` in `mask`, and return one index into `ids` for each flag that was not set before."""
    indices = (mask & (flags[ids] == 0)).nonzero()[0]
    flags[ids[indices]] = indices + 1
    return indices[flags[ids[indices]] == indices + 1]
