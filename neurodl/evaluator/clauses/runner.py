"""Evaluates a clause as a push-based pipeline: frames of bindings pass through its operators depth first.

A large frame is split into chunks, so memory stays bounded. A blocking step, such as a model call, buffers its input
until all other work is done, and then takes it in the batches that the relation's stop condition needs. Rows on which
an operation fails leave the pipeline and run through the residual clause, which decides whether the failure counts.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import repeat

import numpy as np
from msgspec.structs import replace

from neurodl import tuning
from neurodl.columns.table import Table
from neurodl.evaluator.clauses.adaptive_join_order import FrameStream, JoinOrderer
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.expressions.failure_log import PendingFailure
from neurodl.evaluator.expressions.formulas import FailureHandler, OperationFailure
from neurodl.evaluator.expressions.frames import Frame, concatenate_frames, conjoin_tags
from neurodl.evaluator.operators import steps
from neurodl.evaluator.operators.calls import CallOperator
from neurodl.evaluator.operators.clause_variant import ClauseVariant, RelationSink
from neurodl.evaluator.operators.lazy_calls import LazyCallOperator, hash_inputs
from neurodl.evaluator.storage.row_collector import RowCollector
from neurodl.evaluator.storage.stop_tracker import StopTracker, create_stop_tracker
from neurodl.evaluator.threads import run_in_threads
from neurodl.foreign.function import FailureKind
from neurodl.ir.literals import Atom, Equal, PredicateCall, RuleEvent
from neurodl.ir.terms import Apply, Var, get_variables
from neurodl.library.builtins import BINARY
from neurodl.plan.early_stopping import get_step_stop
from neurodl.plan.nodes import Clause, DemandAtom, RelationSpec, get_literal_cost
from neurodl.plan.residual import build_residual
from neurodl.plan.schedule import Step
from neurodl.runtime.reporting.stats import RuleStats
from neurodl.values.types import Type

_MARKER_PREFIX = "#failure"


def evaluate_clauses(
    clauses: Sequence[Clause],
    spec: RelationSpec,
    context: EvaluationContext,
    base_tables: list[Table] | None = None,
    is_tagged: bool = False,
    bitset_column: int | None = None,
    thread_count: int = 1,
) -> Table:
    """Return the distinct rows of a non-recursive relation. `base_tables` is emptied, to free its memory early."""
    collector = RowCollector(len(spec.types), context.provenance, is_tagged)
    stop_tracker = create_stop_tracker(spec, clauses, context.provenance, is_tagged)
    sink = RelationSink(spec, collector.add_rows, bitset_column, stop_tracker)
    variants = [ClauseVariant(clause, sink, context) for clause in clauses]
    views = [view for variant in variants for view in variant.views.values()]
    collector.rows.expected_rows = max((view.relation.size for view in views), default=0)
    if len(base_tables or ()) + len(variants) == 1 and all(view.is_distinct for view in views):
        collector.is_distinct = all(variant.schedule.is_injective for variant in variants)
    while base_tables:
        sink.add_rows(base_tables.pop())
    for runner in map(ClauseRunner, variants):
        # Model calls report their own progress.
        with context.execution.progress.track_task(sink.operation_name) if runner.variant.is_pure else nullcontext():
            runner.run_round(thread_count)
        runner.flush_stats()
    return collector.build_table()


class ClauseRunner:
    """Runs one clause variant, once per round, and sends the head rows to the variant's sink.

    If `pending` is not empty, the clause is the residual of those failures, and its rows go to the failure log.
    """

    def __init__(self, variant: ClauseVariant, pending: tuple[PendingFailure, ...] = ()) -> None:
        self.variant, self._pending = variant, pending
        self._orderer = JoinOrderer(variant)
        # Both are keyed by the bit mask of the literals that a frame has passed.
        self._handlers: dict[int, Callable[[Frame], FrameStream]] = {}
        self._buffered: dict[int, list[Frame]] = {}
        # The failures that have yet to run through their residual clause. A step of None is the head.
        self._unconfirmed: list[tuple[Step | None, Frame, OperationFailure]] = []
        self._lazy_operators: dict[int, LazyCallOperator | None] = {}
        # If not None, the input of blocking steps waits here, with its done mask, for `run_deferred_rows`.
        self.deferred: deque[tuple[int, Frame]] | None = None
        self._thread_count = 1

    def run_round(self, thread_count: int = 1) -> None:
        variant, read_clock = self.variant, self.variant.context.execution.stats.read_rule_clock
        self._thread_count, start_time = thread_count if variant.is_pure else 1, read_clock()
        if self._orderer.has_empty_input():
            return
        if variant.delta_index is None:
            self._run_pipeline(Frame({}, 1), 0)
        else:
            self._run_scan(variant.schedule.join_indices)
        if self.deferred is None:
            self._run_blocking_steps(is_outermost=True)
        else:
            self._confirm_failures()
        self._orderer.deduplicators.clear()
        variant.stats.seconds += read_clock() - start_time
        variant.stats.rounds += 1

    def run_deferred_rows(self, max_rows: int) -> int:
        """Run up to `max_rows` of the oldest deferred rows to the head, in hash order. Return their number."""
        execution, deferred = self.variant.context.execution, self.deferred
        assert deferred is not None
        while self._buffered:
            done_mask, frames = self._buffered.popitem()
            step = self.variant.schedule.get_stage(done_mask).steps[0]
            for frame in self._merge_frames(step, frames):
                order = hash_inputs(frame, step, execution).argsort()
                deferred.append((done_mask, frame.take_rows(order, frame.columns)))
        row_count = 0
        while deferred and row_count < max_rows:
            done_mask, frame = deferred.popleft()
            batch_size = min(frame.size, max_rows - row_count)
            self._buffer_frame(done_mask, frame.slice_rows(0, batch_size))
            if batch_size < frame.size:
                deferred.appendleft((done_mask, frame.slice_rows(batch_size, frame.size)))
            row_count += batch_size
        self._run_blocking_steps()
        self._orderer.deduplicators.clear()
        return row_count

    def flush_stats(self) -> None:
        """Move the counts so far to the execution's statistics."""
        self.variant.context.add_rule_stats(self.variant.clause.span, self.variant.stats)
        self.variant.stats = RuleStats()

    def _run_scan(self, indices: list[int], empty_binding: Frame | None = None) -> FrameStream:
        """Start the pipeline with a scan of one of the atoms at `indices`, on several threads if it is large.

        `empty_binding` is the frame that every handler receives. It has no variables here, so it is ignored.
        """
        if not (scan := self._orderer.scan_first_atom(indices)):
            return ()
        (frame, done_mask, estimated_rows), thread_count = scan, self._thread_count
        if thread_count == 1 or estimated_rows < 2 * tuning.LARGE_ROWS:
            self._run_pipeline(frame, done_mask)
            return ()
        output_chunk_count = min(estimated_rows // tuning.CHUNK_ROWS, 8 * thread_count)
        chunk_count = max(thread_count, frame.size // tuning.CHUNK_ROWS, output_chunk_count)
        chunks, execution = frame.iter_chunks(-(-frame.size // chunk_count)), self.variant.context.execution
        run_in_threads(partial(self._run_pipeline, done_mask=done_mask), chunks, thread_count, execution)
        return ()

    def _run_pipeline(self, frame: Frame, done_mask: int) -> None:
        variant, handlers, chunk_size = self.variant, self._handlers, tuning.CHUNK_ROWS
        check_limits, operation_name = variant.context.execution.check_limits, variant.sink.operation_name
        stack: list[Iterator[tuple[Frame, int]]] = []
        while True:
            handler = handlers.get(done_mask) or handlers.setdefault(done_mask, self._create_handler(done_mask))
            is_large = frame.size > 2 * chunk_size
            # The head of a non-recursive clause takes a large frame whole, which may avoid a copy.
            if is_large and (variant.delta_index is not None or variant.schedule.get_stage(done_mask).steps):
                stack.append(zip(frame.iter_chunks(chunk_size), repeat(done_mask)))
            elif stream := handler(frame):
                stack.append(iter(stream))
            while stack and (item := next(stack[-1], None)) is None:
                stack.pop()
            if not stack or item is None:
                return
            frame, done_mask = item
            check_limits(operation_name)

    def _create_handler(self, done_mask: int) -> Callable[[Frame], FrameStream]:
        stage, context = self.variant.schedule.get_stage(done_mask), self.variant.context
        if not stage.steps and self._pending:
            return partial(context.failure_log.record_rows, self._pending, context.provenance)
        if not stage.steps:
            return steps.create_head_operator(self.variant, self._create_failure_handler(None))
        # A reference cycle would keep the relations in memory until the garbage collector runs.
        runner, step = weakref.proxy(self), stage.steps[0]
        if stage.kind != "single" and not done_mask:
            return partial(ClauseRunner._run_scan, runner, [step.index for step in stage.steps])
        if stage.kind != "single":
            return partial(self._orderer.join_frame, done_mask, stage, list(map(self._orderer.get_join, stage.steps)))
        if step.is_blocking:
            return partial(ClauseRunner._buffer_frame, runner, done_mask)
        operator = self._create_operator(step)
        return lambda frame: zip(operator(frame), repeat(step.done_mask))

    def _create_operator(self, step: Step) -> steps.FrameOperator:
        literal, context, on_failure = step.literal, self.variant.context, self._create_failure_handler(step)
        match literal:
            case Atom():
                return self._orderer.get_join(step)
            case DemandAtom():
                return steps.create_demand_operator(literal, self._orderer.get_join(step), context)
            case PredicateCall():
                return CallOperator(step, literal, context, on_failure)
            case RuleEvent():
                return steps.create_event_operator(step, literal, context, on_failure)
            case Equal() if step.unknown:
                return steps.create_binder(step, literal, context, on_failure)
            case Equal():
                equality = Apply(BINARY["=="], (literal.left, literal.right), Type.BOOL, literal.span)
                return steps.create_filter(step, equality, context, on_failure)
        return steps.create_filter(step, literal.condition, context, on_failure)

    def _buffer_frame(self, done_mask: int, frame: Frame) -> FrameStream:
        self._buffered.setdefault(done_mask, []).append(frame)
        return ()

    def _run_blocking_steps(self, is_outermost: bool = False) -> None:
        """Run the steps that wait for all rows. A fatal failure is raised before the next of them calls a model."""
        execution, tracker = self.variant.context.execution, self.variant.sink.stop_tracker
        self._confirm_failures()
        while self._buffered:
            done_mask = min(self._buffered, key=int.bit_count)
            step = self.variant.schedule.get_stage(done_mask).steps[0]
            for frame in self._merge_frames(step, self._buffered.pop(done_mask)):
                if tracker and (operator := self._get_lazy_operator(done_mask, step, tracker)):
                    waiting, self._buffered = self._buffered, {}
                    for batch in operator.iter_batches(frame, is_outermost and not waiting):
                        with execution.stats.count_optional_calls(tracker.has_missing_answers):
                            self._run_blocking_step(step, batch)
                            self._run_blocking_steps()
                    self._buffered = waiting
                else:
                    self._run_blocking_step(step, frame)

    def _run_blocking_step(self, step: Step, frame: Frame) -> None:
        for result in self._create_operator(step)(frame):
            self._run_pipeline(result, step.done_mask)
        self._confirm_failures()
        execution, tracker = self.variant.context.execution, self.variant.sink.stop_tracker
        if tracker and execution.options.dry_run and execution.stats.model_calls:
            tracker.has_missing_answers = True

    def _get_lazy_operator(self, done_mask: int, step: Step, tracker: StopTracker) -> LazyCallOperator | None:
        if done_mask not in self._lazy_operators:
            variant, spec = self.variant, self.variant.sink.spec
            stop = get_step_stop(spec, variant.clause, step, tracker.is_single_clause)
            # A probe of `why` drops its tags, and needs every uncertain derivation.
            if spec.is_probe and spec.is_certain and variant.is_tagged:
                stop = None
            self._lazy_operators[done_mask] = LazyCallOperator(step, stop, variant, tracker) if stop else None
        return self._lazy_operators[done_mask]

    def _confirm_failures(self) -> None:
        if self._unconfirmed:
            while self._unconfirmed:
                self._confirm_failure(*self._unconfirmed.pop())
            if not self._pending:
                self.variant.context.failure_log.raise_if_fatal()

    def _merge_frames(self, step: Step, frames: list[Frame]) -> Iterable[Frame]:
        """Concatenate the input of a blocking step. A costly step receives only the rows that are possible."""
        provenance, dictionary = self.variant.context.provenance, self.variant.context.execution.dictionary
        types = {variable.name: variable.type for variable in step.bound}
        unencoded_names = {name for frame in frames for name, column in frame.columns.items() if column.dtype == object}
        tag_fields = [field for field in ("tags", "recursive_tags") if any(getattr(frame, field) for frame in frames)]
        for index, frame in enumerate(frames):
            frames[index] = frame = frame.take_rows(None, frame.columns)
            for name in unencoded_names:
                if frame.columns[name].dtype != object:
                    frame.columns[name] = dictionary.decode_values(frame.columns[name], types[name]).astype(object)
            for field in tag_fields:
                tags = conjoin_tags(provenance, getattr(frame, field))
                setattr(frame, field, (provenance.create_true_tags(frame.size) if tags is None else tags,))
        frame = concatenate_frames(frames)
        mask = provenance.get_possible_mask(frame.tags[0]) if frame.tags and get_literal_cost(step.literal) else None
        return frame.filter_rows(mask, frame.columns)

    def _create_failure_handler(self, step: Step | None) -> FailureHandler:
        # The handler must not refer to `self`, which would be a reference cycle.
        unconfirmed, context, is_residual = self._unconfirmed, self.variant.context, bool(self._pending)
        # A dry run lacks the model answers that would reject a row, or keep a count above zero.
        is_silent = self.variant.sink.spec.is_probe or context.execution.options.dry_run

        def handle_failures(frame: Frame, failures: Sequence[OperationFailure]) -> None:
            for failure in () if is_silent else failures:
                if failure.kind is not FailureKind.NO_MATCH:
                    unconfirmed.append((step, frame.take_rows(failure.rows, frame.columns), failure))
                elif not is_residual:
                    context.failure_log.count_dropped(failure.span, len(failure.rows))

        return handle_failures

    def _confirm_failure(self, step: Step | None, frame: Frame, failure: OperationFailure) -> None:
        """Run the residual clause on `frame`, the rows of `failure`, and log the rows that it accepts."""
        variant, marker = self.variant, Var(f"{_MARKER_PREFIX}{len(self._pending)}", Type.I64)
        clause, spec = variant.clause, variant.sink.spec
        pending = PendingFailure(failure, marker, clause.span, spec.dependent_span)
        include_costly = pending.is_fatal or any(outer.is_fatal for outer in self._pending)
        key = step and (step.index, step.done_mask), tuple(failure.variables), include_costly
        residuals = variant.schedule.residuals
        if not (residual := residuals.get(key)):
            residual = residuals[key] = build_residual(clause, step, marker, failure.variables, include_costly)
        # A variable that is packed in bitsets has no single value to show.
        packed = None if frame.bitsets is None else variant.bitset_variable
        variables = get_variables(*residual.clause.head)
        displayed = [variable for variable in variables if variable != packed and _MARKER_PREFIX not in variable.name]
        dependent_span = residual.negation_span or spec.dependent_span
        pending = PendingFailure(replace(failure, variables=displayed), marker, clause.span, dependent_span)
        frame.columns[marker.name] = np.arange(frame.size)
        sink = RelationSink(replace(spec, subsumption=None), lambda table: None)
        variant = ClauseVariant(residual.clause, sink, variant.context, variant.local_relations, variant.delta_index)
        runner = ClauseRunner(variant, (*self._pending, pending))
        runner._run_pipeline(frame, residual.done_mask)
        runner._run_blocking_steps()
