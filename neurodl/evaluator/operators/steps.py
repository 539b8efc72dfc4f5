"""The operators that map each row of a frame to at most one row: filter, bind, event, demand and head."""

from collections.abc import Callable, Iterable

import numpy as np

from neurodl.columns.table import Table
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.events import RuleEventTable, name_events
from neurodl.evaluator.expressions.formulas import FailureHandler, compile_formula, encode_values, evaluate_formulas
from neurodl.evaluator.expressions.frames import Frame, conjoin_tags
from neurodl.evaluator.operators.clause_variant import ClauseVariant
from neurodl.evaluator.operators.row_encoder import RowEncoder
from neurodl.evaluator.storage.tagged_tables import filter_table
from neurodl.ir.literals import Equal, RuleEvent
from neurodl.ir.terms import Expr
from neurodl.library.builtins.equations import solve_equation
from neurodl.plan.nodes import DemandAtom
from neurodl.plan.schedule import Step

type FrameOperator = Callable[[Frame], Iterable[Frame]]


def create_filter(step: Step, condition: Expr, context: EvaluationContext, on_failure: FailureHandler) -> FrameOperator:
    formula = compile_formula(condition, context.execution)

    def filter_frame(frame: Frame) -> Iterable[Frame]:
        truth, valid, failures = formula(frame)
        if failures:
            on_failure(frame, failures)
        return frame.filter_rows(truth if valid is None else np.logical_and(truth, valid), step.live_names)

    return filter_frame


def create_binder(step: Step, equal: Equal, context: EvaluationContext, on_failure: FailureHandler) -> FrameOperator:
    """Return an operator that solves `equal` for `step.unknown`, and adds that variable to the frame."""
    unknown = step.unknown
    assert unknown is not None
    is_inverted = unknown not in (equal.left, equal.right)
    formulas = [compile_formula(solve_equation(equal, unknown), context.execution)]

    def bind_variable(frame: Frame) -> Iterable[Frame]:
        if not (results := evaluate_formulas(formulas, frame, on_failure)):
            return ()
        frame, (values,) = results
        codes, overflow_mask = encode_values(context.execution.dictionary, values, unknown.type)
        frame = frame.take_rows(None, frame.columns)
        # A computed value may exceed its type until it is stored, but a solution outside the type is no solution.
        frame.columns[unknown.name] = codes if overflow_mask is None or is_inverted else values.astype(object)
        return frame.filter_rows(~overflow_mask if is_inverted and overflow_mask is not None else None, step.live_names)

    return bind_variable


def create_event_operator(
    step: Step, event: RuleEvent, context: EvaluationContext, on_failure: FailureHandler
) -> FrameOperator:
    """Return an operator that tags each row of a probabilistic rule with the event of its binding."""
    if not context.tracks_tags:
        return lambda frame: frame.filter_rows(None, step.live_names)
    provenance, variables = context.provenance, event.key_variables
    formulas = [compile_formula(weight, context.execution) for weight in event.weights if weight]
    key_encoder = RowEncoder(variables, event.span, context)
    key = event.event, tuple(variable.name for variable in variables)
    events = context.rule_events.setdefault(key, RuleEventTable(provenance, len(variables), len(event.weights)))

    def attach_events(frame: Frame) -> Iterable[Frame]:
        if not (results := evaluate_formulas(formulas, frame, on_failure)) or not (encoded := key_encoder(results[0])):
            return ()
        frame, binding = encoded
        # If the encoder dropped rows, the weights must be evaluated again for the remaining ones.
        if frame is not results[0] and not (results := evaluate_formulas(formulas, frame, None)):
            return ()
        columns = iter(results[1])
        weights = [next(columns).astype(np.float64) if expr else np.full(frame.size, np.nan) for expr in event.weights]
        tags = events.get_tags(binding, weights, event.member, event.span)
        name_events(provenance, tags, event.name, binding, [variable.type for variable in variables])
        return frame.with_tags(tags).filter_rows(provenance.get_viable_mask(tags), step.live_names)

    return attach_events


def create_demand_operator(demand: DemandAtom, join: FrameOperator, context: EvaluationContext) -> FrameOperator:
    """Return an operator that derives an on-demand relation for the frame's bound arguments, and then joins it."""
    seed_encoder = RowEncoder(demand.inputs, demand.atom.span, context, drop_on_overflow=True)

    def join_on_demand(frame: Frame) -> Iterable[Frame]:
        if encoded := seed_encoder(frame):
            with context.execution.stats.pause_rule_clock():
                context.demand_handlers[demand.seed_relation](Table(encoded[1], encoded[0].size))
        return join(frame)

    return join_on_demand


def create_head_operator(variant: ClauseVariant, on_failure: FailureHandler) -> Callable[[Frame], tuple[()]]:
    """Return an operator that evaluates the head for each binding, and adds the rows to the variant's sink."""
    clause, sink, context = variant.clause, variant.sink, variant.context
    encoder = RowEncoder(clause.head, clause.span, context, clause.drop_on_overflow, on_failure, variant)

    def emit_rows(frame: Frame) -> tuple[()]:
        if not (encoded := encoder(frame)):
            return ()
        frame, columns = encoded
        table = Table(columns, frame.size)
        if (tags := conjoin_tags(context.provenance, frame.tags + frame.recursive_tags)) is not None:
            table.tags = None if sink.spec.is_certain else tags
            table = filter_table(table, context.provenance.get_viable_mask(tags))
        with sink.lock:
            if frame.bitsets is not None and sink.bitset_unpacker:
                for chunk in sink.bitset_unpacker.iter_new_rows(columns, frame.bitsets):
                    context.execution.check_limits(sink.operation_name)
                    variant.stats.rows += chunk.size
                    sink.add_rows(chunk)
            elif table.size:
                variant.stats.rows += table.size
                sink.add_rows(table)
        return ()

    return emit_rows
