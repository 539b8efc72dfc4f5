"""Runs `why` on a job: re-evaluates the program with the fact as its only query, and records the proofs."""

from typing import Any

from neurodl import explain
from neurodl.api.jobs.job import Job
from neurodl.api.jobs.output_files import protect_inputs
from neurodl.errors import UsageError
from neurodl.evaluator import evaluate_plan
from neurodl.probability import create_provenance
from neurodl.runtime.database import Database
from neurodl.runtime.execution import Execution


def replay_approximations(job: Job, execution: Execution) -> None:
    """Evaluate `job` if an answer depends on the other inputs of the run, of which an explanation has only a few."""
    if any(predicate.needs_all_inputs for predicate in job.program.predicates.values()):
        evaluate_plan(job.plan, job.create_loaders(execution), create_provenance(execution), execution)


def explain_fact(job: Job, fact: str, model_answers: dict[str, Any]) -> explain.Explanation:
    """Explain the atom `fact`. The `model_answers` of an earlier execution are not requested again."""
    if not isinstance(fact, str):
        raise UsageError(f"`why` takes a fact as text, such as 'route(7, _)', not {type(fact).__name__}")
    if job.options.dry_run:
        raise UsageError("a dry run derives nothing, so there is nothing to explain")
    original_job, job = job, job.with_options(query=[fact], output_all=False)
    with explain.DeadlineExecution(job.options, Database(model_answers=model_answers)) as execution:
        protect_inputs(job, execution)
        replay_approximations(original_job, execution)
        explanation = explain.explain_query(job.program, job.create_loaders(execution), execution)
    job.finish_stats(execution)
    return explanation
