"""Evaluates a job and prints its results on stdout, for `neurodl run`, `--watch` and the REPL."""

import sys
from collections.abc import Callable

from neurodl.api.jobs.job import Job
from neurodl.api.jobs.output_files import check_relation_count, check_terminal, resolve_outputs
from neurodl.api.result import Result
from neurodl.io.write import WriteOptions, write_outputs
from neurodl.runtime.reporting.stats import Stats, format_cost
from neurodl.values.escapes import escape_controls


def run_job(job: Job, evaluate: Callable[[Job], Result] = Result.from_job) -> None:
    """Evaluate `job`, and print the results that are written to no file, or the estimate of a dry run."""
    settings, is_terminal = job.settings, sys.stdout.isatty()
    _, printed_names = resolve_outputs(job)
    format_ = settings.format or ("table" if is_terminal else "text")
    # With `json`, a program that has no results still prints an object.
    has_output = bool(printed_names) or (format_ == "json" and not settings.output)
    if has_output and not job.options.dry_run:
        check_relation_count(format_, printed_names, "standard output")
        check_terminal(format_, is_terminal)

    result = evaluate(job)
    if job.options.dry_run:
        from neurodl.gateway.uncounted_calls import describe_uncounted_calls

        lines = [_format_estimate(result.stats), *describe_uncounted_calls(job.plan, result.stats)]
        print(escape_controls("\n".join(lines), keep_layout=True))
    elif has_output:
        options = WriteOptions(escape_formulas=not settings.raw_csv, is_terminal=is_terminal)
        write_outputs(format_, [result[name] for name in printed_names], sys.stdout.buffer, options)


def _format_estimate(stats: Stats) -> str:
    token_count = sum(model.input_tokens for model in stats.models.values())
    calls, bound = f"{stats.model_calls:,}", "about"
    if stats.optional_calls:
        calls, bound = f"{stats.model_calls - stats.optional_calls:,} to {calls}", "up to about"
    cost = "" if stats.cost is None else f", for {bound} {format_cost(stats.cost)}"
    summary = (
        f"dry run: {calls} model calls would be made, with {bound} {token_count:,} input tokens{cost}; "
        f"{stats.cache_hits:,} answers are in the cache"
    )
    return "\n".join(
        [*stats.format_model_table({"calls": "calls", "cached": "hits", "tokens in": "input_tokens"}), summary]
    )
