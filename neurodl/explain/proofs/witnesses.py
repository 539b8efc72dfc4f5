"""Builds the probes that enumerate exactly the derivations on which a fact depends, as in a magic-sets rewrite.

    path(a, c) = path(a, b), edge(b, c)       witness(b, c) = demand(c), path(0, b), edge(b, c)
                                              demand(b) = demand(c), path(0, b), edge(b, c)

Here the goal is `path(0, _)`. `demand` holds the open column of the goal's rows on which the explained fact depends.
Each row of `witness` is one derivation of such a row.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from neurodl.errors import LimitError, Span
from neurodl.explain.instrumentation import InstrumentedProgram, Pattern, Probe
from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall, RuleEvent, get_expressions, get_literal_variables
from neurodl.ir.program import Aggregation, Rule
from neurodl.ir.terms import Apply, Const, Expr, If, Term, get_variables
from neurodl.library.aggregators import AGGREGATORS
from neurodl.library.builtins.equations import is_candidate_range

# Once a relation has this many goals, its further uses share the goal whose pattern has no constants.
_MAX_PATTERNS = 16
# Indexing derivations cannot be interrupted, and more would take too long for the optional parts of an explanation.
_MAX_DERIVATIONS = 5_000_000


class ProofGoal(Struct, eq=False):
    """The rows of `relation` that match `pattern` and need a proof. `demand` holds their open columns."""

    relation: str
    pattern: Pattern
    demand: Probe
    # For an aggregate: the probe for its input, and then the probe for its explicit groups, if it has any.
    member_probes: list[MemberProbe] = []

    def get_open_terms(self, args: Sequence[Term]) -> tuple[Term, ...]:
        return tuple(term for term, constant in zip(args, self.pattern, strict=True) if constant is None)


class Premise(Struct, eq=False):
    """A positive body atom with the arguments `args`, which `goal` proves."""

    goal: ProofGoal
    args: tuple[Term, ...]


class MemberProbe(Premise):
    """The tagged input tuples (*members*) of an aggregate. Each row of `probe` instantiates `args` to one member.

    A member contributes to the results that agree with it on the variables that `probe` shares with the goal's head.
    """

    probe: Probe


class ProofLeaf(Struct, eq=False):
    """A body literal that needs no further proof. `tag_probe` holds its tags, unless it is always certain."""

    literal: Atom | PredicateCall | RuleEvent | Equal
    tag_probe: Probe | None = None
    # Whether its events are inputs. Those of negations and most aggregates are functions of other events.
    is_input: bool = False


class Witness(Struct, eq=False):
    """The derivations of `goal` by `rule`, one for each row of `probe`. If `rule` is None, they are base rows."""

    goal: ProofGoal
    rule: Rule | None
    head: tuple[Term, ...]
    probe: Probe
    # In source order.
    items: list[Premise | ProofLeaf]


class WitnessProbes:
    """Adds the probes for all goals that `root` depends on.

    `root` covers the rows of `relation` that match `args` and, if `selection` names a relation, are also in that.
    """

    def __init__(
        self, probes: InstrumentedProgram, relation: str, args: Sequence[Term | None] = (), selection: str | None = None
    ) -> None:
        self._probes = probes
        self._goals_by_pattern: dict[str, dict[Pattern, ProofGoal]] = {}
        self.goals: list[ProofGoal] = []
        self.witnesses: list[Witness] = []
        self.root = self._demand_rows(relation, args, selection)
        # The inputs of the evidence may influence the fact without being in any of its proofs.
        for evidence in probes.program.evidence:
            self._demand_rows(evidence.relation)
        # `goals` grows during the iteration.
        for goal in self.goals:
            self._add_base_witness(goal)
            for rule in probes.rules[goal.relation]:
                if instance := probes.instantiate_rule(rule, goal.pattern):
                    self._add_rule_witness(goal, rule, *instance)

    def check_derivation_count(self) -> None:
        """Raise `LimitError` if the evaluated probes hold more than `_MAX_DERIVATIONS` derivations."""
        if (count := sum(witness.probe.table.size for witness in self.witnesses)) > _MAX_DERIVATIONS:
            raise LimitError(f"the rows depend on {count:,} derivations, and the limit is {_MAX_DERIVATIONS:,}")

    def _demand_rows(self, name: str, args: Sequence[Term | None] = (), selection: str | None = None) -> ProofGoal:
        atom = self._probes.create_atom(name, args)
        terms = self._probes.name_wildcards(atom)
        body = [Atom(relation, terms, atom.span) for relation in (selection, name) if relation]
        return self._add_demand(name, terms, body, atom.span)

    def _add_demand(self, name: str, args: Sequence[Term], body: Sequence[Literal], span: Span) -> ProofGoal:
        """Demand a proof of the row `args` of `name` for each binding of `body`, and return the goal for that row."""
        probes, goals = self._probes, self._goals_by_pattern.setdefault(name, {})
        pattern = tuple(arg if isinstance(arg, Const) else None for arg in args)
        if pattern not in goals and len(goals) >= _MAX_PATTERNS:
            pattern = (None,) * len(args)
        if not (goal := goals.get(pattern)):
            types = [arg.type for arg, constant in zip(args, pattern, strict=True) if constant is None]
            variables, relation = map(probes.create_variable, types), probes.program.relations[name]
            goal = ProofGoal(name, pattern, probes.add_probe(variables, None, relation.span, certain=True))
            self.goals.append(goals.setdefault(pattern, goal))
        probes.add_rule(goal.demand.relation, goal.get_open_terms(args), body, span)
        return goal

    def _add_base_witness(self, goal: ProofGoal) -> None:
        """Add the witness for the rows of `goal` that come from facts, inputs or an aggregation."""
        probes = self._probes
        if not (base_relation := probes.get_base_relation(goal.relation)):
            return
        pattern_atom = probes.create_atom(goal.relation, goal.pattern)
        head, span = probes.name_wildcards(pattern_atom), pattern_atom.span
        guard, atom = Atom(goal.demand.relation, goal.get_open_terms(head), span), Atom(base_relation, head, span)
        probe = probes.add_probe(get_variables(*head), [guard, atom], span, certain=False)
        aggregation = probes.aggregations.get(goal.relation)
        leaf = ProofLeaf(atom, probe, is_input=aggregation is None or aggregation.aggregator.creates_events)
        self.witnesses.append(Witness(goal, None, head, probe, [leaf]))
        if not aggregation:
            return
        for name in filter(None, (aggregation.source, aggregation.groups)):
            types = probes.program.relations[name].types
            args = (*head[: aggregation.key_count], *map(probes.create_variable, types[aggregation.key_count :]))
            atom = Atom(name, args, span)
            source_goal = self._add_demand(name, args, [guard, atom], span)
            if name == aggregation.source:
                args, atom = self._match_result(aggregation, head, args)
            probe = probes.add_probe(get_literal_variables(atom), [guard, atom], span, certain=False)
            goal.member_probes.append(MemberProbe(source_goal, args, probe))

    def _match_result(
        self, aggregation: Aggregation, head: tuple[Term, ...], source_args: tuple[Term, ...]
    ) -> tuple[tuple[Term, ...], Atom]:
        """Unify `source_args` with the terms that the result `head` repeats. Also return an atom that selects them."""
        aggregator, args, results = aggregation.aggregator, [*source_args], iter(head[aggregation.key_count :])
        first_var = aggregation.first_var_column
        indices = {
            "args": range(aggregation.key_count, first_var),
            "vars": range(first_var, first_var + aggregation.var_count),
        }
        for result in () if aggregator.per_binding else aggregator.results:
            if isinstance(result, str):
                for index in indices[result]:
                    args[index] = next(results)
            else:
                next(results)
        if not aggregator.full_form:
            return tuple(args), Atom(aggregation.source, tuple(args), aggregation.span)
        # `argmax`, for example, omits the value that selects the member, so `max` is evaluated to recover it.
        terms = (*head, *args[first_var:])
        name = self._probes.declare_relation((term.type for term in terms), aggregation.span, certain=False)
        full_form = replace(aggregation, relation=name, aggregator=AGGREGATORS[aggregator.full_form])
        self._probes.added_aggregations.append(full_form)
        return tuple(args), Atom(name, terms, aggregation.span)

    def _add_rule_witness(self, goal: ProofGoal, rule: Rule, head: list[Term], body: list[Literal]) -> None:
        probes = self._probes
        for index, literal in enumerate(body):
            if isinstance(literal, Atom | PredicateCall) and not literal.negated:
                body[index] = replace(literal, args=probes.name_wildcards(literal))
        calls = list(_iter_costly_calls(*(expr for literal in body for expr in get_expressions(literal))))
        call_equations = [self._name_arguments(call, body) for call in calls]
        guarded = [Atom(goal.demand.relation, goal.get_open_terms(head), rule.span), *body]
        # A variable that only tests use may hold a number that its type cannot store.
        stored_literals = [literal for literal in guarded if isinstance(literal, Atom | PredicateCall | RuleEvent)]
        guarded += probes.guards.get(rule, ())
        variables = get_literal_variables(*stored_literals, *call_equations)
        probe = probes.add_probe(variables, guarded, rule.span, certain=True)
        # One certain derivation proves a row, unless that derivation could depend on the row itself.
        component_ids = [probes.component_ids[literal.relation] for literal in body if isinstance(literal, Atom)]
        if probes.component_ids[rule.relation] not in component_ids:
            probes.witness_keys[probe.relation] = len(get_literal_variables(guarded[0]))
        witness_atom = Atom(probe.relation, probe.variables, rule.span)
        offsets: dict[Premise | ProofLeaf, int] = {ProofLeaf(call): call.span.start for call in call_equations}
        for literal in body:
            if isinstance(literal, Atom) and not literal.negated:
                # In a recursion, demand through the witness would take two rounds where the rule takes one.
                is_recursive = probes.component_ids[literal.relation] == probes.component_ids[rule.relation]
                args, demand_body = probes.name_wildcards(literal), guarded if is_recursive else [witness_atom]
                premise_goal = self._add_demand(literal.relation, args, demand_body, rule.span)
                offsets[Premise(premise_goal, args)] = literal.span.start
            elif isinstance(literal, Atom | PredicateCall | RuleEvent) and not is_candidate_range(literal):
                offsets[self._create_leaf(literal, witness_atom)] = literal.span.start
        self.witnesses.append(Witness(goal, rule, tuple(head), probe, sorted(offsets, key=offsets.__getitem__)))

    def _name_arguments(self, call: Apply, body: list[Literal]) -> Equal:
        """Add equations to `body` that bind variables to the arguments and the result of `call`. Return the last."""
        args = tuple(self._probes.create_variable(arg.type) for arg in call.args)
        body += [Equal(variable, arg, call.span) for variable, arg in zip(args, call.args, strict=True)]
        body.append(equation := Equal(self._probes.create_variable(call.type), replace(call, args=args), call.span))
        return equation

    def _create_leaf(self, literal: Atom | PredicateCall | RuleEvent, witness_atom: Atom) -> ProofLeaf:
        probes, span = self._probes, literal.span
        if isinstance(literal, PredicateCall):
            # Its prompt may quote these relations.
            probes.outputs.update(dict.fromkeys(literal.predicate.reads))
            if not literal.predicate.uncertain:
                return ProofLeaf(literal)
        if probes.provenance.report_kind is None:
            return ProofLeaf(literal)
        if isinstance(literal, Atom):
            args = probes.name_wildcards(literal)
            self._add_demand(literal.relation, args, [witness_atom, Atom(literal.relation, args, span)], span)
        # The witness is first projected to a certain relation, so that no tag is joined with itself.
        variables = tuple(get_literal_variables(literal))
        projection = probes.declare_relation((variable.type for variable in variables), span, certain=True)
        probes.add_rule(projection, variables, [witness_atom], span)
        tag_probe = probes.add_probe(variables, [Atom(projection, variables, span), literal], span, certain=False)
        return ProofLeaf(literal, tag_probe, is_input=isinstance(literal, RuleEvent) or not literal.negated)


def _iter_costly_calls(*exprs: Expr | None) -> Iterator[Apply]:
    """Yield the calls of models and extensions in `exprs`, except those that a derivation may skip or that may fail."""
    for expr in exprs:
        if isinstance(expr, Apply) and expr.function.name not in ("&&", "||", "$try"):
            yield from _iter_costly_calls(*expr.args)
            if expr.function.cost:
                yield expr
        elif isinstance(expr, If):
            yield from _iter_costly_calls(expr.condition)
