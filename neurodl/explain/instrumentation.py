"""`InstrumentedProgram`: adds probe relations to a typed program, evaluates it, and reads the probes' rows.

A probe's rule copies literals from a user's rule, and keeps the bindings that the user's head would discard. The user's
own rules are unchanged, so every fact keeps its meaning and its probability.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from neurodl import probability
from neurodl.columns.table import Table
from neurodl.compiler.planner import find_rule_guards, find_unplanned_objectives, plan_program
from neurodl.compiler.planner.core.dependency_graph import DependencyGraph
from neurodl.compiler.planner.core.expressions import map_expressions, map_operands
from neurodl.compiler.planner.required.aggregate_pushdown import Objective
from neurodl.errors import Span
from neurodl.evaluator import evaluate_plan
from neurodl.explain.literal_format import Binding, LiteralFormatter
from neurodl.foreign.attribute import Column
from neurodl.foreign.provenance import TagReport
from neurodl.foreign.rows import InputRows
from neurodl.io.write.sorting import sort_table
from neurodl.ir.dependencies import build_dependencies, get_adjacency_lists
from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall
from neurodl.ir.names import derive_name
from neurodl.ir.program import Aggregation, Query, Rule, TypedProgram, TypedRelation
from neurodl.ir.terms import Apply, Const, Expr, Term, Var
from neurodl.plan.nodes import get_literal_cost
from neurodl.runtime.execution import Execution
from neurodl.values.types import Type

# For each column, the constant that it must equal, or None.
type Pattern = tuple[Const | None, ...]


class Probe(Struct, eq=False):
    """An added relation whose rows are bindings of `variables`. `InstrumentedProgram.evaluate` fills `table`."""

    relation: str
    variables: tuple[Var, ...]
    table: Table = field(default_factory=lambda: Table([], 0))


class InstrumentedProgram:
    """`program` with added probe relations. Add all probes, then call `evaluate` once.

    `loaders` has a loader for each input relation. `objectives` maps a recursive relation to the column by which a
    `min` or `max` prunes it, and defaults to the planner's choice.
    """

    def __init__(
        self,
        program: TypedProgram,
        loaders: Mapping[str, Callable[[], InputRows]],
        execution: Execution,
        objectives: Mapping[str, Objective] | None = None,
    ) -> None:
        self.program, self.execution, self.dictionary = program, execution, execution.dictionary
        self.provenance = probability.create_provenance(execution)
        self.formatter = LiteralFormatter(program)
        # The user's rules for each relation, in source order.
        self.rules: dict[str, list[Rule]] = {name: [] for name in program.relations}
        for rule in sorted(program.rules, key=lambda rule: (rule.span.source.name, rule.span.start)):
            self.rules[rule.relation].append(rule)
        self.aggregations = {aggregation.relation: aggregation for aggregation in program.aggregations}
        self.inputs = dict(loaders)
        # The relations whose rows `evaluate` puts in `tables`.
        self.outputs: dict[str, None] = {}
        self.tables: dict[str, Table] = {}
        self._relations, self._rules, self._objectives = dict(program.relations), [*program.rules], objectives
        self.added_aggregations: list[Aggregation] = []
        self._probes: list[Probe] = []
        # As in `plan_program`.
        self.witness_keys: dict[str, int] = {}
        self._base_relations: dict[str, str] = {}
        self._variable_count = 0
        self.dependencies = get_adjacency_lists(build_dependencies(program))
        graph = DependencyGraph(self.dependencies)
        self.component_ids = {name: index for index, names in enumerate(graph.components) for name in names}
        self._calls_model = graph.propagate_max(
            lambda name: any(get_literal_cost(literal) for rule in self.rules[name] for literal in rule.body)
        )

    @cached_property
    def guards(self) -> dict[Rule, list[Literal]]:
        """The filters that the planner adds to each rule to avoid model calls. A probe must repeat them."""
        inputs, options = frozenset(self.inputs), self.execution.options
        return find_rule_guards(self.program, inputs, options, provenance=type(self.provenance))

    def may_call_model(self, literal: Literal) -> bool:
        relation = literal.relation if isinstance(literal, Atom) else ""
        return bool(get_literal_cost(literal) or self._calls_model.get(relation))

    def is_derived(self, relation: str) -> bool:
        return bool(self.rules[relation]) or relation in self.aggregations

    def create_variable(self, type_: Type) -> Var:
        self._variable_count += 1
        return Var(derive_name("why", str(self._variable_count)), type_)

    def name_wildcards(self, literal: Atom | PredicateCall) -> tuple[Term, ...]:
        """Return the arguments of `literal` with a fresh variable for each wildcard."""
        types = literal.types if isinstance(literal, PredicateCall) else self._relations[literal.relation].types
        return tuple(arg or self.create_variable(type_) for arg, type_ in zip(literal.args, types, strict=True))

    def create_atom(self, name: str, args: Sequence[Term | None] = ()) -> Atom:
        """Return an atom of the user's relation `name`. Empty `args` stand for all wildcards."""
        relation = self.program.relations[name]
        return Atom(name, tuple(args) or (None,) * len(relation.types), relation.span)

    def declare_relation(self, types: Iterable[Type], span: Span, certain: bool) -> str:
        """Add a relation that is not an output, and return its name. With `certain`, its rows have no tags."""
        name = derive_name("why", str(len(self._relations)))
        columns = tuple(Column(None, type_) for type_ in types)
        self._relations[name] = TypedRelation(name, columns, span, certain=certain, is_probe=True)
        return name

    def add_rule(self, relation: str, head: Sequence[Expr], body: Iterable[Literal], span: Span) -> None:
        self._rules.append(Rule(relation, tuple(head), tuple(body), span))

    def add_probe(self, variables: Iterable[Var], body: Iterable[Literal] | None, span: Span, certain: bool) -> Probe:
        """Add a probe for the bindings of `variables` that satisfy `body`. With no `body`, the caller adds rules."""
        variables = tuple(variables)
        probe = Probe(self.declare_relation((variable.type for variable in variables), span, certain), variables)
        self._probes.append(probe)
        self.outputs[probe.relation] = None
        if body is not None:
            self.add_rule(probe.relation, variables, body, span)
        return probe

    def add_existence_probe(self, name: str, args: Sequence[Term | None]) -> Probe:
        """Add a nullary probe that holds if a row of `name` matches `args`."""
        atom = self.create_atom(name, args)
        return self.add_probe((), [atom], atom.span, certain=False)

    def get_base_relation(self, name: str) -> str | None:
        """Return a relation with only the facts and input rows of `name`, or None if rules derive all of its rows."""
        relation = self.program.relations[name]
        if not self.rules[name]:
            return name
        has_base_rows = name in self.inputs or any(facts.relation == name for facts in self.program.facts)
        if has_base_rows and name not in self._base_relations:
            self._base_relations[name] = self.declare_relation(relation.types, relation.span, relation.certain)
            columns = tuple(map(self.create_variable, relation.types))
            self.add_rule(name, columns, [Atom(self._base_relations[name], columns, relation.span)], relation.span)
        return self._base_relations.get(name)

    def instantiate_rule(self, rule: Rule, pattern: Pattern) -> tuple[list[Term], list[Literal]] | None:
        """Return the head as terms and the body, specialized to `pattern`. Return None if the head cannot match it.

        The constants are substituted into the atoms, so that the planner pushes them down as demand.
        """
        head: list[Term] = []
        body: list[Literal] = []
        substitution: dict[Term, Const] = {}
        for expr, expected in zip(rule.head, pattern, strict=True):
            if not isinstance(expr, Var | Const):
                head.append(expected or self.create_variable(expr.type))
                body.append(Equal(head[-1], _strip_side_effects(expr), rule.span))
                continue
            if expected and (expr if isinstance(expr, Const) else substitution.setdefault(expr, expected)) != expected:
                return None
            head.append(expr)
        for literal in rule.body:
            if isinstance(literal, Atom | PredicateCall):
                literal = replace(literal, args=tuple(arg and substitution.get(arg, arg) for arg in literal.args))
            if isinstance(literal, PredicateCall) and literal.predicate.on_error:
                literal = replace(literal, predicate=replace(literal.predicate, on_error=None))
            body.append(map_expressions(literal, _strip_side_effects))
        body += [Equal(variable, constant, rule.span) for variable, constant in substitution.items()]
        return [substitution.get(term, term) for term in head], body

    def evaluate(self) -> None:
        program, options, provenance = self.program, self.execution.options, type(self.provenance)
        # A recursion below `min` or `max` may terminate only because it is pruned, which a probe on it would prevent.
        # So it is derived under its own name, and pruned as in the user's program.
        objectives = self._objectives or find_unplanned_objectives(
            program, frozenset(self.inputs), options, provenance=provenance
        )
        pruned = {name: objective for name, objective in objectives.items() if objective.is_recursive}
        renamed = self._base_relations
        facts = [replace(rows, relation=renamed.get(rows.relation, rows.relation)) for rows in program.facts]
        program = replace(
            program,
            relations=self._relations,
            facts=tuple(facts),
            rules=tuple(self._rules),
            aggregations=(*program.aggregations, *self.added_aggregations),
            queries=tuple(Query(name, name, self._relations[name].span) for name in self.outputs | pruned),
        )
        inputs = {renamed.get(name, name): loader for name, loader in self.inputs.items()}
        plan = plan_program(
            program, frozenset(inputs), options, pruned, provenance=provenance, witness_keys=self.witness_keys
        )
        self.tables = evaluate_plan(plan, inputs, self.provenance, self.execution)
        for probe in self._probes:
            probe.table = self.tables.pop(probe.relation)

    def sort_probe(self, probe: Probe) -> None:
        """Sort the rows of `probe` by value, so that every run selects the same rows for the explanation."""
        probe.table = sort_table(probe.table, [variable.type for variable in probe.variables], self.dictionary)

    def decode_binding(self, probe: Probe, row: int) -> Binding:
        decode, pairs = self.dictionary.decode_constants, zip(probe.variables, probe.table.columns, strict=True)
        return {variable: decode(column[row : row + 1], variable.type)[0] for variable, column in pairs}

    def report_tags(self, table: Table) -> TagReport:
        if table.tags is None or not table.size:
            return TagReport(np.ones(table.size, dtype=bool), np.ones(table.size))
        return self.provenance.report_tags(table.tags)

    def get_weights(self, report: TagReport) -> np.ndarray:
        """Return a weight in [0, 1] for each reported tag, which is higher for a more probable or cheaper one."""
        if self.provenance.report_kind == "probability":
            upper = report.values if report.upper is None else report.upper
            return np.where(np.isnan(report.values), upper, report.values)
        if self.provenance.report_kind == "cost":
            # Only the order matters, so the costs are scaled to prevent underflow.
            return np.exp(-report.values / max(report.values[report.present].max(initial=0), 1))
        return np.ones(len(report.present))


def _strip_side_effects(expr: Expr) -> Expr:
    """Clear `creates` and `on_error` on the functions in `expr`, so that no user relation depends on a probe."""
    if isinstance(expr, Apply) and (expr.function.creates or expr.function.on_error):
        expr = replace(expr, function=replace(expr.function, creates=frozenset(), on_error=None))
    return map_operands(expr, _strip_side_effects)
