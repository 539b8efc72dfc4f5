"""Counts failed operations, such as divisions by zero, and reports each as an error or a warning with one example."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.errors import DataError, Span
from neurodl.evaluator.expressions.formulas import OperationFailure, decode_variable
from neurodl.evaluator.expressions.frames import Frame, conjoin_tags
from neurodl.foreign.function import FailureKind
from neurodl.foreign.provenance import Provenance
from neurodl.ir.names import is_generated
from neurodl.ir.terms import Var
from neurodl.library.builtins.failures import format_operand
from neurodl.runtime.execution import Execution
from neurodl.values.escapes import escape_controls

_TRY_HINT = "`$try(e)` drops such a row, and `$try(e, fallback)` gives it a value"


class PendingFailure(Struct, frozen=True):
    """A failure whose rows are running through the residual clause, which decides whether the failure counts."""

    failure: OperationFailure
    # The variable that holds each row's index in `failure.rows`.
    marker: Var
    rule_span: Span
    # The negation or aggregate that depends on the result, if any.
    dependent_span: Span | None

    @property
    def is_fatal(self) -> bool:
        return self.failure.kind is not FailureKind.ARITHMETIC or self.dependent_span is not None


class FailureSummary(Struct):
    """The failures of one operation. The example has the lowest values, so that row order cannot change it."""

    count: int
    is_fatal: bool
    # The values of the operation's variables in the example.
    example_key: tuple[Any, ...]
    example: str


class FailureLog:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._lock = threading.Lock()
        self.summaries: dict[Span, FailureSummary] = {}

    def count_dropped(self, span: Span, row_count: int) -> None:
        with self._lock:
            self._execution.stats.failed[span] = self._execution.stats.failed.get(span, 0) + row_count

    def record_rows(self, pending: Sequence[PendingFailure], provenance: Provenance, frame: Frame) -> tuple[()]:
        """Record the rows of `frame`, which have passed every literal that does not need a failed result."""
        tags = conjoin_tags(provenance, frame.tags)
        for rows in frame.filter_rows(None if tags is None else provenance.get_possible_mask(tags), frame.columns):
            row_count = rows.size if rows.bitsets is None else int(np.bitwise_count(rows.bitsets).sum())
            for span, failure in {entry.failure.span: entry for entry in pending}.items():
                self.count_dropped(span, row_count)
                self.merge_summary(span, self._build_summary(failure, rows, row_count))
        return ()

    def merge_summary(self, span: Span, summary: FailureSummary) -> None:
        with self._lock:
            if previous := self.summaries.get(span):
                row_count = previous.count + summary.count
                # One span can belong to several clauses, whose keys differ in type.
                is_comparable = list(map(type, previous.example_key)) == list(map(type, summary.example_key))
                summary = min(
                    (previous, summary),
                    key=lambda entry: (not entry.is_fatal, entry.example_key if is_comparable else (), entry.example),
                )
                summary.count = row_count
            self.summaries[span] = summary

    def _build_summary(self, pending: PendingFailure, frame: Frame, row_count: int) -> FailureSummary:
        failure = pending.failure
        columns = {variable: decode_variable(variable, frame, self._execution) for variable in failure.variables}
        *key, row = min(zip(*columns.values(), range(frame.size), strict=True))
        bindings = [
            f"{variable.name} = {format_operand(values[row], variable.type)}"
            for variable, values in sorted(columns.items(), key=lambda item: item[0].name)
            if not is_generated(variable.name)
        ]
        index = frame.columns[pending.marker.name][row]
        lines = [failure.describe_cause([operand[index : index + 1] for operand in failure.operands])]
        lines.append(f"in: {format_span_text(pending.rule_span)}")
        lines += [f"with: {', '.join(bindings)}"] if bindings else []
        if failure.kind is FailureKind.ARITHMETIC and (dependent := pending.dependent_span):
            location = f"`{format_span_text(dependent)}` at {dependent}"
            lines.append(f"note: a negation, aggregate or evidence depends on the result: {location}")
        lines.append(f"hint: {_TRY_HINT}" if failure.accepts_try else "hint: filter out such rows in the rule")
        return FailureSummary(row_count, pending.is_fatal, tuple(key), "\n  ".join(map(escape_controls, lines)))

    def raise_if_fatal(self) -> None:
        with self._lock:
            fatal = [(span, summary.example) for span, summary in self.summaries.items() if summary.is_fatal]
        if fatal:
            span, example = min(fatal, key=lambda item: ("".join(item[0].text.split()), item[1]))
            raise DataError(f"{span}: `{format_span_text(span)}` failed: {example}")

    def emit_warnings(self) -> None:
        for span in sorted(self.summaries, key=lambda span: (span.source.name, span.start)):
            summary = self.summaries[span]
            self._execution.progress.warn_once(
                f"{span}: warning: `{format_span_text(span)}` failed, which dropped {summary.count:,} "
                f"derivation{'s' * (summary.count != 1)}; for example: {summary.example}"
            )


def format_span_text(span: Span) -> str:
    """Return the source text of `span` on one line, with control characters escaped."""
    return escape_controls(" ".join(span.text.split()))
