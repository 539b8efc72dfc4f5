"""A dataflow analysis of the plan that finds the model calls that a dry run cannot count.

A dry run drops the rows for which a model has no cached answer. That model is then a *blocker* of every later call
that would have received those rows.
"""

from collections import defaultdict

from neurodl.errors import Span
from neurodl.images.functions import FUNCTIONS as IMAGE_FUNCTIONS
from neurodl.ir.literals import PredicateCall
from neurodl.ir.terms import Apply, Expr, If
from neurodl.plan.knn_join import get_right_relation
from neurodl.plan.nodes import Clause, DemandAtom, Plan, get_atom, get_literal_expressions
from neurodl.plan.schedule import get_schedule
from neurodl.runtime.reporting.stats import Stats
from neurodl.values.types import Type


def describe_uncounted_calls(plan: Plan, stats: Stats) -> list[str]:
    """Return one line for each use of a model that may have lost input rows to a missing answer."""
    analysis = _BlockerAnalysis(stats)
    analysis.analyze_plan(plan)
    return [
        f"{span}: the calls of `{name}` depend on answers of "
        f"{', '.join(f'`{model}`' for model in stats.models if model in blockers)}, which are not cached"
        for (name, span), blockers in analysis.blockers_by_use.items()
        if blockers
    ]


class _BlockerAnalysis:
    """Propagates sets of blockers through the clauses in evaluation order, until no relation's set grows."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._pending_models = {name for name, model in stats.models.items() if model.calls}
        self._blockers_by_relation: dict[str | None, set[str]] = defaultdict(set)
        self.blockers_by_use: dict[tuple[str, Span], set[str]] = defaultdict(set)

    def analyze_plan(self, plan: Plan) -> None:
        by_relation, previous_count = self._blockers_by_relation, -1
        while previous_count < (blocker_count := sum(map(len, by_relation.values()))):
            previous_count = blocker_count
            for stratum in plan.strata:
                # The dependency of a seed relation only keeps it in the stratum of its on-demand relation.
                for relation_spec in (spec for spec in stratum.relations if spec.name not in stratum.seed_relations):
                    by_relation[relation_spec.name].update(*(by_relation[name] for name in relation_spec.dependencies))
                for clause in stratum.clauses:
                    self._analyze_clause(clause)
                if aggregation := stratum.aggregation:
                    for name in aggregation.source, aggregation.groups, get_right_relation(aggregation):
                        by_relation[aggregation.relation] |= by_relation[name]
                    if comparator := aggregation.comparator:
                        self.blockers_by_use[comparator.name, aggregation.span] |= by_relation[aggregation.source]
                        by_relation[aggregation.relation] |= {comparator.name} & self._pending_models

    def _analyze_clause(self, clause: Clause) -> None:
        by_relation, schedule, done_mask = self._blockers_by_relation, get_schedule(clause), 0
        blockers: set[str] = set()
        while steps := schedule.get_stage(done_mask).steps:
            literal, done_mask = steps[0].literal, steps[0].done_mask
            if isinstance(literal, DemandAtom):
                by_relation[literal.seed_relation] |= blockers
            if atom := get_atom(literal):
                blockers |= by_relation[atom.relation]
            elif isinstance(literal, PredicateCall):
                blockers.update(*(by_relation[name] for name in literal.predicate.reads))
                if literal.predicate.cost:
                    self.blockers_by_use[literal.predicate.name, literal.span] |= blockers
                    blockers |= {literal.predicate.name} & self._pending_models
            else:
                blockers = self._analyze_expressions(blockers, *get_literal_expressions(literal))
        by_relation[clause.relation] |= self._analyze_expressions(blockers, *clause.head)

    def _analyze_expressions(self, blockers: set[str], *exprs: Expr | None) -> set[str]:
        """Return the blockers after all `exprs` are evaluated on the same rows."""
        result = set(blockers)
        for expr in exprs:
            if isinstance(expr, If):
                after_condition = self._analyze_expressions(blockers, expr.condition)
                result |= self._analyze_expressions(after_condition, expr.then, expr.otherwise)
            elif isinstance(expr, Apply):
                after_arguments, name = self._analyze_expressions(blockers, *expr.args), expr.function.name
                if expr.function.cost and name not in IMAGE_FUNCTIONS:
                    self.blockers_by_use[name, expr.span] |= after_arguments
                result |= after_arguments | self._stats.missing_tensors.get(expr.span, set())
                # A missing tensor becomes a placeholder, which drops its row only where it is read.
                if name in self._pending_models and expr.type is not Type.TENSOR:
                    result.add(name)
        return result
