"""Semi-naive evaluation: each round applies a stratum's clauses to the delta, the rows that the last round added.

A `FixpointStrategy` is called before each round, and may rewrite the remaining rounds or compute the result itself.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from neurodl import tuning
from neurodl.columns.table import Table
from neurodl.evaluator.clauses.runner import ClauseRunner
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.operators.clause_variant import ClauseVariant, RelationSink
from neurodl.evaluator.operators.lazy_calls import get_batch_size
from neurodl.evaluator.storage.relations import SemiNaiveRelation, StoredRelation, TaggedRelation
from neurodl.evaluator.storage.stop_tracker import StopTracker, create_stop_tracker
from neurodl.evaluator.storage.subsumption import SubsumptiveRelation
from neurodl.evaluator.storage.tagged_tables import filter_table
from neurodl.evaluator.strategies.delta_scheduler import DeltaScheduler
from neurodl.evaluator.threads import run_in_threads
from neurodl.ir.literals import Atom
from neurodl.ir.program import SchedulerSpec
from neurodl.plan.nodes import Clause, RelationSpec, Stratum, get_literal_cost, get_recursive_atoms
from neurodl.runtime.reporting.stats import scale_to_elapsed_time

# By relation name.
type Tables = dict[str, Table]
# Receives the number of rows that have been derived since the last call.
type ProgressHandler = Callable[[int], None]

# The number of relations that a progress or limit message names.
_MAX_LABELS = 4


class FixpointStrategy[Spec](ABC):
    """Implements `spec`, one of `Stratum.strategies`. The nested fixpoints that it starts use `inner_strategies`."""

    def __init__(self, spec: Spec, inner_strategies: Sequence[FixpointStrategy]) -> None:
        self.spec, self.inner_strategies = spec, inner_strategies

    @abstractmethod
    def before_round(self, fixpoint: SemiNaiveFixpoint, on_progress: ProgressHandler) -> Tables | None:
        """Return the complete relations, or None to let `fixpoint` run its next round."""


class SemiNaiveFixpoint:
    """The growing relations of a stratum, of which `tagged_names` have tags. A caller may supply some `relations`."""

    def __init__(
        self,
        stratum: Stratum,
        context: EvaluationContext,
        thread_count: int,
        tagged_names: Set[str] = frozenset(),
        relations: Mapping[str, SemiNaiveRelation] = {},
    ) -> None:
        self.stratum, self.context, self.thread_count = stratum, context, thread_count
        labels = list(dict.fromkeys(spec.label for spec in stratum.relations))
        suffix = f" and {len(labels) - _MAX_LABELS:,} more" if len(labels) > _MAX_LABELS else ""
        self.operation_name = f"deriving {', '.join(labels[:_MAX_LABELS])}{suffix}"
        self.relations = {
            spec.name: relations.get(spec.name) or self._create_relation(spec, spec.name in tagged_names)
            for spec in stratum.relations
        }
        self.round_count = self.delta_size = 0
        self._goal = self.relations.get(context.plan.goal or "")
        self._variants = {spec.name: spec.variant for spec in stratum.relations if spec.variant}
        self._schedulers: list[DeltaScheduler] = []
        self._tagged_names, self._deferred_row_count = tagged_names, 0
        self._sinks = {spec.name: self._create_sink(spec) for spec in stratum.relations}
        self._base_runners: list[ClauseRunner] = []
        # Each runner, with the relation whose delta it reads.
        self._recursive_runners: list[tuple[ClauseRunner, SemiNaiveRelation]] = []
        for clause in stratum.clauses:
            self._add_runners(clause, self.relations)

    def _create_relation(self, spec: RelationSpec, is_tagged: bool) -> SemiNaiveRelation:
        context = self.context
        if is_tagged:
            return TaggedRelation(len(spec.types), context.provenance)
        if spec.subsumption:
            # Such a relation is an output only for `why`, whose proofs may use a row that was subsumed later.
            return SubsumptiveRelation(spec, context.execution.dictionary, spec.name in context.plan.outputs)
        return SemiNaiveRelation(len(spec.types))

    def _create_sink(self, spec: RelationSpec) -> RelationSink:
        context, relation = self.context, self.relations[spec.name]
        add_rows: Callable[[Table], None] = relation.add_rows
        scheduler = spec.scheduler or SchedulerSpec(context.execution.options.scheduler)
        if scheduler.name != "lfp" and (self._goal or context.execution.options.iteration_limit is not None):
            self._schedulers.append(DeltaScheduler(relation, spec.types, scheduler, context.provenance))
            add_rows = self._schedulers[-1].add_rows
        # Packing rows into bitsets requires distinct rows, and subsumption must see each value.
        allows_bitsets = not (spec.subsumption or relation.allows_duplicates)
        bitset_column = self.stratum.bitset_columns.get(spec.name) if allows_bitsets else None
        return RelationSink(spec, add_rows, bitset_column, self._create_stop_tracker(spec))

    def _create_stop_tracker(self, spec: RelationSpec) -> StopTracker | None:
        clauses = [clause for clause in self.stratum.clauses if spec.stop and clause.relation == spec.name]
        # The tags of a growing relation are incomplete, so they cannot show that a row is certain.
        if any(get_recursive_atoms(clause, self._tagged_names) for clause in clauses):
            return None
        # With calls in base clauses alone, a tracker would only store a second copy of the recursion's rows.
        recursive_clauses = [clause for clause in clauses if get_recursive_atoms(clause, self.relations)]
        if not any(get_literal_cost(literal) for clause in recursive_clauses for literal in clause.body):
            return None
        return create_stop_tracker(spec, clauses, self.context.provenance, spec.name in self._tagged_names)

    def _add_runners(self, clause: Clause, relations: Mapping[str, StoredRelation]) -> None:
        """Add a runner for each recursive atom of `clause`, or a base runner if it has none."""
        sink, is_recursive = self._sinks[clause.relation], False
        for index, literal in enumerate(clause.body):
            if isinstance(literal, Atom) and literal.relation in self.relations:
                runner = ClauseRunner(ClauseVariant(clause, sink, self.context, relations, index))
                self._recursive_runners.append((runner, self.relations[literal.relation]))
                is_recursive = True
        if not is_recursive:
            self._base_runners.append(ClauseRunner(ClauseVariant(clause, sink, self.context)))

    def replace_recursive_clauses(self, clause: Clause, extra_relations: Mapping[str, StoredRelation]) -> None:
        """Make `clause`, which may also read `extra_relations`, the only recursive clause of the later rounds."""
        self._flush_stats()
        self._recursive_runners = []
        self._add_runners(clause, {**self.relations, **extra_relations})

    def add_delta(self, tables: Iterable[tuple[str, Table]]) -> int:
        """Add each table to the relation of that name, and end the round. Return the size of the new delta."""
        for name, table in tables:
            if table.size:
                self.relations[name].add_rows(table)
                if stop_tracker := self._sinks[name].stop_tracker:
                    stop_tracker.add_rows(table)
        for scheduler in self._schedulers:
            scheduler.release_rows()
        for name, variant in self._variants.items():
            if created := self.context.execution.database.entities.get_rows_since(variant, self.relations[name].size):
                self.relations[name].add_rows(created)
        self.delta_size = sum([relation.advance_round() for relation in self.relations.values()])
        return self.delta_size

    def compute_tables(self, strategies: Sequence[FixpointStrategy], on_progress: ProgressHandler) -> Tables:
        tables = self.run_rounds(strategies, on_progress)
        return tables or {name: relation.get_table() for name, relation in self.relations.items()}

    def run_rounds(
        self, strategies: Sequence[FixpointStrategy], on_progress: ProgressHandler, max_rounds: int | None = None
    ) -> Tables | None:
        """Run until the fixpoint, the goal or a limit on rounds, or until a strategy has a result to return."""
        execution = self.context.execution
        limit = max_rounds or execution.options.iteration_limit
        last_round = None if limit is None else self.round_count + limit
        while self.round_count != last_round and not (self._goal and self._goal.size):
            for strategy in strategies:
                if tables := strategy.before_round(self, on_progress):
                    self._flush_stats()
                    return tables
            self.run_base_clauses()
            self._run_recursive_clauses()
            self.round_count += 1
            on_progress(self.add_delta(()))
            if not self.delta_size:
                break
            execution.check_limits(self.operation_name)
        self._flush_stats()
        return None

    def run_to_goal(self, goal: str | None, rows: Table, max_rounds: int | None = None) -> None:
        """Run rounds until the relation `goal` has all `rows`, or else to the fixpoint. No relation may have tags.

        Model calls wait until no other work is left, or for `max_rounds`, and then run in growing batches. A later
        call resumes them.
        """
        execution, runners = self.context.execution, [runner for runner, _ in self._recursive_runners]
        for runner in runners:
            runner.deferred = runner.deferred or deque()
        has_missing_answers = False
        while True:
            self.run_rounds((), lambda row_count: None, max_rounds)
            # `run_rounds` cannot continue past the goal of `--stop-at-goal`.
            if goal and (self._goal or not has_missing_answers):
                rows = filter_table(rows, ~self.relations[goal].contains_rows(rows))
                if not rows.size:
                    return
            with execution.stats.count_optional_calls(has_missing_answers):
                batch_size = get_batch_size(self._deferred_row_count)
                row_count = sum([runner.run_deferred_rows(batch_size) for runner in runners])
            if not (row_count or self.delta_size):
                return
            self._deferred_row_count += row_count
            has_missing_answers = execution.options.dry_run and execution.stats.model_calls > 0
            if not self.delta_size:
                self.add_delta(())

    @property
    def can_defer_calls(self) -> bool:
        """Whether the result is only that `--stop-at-goal` reaches its goal, in no matter which round."""
        plan, has_limit = self.context.plan, self.context.execution.options.iteration_limit is not None
        is_only_output = plan.outputs == (plan.goal,) and any(
            spec.name == plan.goal and spec.stop for spec in self.stratum.relations
        )
        return is_only_output and not (has_limit or self._schedulers or self._tagged_names)

    def run_base_clauses(self) -> None:
        """Run the non-recursive clauses, unless they have already run."""
        while self._base_runners:
            runner = self._base_runners.pop(0)
            runner.run_round(self.thread_count)
            runner.flush_stats()

    def _run_recursive_clauses(self) -> None:
        runners = [runner for runner, relation in self._recursive_runners if relation.has_delta]
        is_large = self.delta_size >= tuning.LARGE_ROWS // 4 and len(runners) >= self.thread_count > 1
        if is_large and all(runner.variant.is_pure for runner in runners):
            # One thread per clause builds their indexes in parallel, which threads within a clause cannot do.
            runners.sort(key=lambda runner: -runner.variant.stats.seconds)
            with scale_to_elapsed_time([runner.variant.stats for runner in runners]):
                run_in_threads(ClauseRunner.run_round, runners, self.thread_count, self.context.execution)
        else:
            for runner in runners:
                runner.run_round(self.thread_count)

    def _flush_stats(self) -> None:
        for runner, _ in self._recursive_runners:
            runner.flush_stats()
