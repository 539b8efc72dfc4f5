"""Lowers a HIR rule to one flat IR rule for each head and each conjunction of its disjunctive normal form.

An aggregation, or a negation of more than one simple atom, moves to generated relations with rules of their own.
"""

from collections.abc import Iterable, Sequence
from itertools import compress, count, product
from operator import attrgetter
from typing import Any

from neurodl.compiler.checks.lower.bodies import (
    BodyBuilder,
    BodyContext,
    denies_witness,
    find_join_variables,
    lower_variable,
)
from neurodl.compiler.checks.lower.dnf import DnfTooLargeError, convert_to_dnf
from neurodl.compiler.checks.lower.nulls import NullLowerer
from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.hir import Formula, HirAggregate, HirAtom, HirHead, HirNegation, HirVariable
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.diagnostics import codes
from neurodl.errors import Span
from neurodl.foreign.attribute import Column
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.dependencies import iter_rule_operations
from neurodl.ir.literals import Atom, RuleEvent
from neurodl.ir.names import derive_name, is_generated
from neurodl.ir.program import Aggregation, Rule, TypedRelation
from neurodl.ir.terms import Const, Expr, Var
from neurodl.library.builtins import FUNCTIONS
from neurodl.library.builtins.equations import add_inexact_inverses
from neurodl.library.builtins.failures import get_constant_argument_error
from neurodl.library.builtins.formatting import get_pattern_error
from neurodl.values.types import FLOATS, Type


class RuleLowerer:
    """Adds the generated relations to `relations`. `max_literals` limits the total size of all bodies."""

    def __init__(self, symbols: SymbolTable, relations: dict[str, TypedRelation], max_literals: int) -> None:
        self.symbols = symbols
        self.report = symbols.report
        self.relations = relations
        self.rules: list[Rule] = []
        self.aggregations: list[Aggregation] = []
        self._remaining_literals = max_literals
        self._event_ids, self._name_suffixes = count(), count(1)
        # The generated relation for each (formula, columns...), which all conjunctions of a rule share.
        self._relation_cache: dict[tuple[object, ...], str] = {}
        self._nulls = NullLowerer(relations)
        self._is_well_typed = not self.report.has_errors
        self._rule: hir.HirRule

    def lower_rule(self, rule: hir.HirRule) -> None:
        try:
            self._rule = rule = self._nulls.prepare_rule(rule) if self.symbols.has_nulls else rule
            for heads in [rule.heads] if rule.exclusive else [[head] for head in rule.heads]:
                self._lower_heads(heads)
        except DnfTooLargeError:
            self.report.add(codes.DNF_TOO_LARGE, rule.span)
            self.report.raise_if_errors()
        # A singleton in a head is bound by demand, and cannot be replaced by `_`.
        in_heads = hir.collect_variables(arg for head in rule.heads for arg in head.args)
        for variable in rule.singletons:
            if not (variable.is_reported_unbound or variable.name in self.symbols.constants or variable in in_heads):
                hint = codes.NULL_VARIABLE_HINT if variable.name == "null" else None
                if variable in self._nulls.null_rejecting_variables:
                    hint = f"it does not match a null; write `_` to match one, or add `{variable.name} != null`"
                self.report.add(codes.SINGLETON_VARIABLE, variable.spans[0], name=variable.name, hint=hint)

    def _lower_heads(self, heads: list[HirHead]) -> None:
        """Add the rules for one head, or for all heads of an exclusion group."""
        rule = self._rule
        outer = hir.collect_variables([rule.tag, *(node for head in heads for node in (head.tag, *head.args))])
        outer = self._nulls.pair_with_flags(outer)
        formula = hir.join_formulas([rule.body, *(node for head in heads for node in head.patterns)], rule.span)
        rule_event, head_event = next(self._event_ids), next(self._event_ids)
        for member, head in enumerate(heads):
            for body in self._lower_bodies(formula, outer, extra_literals=len(heads) - 1):
                # A fact holds whether or not it is demanded.
                demand = (self.relations[head.relation].demand if body.literals else None) or [False] * len(head.args)
                args = tuple(
                    body.lower_term(arg) if is_bound else body.lower_expression(arg)
                    for arg, is_bound in zip(head.args, demand, strict=True)
                )
                inputs = [arg for arg in compress(args, demand) if isinstance(arg, Var)]
                body.resolve_bindings(inputs)
                if rule.tag:
                    self._add_event(body, rule_event, [rule.tag], 0, heads)
                if rule.exclusive or head.tag:
                    self._add_event(body, head_event, [other.tag for other in heads], member, heads)
                self._add_rule(head.relation, args, body, inputs)

    def _add_rule(self, relation: str, head: tuple[Expr, ...], body: BodyBuilder, inputs: Sequence[Var]) -> None:
        literals = add_inexact_inverses(body.literals, inputs, self.relations)
        self.rules.append(rule := Rule(relation, head, literals, self._rule.span))
        for call in iter_rule_operations(rule):
            # After a type error, the arguments may fit none of the function's signatures.
            if self._is_well_typed and (reason := get_constant_argument_error(call)):
                self.report.add(codes.INVALID_ARGUMENT, call.span, name=call.function.name, reason=reason)
            if call.function is FUNCTIONS["$format"] and isinstance(pattern := call.args[0], Const):
                value_types = [arg.type for arg in call.args[1:]]
                if isinstance(pattern.value, str) and (reason := get_pattern_error(pattern.value, value_types)):
                    self.report.add(codes.BAD_FORMAT, call.span, reason=reason)

    def _add_event(
        self, body: BodyBuilder, event: int, tags: Sequence[hir.Expression | None], member: int, heads: list[HirHead]
    ) -> None:
        """Add the literal for a tag: one random event for each binding of the body's named variables."""
        identity = sorted((var for var in body.bound if not is_generated(var.name)), key=attrgetter("name"))
        weights = tuple(body.lower_expression(tag) if tag else None for tag in tags)
        name = " ".join([f"{member} of", *map(_describe_node, (*tags, *heads, self._rule.body))])
        body.literals.append(RuleEvent(event, tuple(identity), weights, member, name, self._rule.span))

    def _lower_bodies(
        self, formula: Formula, outer: Iterable[HirVariable], names_wildcards: bool = False, extra_literals: int = 0
    ) -> list[BodyBuilder]:
        """Return a body for each conjunction of `formula`. Each also counts `extra_literals` towards the limit."""
        outer = dict.fromkeys(outer)
        conjunctions = convert_to_dnf(formula, outer, self._remaining_literals)
        self._remaining_literals -= sum(len(literals) + extra_literals for literals in conjunctions)
        if self._remaining_literals < 0:
            raise DnfTooLargeError
        if self.symbols.has_nulls:
            conjunctions = [self._nulls.lower_conjunction(literals, outer) for literals in conjunctions]
        join_variables = find_join_variables(conjunctions)
        context = BodyContext(self.symbols, self.relations, self._rule, outer, join_variables, names_wildcards)
        bodies = [BodyBuilder(literals, context) for literals in conjunctions]
        for body, literals in zip(bodies, conjunctions, strict=True):
            for literal in literals:
                self._add_literal(body, literal)
        return bodies

    def _add_literal(self, body: BodyBuilder, literal: Formula) -> None:
        """Add `literal` to `body`, as an atom on a generated relation if it is an aggregation or a complex negation."""
        node, truth = (literal.operand, False) if isinstance(literal, HirNegation) else (literal, True)
        if isinstance(node, HirAggregate):
            keys = body.get_group_keys(node)
            relation = self._lower_aggregate(node, keys)
            if node.results is None:
                self._add_quantifier(body, node, relation, keys, truth)
                return
            if node.aggregator.name == "forall":
                body.warn_of_implicit_groups(node)
            node = hir.create_atom(relation, [*keys, *node.results], node.span)
        if isinstance(node, hir.HirConstraint):
            body.add_constraint(node)
        elif isinstance(node, HirAtom) and (truth or body.can_negate_directly(node)):
            body.add_atom(node, negated=not truth)
        else:
            columns = list(filter(body.is_visible, node.variables))
            body.add_atom(hir.create_atom(self._lower_negated(node, columns), columns, node.span), negated=True)

    def _add_quantifier(
        self, body: BodyBuilder, aggregate: HirAggregate, relation: str, keys: list[HirVariable], truth: bool
    ) -> None:
        atom = Atom(relation, (*map(lower_variable, keys), Const(truth, Type.BOOL)), aggregate.span)
        explicit_keys = aggregate.get_explicit_keys(keys)
        if len(explicit_keys) < len(keys) and denies_witness(aggregate, truth):
            # An implicit key without input rows has no result, so "there is no witness" must be a negation.
            if aggregate.group_body:
                body.add_atom(self._lower_groups(aggregate.group_body, explicit_keys))
            body.add_negated_quantifier(aggregate, atom, truth)
        else:
            body.literals.append(atom)

    def _add_relation(
        self, role: str, columns: list[HirVariable], bodies: list[BodyBuilder], span: Span, **options: Any
    ) -> str:
        """Add a generated relation with a rule for each of `bodies`. `options` are fields of `TypedRelation`."""
        name, head = self._generate_name(role), tuple(map(lower_variable, columns))
        self.relations[name] = relation = TypedRelation(name, _create_columns(columns), span, **options)
        for body in bodies:
            self._add_rule(name, head, body, list(compress(head, relation.demand or ())))
        return name

    def _generate_name(self, role: str) -> str:
        return derive_name(self._rule.heads[0].relation, f"{role}{next(self._name_suffixes)}")

    def _project_formula(self, role: str, formula: Formula, columns: list[HirVariable], certain: bool = False) -> str:
        """Return a new relation with the solutions of `formula`, projected on `columns`."""
        bodies = self._lower_bodies(formula, columns)
        for body in bodies:
            body.resolve_bindings()
        return self._add_relation(role, columns, bodies, formula.span, certain=certain)

    def _lower_negated(self, formula: Formula, columns: list[HirVariable]) -> str:
        """Return a relation with the solutions of `formula`, on demand in the `columns` that it cannot bind."""
        if (key := (formula, *columns)) not in self._relation_cache:
            variables, bodies = list(map(lower_variable, columns)), self._lower_bodies(formula, columns)
            needed: set[Var] = set()
            for body in bodies:
                # An inexact inverse could miss the value that the rest of the rule binds.
                needed |= set(variables) - propagate_bindings(body.literals)[0]
                needed.update(body.resolve_bindings(optional_inputs=variables))
            demand = tuple(variable in needed for variable in variables) if needed else None
            self._relation_cache[key] = self._add_relation("not", columns, bodies, formula.span, demand=demand)
        return self._relation_cache[key]

    def _lower_groups(self, group_body: Formula, keys: list[HirVariable]) -> HirAtom:
        """Return an atom for the solutions of a `where` clause."""
        if (key := (group_body, *keys)) not in self._relation_cache:
            self._relation_cache[key] = self._project_formula("groups", group_body, keys)
        return hir.create_atom(self._relation_cache[key], keys, group_body.span)

    def _lower_aggregate(self, aggregate: HirAggregate, keys: list[HirVariable]) -> str:
        """Return the aggregation's relation, whose columns are (keys..., results...)."""
        if (key := (aggregate, *keys)) not in self._relation_cache:
            source, groups = self._lower_source_and_groups(aggregate, keys)
            name = self._relation_cache[key] = self._generate_name(aggregate.aggregator.name)
            results = map(Column, aggregate.result_names, (type_var.type for type_var in aggregate.result_types))
            self.relations[name] = TypedRelation(name, (*_create_columns(keys), *results), aggregate.span)
            call = aggregate.aggregator, aggregate.parameters, aggregate.forced
            counts = len(keys), len(aggregate.args), len(aggregate.vars)
            self.aggregations.append(Aggregation(name, *call, source, groups, *counts, aggregate.span))
        return self._relation_cache[key]

    def _lower_source_and_groups(self, aggregate: HirAggregate, keys: list[HirVariable]) -> tuple[str, str | None]:
        """Return the relation of the aggregation's input rows, and that of its groups if it has a `where` clause."""
        formula, columns = aggregate.body, [*keys, *aggregate.args, *aggregate.vars]
        counts_matches = aggregate.aggregator.per_binding and not aggregate.args
        bodies = self._lower_bodies(formula, columns, counts_matches)
        if key_atoms := self._bind_inexact_keys(keys, bodies):
            formula = hir.join_formulas([formula, *key_atoms], aggregate.span)
            bodies = self._lower_bodies(formula, columns, counts_matches)
        if aggregate.group_body is None:
            return self._add_source(aggregate, columns, bodies, counts_matches), None

        span, explicit_keys = aggregate.group_body.span, aggregate.get_explicit_keys(keys)
        group_atom = self._lower_groups(aggregate.group_body, explicit_keys)
        if not all(body.can_bind(columns) for body in bodies) or _find_inexact_keys(explicit_keys, bodies):
            # The group's tag is conjoined with the result, so the input must not include it as well.
            certain_keys = self._project_formula("keys", group_atom, explicit_keys, certain=True)
            formula = hir.join_formulas([formula, hir.create_atom(certain_keys, explicit_keys, span)], aggregate.span)
            bodies = self._lower_bodies(formula, columns, counts_matches)
        source = self._add_source(aggregate, columns, bodies, counts_matches)
        if len(explicit_keys) == len(keys):
            return source, str(group_atom.target)

        # The implicit keys range over their values in the input.
        wildcards = [_create_wildcard(type_, span) for type_ in self.relations[source].types[len(keys) :]]
        certain = aggregate.forced or not aggregate.aggregator.over_worlds
        source_keys = self._project_formula("keys", hir.create_atom(source, keys + wildcards, span), keys, certain)
        group_formula = hir.join_formulas([group_atom, hir.create_atom(source_keys, keys, span)], span)
        return source, self._project_formula("groups", group_formula, keys)

    def _bind_inexact_keys(self, keys: list[HirVariable], bodies: list[BodyBuilder]) -> list[Formula]:
        """Return atoms that take the keys which `bodies` would solve for inexactly from the enclosing rule."""
        formula, head_relation = self._rule.body, self._rule.heads[0].relation
        literals = formula.operands if isinstance(formula, hir.HirJunction) and formula.is_conjunction else []
        atoms: list[Formula] = []
        for key, atom in product(_find_inexact_keys(keys, bodies), literals):
            if not (isinstance(atom, HirAtom) and isinstance(atom.target, str) and key in atom.args):
                continue
            if not self.relations[atom.target].demand and atom.target != head_relation:
                args = [key if arg is key else _create_wildcard(arg.type_var.type, atom.span) for arg in atom.args]
                name = self._project_formula("keys", hir.create_atom(atom.target, args, atom.span), [key], certain=True)
                atoms.append(hir.create_atom(name, [key], atom.span))
        return atoms

    def _add_source(
        self, aggregate: HirAggregate, columns: list[HirVariable], bodies: list[BodyBuilder], counts_matches: bool
    ) -> str:
        """Add the relation of input rows. If `counts_matches`, every other bound variable is an extra column."""
        extras_by_body = []
        for body in bodies:
            body.resolve_bindings()
            others = [variable for variable in body.positive_variables if counts_matches and variable not in columns]
            extras_by_body.append([variable for variable in others if lower_variable(variable) in body.bound])
        if len(set(map(frozenset, extras_by_body))) > 1:
            self.report.add(codes.UNEVEN_BRANCHES, aggregate.span, name=aggregate.aggregator.name)
        return self._add_relation("input", columns + extras_by_body[0], bodies, aggregate.span)


def _create_wildcard(type_: Type, span: Span) -> HirVariable:
    return HirVariable("#", TypeVariable(type_), [span], is_wildcard=True)


def _create_columns(variables: list[HirVariable]) -> tuple[Column, ...]:
    return tuple(Column(None if is_generated(var.name) else var.name, var.type_var.type) for var in variables)


def _find_inexact_keys(keys: list[HirVariable], bodies: list[BodyBuilder]) -> list[HirVariable]:
    """Return the keys that a body binds only through an inverse that can miss solutions."""

    def is_inexact(key: HirVariable, body: BodyBuilder) -> bool:
        return lower_variable(key) not in propagate_bindings(body.literals)[0] and body.can_bind([key])

    candidates = [key for key in keys if key.type_var.type in {*FLOATS, Type.DURATION}]
    return [key for key in candidates if any(is_inexact(key, body) for body in bodies)]


def _describe_node(node: Formula | hir.Expression | HirHead | None) -> str:
    """Return a text that depends on neither the layout of `node` nor the order of its literals."""
    operands: Sequence[Formula | hir.Expression | None]
    match node:
        case HirVariable():
            return "_" if is_generated(node.name) else node.name
        case hir.HirConstant():
            return repr(node.literal.value)
        case hir.HirJunction():
            return f"{'all' if node.is_conjunction else 'any'}({', '.join(sorted(map(_describe_node, node.operands)))})"
        case hir.HirOperation():
            name, operands = node.function.name if node.function else "if", node.args
        case HirAtom(target, operands) | HirHead(target, operands):
            name = target if isinstance(target, str) else target.name
        case hir.HirConstraint():
            name, operands = str(node.truth), [node.condition]
        case HirNegation():
            name, operands = "not", [node.operand]
        case HirAggregate():
            name, operands = node.aggregator.name, [*node.args, *node.vars, node.body, node.group_body]
        case None:
            return ""
    return f"{name}({', '.join(map(_describe_node, operands))})"
