"""`ClauseVariant`: a clause bound to the relations that it reads and writes, as the shared state of its operators."""

import threading
from collections.abc import Callable, Mapping

from neurodl.columns.bitset_rows import BitsetUnpacker
from neurodl.columns.table import Table
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.storage.stop_tracker import StopTracker
from neurodl.evaluator.storage.views import AtomView, RowScope, get_view
from neurodl.ir.literals import PredicateCall, RuleEvent
from neurodl.ir.terms import Var
from neurodl.plan.nodes import Clause, RelationSpec, get_atom
from neurodl.plan.schedule import get_schedule
from neurodl.runtime.reporting.stats import RuleStats


class RelationSink:
    """The destination of the rows that all clauses of one relation derive. Callers of `add_rows` must hold `lock`.

    Clauses may pack `bitset_column` into 64-bit masks, which `bitset_unpacker` expands to rows.
    """

    def __init__(
        self,
        spec: RelationSpec,
        store_rows: Callable[[Table], None],
        bitset_column: int | None = None,
        stop_tracker: StopTracker | None = None,
    ) -> None:
        self.spec, self._store_rows, self.bitset_column = spec, store_rows, bitset_column
        self.stop_tracker = stop_tracker
        self.operation_name = f"deriving {spec.label}"
        self.lock = threading.Lock()
        self.bitset_unpacker = None if bitset_column is None else BitsetUnpacker(len(spec.types), bitset_column)

    def add_rows(self, table: Table) -> None:
        if self.stop_tracker:
            self.stop_tracker.add_rows(table)
        self._store_rows(table)


class ClauseVariant:
    """A semi-naive variant: the atom at `delta_index` reads the delta, and earlier recursive atoms read old rows.

    The delta is the rows that the last round added. `local_relations` take precedence over `context.relations`, and an
    atom is recursive if it reads a local relation that is still growing.
    """

    def __init__(
        self,
        clause: Clause,
        sink: RelationSink,
        context: EvaluationContext,
        local_relations: Mapping[str, StoredRelation] = {},
        delta_index: int | None = None,
    ) -> None:
        self.clause, self.sink, self.context, self.schedule = clause, sink, context, get_schedule(clause)
        self.local_relations, self.delta_index = local_relations, delta_index
        self.stats = RuleStats()
        self.views: dict[int, AtomView] = {}
        # A view holds only a weak reference to its relation.
        self._relations: dict[str, StoredRelation] = {}
        for index, literal in enumerate(clause.body):
            if atom := get_atom(literal):
                self._relations[atom.relation] = local_relations.get(atom.relation) or context.relations[atom.relation]
                self.views[index] = get_view(self._relations[atom.relation], atom, context.provenance)
        self.is_tagged = is_clause_tagged(clause, context, lambda name: self._relations[name].is_tagged)
        # Whether the clause has no tags and no blocking step, such as a model call. Threads and bitsets require that.
        self.is_pure = not (self.schedule.has_blocking_steps or self.is_tagged)
        term = clause.head[sink.bitset_column] if self.is_pure and sink.bitset_column is not None else None
        # The variable that frames may hold as bitsets. It occurs only in the head and in one atom.
        self.bitset_variable = term if isinstance(term, Var) and self.schedule.occurrences[term] == 2 else None
        # Without possible-worlds semantics, a subsumed row may still contribute its tag to a later aggregate.
        has_worlds = not context.tracks_tags or context.provenance.possible_worlds
        # The head's relation, if a row may be skipped when another has a better value for its `min` or `max`.
        self.subsumptive_spec = sink.spec if has_worlds and not (self.is_tagged or clause.drop_on_overflow) else None

    def is_recursive(self, index: int) -> bool:
        atom = get_atom(self.clause.body[index])
        return atom is not None and atom.relation in self.local_relations and self.views[index].relation.is_growing

    def get_scope(self, index: int) -> RowScope:
        if self.delta_index is None or index > self.delta_index or not self.is_recursive(index):
            return RowScope.ALL
        return RowScope.DELTA if index == self.delta_index else RowScope.OLD


def is_clause_tagged(clause: Clause, context: EvaluationContext, has_tags: Callable[[str], bool]) -> bool:
    """Return whether the bindings of `clause` can have tags, given `has_tags` for each relation name."""
    for literal in clause.body if context.tracks_tags else ():
        if atom := get_atom(literal):
            if has_tags(atom.relation) and (context.provenance.supports_negation or not atom.negated):
                return True
        elif isinstance(literal, RuleEvent) or (isinstance(literal, PredicateCall) and context.is_uncertain(literal)):
            return True
    return False
