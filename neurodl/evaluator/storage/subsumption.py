"""Subsumption for a recursion that feeds `min` or `max`: a row is kept only if it improves on the best of its key."""

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table
from neurodl.evaluator.storage.relations import SemiNaiveRelation
from neurodl.plan.nodes import RelationSpec, get_key_columns
from neurodl.values.dictionary import WIDE_TYPES, ValueDictionary, get_duration_sort_keys
from neurodl.values.types import Type


class SubsumptiveRelation(SemiNaiveRelation):
    """A growing relation with the best row of each key, or all rows that tie for it if `spec` has payload columns.

    If `keeps_subsumed`, `get_table` also returns the rows that a later round has improved on.
    """

    def __init__(self, spec: RelationSpec, dictionary: ValueDictionary, keeps_subsumed: bool) -> None:
        super().__init__(len(spec.types))
        assert spec.subsumption is not None
        self._column, self._is_min = spec.subsumption
        self._type, self._dictionary = spec.types[self._column], dictionary
        self._keeps_ties = bool(spec.payload_columns)
        self._keeps_subsumed = keeps_subsumed or self._keeps_ties
        self._key_columns = get_key_columns(spec)
        self._key_ids = RowIdMap(len(self._key_columns))
        # By key id: the best score so far and, unless ties are kept, the index of the row that has it.
        self._best = ColumnBuffer(2)
        self._pending: list[tuple[Table, np.ndarray, np.ndarray]] = []

    def add_rows(self, table: Table) -> None:
        scores, known_count = self._compute_scores(table.columns[self._column]), self._best.size
        key_ids = self._key_ids.insert_rows([table.columns[index] for index in self._key_columns], table.size)
        if new_count := self._key_ids.rows.size - known_count:
            worst = np.full(new_count, np.inf if scores.dtype == object else 2**63 - 1, dtype=scores.dtype)
            self._best.append_rows([worst, np.zeros(new_count, dtype=np.int64)], new_count)
        is_needed = np.less_equal if self._keeps_ties else np.less
        rows = (is_needed(scores, self._best.columns[0].take(key_ids)) | (key_ids >= known_count)).nonzero()[0]
        if len(rows):
            key_ids, scores = key_ids.take(rows), scores.take(rows)
            np.minimum.at(self._best.columns[0], key_ids, scores)
            self._pending.append((table.take_rows(rows), key_ids, scores))

    def _compute_scores(self, codes: np.ndarray) -> np.ndarray:
        """Map `codes` to scores for which lower is better."""
        if self._type is Type.DURATION:
            scores = get_duration_sort_keys(self._dictionary.decode_values(codes, self._type))
        elif self._type in WIDE_TYPES:
            scores = self._dictionary.decode_values(codes, self._type).astype(object)
        elif self._type in (Type.U64, Type.USIZE):
            scores = codes ^ np.int64(-(2**63))
        else:
            scores = self._dictionary.get_sort_keys(codes, self._type).astype(np.int64, copy=False)
        return scores if self._is_min else ~scores

    def advance_round(self) -> int:
        for table, key_ids, scores in self._pending:
            rows = (scores == self._best.columns[0].take(key_ids)).nonzero()[0]
            if not self._keeps_ties:
                self._append_best_rows(table, rows, key_ids.take(rows))
            elif len(rows):
                super().add_rows(table.take_rows(rows))
        self._pending.clear()
        return super().advance_round()

    def _append_best_rows(self, table: Table, rows: np.ndarray, key_ids: np.ndarray) -> None:
        best_rows = self._best.columns[1]
        best_rows[key_ids] = rows
        is_selected = best_rows.take(key_ids) == rows
        table, start = table.take_rows(rows.compress(is_selected)), self._rows.size
        best_rows[key_ids.compress(is_selected)] = np.arange(start, start + table.size)
        self._rows.append_rows(table.columns, table.size)

    def get_table(self, start: int = 0) -> Table:
        if self._keeps_subsumed:
            return super().get_table(start)
        best_rows = self._best.columns[1][: self._best.size]
        return super().get_table().take_rows(best_rows.compress(best_rows >= start))
