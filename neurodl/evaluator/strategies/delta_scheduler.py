"""The `beam`, `dfs` and `astar` schedulers, which admit only the highest-priority new rows to each round's delta.

The other rows wait for later rounds, so a scheduler affects the result only if the recursion stops early.
"""

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.columns.row_sets import RowSet
from neurodl.columns.table import Table, concatenate_tables
from neurodl.evaluator.storage.relations import SemiNaiveRelation
from neurodl.evaluator.storage.tagged_tables import ensure_tags
from neurodl.foreign.provenance import Provenance
from neurodl.ir.program import SchedulerSpec
from neurodl.values.types import Type


class DeltaScheduler:
    def __init__(
        self, relation: SemiNaiveRelation, types: tuple[Type, ...], scheduler: SchedulerSpec, provenance: Provenance
    ) -> None:
        self._relation, self._types, self._scheduler, self._provenance = relation, types, scheduler, provenance
        # The waiting rows, with an extra last column for the round in which each was derived.
        self._pending: list[Table] = []
        self._round_number = 0
        self._admitted = RowSet(len(types))

    def add_rows(self, table: Table) -> None:
        table = ensure_tags(table, self._provenance) if self._relation.is_tagged else table
        self._pending.append(Table([*table.columns, np.full(table.size, self._round_number)], table.size, table.tags))

    def release_rows(self) -> None:
        """Admit the selected rows to the relation, with any further derivations of rows that were admitted earlier."""
        self._round_number += 1
        if not self._pending:
            return
        pending = concatenate_tables(self._pending)
        table = Table(pending.columns[:-1], pending.size, pending.tags)
        new_rows = (~self._admitted.contains_rows(table.columns, table.size)).nonzero()[0]
        if len(new_rows):
            selected = self._select_rows(table.take_rows(new_rows), pending.columns[-1].take(new_rows))
            self._admitted.add_rows(selected.columns, selected.size)
        is_admitted = self._admitted.contains_rows(table.columns, table.size)
        self._relation.add_rows(table.take_rows(is_admitted.nonzero()[0]))
        self._pending = [] if is_admitted.all() else [pending.take_rows((~is_admitted).nonzero()[0])]

    def _select_rows(self, table: Table, rounds: np.ndarray) -> Table:
        if self._scheduler.name == "dfs":
            priorities = rounds
        else:
            priorities = np.zeros(table.size) if table.tags is None else self._provenance.get_priorities(table.tags)
        # The lowest row wins a tie, so that the selection does not depend on the order of arrival.
        tie_breakers = map(self._provenance.execution.dictionary.get_sort_keys, table.columns[::-1], self._types[::-1])
        ranked = table.take_rows(np.lexsort([*tie_breakers, -priorities]))
        first_rows = np.sort(group_rows(ranked.columns, ranked.size)[1])
        return ranked.take_rows(first_rows[: self._scheduler.beam_size if self._scheduler.name == "beam" else 1])
