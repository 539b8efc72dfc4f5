"""Finds the *stop* of each rule for a fact that does not hold: the first literal that no binding passes.

The body is put in an evaluable order, and each of its prefixes gets a probe. The stop is the literal after the longest
prefix whose probe has a row.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from neurodl.columns.groups import group_rows
from neurodl.explain.instrumentation import InstrumentedProgram, Probe
from neurodl.explain.literal_format import Binding, format_source, get_constants
from neurodl.explain.model import Stop
from neurodl.explain.subgoals import Subgoal, create_subgoal
from neurodl.foreign.approximations import ApproximationLog
from neurodl.ir.binding import is_ready
from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall, RuleEvent, Test, get_literal_variables
from neurodl.ir.names import is_generated
from neurodl.ir.program import Rule
from neurodl.ir.terms import Apply, Const, Expr, If, Var, get_variables

_MAX_ATTEMPTS = 3
# The maximum number of bindings of one literal that yield subgoals.
_MAX_SUBGOAL_BINDINGS = 24
HEAD_MISMATCH = "the head does not match"


class _PrefixProbe(Struct):
    """A literal, with a probe for the bindings that pass the literals before it."""

    # None stands for the head, which follows all literals.
    literal: Literal | None
    # Its variables are the bound ones of `literal`, followed by the other bound ones of `cause_atoms`.
    probe: Probe
    # The atoms whose own explanations tell why `literal` fails.
    cause_atoms: list[Atom]
    # If `literal` is an aggregate with a bound result: the same atom with fresh variables for the result.
    open_form: Atom | None = None


class StopFinder:
    """Adds the probes for one fact. `args` are variables, None for any value, or constant expressions."""

    def __init__(self, probes: InstrumentedProgram, relation: str, args: Sequence[Expr | None]) -> None:
        self._probes, self._relation = probes, relation
        self._rules = [(rule, _add_prefix_probes(probes, rule, args)) for rule in probes.rules[relation]]

    def find_stops(self) -> list[tuple[Stop, list[Subgoal]]]:
        """Return each rule's stop with the subgoals that explain it. The probes must have been evaluated."""
        formatter = self._probes.formatter
        stops: list[tuple[Stop, list[Subgoal]]] = []
        for rule, prefixes in self._rules:
            args = [arg if isinstance(arg, Var | Const) else None for arg in rule.head]
            head, location = formatter.format_subgoal(self._relation, args, {}), formatter.format_location(rule.span)
            stop = Stop(rule=format_source(rule.span), place=location, part=head, reason=HEAD_MISMATCH)
            subgoals = _locate_stop(self._probes, rule, prefixes, stop) if prefixes else []
            if all(stop != other for other, _ in stops):
                stops.append((stop, subgoals))
        return stops


def _add_prefix_probes(
    probes: InstrumentedProgram, rule: Rule, args: Sequence[Expr | None]
) -> list[_PrefixProbe] | None:
    instance = probes.instantiate_rule(rule, tuple(arg if isinstance(arg, Const) else None for arg in args))
    if instance is None:
        return None
    head, pending = instance
    for term, arg in zip(head, args, strict=True):
        if isinstance(arg, Var):
            pending.append(Equal(term, head[args.index(arg)], rule.span))
        elif arg and not isinstance(arg, Const):
            pending.append(Equal(term, arg, rule.span))
    prefixes: list[_PrefixProbe] = []
    prefix_body: list[Literal] = []
    bound: set[Var] = set()

    def add_prefix(literal: Literal | None, open_form: Atom | None = None) -> None:
        atoms = _get_cause_atoms(probes, literal, prefix_body)
        variables = get_literal_variables(open_form or literal, *atoms) if literal else ()
        probe = probes.add_probe(filter(bound.__contains__, variables), prefix_body, rule.span, certain=False)
        prefixes.append(_PrefixProbe(literal, probe, atoms, open_form))
        if literal:
            prefix_body.append(literal)
            bound.update(get_literal_variables(literal))

    while literal := _select_next_literal(probes, rule, pending, bound):
        pending.remove(literal)
        if open_form := _get_open_form(probes, literal, bound):
            add_prefix(open_form)
        add_prefix(literal, open_form)
    add_prefix(None)
    return prefixes


def _get_cause_atoms(
    probes: InstrumentedProgram, literal: Literal | None, earlier_literals: Sequence[Literal]
) -> list[Atom]:
    """Return `literal` if it is a derived or negated atom. For a comparison, return the atoms that bind it."""
    if isinstance(literal, Atom):
        return [literal] if literal.negated or probes.is_derived(literal.relation) else []
    operands = set(get_literal_variables(literal) if isinstance(literal, Test | Equal) else ())
    atoms = [atom for atom in earlier_literals if isinstance(atom, Atom) and not atom.negated]
    return [atom for atom in atoms if probes.is_derived(atom.relation) and operands & {*get_literal_variables(atom)}]


def _get_open_form(probes: InstrumentedProgram, literal: Literal, bound: set[Var]) -> Atom | None:
    if not isinstance(literal, Atom) or literal.negated or literal.relation not in probes.aggregations:
        return None
    key_count = probes.aggregations[literal.relation].key_count
    results = [
        probes.create_variable(arg.type) if arg and (isinstance(arg, Const) or arg in bound) else arg
        for arg in literal.args[key_count:]
    ]
    open_form = replace(literal, args=(*literal.args[:key_count], *results))
    return None if open_form == literal else open_form


def _select_next_literal(
    probes: InstrumentedProgram, rule: Rule, pending: list[Literal], bound: set[Var]
) -> Literal | None:
    """Follow the source order, except that head equations go first, cross products after joins, and models last."""

    def can_run(literal: Literal) -> bool:
        if isinstance(literal, Atom) and (demand := probes.program.relations[literal.relation].demand):
            demanded_args = (arg for arg, is_demanded in zip(literal.args, demand, strict=True) if is_demanded)
            if not bound.issuperset(get_variables(*demanded_args)) and any(map(can_run_without_demand, pending)):
                return False
        return is_ready(literal, bound)

    def can_run_without_demand(literal: Literal) -> bool:
        on_demand = isinstance(literal, Atom) and probes.program.relations[literal.relation].demand
        return not on_demand and is_ready(literal, bound)

    def get_rank(literal: Literal) -> tuple[bool, bool, bool, bool, int]:
        used = get_literal_variables(literal)
        has_constant = isinstance(literal, Atom) and any(isinstance(arg, Const) for arg in literal.args)
        is_cross_product = isinstance(literal, Atom) and bool(used) and bound.isdisjoint(used) and not has_constant
        # A generated equation computes an argument, so it must precede its atom.
        is_argument = isinstance(literal, Equal) and isinstance(literal.left, Var) and is_generated(literal.left.name)
        is_early = is_argument or literal.span == rule.span
        is_event = isinstance(literal, RuleEvent)
        return is_event, probes.may_call_model(literal), not is_early, is_cross_product, literal.span.start

    return min(filter(can_run, pending), key=get_rank, default=None)


def _locate_stop(probes: InstrumentedProgram, rule: Rule, prefixes: list[_PrefixProbe], stop: Stop) -> list[Subgoal]:
    """Fill in `stop`, and return the subgoals that explain it."""
    prefix, rows = prefixes[0], np.zeros(1, dtype=np.int64)
    for next_prefix in prefixes[1:]:
        present = probes.report_tags(next_prefix.probe.table).present
        if not present.any():
            break
        prefix, rows = next_prefix, present.nonzero()[0]
    probe, literal = prefix.probe, prefix.literal
    if isinstance(literal, RuleEvent):
        stop.reason = "the rule's tag is 0, or its event excludes what the body needs"
    if literal is None or literal.span == rule.span:
        match literal:
            case Equal(left=Var() as variable, right=Apply() | If()) if variable not in probe.variables:
                stop.reason = "an operation in the head fails"
        return []
    stop.part = format_source(literal.span)
    stop.reason = _format_reason(literal, is_uncertain=probe.table.tags is not None or bool(probes.program.evidence))
    if prefix.open_form:
        literal, stop.reason = prefix.open_form, "it gives another result"
    probe.table = probe.table.take_rows(rows)
    probes.sort_probe(probe)
    # Bindings that agree on the literal's own variables are one attempt.
    pairs, variables = zip(probe.variables, probe.table.columns, strict=True), get_literal_variables(literal)
    first_rows = np.sort(group_rows([column for variable, column in pairs if variable in variables], len(rows))[1])
    stop.count = len(first_rows)
    bindings = [probes.decode_binding(probe, row) for row in first_rows[:_MAX_SUBGOAL_BINDINGS].tolist()]
    stop.attempts = [_format_attempt(probes, literal, binding) for binding in bindings[:_MAX_ATTEMPTS]]
    atoms = prefix.cause_atoms
    aggregation = probes.aggregations.get(literal.relation) if isinstance(literal, Atom) else None
    if isinstance(literal, Atom) and aggregation and aggregation.groups and not (prefix.open_form or literal.negated):
        # An explicit group has a result even with no input, so the group itself may be missing.
        atoms = [Atom(aggregation.groups, literal.args[: aggregation.key_count], literal.span), *atoms]
    return [create_subgoal(probes, atom, binding) for binding in bindings for atom in atoms]


def _format_attempt(probes: InstrumentedProgram, literal: Literal, binding: Binding) -> str:
    text = probes.formatter.format_literal(literal, binding)
    if isinstance(literal, PredicateCall) and literal.predicate.needs_all_inputs:
        inputs = get_constants([arg for arg in compress(literal.args, literal.predicate.bound) if arg], binding)
        if reason := probes.execution.service(ApproximationLog).find_reason(literal.predicate.name, inputs):
            return f"{text}, an approximate answer. {reason}"
    return text


def _format_reason(literal: Literal, is_uncertain: bool) -> str:
    if not isinstance(literal, Atom | PredicateCall):
        return "it is false, or an operation in it fails"
    if literal.negated:
        reason = "what it negates holds"
    elif isinstance(literal, PredicateCall):
        reason = "it gives no such answer"
    else:
        reason = "there is no such result" if is_generated(literal.relation) else "there is no such row"
    return reason + " in any world where the literals before it hold" * is_uncertain
