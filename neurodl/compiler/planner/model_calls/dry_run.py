"""Placeholders for the tensors that a dry run has no answer for.

A model function such as `@embed` returns one tensor for every input, so a missing answer need not drop its row
until an operation reads the tensor. Calls that do not depend on the tensor's value are then still counted.
"""

from collections import Counter
from functools import partial

import numpy as np
from msgspec.structs import replace

from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import map_expressions, map_operands
from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.signatures import CallSite
from neurodl.ir.binding import get_call_inputs
from neurodl.ir.literals import PredicateCall, Test
from neurodl.ir.terms import Apply, Expr, get_variables, iter_operations
from neurodl.plan.knn_join import get_right_relation
from neurodl.plan.nodes import Clause, get_atom, get_atoms, get_clause_expressions
from neurodl.runtime.execution import Execution
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type


def _create_placeholder_names(execution: Execution) -> dict[int, str]:
    """An execution service that maps the dictionary code of each placeholder to its function's name."""
    return {}


def _fill_placeholders(function: Function, call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    values, valid_mask = function.kernel(call_site, *arguments)
    if valid_mask is None or function.name not in call_site.run.stats.models:
        return values, valid_mask
    placeholder = Tensor(np.frombuffer(f"placeholder for {function.name}".encode(), np.uint8))
    [code] = call_site.run.dictionary.intern_objects([placeholder]).tolist()
    call_site.run.service(_create_placeholder_names)[code] = function.name
    return np.where(valid_mask, values, code), None


def _test_answered(call_site: CallSite, *tensors: np.ndarray) -> KernelResult:
    """Return false for the rows that hold a placeholder, and record the location in the statistics."""
    answered_mask = np.ones(max(map(len, tensors)), dtype=bool)
    for code, name in call_site.run.service(_create_placeholder_names).items():
        for codes in tensors:
            if (placeholder_mask := codes == code).any():
                call_site.run.stats.missing_tensors.setdefault(call_site.span, set()).add(name)
                answered_mask &= ~placeholder_mask
    return answered_mask, None


def _require_answered(call_site: CallSite, codes: np.ndarray) -> KernelResult:
    return codes, _test_answered(call_site, codes)[0]


_IS_ANSWERED = Function("#is_answered", (), _test_answered)
_REQUIRE_ANSWERED = Function("#require_answered", (), _require_answered)


def insert_placeholders(builder: PlanBuilder) -> None:
    exprs = (expr for clause in builder.iter_clauses() for expr in get_clause_expressions(clause))
    if not any(map(_returns_costly_tensor, iter_operations(*exprs))):
        return
    aggregated = {name for node in builder.aggregations.values() for name in (node.source, get_right_relation(node))}
    for clause in builder.iter_clauses():
        guards = _build_guards(clause, clause.relation in aggregated)
        clause.head = tuple(map(_rewrite_expression, clause.head))
        clause.body = (*guards, *(map_expressions(literal, _rewrite_expression) for literal in clause.body))


def _returns_costly_tensor(operation: Apply) -> bool:
    return bool(operation.function.cost) and operation.type is Type.TENSOR


def _rewrite_expression(expr: Expr) -> Expr:
    expr = map_operands(expr, _rewrite_expression)
    if not isinstance(expr, Apply):
        return expr
    function = expr.function
    if _returns_costly_tensor(expr):
        function = replace(function, kernel=partial(_fill_placeholders, function))
    arguments = tuple(
        Apply(_REQUIRE_ANSWERED, (argument,), Type.TENSOR, expr.span) if argument.type is Type.TENSOR else argument
        for argument in expr.args
    )
    return replace(expr, function=function, args=arguments)


def _build_guards(clause: Clause, is_aggregated: bool) -> list[Test]:
    """Return tests for the tensor variables that a predicate, a join or an aggregator reads."""
    groups = [(get_variables(*clause.head), clause.span)] if is_aggregated else []
    atom_counts = Counter(variable for atom in get_atoms(clause) for variable in get_variables(*atom.args))
    for literal in clause.body:
        if atom := get_atom(literal):
            compared = [var for var in get_variables(*atom.args) if atom.negated or atom_counts[var] > 1]
            groups.append((compared, atom.span))
        elif isinstance(literal, PredicateCall):
            groups.append((get_call_inputs(literal), literal.span))
    return [
        Test(Apply(_IS_ANSWERED, tensors, Type.BOOL, span), span)
        for group, span in groups
        if (tensors := tuple(variable for variable in group if variable.type is Type.TENSOR))
    ]
