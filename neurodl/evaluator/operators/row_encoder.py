"""Evaluates and encodes values that are about to be stored, which is the point at which an overflow is reported."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from neurodl.columns.bitset_rows import get_lowest_codes
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table
from neurodl.errors import DataError, Span
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.expressions import formulas
from neurodl.evaluator.expressions.failure_log import format_span_text
from neurodl.evaluator.expressions.frames import Frame, conjoin_tags
from neurodl.evaluator.operators.clause_variant import ClauseVariant
from neurodl.ir.names import is_generated
from neurodl.ir.terms import Expr, Var, get_variables
from neurodl.plan.nodes import get_key_columns
from neurodl.values.text import format_constant
from neurodl.values.types import INTEGERS, RANGES


class RowEncoder:
    """Maps a frame to its rows in which none of `exprs` fails, with their codes, or to None if no row remains.

    `variant` is given if `exprs` is the head of its clause.
    """

    def __init__(
        self,
        exprs: Sequence[Expr],
        span: Span,
        context: EvaluationContext,
        drop_on_overflow: bool = False,
        on_failure: formulas.FailureHandler | None = None,
        variant: ClauseVariant | None = None,
    ) -> None:
        self._exprs, self._span, self._context = exprs, span, context
        self._drop_on_overflow, self._on_failure, self._variant = drop_on_overflow, on_failure, variant
        self._formulas = [formulas.compile_formula(expr, context.execution) for expr in exprs]
        self._names = [expr.name if isinstance(expr, Var) else "" for expr in exprs]

    def __call__(self, frame: Frame) -> tuple[Frame, list[np.ndarray]] | None:
        columns = frame.columns
        unencoded = [index for index, name in enumerate(self._names) if not name or columns[name].dtype == object]
        if not unencoded:
            return frame, [columns[name] for name in self._names]
        results = formulas.evaluate_formulas([self._formulas[index] for index in unencoded], frame, self._on_failure)
        if not results:
            return None
        frame, dictionary, codes, overflows = results[0], self._context.execution.dictionary, {}, {}
        for index, values in zip(unencoded, results[1], strict=True):
            codes[index], overflow_mask = formulas.encode_values(dictionary, values, self._exprs[index].type)
            if overflow_mask is not None:
                overflows[index] = values, overflow_mask
        encoded = [codes[index] if index in codes else frame.columns[name] for index, name in enumerate(self._names)]
        if not overflows:
            return frame, encoded
        for index, (values, overflow_mask) in () if self._drop_on_overflow else overflows.items():
            self._handle_overflow(frame, index, values, overflow_mask.nonzero()[0], encoded)
        rows = (~np.logical_or.reduce([overflow_mask for _, overflow_mask in overflows.values()])).nonzero()[0]
        return (frame.take_rows(rows, frame.columns), [column.take(rows) for column in encoded]) if len(rows) else None

    def _handle_overflow(
        self, frame: Frame, index: int, values: np.ndarray, rows: np.ndarray, encoded: list[np.ndarray]
    ) -> None:
        """Raise the error for `rows` of column `index`, or defer it if a row that fits could still subsume them."""
        frame, values = frame.take_rows(rows, frame.columns), values.take(rows)
        spec = self._variant.subsumptive_spec if self._variant else None
        create_error = partial(self._create_error, frame, self._exprs[index], values)
        if spec and spec.subsumption and spec.subsumption[0] == index and ((values > 0) == spec.subsumption[1]).all():
            keys = Table([encoded[column].take(rows) for column in get_key_columns(spec)], len(rows))
            self._context.deferred_overflows.setdefault(spec.name, []).append((keys, create_error))
        elif error := create_error(np.arange(len(rows))):
            raise error

    def _create_error(self, frame: Frame, expr: Expr, values: np.ndarray, rows: np.ndarray) -> DataError | None:
        """Return the error for the lowest of `values[rows]`, or None if all those rows are impossible."""
        provenance = self._context.provenance
        if (tags := conjoin_tags(provenance, frame.take_rows(rows, ()).tags)) is not None:
            possible = provenance.get_possible_mask(tags)
            rows = rows if possible is None else rows[possible]
        if not len(rows):
            return None
        rows = rows[values[rows].argmin() :][:1]
        row, type_, execution = frame.take_rows(rows, frame.columns), expr.type, self._context.execution
        if row.bitsets is not None and self._variant and (packed := self._variant.bitset_variable):
            row.columns[packed.name] = get_lowest_codes(row.columns[packed.name], row.bitsets)
        bindings = [
            f"{variable.name} = {format_constant(formulas.decode_variable(variable, row, execution)[0], variable.type)}"
            for variable in get_variables(*self._exprs)
            if not is_generated(variable.name)
        ]
        type_range = "{} to {}".format(*(format_constant(limit, type_) for limit in RANGES[type_]))
        value = format_constant(values[rows].tolist()[0], type_)
        return DataError(
            f"{self._span}: overflow: the value {value} does not fit in {type_}"
            + (f", which holds {type_range}" if type_ in INTEGERS else "")
            + f"\n  in: {format_span_text(self._span)}"
            + (f"\n  with: {', '.join(bindings)}" if bindings else "")
            + ("\n  hint: declare the column with a wider type, such as i64 or i128" if type_ in INTEGERS else "")
        )


def check_deferred_overflows(context: EvaluationContext) -> None:
    """Raise the error of a deferred overflow, unless its complete relation has a certain row with the same key."""
    while context.deferred_overflows:
        name, overflows = context.deferred_overflows.popitem()
        table, key_columns = context.relations[name].get_table(), get_key_columns(context.specs[name])
        stored_keys = RowIdMap(len(key_columns))
        is_certain = table.size and table.tags is None
        if is_certain:
            stored_keys.insert_rows([table.columns[column] for column in key_columns], table.size)
        for keys, create_error in overflows:
            is_missing = stored_keys.find_rows(keys.columns, keys.size) < 0 if is_certain else np.ones(keys.size, bool)
            if error := create_error(is_missing.nonzero()[0]):
                raise error
