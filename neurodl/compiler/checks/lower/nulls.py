"""Rewrites rules over nullable columns into rules over the values and null flags that `foreign.nulls` describes.

    type order(id: i32, amount: f64?), copy(id: i32, amount: f64?)
    copy(i, a) = order(i, a)                  becomes    copy(i, a, a?) = order(i, a, a?)
    large(i) = order(i, a), a > 9.0           becomes    large(i) = order(i, a, false), a > 9.0
    paid($coalesce(a, 0.0)) = order(_, a)     becomes    paid(if a? then 0.0 else a) = order(_, a, a?)

Whether a variable may be null is decided separately for each conjunction of the disjunctive normal form.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from msgspec.structs import replace

from neurodl.compiler.checks.lower.dnf import find_shared_variables
from neurodl.compiler.checks.lower.null_propagation import (
    NullPropagation,
    create_constant,
    create_equation,
    create_fill_value,
)
from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.hir import (
    Expression,
    Formula,
    HirAggregate,
    HirAtom,
    HirConstraint,
    HirNegation,
    HirOperation,
    HirVariable,
)
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.foreign.nulls import NULL_FLAG_SUFFIX, get_fill_value, restore_nulls
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.library.builtins import BINARY, TRY
from neurodl.library.builtins.nulls import COALESCE, IS_NULL, NULL
from neurodl.values.types import Type


class NullLowerer:
    """Call `prepare_rule` on each rule, and then `lower_conjunction` on the conjunctions of its formulas."""

    def __init__(self, relations: Mapping[str, TypedRelation]) -> None:
        self._relations = relations
        # The null flag of each variable that may be null somewhere in its rule.
        self._flags: dict[HirVariable, HirVariable] = {}
        self._handled_in_heads: hir.VariableSet = {}
        self._wildcard_flags: dict[HirVariable, HirVariable] = {}
        self._stored_predicates: dict[Predicate, Predicate] = {}
        self._stored_atoms: set[Formula] = set()
        self._carried_results: set[tuple[HirAggregate, HirVariable]] = set()
        # The variables that reject a null in a nullable column wherever they occur.
        self.null_rejecting_variables: set[HirVariable] = set()

    def prepare_rule(self, rule: hir.HirRule) -> hir.HirRule:
        """Create the null flags of the variables, and return `rule` with heads in their stored form."""
        formulas = list(hir.walk_formulas([rule.body, *(node for head in rule.heads for node in head.patterns)]))
        expressions = [rule.tag, *(node for head in rule.heads for node in (head.tag, *head.args))]
        self._handled_in_heads = hir.find_null_handled_variables(expressions)
        expressions += [node for formula in formulas for node in hir.get_expressions(formula)]
        matched = [node.args[i] for node in formulas if isinstance(node, HirAtom) for i in self._get_nullable(node)]
        tested = hir.collect_variables(hir.find_calls(expressions, IS_NULL))
        handled = hir.find_null_handled_variables(expressions)
        for head in rule.heads:
            handled |= hir.collect_variables(head.args[i] for i in self._relations[head.relation].nullable_indices)
        aggregates = [node for node in formulas if isinstance(node, HirAggregate)]
        # An aggregation carries a null from an input to the result that repeats it, if that result accepts a null.
        passthroughs = [pair for node in aggregates for pair in _find_passthroughs(node)]
        for source, result in passthroughs:
            if result in handled:
                handled[source] = None
        carried: set[HirVariable] = set()
        for source, result in reversed(passthroughs):
            if result in handled and (source in tested or source in matched):
                carried.add(source)
                matched.append(result)
        self._flags = {var: _create_flag(var) for var in handled if var in tested or var in matched}
        self.null_rejecting_variables = {var for var in matched if isinstance(var, HirVariable) and var not in handled}
        # A flag has the same scope as its variable, so it is a group key exactly where its variable is one.
        for formula in formulas:
            formula.variables.update(dict.fromkeys(self._get_flags(formula.variables)))
        for aggregate in aggregates:
            aggregate.groups += self._get_flags(aggregate.groups)
            self._insert_carried_flags(aggregate, carried)
        return self._lower_heads(rule)

    def _insert_carried_flags(self, aggregate: HirAggregate, carried: set[HirVariable]) -> None:
        """Insert a flag before each `carried` input and before its result, so that nulls sort last."""
        for source, result in _find_passthroughs(aggregate):
            if source in carried and aggregate.results:
                inputs, index = aggregate.args or aggregate.vars, aggregate.results.index(result)
                inputs.insert(inputs.index(source), self._flags[source])
                # A new list, because a head may share the old one.
                aggregate.results = [*aggregate.results[:index], self._flags[result], *aggregate.results[index:]]
                aggregate.result_types.insert(index, self._flags[result].type_var)
                self._carried_results.add((aggregate, result))

    def pair_with_flags(self, variables: hir.VariableSet) -> hir.VariableSet:
        """Return `variables` with the flag of each variable, and the variable of each flag."""
        pairs = (pair for pair in self._flags.items() if not variables.keys().isdisjoint(pair))
        return variables | dict.fromkeys(chain.from_iterable(pairs))

    def _lower_heads(self, rule: hir.HirRule) -> hir.HirRule:
        propagation, heads = NullPropagation(self._flags, rule.span), []

        def require_value(node: Expression, conditions: list[Formula]) -> Expression:
            if propagation.get_null_test(node) is not propagation.false:
                test = HirOperation(IS_NULL, [node], TypeVariable(Type.BOOL), rule.span)
                conditions.append(HirConstraint(test, rule.span, hir.collect_variables([node]), truth=False))
            return propagation.get_value(node)

        tag_conditions: list[Formula] = []
        tag = rule.tag and require_value(rule.tag, tag_conditions)
        for head in rule.heads:
            nullable, conditions = self._relations[head.relation].nullable_indices, [*head.patterns, *tag_conditions]
            args = [
                propagation.get_stored_value(arg) if index in nullable else require_value(arg, conditions)
                for index, arg in enumerate(head.args)
            ]
            args += [propagation.get_null_test(head.args[index]) for index in nullable]
            heads.append(hir.HirHead(head.relation, args, head.tag and require_value(head.tag, conditions), conditions))
        return replace(rule, heads=heads, tag=tag)

    def lower_conjunction(self, literals: list[Formula], outer: Collection[HirVariable]) -> list[Formula]:
        """Return `literals` in their stored form. `outer` has the variables and flags that are used elsewhere."""
        if not literals:
            return literals
        non_null, span = self._find_non_null(literals, outer), literals[0].span
        propagation = NullPropagation({var: flag for var, flag in self._flags.items() if var not in non_null}, span)
        matched = hir.collect_variables(node for node in literals if not isinstance(node, HirConstraint))
        lowered: list[Formula] = [
            create_equation(self._flags[var], propagation.false, var.spans[0]) for var in non_null
        ]
        for literal in literals:
            node = literal.operand if isinstance(literal, HirNegation) else literal
            operands = [] if self._is_stored(node) else hir.get_expressions(node)
            if isinstance(node, HirAtom) and not self._is_stored(node):
                nullable = self._get_nullable(node)
                flags = [self._get_flag_argument(node.args[index], propagation) for index in nullable]
                args = [*map(propagation.get_value, node.args), *flags]
                operands = [arg for arg in operands if isinstance(arg, HirOperation) and arg.function is not NULL]
                target = node.target if isinstance(node.target, str) else self._get_stored_predicate(node.target)
                self._stored_atoms.add(atom := hir.create_atom(target, args, node.span, node.is_pattern))
                literal = atom if node is literal else HirNegation(atom, literal.span)
            elif isinstance(node, HirConstraint):
                condition = propagation.get_value(node.condition)
                if not (isinstance(condition, HirOperation) and condition.function):
                    condition = create_equation(condition, create_constant(True, Type.BOOL, span), node.span).condition
                literal = replace(node, condition=condition, variables=hir.collect_variables([condition]))
                match node:
                    case HirConstraint(HirOperation(function, [HirVariable() as variable]), truth=True):
                        # `x == null` binds `x` if no atom does.
                        if function is IS_NULL and variable not in matched and variable not in non_null:
                            lowered.append(create_equation(variable, create_fill_value(variable, node.span), node.span))
            for test in map(propagation.get_null_test, operands):
                if test is not propagation.false:
                    lowered.append(create_equation(test, propagation.false, node.span))
            lowered.append(literal)
        return lowered

    def _find_non_null(self, literals: list[Formula], outer: Collection[HirVariable]) -> list[HirVariable]:
        """Return the variables with a flag that cannot be null in the conjunction of `literals`."""
        # A variable counts once for each nullable column or nested formula, and twice where it needs a value.
        counts, operations = Counter[HirVariable](), list[Expression]()
        unhandled: hir.VariableSet = {}
        for literal in literals:
            node = literal.operand if isinstance(literal, HirNegation) else literal
            if self._is_stored(node):
                continue
            expressions = hir.get_expressions(node)
            match node:
                case HirConstraint(HirOperation(function, operands), truth=False) if function is IS_NULL:
                    expressions = operands
            if not isinstance(node, HirAtom | HirConstraint):
                counts.update(node.variables.keys())
            if isinstance(node, HirAggregate):
                results = hir.collect_variables(node.results or ())
                counts.update(result for result in results if (node, result) not in self._carried_results)
                counts.update(find_shared_variables(filter(None, (node.body, node.group_body))).keys())
            nullable = self._get_nullable(node) if isinstance(node, HirAtom) else ()
            for index, expression in enumerate(expressions):
                if isinstance(expression, HirVariable) and index in nullable:
                    counts[expression] += 1 if node is literal else 2
                    unhandled |= {} if self._flags.get(expression) in outer else {expression: None}
                else:
                    counts.update(2 * list(_find_required_variables(expression)))
                    operations.append(expression)
        handled = hir.find_null_handled_variables(operations) | self._handled_in_heads
        unhandled |= hir.collect_variables(operations)
        return [
            variable
            for variable, flag in self._flags.items()
            if counts[variable] > 1
            or (variable in unhandled and variable not in handled)
            or (variable in outer and flag not in outer)
        ]

    def _is_stored(self, node: Formula) -> bool:
        """Return whether `node` is an atom that already has its null flags, as those that lowering generates do."""
        target = node.target if isinstance(node, HirAtom) else None
        return node in self._stored_atoms or (isinstance(target, str) and is_generated(target))

    def _get_nullable(self, atom: HirAtom) -> tuple[int, ...]:
        target = atom.target
        return (self._relations[target] if isinstance(target, str) else target).nullable_indices

    def _get_flags(self, variables: Iterable[HirVariable]) -> list[HirVariable]:
        return [self._flags[variable] for variable in variables if variable in self._flags]

    def _get_flag_argument(self, arg: Expression, propagation: NullPropagation) -> Expression:
        """Return what matches the null flag of a column whose argument is `arg`."""
        if isinstance(arg, HirVariable) and arg.is_wildcard:
            return self._wildcard_flags.setdefault(arg, _create_flag(arg))
        is_operation = isinstance(arg, HirOperation) and arg.function is not NULL
        return propagation.false if is_operation else propagation.get_null_test(arg)

    def _get_stored_predicate(self, predicate: Predicate) -> Predicate:
        """Return `predicate` with a free column for each null flag, and with kernels that read declared rows."""
        read_indices = [self._relations[name].nullable_indices for name in predicate.reads if name in self._relations]
        if not (predicate.nullable_indices or any(read_indices)):
            return predicate
        flag_count = len(predicate.nullable_indices)
        stored_predicate = replace(
            predicate,
            columns=predicate.columns + (Type.BOOL,) * flag_count,
            bound=predicate.bound + (False,) * flag_count,
            kernel=partial(_call_with_null_flags, predicate, read_indices),
            explain=predicate.explain and partial(_call_with_declared_rows, predicate.explain, predicate, read_indices),
        )
        return self._stored_predicates.setdefault(predicate, stored_predicate)


def _call_with_declared_rows(
    kernel: Any, predicate: Predicate, read_indices: list[tuple[int, ...]], call_site: CallSite, *arguments: Any
) -> Any:
    """Call `kernel`. `read_indices` has the nullable columns of each table at the end of `arguments`."""
    input_count, tables = len(arguments) - len(read_indices), []
    for table, indices in zip(arguments[input_count:], read_indices, strict=True):
        rows = (restore_nulls(row, indices) for row in table)
        tables.append([row for row in rows if predicate.nullable_indices or None not in row])
    return kernel(
        replace(call_site, types=call_site.types[: len(predicate.columns)]), *arguments[:input_count], *tables
    )


def _call_with_null_flags(
    predicate: Predicate, read_indices: list[tuple[int, ...]], call_site: CallSite, *arguments: Any
) -> Answers:
    answers = _call_with_declared_rows(predicate.kernel, predicate, read_indices, call_site, *arguments)
    columns, dictionary = list(answers.columns), call_site.run.dictionary
    for index in predicate.nullable_indices:
        free_index, type_ = predicate.bound[:index].count(False), call_site.types[index]
        null_mask = answers.null_masks.get(free_index, np.zeros(len(answers.rows), dtype=bool))
        columns[free_index] = values = columns[free_index].copy()
        values[null_mask] = dictionary.from_constants([get_fill_value(type_)], type_)[0]
        columns.append(null_mask)
    return replace(answers, columns=columns)


def _find_passthroughs(aggregate: HirAggregate) -> list[tuple[HirVariable, HirVariable]]:
    """Return each input that `aggregate` repeats without aggregating or matching it, with its result variable."""
    aggregator, results = aggregate.aggregator, aggregate.results
    selects_tuples = aggregator.args == "none" and aggregator.var_count_range[1] is None
    role = "vars" if selects_tuples else "args"
    if not results or role not in aggregator.results or aggregator.arg_count:
        return []
    # Only results of a fixed type precede those of `role`.
    candidates = results[aggregator.results.index(role) :]
    pairs = zip(aggregate.vars if selects_tuples else aggregate.args, candidates, strict=False)
    return [
        (source, result)
        for source, result in pairs
        if isinstance(result, HirVariable) and results.count(result) == 1 and result not in aggregate.body.variables
    ]


def _create_flag(variable: HirVariable) -> HirVariable:
    return HirVariable(variable.name + NULL_FLAG_SUFFIX, TypeVariable(Type.BOOL), variable.spans, variable.is_wildcard)


def _find_required_variables(node: Expression) -> Iterator[HirVariable]:
    """Yield the variables that make `node` null if they are null."""
    if isinstance(node, HirVariable):
        yield node
    elif isinstance(node, HirOperation) and node.function not in (IS_NULL, COALESCE, BINARY["&&"], BINARY["||"]):
        for arg in node.args[:1] if node.function in (None, TRY) else node.args:
            yield from _find_required_variables(arg)
