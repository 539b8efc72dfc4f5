"""Partitioning: a large recursion is finished as independent fixpoints over ranges of one column.

If every recursive clause copies a column unchanged from body to head, as a transitive closure copies the source node,
rows with different values in that column never join. Each partition fits the CPU cache, and runs on a thread or a Ray
worker without locks. The size of each partition is chosen from the output of the earlier ones.
"""

import threading
from collections.abc import Iterator, Mapping

import numpy as np

from neurodl import tuning
from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import argsort_rows
from neurodl.columns.table import Table
from neurodl.evaluator.strategies.partition_solver import Partition, PartitionSolver
from neurodl.evaluator.strategies.semi_naive import FixpointStrategy, ProgressHandler, SemiNaiveFixpoint, Tables
from neurodl.evaluator.threads import run_in_threads
from neurodl.plan.nodes import PartitioningSpec, drop_base_clauses
from neurodl.runtime.reporting.stats import scale_to_elapsed_time

# Reserving capacity avoids copies, but an estimate from one partition must not exceed what a machine can allocate.
_MAX_EXPECTED_ROWS = 2**27


class Partitioning(FixpointStrategy[PartitioningSpec]):
    """Partitions the first large delta, unless one value of the partition column has most of its rows."""

    _is_skewed = False

    def before_round(self, fixpoint: SemiNaiveFixpoint, on_progress: ProgressHandler) -> Tables | None:
        if fixpoint.delta_size < tuning.PARTITION_DELTA or not fixpoint.round_count or self._is_skewed:
            return None
        spec, context, relations = self.spec, fixpoint.context, fixpoint.relations
        deltas = {name: rows.slice_rows(rows.delta_start, rows.size) for name, rows in relations.items()}
        keys = [table.columns[spec.columns[name]] for name, table in deltas.items()]
        sample = np.concatenate([column[:: len(column) // 1024 + 1] for column in keys])
        self._is_skewed = 2 * int(np.unique(sample, return_counts=True)[1].max()) > len(sample) + 1
        if self._is_skewed:
            return None

        packing = next(iter(relations.values())).hashed_packing if spec.allows_lazy_deduplication else None
        solver = PartitionSolver(drop_base_clauses(fixpoint.stratum), context, self.inner_strategies, packing)
        # The first partitions are small, because the output per delta row is still unknown.
        thread_count, min_size = fixpoint.thread_count, -(-tuning.PARTITION_DELTA // 8)
        if spec.is_portable and context.execution.options.cluster:
            from neurodl.evaluator.strategies.remote_solver import RemoteSolver, get_input_tables

            if all(table.tags is None for table in get_input_tables(solver).values()):
                solver = RemoteSolver(solver, fixpoint.operation_name)
                # Each thread waits for one core of the cluster.
                thread_count = solver.core_count
                min_size = max(min(min_size, fixpoint.delta_size // (2 * thread_count)), 1)
        old_rows = {name: relation.slice_rows(0, relation.delta_start) for name, relation in relations.items()}
        partitioner = _Partitioner([old_rows, deltas], spec.columns, min_size)

        def run_partition(partition: Partition) -> None:
            with solver.solve_partition(partition, on_progress) as result:
                partitioner.add_result(partition, *result)

        with scale_to_elapsed_time(context.execution.stats.rules.values()):
            run_in_threads(run_partition, partitioner.iter_partitions(thread_count), thread_count, context.execution)
        return {name: rows.get_table() for name, rows in partitioner.results.items()}


class _Partitioner:
    """Splits `rows` by ranges of the partition `columns`, and collects the results. Sizes count delta rows."""

    def __init__(self, rows: Partition, columns: Mapping[str, int], min_size: int) -> None:
        self._columns = columns
        self._rows = [{name: _sort_table(table, columns[name]) for name, table in tables.items()} for tables in rows]
        self._delta_keys = np.sort(np.concatenate([table.columns[columns[name]] for name, table in rows[1].items()]))
        self._target_size = self._min_size = min_size
        self._lock = threading.Lock()
        self.results = {name: ColumnBuffer(len(table.columns)) for name, table in rows[1].items()}

    def iter_partitions(self, thread_count: int) -> Iterator[Partition]:
        keys, start, low = self._delta_keys, 0, -(2**63)
        while remaining := len(keys) - start:
            # Equal partitions whose count is a multiple of `thread_count` let all threads finish together.
            partition_count = -(-remaining // (self._target_size * thread_count)) * thread_count
            size = -(-remaining // partition_count) + self._target_size // 8
            size = remaining if remaining < self._min_size else min(size, remaining)
            start = int(keys.searchsorted(keys[start + size - 1], side="right"))
            high = keys.item(start - 1) if start < len(keys) else 2**63 - 1
            yield [
                {name: _slice_range(table, self._columns[name], low, high) for name, table in tables.items()}
                for tables in self._rows
            ]
            low = high + 1

    def add_result(self, partition: Partition, tables: Tables, round_count: int) -> None:
        size = sum(table.size for table in partition[1].values())
        with self._lock:
            for name, table in tables.items():
                expected_rows = 3 * table.size * len(self._delta_keys) // (2 * size)
                self.results[name].expected_rows = min(expected_rows, _MAX_EXPECTED_ROWS)
                self.results[name].append_rows(table.columns, table.size)
        row_count = sum(table.size for table in tables.values())
        target_rows = max(tuning.PARTITION_ROWS, 3 * tuning.PARTITION_DELTA * round_count // 2)
        self._target_size = max(min(size * target_rows // row_count, 4 * size), 1)


def _sort_table(table: Table, column_index: int) -> Table:
    return table.take_rows(argsort_rows([table.columns[column_index]], table.size))


def _slice_range(table: Table, column_index: int, low: int, high: int) -> Table:
    """Return the rows whose sorted column lies from `low` to `high`, which need not fit its dtype."""
    keys = table.columns[column_index]
    limits = np.iinfo(keys.dtype)
    start, stop = (
        0 if value < limits.min else int(keys.searchsorted(keys.dtype.type(min(value, limits.max)), "right"))
        for value in (low - 1, high)
    )
    return table.slice_rows(start, stop)
