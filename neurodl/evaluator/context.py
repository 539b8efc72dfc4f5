"""`EvaluationContext`: the relations, event tables and failure log that all clauses of one evaluation share."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from neurodl.columns.table import Table
from neurodl.errors import DataError, Span
from neurodl.evaluator.events import AnswerEventTable, RuleEventTable
from neurodl.evaluator.expressions.failure_log import FailureLog
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.foreign.function import RejectedRows
from neurodl.foreign.provenance import Provenance
from neurodl.ir.literals import PredicateCall
from neurodl.plan.nodes import Plan
from neurodl.runtime.reporting.stats import RuleStats


class EvaluationContext:
    def __init__(self, plan: Plan, provenance: Provenance) -> None:
        self.plan, self.provenance, self.execution = plan, provenance, provenance.execution
        self.tracks_tags = provenance.report_kind is not None
        # Whether a recursion may end before its fixpoint.
        self.stops_early = bool(plan.goal) or self.execution.options.iteration_limit is not None
        self.specs = {spec.name: spec for stratum in plan.strata for spec in stratum.relations}
        self.relations: dict[str, StoredRelation] = {}
        # By seed relation: the function that derives its on-demand stratum for more seeds.
        self.demand_handlers: dict[str, Callable[[Table], None]] = {}
        self.rule_events: dict[tuple[int, tuple[str, ...]], RuleEventTable] = {}
        self.answer_events = AnswerEventTable(provenance)
        # By predicate and argument types: the `CallMemoTable` of a costly or uncertain predicate.
        self.memo_tables: dict[Any, Any] = {}
        self.failure_log = FailureLog(self.execution)
        # By relation: the keys of rows that overflowed in its subsumption column, and a factory for their error.
        self.deferred_overflows: dict[str, list[tuple[Table, Callable[[np.ndarray], DataError | None]]]] = {}
        self.rejected_rows = self.execution.service(RejectedRows)
        self._stats_lock = threading.Lock()

    def is_uncertain(self, call: PredicateCall) -> bool:
        """Return whether the answers of `call` have tags. A provenance of costs ignores their probabilities."""
        return call.predicate.uncertain and self.tracks_tags and self.provenance.report_kind != "cost"

    def add_rule_stats(self, span: Span, stats: RuleStats) -> None:
        with self._stats_lock:
            total = self.execution.stats.rules.setdefault(span, RuleStats())
            total.seconds += stats.seconds
            total.rounds += stats.rounds
            total.rows += stats.rows
