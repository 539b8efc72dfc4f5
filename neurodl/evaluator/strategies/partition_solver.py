"""Computes the fixpoint of one partition of a recursion, on a local thread or on a Ray worker.

A partition holds the rows whose partition column lies in one range. Rows of different partitions never join.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy

from neurodl.columns.key_packing import KeyPacking
from neurodl.columns.row_sets import RowSet
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.storage.lazy_deduplication import LazyDeduplicationError, LazyRelation
from neurodl.evaluator.storage.relations import SemiNaiveRelation
from neurodl.evaluator.strategies.semi_naive import FixpointStrategy, ProgressHandler, SemiNaiveFixpoint, Tables
from neurodl.plan.nodes import Stratum

# A partition's old rows, and its delta.
type Partition = Sequence[Tables]
# A partition's complete relations, and the number of rounds that they took.
type PartitionResult = tuple[Tables, int]


class PartitionSolver:
    """Runs the recursive clauses of `stratum` on one partition per call. Several threads may share a solver.

    `packing` maps the relation's rows to integer keys. If it is set, duplicates are removed by sorting those keys
    instead of hashing each row, until a `LazyDeduplicationError` shows that this does not suit the data.
    """

    def __init__(
        self,
        stratum: Stratum,
        context: EvaluationContext,
        strategies: Sequence[FixpointStrategy],
        packing: KeyPacking | None,
    ) -> None:
        self.stratum, self.context, self.strategies, self.packing = stratum, context, strategies, packing
        # The row sets of finished partitions, whose memory later partitions reuse.
        self._free_row_sets: list[dict[str, RowSet]] = []

    @contextmanager
    def solve_partition(self, partition: Partition, on_progress: ProgressHandler) -> Iterator[PartitionResult]:
        """Yield the fixpoint of `partition`. Its tables are valid only inside the `with` block."""
        specs = self.stratum.relations
        if packing := self.packing:
            try:
                yield self._run_fixpoint(partition, {specs[0].name: LazyRelation(packing)}, on_progress)
                return
            except LazyDeduplicationError:
                self.packing = None
        try:
            row_sets = self._free_row_sets.pop()
        except IndexError:
            row_sets = {spec.name: RowSet(len(spec.types)) for spec in specs if not spec.subsumption}
        relations = {name: SemiNaiveRelation(len(rows.rows.columns), rows) for name, rows in row_sets.items()}
        yield self._run_fixpoint(partition, relations, on_progress)
        for row_set in row_sets.values():
            row_set.clear_rows()
        self._free_row_sets.append(row_sets)

    def _run_fixpoint(
        self, partition: Partition, relations: Mapping[str, SemiNaiveRelation], on_progress: ProgressHandler
    ) -> PartitionResult:
        fixpoint = SemiNaiveFixpoint(self.stratum, self.context, thread_count=1, relations=relations)
        for tables in partition:
            fixpoint.add_delta(tables.items())
        return fixpoint.compute_tables(list(map(copy, self.strategies)), on_progress), fixpoint.round_count
