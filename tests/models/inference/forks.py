"""Runs sequences that fork through the scheduler, for comparison with a plain forward pass."""

# The last level returns to a sequence that the previous level dropped.
LEVELS = [[()], [(20,), (21,)], [(20, 23), (21, 23), (21, 24)], [(20, 25)]]


def compute_fork_scores(model, prompts, **limits):
    """Return `(prompt, continuation, log-probabilities)` for each prompt and each continuation in `LEVELS`."""
    from msgspec import structs

    from neurodl.models.inference.language.engine.queries import Query, get_step_limits
    from neurodl.models.inference.language.engine.scheduler import run_rows

    queries = []

    def run_levels(prompt):
        for continuations in LEVELS:
            yield (level := [Query(prompt, continuation) for continuation in continuations])
            queries.extend(level)

    run_rows(model, structs.replace(get_step_limits(model.device), **limits), map(run_levels, prompts))
    assert len(queries) == len(prompts) * sum(map(len, LEVELS))
    return [(query.prompt, query.continuation, query.scores[0]) for query in queries]
