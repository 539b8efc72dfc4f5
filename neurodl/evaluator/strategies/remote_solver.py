"""Solves the partitions of a recursion on Ray workers, each with a copy of the relations that the clauses read.

The value dictionary stays on the driver. Codes have the same meaning everywhere, so a worker can join on strings and
test them for equality. If a worker needs the dictionary, the driver solves the remaining partitions itself.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from msgspec.structs import replace

from neurodl import tuning
from neurodl.cluster import TaskPool
from neurodl.errors import DataError, Span
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.expressions.failure_log import FailureSummary
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.strategies.partition_solver import Partition, PartitionResult, PartitionSolver
from neurodl.evaluator.strategies.semi_naive import ProgressHandler, Tables
from neurodl.foreign.untagged_provenance import UntaggedProvenance
from neurodl.ir.terms import Const
from neurodl.plan.nodes import Plan, get_atoms, walk_clause
from neurodl.runtime.database import Database
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.runtime.reporting.stats import Stats
from neurodl.values.dictionary import INTERNED_TYPES, ValueDictionary


def get_input_tables(solver: PartitionSolver) -> Tables:
    """Return the relations of lower strata that the clauses of `solver` read."""
    names = {atom.relation for clause in solver.stratum.clauses for atom in get_atoms(clause)}
    names -= {spec.name for spec in solver.stratum.relations}
    return {name: solver.context.relations[name].get_table() for name in names}


class RemoteSolver(PartitionSolver):
    def __init__(self, solver: PartitionSolver, operation_name: str) -> None:
        super().__init__(solver.stratum, solver.context, solver.strategies, solver.packing)
        execution, clauses = self.context.execution, self.stratum.clauses
        nodes = [node for clause in clauses for node in walk_clause(clause)]
        literals = [literal for clause in clauses for literal in clause.body]
        spans = (getattr(node, "span", None) for node in (*clauses, *literals, *nodes))
        self._sources = {span.source.name: span.source for span in spans if span}
        constants = list({node.value for node in nodes if isinstance(node, Const) and node.type in INTERNED_TYPES})
        codes = dict(zip(constants, execution.dictionary.intern_objects(constants).tolist(), strict=True))
        stratum = replace(self.stratum, relations=tuple(replace(spec, facts=()) for spec in self.stratum.relations))
        thresholds = {name: value for name, value in vars(tuning).items() if name.isupper()}
        options = Options(max_memory=execution.options.max_memory, threads=1, quiet=True)
        shared = Plan((stratum,)), options, thresholds, codes, get_input_tables(solver), self.strategies, self.packing
        self._task_pool = TaskPool(execution, operation_name, _PartitionWorker, *shared)
        self.core_count = self._task_pool.core_count
        self._needs_dictionary = False
        self._lock = threading.Lock()

    @contextmanager
    def solve_partition(self, partition: Partition, on_progress: ProgressHandler) -> Iterator[PartitionResult]:
        if not self._needs_dictionary and (result := self._solve_remotely(partition)):
            on_progress(sum(table.size for table in result[0].values()))
            yield result
        else:
            # There is one thread for each core of the cluster, which would overload the driver.
            with self._lock, super().solve_partition(partition, on_progress) as result:
                yield result

    def _solve_remotely(self, partition: Partition) -> PartitionResult | None:
        try:
            result, stats, failures = self._task_pool(partition)
        except DataError:
            # The worker needed the dictionary, to encode a very large integer or to format an overflow error.
            self._needs_dictionary = True
            return None
        for span, rule_stats in stats.rules.items():
            self.context.add_rule_stats(self._localize_span(span), rule_stats)
        for span, row_count in stats.failed.items():
            self.context.failure_log.count_dropped(self._localize_span(span), row_count)
        for span, summary in failures.items():
            self.context.failure_log.merge_summary(self._localize_span(span), summary)
        return result

    def _localize_span(self, span: Span) -> Span:
        """Sources compare by identity, so replace the worker's copy with the original."""
        return Span(self._sources[span.source.name], span.start, span.end)


class _PartitionWorker:
    """Runs on a worker, and solves partitions of the only stratum of `plan`."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        thresholds: dict[str, int],
        codes: dict[Any, int],
        inputs: Tables,
        *solver_arguments: Any,
    ) -> None:
        vars(tuning).update(thresholds)
        execution = Execution(options, Database(dictionary=_ConstantDictionary(codes)))
        context = EvaluationContext(plan, UntaggedProvenance(execution))
        context.relations = {name: StoredRelation(table) for name, table in inputs.items()}
        self._solver = PartitionSolver(plan.strata[0], context, *solver_arguments)

    def __call__(self, partition: Partition) -> tuple[PartitionResult, Stats, dict[Span, FailureSummary]]:
        context = self._solver.context
        context.execution.stats, context.failure_log.summaries = Stats(), {}
        with np.errstate(all="ignore"), self._solver.solve_partition(partition, lambda row_count: None) as result:
            if context.deferred_overflows:
                raise DataError("only the driver can check a deferred overflow")
            return deepcopy(result), context.execution.stats, context.failure_log.summaries


class _ConstantDictionary(ValueDictionary):
    """Encodes the constants of the clauses with the driver's `codes`. Any other use raises `DataError`."""

    def __init__(self, codes: dict[Any, int]) -> None:
        super().__init__()
        self._constant_codes = codes

    def intern_objects(self, objects: Sequence[Any]) -> np.ndarray:
        if not self._constant_codes.keys() >= set(objects):
            raise DataError("only the driver can add values to the dictionary")
        return np.array([self._constant_codes[value] for value in objects], dtype=np.int64)

    def get_objects(self, codes: np.ndarray) -> np.ndarray:
        raise DataError("only the driver can decode dictionary codes")
