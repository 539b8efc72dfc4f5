"""The evaluator: executes a plan bottom-up, stratum by stratum, on columns of codes and under any provenance."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from neurodl.columns.table import MAX_ROWS, Table, TooManyRowsError
from neurodl.errors import DataError, LimitError, UsageError
from neurodl.evaluator.base_facts import InputLoaders
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.operators.row_encoder import check_deferred_overflows
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.strata import StratumEvaluator
from neurodl.foreign.provenance import Provenance
from neurodl.ir.program import Evidence
from neurodl.plan.nodes import Plan, RelationSpec, Stratum
from neurodl.runtime.execution import Execution
from neurodl.values.hashing import hash_rows

if TYPE_CHECKING:
    from neurodl.evaluator.incremental.stratum_cache import StratumCache


def evaluate_plan(
    plan: Plan,
    inputs: InputLoaders,
    provenance: Provenance,
    execution: Execution,
    cache: StratumCache | None = None,
    on_output: Callable[[str, Table], None] | None = None,
) -> dict[str, Table]:
    """Return the distinct rows of each of `plan.outputs`, in no particular order.

    `on_output` receives the name and the rows of each output as soon as it is complete.
    """
    context = EvaluationContext(plan, provenance)
    evaluator = cache.create_evaluator(context, inputs) if cache else StratumEvaluator(context, inputs)
    evidence_by_relation = {evidence.relation: evidence for evidence in plan.evidence}
    output_by_source = {plan.output_sources.get(name, name): name for name in plan.outputs}
    with np.errstate(all="ignore"), ExitStack() as cleanup:
        # The handlers refer back to the context, and that cycle would keep every relation in memory.
        cleanup.callback(context.demand_handlers.clear)
        for stratum in plan.strata:
            _compute_stratum(evaluator, stratum, execution)
            check_deferred_overflows(context)
            for spec in stratum.relations:
                if spec.name in execution.options.sample:
                    _sample_relation(spec, execution.options.sample[spec.name], context)
                if spec.name in evidence_by_relation:
                    _observe_evidence(evidence_by_relation[spec.name], context)
                if on_output and spec.name in output_by_source:
                    on_output(output_by_source[spec.name], context.relations[spec.name].get_table())
            for name in stratum.released_relations:
                del context.relations[name]
    context.failure_log.emit_warnings()
    return {name: context.relations[plan.output_sources.get(name, name)].get_table() for name in plan.outputs}


def _compute_stratum(evaluator: StratumEvaluator, stratum: Stratum, execution: Execution) -> None:
    label = stratum.relations[0].label
    execution.check_limits(f"deriving {label}")
    try:
        evaluator.compute_stratum(stratum)
    except MemoryError:
        raise LimitError(f"ran out of memory while deriving {label}") from None
    except RecursionError:
        raise LimitError(f"{label} depends on too long a chain of on-demand relations") from None
    except TooManyRowsError:
        raise LimitError(f"deriving {label} needs an index of more than {MAX_ROWS:,} rows") from None


def _sample_relation(spec: RelationSpec, sample_size: int, context: EvaluationContext) -> None:
    """Keep the rows with the lowest hashes, so that a larger sample contains every smaller one."""
    table, execution = context.relations[spec.name].get_table(), context.execution
    if table.size > sample_size:
        hashes = hash_rows(execution.dictionary, table.columns, spec.types, table.size, execution.options.seed)
        context.relations[spec.name] = StoredRelation(table.take_rows(hashes.argpartition(sample_size)[:sample_size]))


def _observe_evidence(evidence: Evidence, context: EvaluationContext) -> None:
    table, provenance = context.relations[evidence.relation].get_table(), context.provenance
    if not table.size:
        raise DataError(f"{evidence.span}: the evidence `{evidence.text}` is impossible")
    if table.tags is not None and not provenance.possible_worlds:
        raise UsageError(f"{evidence.span}: evidence needs the provenance exact, sample or mpe, not {provenance.name}")
    if table.tags is not None:
        provenance.add_evidence(table.tags, evidence.text)
