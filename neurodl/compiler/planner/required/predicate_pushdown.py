"""Predicate pushdown: the filters that a relation's readers apply are evaluated while the relation is derived.

    square(x, x * x) = n(x)                   square(x, x * x) = n(x), x < 9
    out(y) = square(x, y), x < 9
                                              #p.filter(x) = start(x)
    p(x, y) = edge(x, y)                      p(x, y) = edge(x, y), #p.filter(x)
    p(x, z) = p(x, y), edge(y, z)
    out(y) = start(x), p(x, y)

A row that every reader rejects is then never derived, and cannot overflow. The readers keep their filters, so a
pushed filter may be weaker than theirs. Precondition: every reader filters the same columns. These must be group
keys in an aggregation, and invariant columns in a recursion.
"""

from collections.abc import Iterable, Set
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from neurodl.compiler.planner.core import expressions
from neurodl.compiler.planner.core.bodies import get_joined_variables, get_joins, get_variable_set, has_constant
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.closures import find_invariant_columns, orient_closure
from neurodl.compiler.planner.core.expressions import accept_failures, get_condition, is_pure_constraint
from neurodl.ir.literals import Atom, Equal, Test
from neurodl.ir.names import is_generated
from neurodl.ir.terms import Apply, Const, Var, iter_operations
from neurodl.library.builtins import BINARY
from neurodl.plan.nodes import Clause, PlanLiteral, find_connected_variables, get_atoms, get_recursive_atoms
from neurodl.values.types import INTEGERS

_MAX_TESTS = 24


class _UseFilter(Struct):
    """The rows that one atom needs from its relation. In `tests`, the variable named `n` stands for column `n`."""

    tests: list[Equal | Test]
    # For some columns, a clause that derives all the values needed in that column.
    value_clauses: dict[int, Clause]
    # Whether it filters by more than constants, which demand propagation already handles.
    has_filter: bool

    @property
    def columns(self) -> set[int]:
        return {*self.value_clauses, *_get_tested_columns(self.tests)}

    def restrict_to(self, columns: Set[int]) -> _UseFilter:
        tests = [test for test in self.tests if columns >= _get_tested_columns([test])]
        value_clauses = {index: clause for index, clause in self.value_clauses.items() if index in columns}
        return _UseFilter(tests, value_clauses, self.has_filter)


def push_down_predicates(builder: PlanBuilder) -> None:
    _PredicatePushdown(builder).rewrite_components()


class _PredicatePushdown:
    def __init__(self, builder: PlanBuilder) -> None:
        self._builder = builder
        self._graph = graph = builder.build_graph()
        # Whether a relation depends on a generated one, such as an aggregate's source, in which a failure is fatal.
        self._is_fatal = graph.propagate_max(lambda name: is_generated(name) and builder.has_fatal_operation(name))
        self._is_unbounded_or_fatal = graph.propagate_max(lambda name: name in graph.recursive or self._is_fatal[name])
        # Only these relations receive a semijoin, and only the others supply its values, so no cycle can arise.
        self._needs_semijoin = graph.propagate_max(
            lambda name: self._is_unbounded_or_fatal[name] or _is_worth_semijoin(builder, name)
        )
        self._pinned = builder.find_pinned_relations(graph) - builder.pruned
        self._pinned |= builder.find_side_effect_relations() | builder.find_eager_relations(graph)
        self._uses: dict[str, list[_UseFilter]] = {name: [] for name in graph.edges}

    def rewrite_components(self) -> None:
        builder = self._builder
        for component in reversed(self._graph.components):
            for name in component:
                uses = self._uses[name]
                if len(component) > 1 or name in self._pinned or not builder.is_rewritable(name):
                    uses = [_UseFilter([], {}, False)]
                if name in builder.aggregations:
                    self._push_through_aggregation(name, uses)
                elif builder.clauses[name] and any(use.has_filter or name in builder.pruned for use in uses):
                    self._filter_relation(name, uses)
                for clause in builder.clauses[name]:
                    for atom in get_atoms(clause):
                        target = atom.relation
                        if target != name and target in self._uses and not builder.is_extensional(target):
                            self._uses[target].append(self._get_use_filter(clause, atom))

    def _push_through_aggregation(self, name: str, uses: list[_UseFilter]) -> None:
        """Pass the filters on the group keys of `name` to its source and its explicit groups."""
        aggregation = self._builder.aggregations[name]
        keys = range(0 if aggregation.aggregator.reads_all_groups else aggregation.key_count)
        uses = [use.restrict_to(set(keys)) for use in uses]
        if groups := aggregation.groups:
            self._uses[groups] += uses
            if not self._needs_semijoin[groups] and self._is_unbounded_or_fatal[aggregation.source]:
                copy = self._builder.create_copy_clause(groups, groups, aggregation.span)
                values = {index: Clause("", (key,), copy.body, copy.span) for index, key in enumerate(copy.head)}
                uses = [_UseFilter(use.tests, values | use.value_clauses, True) for use in uses]
        self._uses[aggregation.source] += uses

    def _get_use_filter(self, clause: Clause, atom: Atom) -> _UseFilter:
        needs_semijoin = self._needs_semijoin[atom.relation]
        columns: dict[Var, Var] = {}
        use = _UseFilter([], {}, False)
        for index, arg in enumerate(atom.args):
            if isinstance(arg, Const):
                use.tests.append(Equal(Var(str(index), arg.type), arg, atom.span))
                use.value_clauses[index] = Clause("", (arg,), (), clause.span)
            elif arg in columns:
                use.tests.append(Equal(Var(str(index), arg.type), columns[arg], atom.span))
                use.has_filter = True
            elif arg:
                columns[arg] = Var(str(index), arg.type)
                if needs_semijoin and (body := self._find_selecting_literals(clause, atom, arg)):
                    use.value_clauses[index] = Clause("", (arg,), body, clause.span)
                    use.has_filter = True
        for literal in filter(is_pure_constraint, clause.body):
            variables = get_variable_set(literal)
            # `!=` removes too few rows to justify slowing down a plain join.
            if variables and columns.keys() >= variables and (needs_semijoin or not _is_inequality(literal)):
                use.tests.append(expressions.substitute_in_constraint(accept_failures(literal), columns))
                use.has_filter = True
        return use

    def _find_selecting_literals(self, clause: Clause, atom: Atom, variable: Var) -> tuple[PlanLiteral, ...]:
        """Return another atom that binds `variable`, together with the literals that filter only that atom."""
        candidates = [accept_failures(literal) for literal in clause.body if self._can_select(literal)]
        negated_atoms = (literal for literal in candidates if isinstance(literal, Atom) and literal.negated)
        if self._is_fatal[atom.relation] and variable in get_variable_set(*negated_atoms):
            candidates += self._find_key_atoms(atom, variable)
        joins = list(map(get_variable_set, get_joins(candidates)))
        binders = [variables for variables in joins if variable in variables]
        if not self._is_unbounded_or_fatal[atom.relation]:
            # Unless it shortens a recursion, only an atom that adds no variables is worth the semijoin.
            binders = list(filter(get_variable_set(atom).issuperset, binders))
        if not (widest := max(binders, key=len, default=None)):
            return ()
        if self._is_fatal[atom.relation]:
            # Any connected atom may reject the row that would fail.
            widest = find_connected_variables(widest, joins)
        match body := tuple(literal for literal in candidates if get_variable_set(literal) <= widest):
            case (Atom() as join,) if join.relation in self._graph.edges[atom.relation] and not has_constant(join):
                # An unfiltered atom on one of the relation's own inputs is not selective.
                return ()
        return body

    def _can_select(self, literal: PlanLiteral) -> bool:
        if isinstance(literal, Atom):
            return not self._needs_semijoin.get(literal.relation)
        return is_pure_constraint(literal)

    def _find_key_atoms(self, atom: Atom, variable: Var) -> list[Atom]:
        """Return the atoms that bind the implicit key `variable` in the input of the aggregation `atom`."""
        aggregation, index = self._builder.aggregations.get(atom.relation), atom.args.index(variable)
        if not aggregation or aggregation.groups or index >= aggregation.key_count:
            return []
        match self._builder.clauses.get(aggregation.source):
            case [Clause(head=head, body=body)] if isinstance(key := head[index], Var):
                joins = (join for join in get_joins(body) if key in join.args and self._can_select(join))
                return [replace(join, args=tuple(variable if a == key else None for a in join.args)) for join in joins]
        return []

    def _filter_relation(self, name: str, uses: list[_UseFilter]) -> None:
        """Add to the non-recursive clauses of `name` the tests and semijoins that all `uses` have in common."""
        builder = self._builder
        if name in self._graph.recursive:
            orient_closure(builder, name, set.intersection(*(use.columns for use in uses)))
            uses = [use.restrict_to(find_invariant_columns(builder, name)) for use in uses]
        tests = _merge_tests(uses)
        common = set.intersection(*(set(use.value_clauses) for use in uses)) if self._needs_semijoin[name] else ()
        columns = [index for index in sorted(common) if any(use.value_clauses[index].body for use in uses)]
        if not tests and not columns:
            return
        if name in self._graph.recursive:
            builder.split_base_facts(name)
        value_relations = {index: self._add_value_relation(name, index, uses) for index in columns}
        for clause in builder.clauses[name]:
            if get_recursive_atoms(clause, {name}):
                continue
            stored = get_joined_variables(clause.body)
            head = {Var(str(index), type_): clause.head[index] for index, type_ in enumerate(builder.specs[name].types)}
            for test in (expressions.substitute_in_constraint(test, head) for test in tests):
                if expressions.is_small(test) and not expressions.get_created_variants(get_condition(test)):
                    clause.body += (test,)
            for index, value_relation in value_relations.items():
                if isinstance(term := clause.head[index], Var) and term in stored:
                    clause.body += (Atom(value_relation, (term,), clause.span),)

    def _add_value_relation(self, name: str, column: int, uses: list[_UseFilter]) -> str:
        builder = self._builder
        types = [builder.specs[name].types[column]]
        relation = builder.add_relation(builder.generate_name(name, "filter"), name, types, certain=True)
        builder.clauses[relation] = [replace(use.value_clauses[column], relation=relation) for use in uses]
        return relation


def _is_worth_semijoin(builder: PlanBuilder, name: str) -> bool:
    """Whether a row of `name` may overflow, or the time at which it is derived matters."""
    if aggregation := builder.aggregations.get(name):
        return aggregation.aggregator.per_binding or aggregation.aggregator.reads_marginals
    equations = (get_condition(literal) for literal in builder.iter_literals([name]) if isinstance(literal, Equal))
    operations = iter_operations(*equations, *chain(*(clause.head for clause in builder.clauses[name])))
    return bool(builder.specs[name].dependencies) or any(operation.type in INTEGERS for operation in operations)


def _get_tested_columns(tests: Iterable[Equal | Test]) -> set[int]:
    return {int(variable.name) for variable in get_variable_set(*tests)}


def _is_inequality(literal: Equal | Test) -> bool:
    condition = get_condition(literal)
    return isinstance(condition, Apply) and condition.function is BINARY["!="]


def _merge_tests(uses: list[_UseFilter]) -> list[Equal | Test]:
    """Return tests that accept every row that any one of `uses` accepts."""
    if all(use.tests == uses[0].tests for use in uses):
        return uses[0].tests
    test_lists = [use.tests for use in uses]
    if not all(test_lists) or sum(map(len, test_lists)) > _MAX_TESTS:
        return []
    span = test_lists[0][0].span
    conditions = [expressions.build_condition("&&", span, *map(get_condition, tests)) for tests in test_lists]
    return [Test(expressions.build_condition("||", span, *conditions), span)]
