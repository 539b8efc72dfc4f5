"""Evaluates one stratum: in a single pass, as an aggregation, as a fixpoint, or incrementally on demand."""

import time
from functools import partial

from neurodl.columns.table import Table
from neurodl.errors import DataError
from neurodl.evaluator.base_facts import BaseFactLoader, InputLoaders
from neurodl.evaluator.clauses.runner import evaluate_clauses
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.operators.aggregation import can_be_tagged, evaluate_aggregation
from neurodl.evaluator.operators.clause_variant import is_clause_tagged
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.storage.tagged_tables import ensure_tags
from neurodl.evaluator.strategies.partitioned_fixpoint import Partitioning
from neurodl.evaluator.strategies.path_doubling import PathDoubling
from neurodl.evaluator.strategies.renumbering import DenseRenumbering
from neurodl.evaluator.strategies.semi_naive import FixpointStrategy, SemiNaiveFixpoint
from neurodl.evaluator.threads import get_thread_count
from neurodl.ir.program import Aggregation
from neurodl.plan.knn_join import KnnJoin, get_right_relation
from neurodl.plan.nodes import DoublingSpec, PartitioningSpec, RenumberingSpec, Stratum
from neurodl.runtime.reporting.stats import RuleStats

_STRATEGY_CLASSES: dict[type, type[FixpointStrategy]] = {
    RenumberingSpec: DenseRenumbering,
    PartitioningSpec: Partitioning,
    DoublingSpec: PathDoubling,
}


class StratumEvaluator:
    def __init__(self, context: EvaluationContext, inputs: InputLoaders) -> None:
        self.context, self.base_facts = context, BaseFactLoader(inputs, context)
        self._thread_count = get_thread_count(context.execution)

    def compute_stratum(self, stratum: Stratum) -> None:
        """Add the relations of `stratum` to the context. They are complete unless the stratum is on-demand."""
        context, spec = self.context, stratum.relations[0]
        base_tables = {spec.name: self.base_facts.load_tables(spec) for spec in stratum.relations}
        tagged_names = self._find_tagged_relations(stratum, base_tables)
        if stratum.is_recursive:
            self._compute_fixpoint(stratum, base_tables, tagged_names)
        elif stratum.aggregation:
            context.relations[spec.name] = StoredRelation(self._run_aggregation(stratum.aggregation, {}))
        else:
            tables, bitset_column = base_tables[spec.name], stratum.bitset_columns.get(spec.name)
            table = evaluate_clauses(
                stratum.clauses, spec, context, tables, bool(tagged_names), bitset_column, self._thread_count
            )
            context.relations[spec.name] = StoredRelation(table)

    def _find_tagged_relations(self, stratum: Stratum, base_tables: dict[str, list[Table]]) -> set[str]:
        """Return the names of the relations of `stratum` that can have uncertain rows."""
        context, aggregation = self.context, stratum.aggregation
        tagged_names = {name for name, tables in base_tables.items() if any(table.tags is not None for table in tables)}

        def has_tags(name: str | None) -> bool:
            return name in tagged_names if name is None or name in base_tables else context.relations[name].is_tagged

        previous_count = -1
        while context.tracks_tags and previous_count < len(tagged_names):
            previous_count = len(tagged_names)
            for clause in stratum.clauses:
                if not context.specs[clause.relation].is_certain and is_clause_tagged(clause, context, has_tags):
                    tagged_names.add(clause.relation)
            if aggregation:
                are_groups_tagged = has_tags(aggregation.groups or get_right_relation(aggregation))
                if can_be_tagged(aggregation, context, has_tags(aggregation.source), are_groups_tagged):
                    tagged_names.add(aggregation.relation)
        return tagged_names

    def _compute_fixpoint(self, stratum: Stratum, base_tables: dict[str, list[Table]], tagged_names: set[str]) -> None:
        context = self.context
        fixpoint = SemiNaiveFixpoint(stratum, context, self._thread_count, tagged_names)
        # Popping frees each table once it has been added.
        fixpoint.add_delta((name, tables.pop()) for name, tables in base_tables.items() for _ in range(len(tables)))
        if fixpoint.can_defer_calls:
            # The rounds between batches are limited, because the recursion may be infinite without any call.
            fixpoint.run_to_goal(context.plan.goal, Table([], 1), max_rounds=len(stratum.relations) + 1)
        strategies: list[FixpointStrategy] = []
        if not (tagged_names or context.stops_early):
            for spec in reversed(stratum.strategies):
                strategies = [_STRATEGY_CLASSES[type(spec)](spec, strategies), *strategies]
        with context.execution.progress.track_task(fixpoint.operation_name, unit="rows") as on_progress:
            tables = fixpoint.compute_tables(strategies, on_progress)
        for name, table in tables.items():
            context.relations[name] = fixpoint.relations[name] if stratum.seed_relations else StoredRelation(table)
        for name in stratum.seed_relations:
            context.demand_handlers[name] = partial(self._resume_fixpoint, fixpoint, name)

    def _resume_fixpoint(self, fixpoint: SemiNaiveFixpoint, seed_relation: str, seeds: Table) -> None:
        """Derive the rows of an on-demand stratum for more `seeds`, the values of its bound arguments."""
        previous_sizes = {name: relation.size for name, relation in fixpoint.relations.items()}
        has_new_seeds, goals = fixpoint.add_delta([(seed_relation, seeds)]), fixpoint.stratum.goal_relations
        if goals and not any(relation.is_tagged for relation in fixpoint.relations.values()):
            return fixpoint.run_to_goal(goals.get(seed_relation), seeds)
        if not has_new_seeds:
            return
        fixpoint.run_rounds((), lambda row_count: None)
        # The seeds are new, so the new rows of the source form whole new groups.
        if aggregation := fixpoint.stratum.aggregation:
            tables = [(aggregation.relation, self._run_aggregation(aggregation, previous_sizes))]
            while fixpoint.add_delta(tables):
                tables = []

    def _run_aggregation(self, aggregation: Aggregation, starts: dict[str, int]) -> Table:
        """Aggregate the rows of each relation from its index in `starts` on, which defaults to 0."""
        context, start_time = self.context, time.perf_counter()
        for name in aggregation.counted_relations:
            if origin := self.base_facts.merged_origins.get(name):
                aggregator = aggregation.aggregator.name
                raise DataError(
                    f"{aggregation.span}: `{aggregator}` would miss rows: there are equal rows in {origin}, which "
                    f"are one tuple of `{name}`\n  hint: give `{name}` a column that identifies each row, as "
                    "`row_number = true` in a `@file` does; to count equal rows once, name the columns that "
                    f"tell rows apart, as in `{aggregator}[key](...)`"
                )
        source = context.relations[aggregation.source].get_table(starts.get(aggregation.source, 0))
        groups_name = aggregation.groups
        groups = context.relations[groups_name].get_table(starts.get(groups_name, 0)) if groups_name else None
        if isinstance(aggregation, KnnJoin):
            from neurodl.evaluator.operators.knn_join import evaluate_knn_join

            groups = context.relations[aggregation.right_relation].get_table()
            table = evaluate_knn_join(aggregation, source, groups, context)
        else:
            table = evaluate_aggregation(aggregation, source, groups, context)
        context.add_rule_stats(aggregation.span, RuleStats(time.perf_counter() - start_time, 1, table.size))
        are_groups_tagged = groups is not None and groups.tags is not None
        is_tagged = can_be_tagged(aggregation, context, source.tags is not None, are_groups_tagged)
        return ensure_tags(table, context.provenance) if is_tagged and not table.size else table
