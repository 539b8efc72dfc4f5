"""The operator for foreign predicates, such as model calls. It calls the predicate once for each distinct input."""

from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np
from msgspec.structs import replace

from neurodl import tuning
from neurodl.columns.groups import argsort_rows, expand_ranges
from neurodl.columns.memo_table import MemoTable, OutputRows
from neurodl.columns.table import Table
from neurodl.errors import DataError, Error
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.events import name_events
from neurodl.evaluator.expressions import formulas
from neurodl.evaluator.expressions.formulas import FailureHandler, OperationFailure, broadcast_values, compile_formula
from neurodl.evaluator.expressions.frames import Frame
from neurodl.evaluator.operators.joins import negate_matches
from neurodl.evaluator.operators.row_encoder import RowEncoder
from neurodl.foreign.function import FailureKind
from neurodl.foreign.predicate import Answers
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.foreign.signatures import CallSite
from neurodl.ir.binding import get_call_inputs
from neurodl.ir.literals import PredicateCall
from neurodl.ir.terms import Term, Var, get_variables
from neurodl.plan.schedule import Step
from neurodl.values.types import INTEGERS, Type


class CallMemoTable:
    """Calls a predicate once for each distinct input. `outputs` has its free columns, and then any tags.

    If `is_widened`, integers may lie outside their types: inputs are encoded as i128, and outputs may be unencoded.
    """

    def __init__(self, call: PredicateCall, context: EvaluationContext, is_widened: bool = False) -> None:
        self._call, self._context, self._is_widened = call, context, is_widened
        types = compress(call.types, call.predicate.bound)
        self.input_types = [Type.I128 if is_widened and type_ in INTEGERS else type_ for type_ in types]
        self._output_types = [type_ for type_, bound in zip(call.types, call.predicate.bound, strict=True) if not bound]
        self.outputs = MemoTable(len(self.input_types))
        # By encoded input: why the predicate failed on it.
        self.failure_reasons: dict[tuple[int, ...], str] = {}

    def request_answers(self, inputs: Table) -> Answers:
        call, execution = self._call, self._context.execution
        values = map(execution.dictionary.decode_values, inputs.columns, self.input_types)
        call_site = CallSite(execution, call.types, call.span)
        return call.predicate.kernel(call_site, *values, *map(self._read_relation, call.predicate.reads))

    def call_predicate(self, inputs: Table) -> OutputRows:
        call, context = self._call, self._context
        dictionary, predicate = context.execution.dictionary, call.predicate
        answers = self.request_answers(inputs)
        columns = list(map(self._encode_output, answers.columns, self._output_types))
        if context.is_uncertain(call) and len(answers.rows):
            tags = context.answer_events.get_tags(answers, f"`{predicate.name}`")
            answer_columns = inputs.take_rows(answers.rows).columns + columns
            name_events(context.provenance, tags, predicate.name, answer_columns, self.input_types + self._output_types)
            columns.append(tags)
            if (log := context.execution.service(PredictionLog)).is_enabled:
                log.answer_tags[answers] = tags
        if answers.failures:
            rows, reasons = zip(*answers.failures, strict=True)
            failed = inputs.take_rows(np.array(rows))
            if predicate.can_fail:
                self.failure_reasons.update(zip(_iter_rows(failed.columns, failed.size), reasons, strict=True))
            if predicate.on_error:
                failed.columns.append(dictionary.encode_constants(reasons, Type.STRING))
                context.rejected_rows.setdefault(predicate.on_error, []).append(failed)
        if (mask := answers.keep_mask) is not None:
            return answers.rows[mask], [column[mask] for column in columns]
        return answers.rows, columns

    def _encode_output(self, values: np.ndarray, type_: Type) -> np.ndarray:
        codes, overflow_mask = formulas.encode_values(self._context.execution.dictionary, values, type_)
        if overflow_mask is not None and not self._is_widened:
            call, value = self._call, values[overflow_mask][0]
            raise DataError(f"{call.span}: `{call.predicate.name}` returned {value}, which does not fit in {type_}")
        return codes if overflow_mask is None else values.astype(object)

    def _read_relation(self, name: str) -> list[tuple[object, ...]]:
        """Return the sorted rows of a relation that the predicate reads, such as its `choices`."""
        table, types = self._context.relations[name].get_table(), self._context.specs[name].types
        if table.tags is not None:
            raise Error(f"{self._call.span}: `{self._call.predicate.name}` reads `{name}`, which must be certain")
        dictionary = self._context.execution.dictionary
        table = table.take_rows(argsort_rows(list(map(dictionary.get_sort_keys, table.columns, types)), table.size))
        return list(zip(*map(dictionary.decode_constants, table.columns, types), strict=True))


class CallOperator:
    """Joins a frame with the answers of a foreign predicate, or with their negation."""

    def __init__(self, step: Step, call: PredicateCall, context: EvaluationContext, on_failure: FailureHandler) -> None:
        self._step, self._call, self._context, self._on_failure = step, call, context, on_failure
        self._is_uncertain = context.is_uncertain(call)
        self._input_terms = [arg for arg in compress(call.args, call.predicate.bound) if arg]
        self._input_encoder = RowEncoder(self._input_terms, call.span, context)
        # Each free column either binds a variable, or is compared with a term that is known by then.
        self._bound_outputs: dict[str, int] = {}
        self._tested_outputs: list[tuple[int, Term]] = []
        outputs = [arg for arg, bound in zip(call.args, call.predicate.bound, strict=True) if not bound]
        for index, arg in enumerate(outputs):
            if isinstance(arg, Var) and arg not in step.bound and arg.name not in self._bound_outputs:
                self._bound_outputs[arg.name] = index
            elif arg:
                self._tested_outputs.append((index, arg))
        tested_names = {arg.name for _, arg in self._tested_outputs if isinstance(arg, Var)}
        self._kept_names = {*step.live_names, *tested_names} - self._bound_outputs.keys()

    def __call__(self, frame: Frame) -> Iterable[Frame]:
        call, context, names = self._call, self._context, self._step.live_names
        if not call.types and self._is_uncertain and not call.predicate.cost:
            # A cheap uncertain predicate without columns exists to give each row an independent event.
            weights = call.predicate.kernel(CallSite(context.execution, (), call.span)).probabilities
            if weights is not None:
                frame = frame.with_tags(context.provenance.create_events(broadcast_values(weights, frame.size)))
            return frame.filter_rows(None, names)
        if not (prepared := self._prepare_inputs(frame)):
            return ()
        table, frame, inputs = prepared
        starts, counts = table.outputs.find_outputs(inputs, frame.size, table.call_predicate)
        if table.failure_reasons:
            rows = self._report_failures(frame, inputs, table)
            if not len(rows):
                return ()
            frame, starts, counts = frame.take_rows(rows, frame.columns), starts[rows], counts[rows]
        chunks = self._iter_matches(frame, table.outputs.output_columns, starts, counts)
        if call.negated:
            matches = [(rows, joined.tags[-1] if self._is_uncertain else None) for rows, joined in chunks]
            return negate_matches(frame, names, matches, context.provenance)
        return (joined.take_rows(None, names) for _, joined in chunks)

    def _prepare_inputs(self, frame: Frame) -> tuple[CallMemoTable, Frame, list[np.ndarray]] | None:
        """Return the memo table to use, the rows whose inputs can be encoded, and those inputs."""
        call, context, terms = self._call, self._context, self._input_terms
        if call.predicate.cost or self._is_uncertain:
            # Costly calls must not be repeated, and equal inputs must share their events.
            if not (table := context.memo_tables.get((call.predicate, call.types))):
                table = context.memo_tables[call.predicate, call.types] = CallMemoTable(call, context)
        elif any(frame.columns[term.name].dtype == object for term in get_variables(*terms) if term.type in INTEGERS):
            # Like a comparison, a built-in accepts values outside their type. Only storing one is an overflow.
            table, execution = CallMemoTable(call, context, is_widened=True), context.execution
            values = (broadcast_values(compile_formula(term, execution)(frame)[0], frame.size) for term in terms)
            return table, frame, list(map(execution.dictionary.encode_values, values, table.input_types))
        else:
            table = CallMemoTable(call, context)
        return (table, *encoded) if (encoded := self._input_encoder(frame)) else None

    def _report_failures(self, frame: Frame, inputs: list[np.ndarray], table: CallMemoTable) -> np.ndarray:
        """Report the rows on whose `inputs` the predicate has failed, and return the indices of the others."""
        reasons = np.array(list(map(table.failure_reasons.get, _iter_rows(inputs, frame.size))), dtype=object)
        has_failed = np.array([reason is not None for reason in reasons])
        if len(rows := has_failed.nonzero()[0]):
            failure = OperationFailure(self._call.span, FailureKind.ARITHMETIC, rows, get_call_inputs(self._call))
            self._on_failure(frame, [replace(failure, operands=[reasons[rows]], accepts_try=False)])
        return (~has_failed).nonzero()[0]

    def _iter_matches(
        self, frame: Frame, columns: list[np.ndarray], starts: np.ndarray, counts: np.ndarray
    ) -> Iterator[tuple[np.ndarray, Frame]]:
        """Yield the joined frames, each with the row of `frame` that each of its rows comes from."""
        for rows, positions in expand_ranges(starts, counts, tuning.CHUNK_ROWS):
            joined = frame.take_rows(rows, self._kept_names)
            for name, index in self._bound_outputs.items():
                joined.columns[name] = columns[index].take(positions)
            if self._is_uncertain:
                joined = joined.with_tags(columns[-1].take(positions))
            if tests := self._tested_outputs:
                masks = [self._compare_output(joined, arg, columns[index].take(positions)) for index, arg in tests]
                equal_rows = np.logical_and.reduce(masks).nonzero()[0]
                rows, joined = rows[equal_rows], joined.take_rows(equal_rows, joined.columns)
            if joined.size:
                yield rows, joined

    def _compare_output(self, frame: Frame, term: Term, codes: np.ndarray) -> np.ndarray:
        dictionary = self._context.execution.dictionary
        if isinstance(term, Var):
            (column,), overflow_mask = formulas.encode_variables(dictionary, frame, [term])
            return column == codes if overflow_mask is None else (column == codes) & ~overflow_mask
        return dictionary.encode_constants([term.value], term.type) == codes


def _iter_rows(columns: list[np.ndarray], row_count: int) -> Iterable[tuple[int, ...]]:
    return zip(*(column.tolist() for column in columns), strict=True) if columns else [()] * row_count
