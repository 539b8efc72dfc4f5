"""Compiles an expression to a formula: a closure that evaluates it on all rows of a frame with vectorised kernels.

An operation may fail on some rows. A formula therefore returns a validity mask and the failures with its values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from neurodl.errors import DataError, Span
from neurodl.evaluator.expressions.frames import Frame
from neurodl.foreign.function import FailureKind
from neurodl.foreign.signatures import CallSite
from neurodl.ir.terms import Apply, Const, Expr, If, Var, get_variables
from neurodl.library.builtins.failures import describe_failure, get_failure_kind
from neurodl.plan.nodes import get_expression_cost
from neurodl.runtime.execution import Execution
from neurodl.values.dictionary import ValueDictionary, find_out_of_range
from neurodl.values.types import Type


class OperationFailure(Struct, frozen=True):
    """The rows of a frame on which one operation or predicate failed."""

    span: Span
    kind: FailureKind
    rows: np.ndarray
    # The variables that a message shows.
    variables: Sequence[Var] = ()
    # Arrays with one entry for each of `rows`. `describe_cause` maps one-element slices of them to a message.
    operands: Sequence[np.ndarray] = ()
    describe_cause: Callable[[Sequence[np.ndarray]], str] = lambda operands: str(operands[0][0])
    # False for a predicate, which cannot be an argument of `$try`.
    accepts_try: bool = True


# The values (one per row, or one for all rows), a mask of the rows that have a value (None if all do), and the
# failures of the other rows.
type FormulaResult = tuple[np.ndarray, np.ndarray | None, Sequence[OperationFailure]]
type Formula = Callable[[Frame], FormulaResult]
type FailureHandler = Callable[[Frame, Sequence[OperationFailure]], None]
# Columns of codes, and a mask of the rows in which a value is outside its type (None if there are none).
type EncodedColumns = tuple[list[np.ndarray], np.ndarray | None]
# Row indices, and the result for those rows.
type _Partition = tuple[np.ndarray, FormulaResult]


def compile_formula(expr: Expr, execution: Execution) -> Formula:
    if isinstance(expr, Var):
        return partial(_evaluate_variable, expr, execution.dictionary)
    if isinstance(expr, Const):
        constant = execution.dictionary.from_constants([expr.value], expr.type), None, ()
        return lambda frame: constant
    if isinstance(expr, If):
        return _compile_conditional(expr, execution)
    # Functions are compared by name, because a Ray worker has copies of them.
    if expr.function.name == "$try":
        return _compile_try(expr, execution)
    if expr.function.name in ("&&", "||"):
        return _compile_connective(expr, execution)
    return _compile_application(expr, execution)


def _evaluate_variable(variable: Var, dictionary: ValueDictionary, frame: Frame) -> FormulaResult:
    column = frame.columns[variable.name]
    return (column if column.dtype == object else dictionary.decode_values(column, variable.type)), None, ()


def _compile_application(expr: Apply, execution: Execution) -> Formula:
    kernel, operands = expr.function.kernel, [compile_formula(arg, execution) for arg in expr.args]
    call_site = CallSite(execution, (*(arg.type for arg in expr.args), expr.type), expr.span)

    def call_kernel(arguments: list[np.ndarray], row_count: int) -> FormulaResult:
        values, valid = kernel(call_site, *arguments)
        if valid is None or valid.all():
            return values, None, ()
        failed_rows = (~broadcast_values(valid, row_count)).nonzero()[0]
        return values, valid, _create_failures(expr, call_site, arguments, failed_rows)

    def evaluate_application(frame: Frame) -> FormulaResult:
        arguments, valid, failures = _evaluate_operands(operands, frame)
        if valid is None:
            return call_kernel(arguments, frame.size)
        # A failed row holds an arbitrary value, which the kernel must not see.
        rows = valid.nonzero()[0]
        arguments = [values if len(values) == 1 else values.take(rows) for values in arguments]
        return _merge_partitions([(rows, call_kernel(arguments, len(rows)))] if len(rows) else [], frame.size, failures)

    return evaluate_application


def _create_failures(
    expr: Apply, call_site: CallSite, arguments: list[np.ndarray], rows: np.ndarray
) -> list[OperationFailure]:
    failure = OperationFailure(expr.span, get_failure_kind(expr), rows, get_variables(expr))
    if failure.kind is FailureKind.NO_MATCH:
        return [failure]
    operands = [values.repeat(len(rows)) if len(values) == 1 else values.take(rows) for values in arguments]
    check = expr.function.argument_check
    if describe_row := check.describe_failure if check else expr.function.describe_failure:
        operand_rows = ([values[row : row + 1] for values in operands] for row in range(len(rows)))
        causes = np.array([describe_row(call_site, *row) for row in operand_rows], dtype=object)
        has_cause = causes.astype(bool)
        with_cause = replace(failure, rows=rows[has_cause], operands=[causes[has_cause]])
        no_match = replace(failure, rows=rows[~has_cause], kind=FailureKind.NO_MATCH)
        return [failure for failure in (with_cause, no_match) if len(failure.rows)]

    def describe_operands(row: Sequence[np.ndarray]) -> str:
        constants = map(call_site.run.dictionary.to_constants, row, call_site.types)
        return describe_failure(expr, [constant for (constant,) in constants])

    return [replace(failure, operands=operands, describe_cause=describe_operands)]


def _evaluate_operands(
    formulas: Sequence[Formula], frame: Frame
) -> tuple[list[np.ndarray], np.ndarray | None, Sequence[OperationFailure]]:
    """Evaluate strict operands. If one of them silently drops a row, the others' failures on that row are ignored."""
    columns, valid = [], None
    is_rejected: np.ndarray | bool = False
    failures: list[OperationFailure] = []
    for formula in formulas:
        values, operand_valid, operand_failures = formula(frame)
        columns.append(values)
        if operand_valid is not None:
            operand_valid = broadcast_values(operand_valid, frame.size)
            valid = operand_valid if valid is None else valid & operand_valid
            silently_dropped = ~operand_valid
            for failure in operand_failures:
                if failure.kind is not FailureKind.NO_MATCH:
                    silently_dropped[failure.rows] = False
            is_rejected = silently_dropped | is_rejected
            failures += operand_failures
    if not failures:
        return columns, valid, ()
    no_matches = [failure for failure in failures if failure.kind is FailureKind.NO_MATCH]
    others = [failure for failure in failures if failure.kind is not FailureKind.NO_MATCH]
    return columns, valid, no_matches + _select_failures(others, np.logical_not(is_rejected))


def _select_failures(failures: Sequence[OperationFailure], keep_mask: np.ndarray) -> list[OperationFailure]:
    return [
        replace(failure, rows=failure.rows[mask], operands=[values[mask] for values in failure.operands])
        for failure in failures
        if (mask := keep_mask[failure.rows]).any()
    ]


def _compile_masked(expr: Expr, execution: Execution) -> Callable[[Frame, np.ndarray], list[_Partition]]:
    """Compile `expr` to a function that evaluates it only on the rows of a mask."""
    formula, names = compile_formula(expr, execution), [variable.name for variable in get_variables(expr)]

    def evaluate_masked(frame: Frame, mask: np.ndarray) -> list[_Partition]:
        rows = broadcast_values(mask, frame.size).nonzero()[0]
        if len(rows) < frame.size:
            frame = Frame({name: frame.columns[name].take(rows) for name in names}, len(rows))
        return [(rows, formula(frame))] if len(rows) else []

    return evaluate_masked


def _compile_conditional(expr: If, execution: Execution) -> Formula:
    condition = compile_formula(expr.condition, execution)
    then, otherwise = _compile_masked(expr.then, execution), _compile_masked(expr.otherwise, execution)

    def evaluate_conditional(frame: Frame) -> FormulaResult:
        truth, valid, failures = condition(frame)
        is_true, is_false = truth.astype(bool), np.logical_not(truth)
        if valid is not None:
            is_true, is_false = is_true & valid, is_false & valid
        return _merge_partitions(then(frame, is_true) + otherwise(frame, is_false), frame.size, failures)

    return evaluate_conditional


def _compile_connective(expr: Apply, execution: Execution) -> Formula:
    """Compile `&&` or `||` in three-valued logic. A costly operand runs only on rows that the other does not decide."""
    first_expr, second_expr = sorted(expr.args, key=get_expression_cost)
    first, second = compile_formula(first_expr, execution), compile_formula(second_expr, execution)
    masked_second = _compile_masked(second_expr, execution) if get_expression_cost(second_expr) else None
    # If one operand has this value, it decides the result even where the other fails.
    absorbing_value = expr.function.name == "||"
    combine = np.logical_or if absorbing_value else np.logical_and

    def get_decided_mask(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        return values == absorbing_value if valid is None else (values == absorbing_value) & valid

    def evaluate_connective(frame: Frame) -> FormulaResult:
        left, left_valid, left_failures = first(frame)
        right, right_valid, right_failures = (
            _merge_partitions(masked_second(frame, ~get_decided_mask(left, left_valid)), frame.size)
            if masked_second
            else second(frame)
        )
        if left_valid is None and right_valid is None:
            return combine(left, right), None, ()
        decided = get_decided_mask(left, left_valid) | get_decided_mask(right, right_valid)
        decided = broadcast_values(decided, frame.size)
        valid = decided | ((left_valid is None or left_valid) & (right_valid is None or right_valid))
        failures = _select_failures([*left_failures, *right_failures], ~valid)
        return decided == absorbing_value, None if valid.all() else valid, failures

    return evaluate_connective


def _compile_try(expr: Apply, execution: Execution) -> Formula:
    operand = compile_formula(expr.args[0], execution)
    fallback = _compile_masked(expr.args[1], execution) if len(expr.args) > 1 else None

    def evaluate_operand(frame: Frame) -> FormulaResult:
        try:
            return operand(frame)
        except DataError:
            # A kernel raised for the whole batch, as an extension does. Bisection isolates the failing rows.
            halves = np.array_split(np.arange(frame.size), 2) if frame.size > 1 else []
        partitions = [(rows, evaluate_operand(frame.take_rows(rows, frame.columns))) for rows in halves]
        return _merge_partitions(partitions, frame.size)

    def evaluate_try(frame: Frame) -> FormulaResult:
        values, valid, _ = evaluate_operand(frame)
        if (overflow_mask := find_out_of_range(values, expr.type)) is not None:
            valid = ~overflow_mask if valid is None else valid & ~overflow_mask
        if valid is None or fallback is None:
            return values, valid, ()
        rows = broadcast_values(valid, frame.size).nonzero()[0]
        successes: list[_Partition] = [(rows, (broadcast_values(values, frame.size).take(rows), None, ()))]
        return _merge_partitions(successes + fallback(frame, ~valid), frame.size)

    return evaluate_try


def _merge_partitions(
    partitions: Sequence[_Partition], row_count: int, failures: Sequence[OperationFailure] = ()
) -> FormulaResult:
    """Merge the results of disjoint sets of rows. The remaining rows have no value, because of `failures`."""
    if len(partitions) == 1 and len(partitions[0][0]) == row_count:
        return partitions[0][1]
    failures, results = list(failures), []
    for rows, (values, valid_mask, partition_failures) in partitions:
        failures += (replace(failure, rows=rows[failure.rows]) for failure in partition_failures)
        if len(rows) and (valid_mask is None or valid_mask.any()):
            results.append((rows, values, valid_mask))
    dtypes = {values.dtype for _, values, _ in results} or {np.dtype(np.int64)}
    result = np.zeros(row_count, dtype=dtypes.pop() if len(dtypes) == 1 else object)
    valid = np.zeros(row_count, dtype=bool)
    for rows, values, valid_mask in results:
        result[rows] = values
        valid[rows] = True if valid_mask is None else valid_mask
    return result, None if valid.all() else valid, failures


def broadcast_values(values: np.ndarray, row_count: int) -> np.ndarray:
    return values if len(values) == row_count else values.repeat(row_count)


def evaluate_formulas(
    formulas: Sequence[Formula], frame: Frame, on_failure: FailureHandler | None
) -> tuple[Frame, list[np.ndarray]] | None:
    """Return the rows on which no formula fails and each formula's values for them, or None if no row remains."""
    columns, valid, failures = _evaluate_operands(formulas, frame)
    columns = [broadcast_values(values, frame.size) for values in columns]
    if valid is None:
        return frame, columns
    if failures and on_failure:
        on_failure(frame, failures)
    rows = valid.nonzero()[0]
    return (frame.take_rows(rows, frame.columns), [values.take(rows) for values in columns]) if len(rows) else None


def encode_values(dictionary: ValueDictionary, values: np.ndarray, type_: Type) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the codes, and a mask of the values outside `type_` (None if there are none), which get any code."""
    overflow_mask = find_out_of_range(values, type_)
    if overflow_mask is not None:
        values = values.copy()
        values[overflow_mask] = 0
    return dictionary.encode_values(values, type_), overflow_mask


def encode_variables(dictionary: ValueDictionary, frame: Frame, variables: Sequence[Var]) -> EncodedColumns:
    columns, overflow_mask = [], None
    for variable in variables:
        column = frame.columns[variable.name]
        if column.dtype == object:
            column, column_overflows = encode_values(dictionary, column, variable.type)
            if column_overflows is not None:
                overflow_mask = column_overflows if overflow_mask is None else overflow_mask | column_overflows
        columns.append(column)
    return columns, overflow_mask


def decode_variable(variable: Var, frame: Frame, execution: Execution) -> list[Any]:
    """Return the value of `variable` in each row of `frame`, as a Python constant."""
    return execution.dictionary.to_constants(compile_formula(variable, execution)(frame)[0], variable.type)
