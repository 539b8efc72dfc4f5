"""Path doubling: a linear recursion that follows a fixed edge relation takes 2, 4, 8, ... edges in each round.

A round costs tens of microseconds however few rows it has. Every row at distance at most `d + m` from the start is
`m` edges past a row at a distance above `d - m`. So if the jump relation (the edges followed in one round) is composed
with itself, and the last two deltas are merged, the same rows are derived in half as many rounds.
"""

import threading
from collections.abc import Sequence
from copy import copy

import numpy as np
from msgspec.structs import replace

from neurodl import tuning
from neurodl.columns.distinct import deduplicate_rows
from neurodl.columns.groups import expand_ranges, get_bounds
from neurodl.columns.table import Table
from neurodl.errors import DataError
from neurodl.evaluator.clauses.runner import evaluate_clauses
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.expressions.failure_log import FailureLog
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.storage.views import RowScope, get_view
from neurodl.evaluator.strategies.semi_naive import FixpointStrategy, ProgressHandler, SemiNaiveFixpoint
from neurodl.plan.nodes import DoublingSpec
from neurodl.runtime.reporting.stats import Stats
from neurodl.values.types import RANGES, Type


class PathDoubling(FixpointStrategy[DoublingSpec]):
    """Doubles the jump length after many small rounds. A shallow copy keeps that length and shares the jumps."""

    def __init__(self, spec: DoublingSpec, inner_strategies: Sequence[FixpointStrategy]) -> None:
        super().__init__(spec, inner_strategies)
        self._jumps = _JumpRelations(spec)
        # Each round follows 2**level edges.
        self._level = self._small_round_count = 0

    def before_round(self, fixpoint: SemiNaiveFixpoint, on_progress: ProgressHandler) -> None:
        if not fixpoint.round_count:
            self._small_round_count = 0
            if self._level and not self._set_level(self._level, fixpoint):
                self._level = 0
        elif fixpoint.delta_size <= tuning.CHUNK_ROWS // 2:
            self._small_round_count += 1
            if self._small_round_count >= self._jumps.get_min_rounds(self._level + 1, fixpoint.context):
                self._small_round_count = 0
                if self._set_level(self._level + 1, fixpoint):
                    fixpoint.relations[self.spec.jump_clause.relation].extend_delta()

    def _set_level(self, level: int, fixpoint: SemiNaiveFixpoint) -> bool:
        if jumps := self._jumps.get_relation(level, fixpoint.context):
            self._level = level
            fixpoint.replace_recursive_clauses(self.spec.jump_clause, {self.spec.jump_atom.relation: jumps})
        return jumps is not None


class _JumpRelations:
    """The paths of 2**level edges for each level, computed on demand by repeated squaring."""

    def __init__(self, spec: DoublingSpec) -> None:
        self._spec = spec
        # By level. A None ends the list if further squaring is unsafe or unprofitable.
        self._relations: list[StoredRelation | None] = []
        self._edge_count: int | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[DoublingSpec]]:
        # A Ray worker computes the relations again, from its copy of the edges.
        return _JumpRelations, (self._spec,)

    def get_min_rounds(self, level: int, context: EvaluationContext) -> int:
        """Return the number of small rounds that cost as much as computing `level`, which bounds the loss."""
        if level < len(self._relations):
            return 2
        return 2 + self._count_edges(context) // 2048 + (tuning.DOUBLING_ROUNDS if level == 1 else 0)

    def get_relation(self, level: int, context: EvaluationContext) -> StoredRelation | None:
        with self._lock:
            relations = self._relations
            while len(relations) <= level and None not in relations:
                table = self._square_relation(relations[-1], context) if relations else self._evaluate_step(context)
                relations.append(StoredRelation(table) if table else None)
            return relations[min(level, len(relations) - 1)]

    def _count_edges(self, context: EvaluationContext) -> int:
        if self._edge_count is None:
            atom = self._spec.edge_atom
            view = get_view(context.relations[atom.relation], atom, context.provenance)
            self._edge_count = view.get_range(RowScope.ALL)[1]
        return self._edge_count

    def _evaluate_step(self, context: EvaluationContext) -> Table | None:
        """Return the jumps of one edge, or None if an operation fails on an edge.

        The failure is not reported, because the recursion may never reach that edge.
        """
        clause, context = self._spec.step_clause, copy(context)
        context.execution = copy(context.execution)
        context.execution.stats, context.failure_log = Stats(), FailureLog(context.execution)
        spec = context.specs[self._spec.jump_clause.relation]
        spec = replace(spec, types=tuple(expr.type for expr in clause.head), subsumption=None)
        try:
            table = evaluate_clauses([clause], spec, context)
        except DataError:
            return None
        return None if context.execution.stats.failed else table

    def _square_relation(self, relation: StoredRelation | None, context: EvaluationContext) -> Table | None:
        if not (relation and relation.size):
            return None
        jumps, width, head = relation.get_table(), self._spec.node_width, self._spec.step_clause.head
        increment_columns = range(2 * width, len(head))
        if not all(_can_sum_safely(jumps.columns[column], head[column].type) for column in increment_columns):
            return None
        # This is the index that the rounds at the previous level have built.
        view = get_view(relation, self._spec.jump_atom, context.provenance)
        (index,) = view.get_indexes(tuple(range(width)), RowScope.ALL)
        starts, counts = index.find_ranges(jumps.columns[width : 2 * width], jumps.size)
        # If the edges branch, squaring multiplies the work instead of saving any.
        if not 0 < (pair_count := int(counts.sum())) <= 2 * self._count_edges(context):
            return None if pair_count else Table.create_empty(len(head))
        ((rows, positions),) = expand_ranges(starts, counts, pair_count)
        columns = [column.take(rows) for column in jumps.columns[:width]]
        columns += [index.get_column(column).take(positions) for column in range(width, len(head))]
        for column in increment_columns:
            columns[column] = np.add(jumps.columns[column].take(rows), columns[column], dtype=np.int64)
        return deduplicate_rows(Table(columns, pair_count))


def _can_sum_safely(increments: np.ndarray, type_: Type) -> bool:
    """Return whether sums of `increments` are their own codes, and lie far inside the range of `type_`.

    The margin is for subsumption, under which a long jump may go round a cycle that single steps would have left.
    """
    (low, high), (type_min, type_max) = get_bounds(increments), RANGES[type_]
    return max(type_min, -(2**63)) // 16 <= low and high <= min(type_max, 2**63) // 16
