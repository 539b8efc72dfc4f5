"""Runs a job for an analysis, which writes none of the job's output files, and finds the job's model predicates."""

from neurodl.api.data.relation import Relation
from neurodl.api.jobs.job import Job
from neurodl.api.jobs.output_files import protect_inputs
from neurodl.api.result import create_relations
from neurodl.columns.table import Table
from neurodl.errors import UsageError
from neurodl.evaluator import evaluate_plan
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.foreign.provenance import Provenance
from neurodl.models.predictors.predictor import Predictor
from neurodl.probability import create_provenance
from neurodl.runtime.execution import Execution


def evaluate_tables(job: Job, execution: Execution, is_logged: bool) -> tuple[dict[str, Table], Provenance]:
    """Return the tagged tables of the queries. With `is_logged`, also fill the `PredictionLog` of `execution`."""
    if job.options.dry_run:
        raise UsageError("a dry run derives nothing, so there is nothing to analyse")
    protect_inputs(job, execution)
    execution.service(PredictionLog).is_enabled = is_logged
    provenance = create_provenance(execution)
    try:
        return evaluate_plan(job.plan, job.create_loaders(execution), provenance, execution), provenance
    finally:
        job.finish_stats(execution)


def run_without_outputs(job: Job, execution: Execution | None = None) -> dict[str, Relation]:
    """Return the queried relations. An `execution` of the caller gets a `PredictionLog`."""
    with execution or Execution(job.options) as entered:
        return create_relations(job, *evaluate_tables(job, entered, is_logged=execution is not None))


def find_predictors(job: Job) -> dict[str, Predictor]:
    """Return the outermost predictor of each declared model predicate, by name."""
    owners = {name: getattr(item.kernel, "__self__", None) for name, item in job.program.predicates.items()}
    return {name: owner for name, owner in owners.items() if isinstance(owner, Predictor)}
