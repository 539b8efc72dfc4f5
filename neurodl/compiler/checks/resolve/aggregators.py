"""Looks up an aggregator, and checks a call's parameters and variables against its registry entry."""

from functools import partial
from typing import Any

from neurodl.compiler.checks.resolve.declarations import link_foreign
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.checks.types.descriptions import get_allowed_types
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.diagnostics.report import format_count, format_list
from neurodl.foreign.aggregator import Aggregator
from neurodl.foreign.predicate import Predicate
from neurodl.runtime.suggestions import suggest_correction
from neurodl.values.types import Type

# By a parameter's Python type: a type that its literal must allow, and its description in errors.
_PARAMETER_TYPES: dict[type, tuple[Type, str]] = {
    int: (Type.USIZE, "a non-negative integer"),
    float: (Type.F64, "a number"),
    bool: (Type.BOOL, "`true` or `false`"),
    str: (Type.STRING, "a String"),
}


def resolve_aggregator(node: tree.AggregatorNode, symbols: SymbolTable) -> Aggregator | None:
    from neurodl.library.aggregators import AGGREGATORS

    if (name := node.name) not in AGGREGATORS:
        is_relation = symbols.has_relation(name)
        hint = f"`{name}` is a relation; a rule is written `rel head(x) = {name}(x)`" if is_relation else None
        candidates = () if is_relation else AGGREGATORS
        symbols.report.add(codes.UNKNOWN_AGGREGATOR, node.name_span, name=name, candidates=candidates, hint=hint)
    return AGGREGATORS.get(name)


def resolve_comparator(
    name: str | None, node: tree.AggregatorNode, value_type: TypeVariable, symbols: SymbolTable
) -> Predicate | None:
    """Return the predicate `name`, which must take two values of `value_type` and have no free column."""
    report_problem = partial(symbols.report.add, codes.BAD_PARAMETER, node.span, name=node.name)
    if name is None:
        report_problem(
            problem="needs the parameter `comparator`", hint=f'write `{node.name}<3, comparator = "better">`'
        )
    elif name in symbols.invalid_names:
        pass
    elif not (predicate := symbols.find_predicate(name, node.span)):
        hint = "a comparator is a model's or an extension's predicate; `sort` orders by stored values"
        hint = suggest_correction(name, symbols.predicates) or hint
        report_problem(problem=f"needs a foreign predicate as its `comparator`, but `{name}` is none", hint=hint)
    elif predicate.bound != (True, True):
        report_problem(problem=f"needs a `comparator` with two bound columns and no others, unlike `{name}`")
    elif predicate.needs_all_inputs:
        report_problem(problem=f"calls its `comparator` in rounds, but `{name}` needs all its inputs at once")
    else:
        link_foreign(predicate, node.span, symbols)
        for index, column in enumerate(predicate.columns, 1):
            symbols.inference.unify(get_allowed_types(column), value_type, node.span, f"column {index} of `{name}`")
        return predicate
    return None


def check_aggregator_call(
    aggregator: Aggregator, node: tree.AggregatorNode, var_count: int, report: DiagnosticReport
) -> dict[str, Any] | None:
    """Return the parameters with their defaults, or None if the number of `args` or `vars` is invalid."""
    parameters = _resolve_parameters(aggregator, node.parameters or [], report)
    if node.bang and not aggregator.over_worlds:
        report.add(codes.CANNOT_FORCE, node.span, name=node.name)
    arg_count = len(node.args or ())
    min_vars, max_vars = aggregator.var_count_range
    if aggregator.arg_count not in (None, arg_count):
        expected, actual = f"{aggregator.arg_count} variables in `[...]`", arg_count
    elif aggregator.args == ("none" if arg_count else "required"):
        expected, actual = "no `[args]`" if arg_count else "at least one variable in `[...]`", arg_count
    elif var_count < min_vars or (max_vars is not None and var_count > max_vars):
        expected = f"{'' if max_vars else 'at least '}{format_count(min_vars, 'variable')} before the `:`"
        actual = var_count
    else:
        return parameters
    report.add(codes.AGGREGATOR_SHAPE, node.span, name=node.name, expected=expected, actual=actual or "none")
    return None


def _resolve_parameters(
    aggregator: Aggregator, arguments: list[tree.ArgumentNode], report: DiagnosticReport
) -> dict[str, Any]:
    by_name = {parameter.name: parameter for parameter in aggregator.parameters}
    positional_names = (parameter.name for parameter in aggregator.parameters if parameter.positional)
    parameters_hint = f"its parameters are {format_list([f'`{name}`' for name in by_name], 'and')}" if by_name else None
    values: dict[str, Any] = {}
    for argument in arguments:
        value, hint = argument.value, parameters_hint
        if argument.name:
            name: str | None = argument.name.text
        elif isinstance(value, tree.Name):
            name, value = value.text, tree.Literal(value.span, True, frozenset({Type.BOOL}))
        else:
            name = next(positional_names, None)
        if name is None:
            problem = "is given too many parameters"
        elif name not in by_name:
            problem, hint = f"has no parameter `{name}`", suggest_correction(name, by_name) or hint
        elif name in values:
            problem = f"is given `{name}` twice"
        else:
            type_, description = _PARAMETER_TYPES[by_name[name].type]
            if bounds := by_name[name].bounds:
                description += f" from {bounds[0]} to {bounds[1]}"
            if isinstance(value, tree.Literal) and type_ in value.allowed_types and _is_within(value.value, bounds):
                values[name] = by_name[name].type(value.value)
                continue
            problem, hint = f"needs {description} for `{name}`", None
        report.add(codes.BAD_PARAMETER, argument.span, name=aggregator.name, problem=problem, hint=hint)
    return {name: values.get(name, parameter.default) for name, parameter in by_name.items()}


def _is_within(value: Any, bounds: tuple[float, float] | None) -> bool:
    if bounds:
        return bounds[0] <= value <= bounds[1]
    return not isinstance(value, int) or abs(value) < 2**63
