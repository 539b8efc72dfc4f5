"""`credible_interval`: the mean and the central quantiles of an uncertain number."""

import numpy as np

from neurodl.columns.groups import mark_run_starts
from neurodl.errors import DataError, LimitError, UsageError
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.library.aggregators.core.inputs import compute_marginals, create_output, round_probabilities
from neurodl.values.types import Type

_TOLERANCE = 1e-6


def aggregate_credible_interval(tuples: AggregateInput) -> AggregateOutput:
    """A group whose number may not exist, such as the mean of no rows, is conditioned on its existence."""
    level, dictionary = tuples.parameters["level"], tuples.execution.dictionary
    if not 0 < level < 1:
        raise DataError(f"{tuples.span}: the `level` of `credible_interval` must be between 0 and 1, got {level:g}")
    tuples = tuples.take_rows(tuples.get_canonical_order())
    values = dictionary.decode_values(tuples.vars[0], tuples.var_types[0]).astype(np.float64)
    if tuples.tags is not None:
        tuples.execution.service(PredictionLog).add_marginal_sums(tuples.tags, tuples.groups, values)
    starts = np.flatnonzero(mark_run_starts(tuples.groups))
    group_rows = np.split(np.arange(len(values)), starts)[1:]
    distributions = _estimate_posteriors(tuples, values, group_rows)
    if exact_rows := [rows for rows, masses in zip(group_rows, distributions, strict=True) if masses is None]:
        exact_masses = _compute_exact_masses(tuples, np.concatenate(exact_rows))
    groups, summaries = [], []
    for rows, masses in zip(group_rows, distributions, strict=True):
        masses = exact_masses[rows] if masses is None else masses
        if (total := masses.sum()) > 1 + _TOLERANCE:
            raise DataError(
                f"{tuples.span}: `credible_interval` needs one number in each possible world, such as a count, but "
                f"the probabilities of a group's {len(rows):,} values sum to {total:.6g}"
            )
        if total > 0:
            support, masses = values[rows][masses > 0], masses[masses > 0] / total
            tail = (1 - level) / 2 * (1 + 1e-9)
            lower_index, upper_offset = (ordered.cumsum().searchsorted(tail) for ordered in (masses, masses[::-1]))
            groups.append(tuples.groups[rows[0]])
            summaries.append((masses @ support, support[lower_index], support[-1 - upper_offset]))
    means, lowers, uppers = np.array(summaries).reshape(-1, 3).T
    columns = [np.copysign(round_probabilities(np.abs(means)), means), lowers, uppers]
    return create_output(np.array(groups, np.int64), [dictionary.encode_values(array, Type.F64) for array in columns])


def _compute_exact_masses(tuples: AggregateInput, rows: np.ndarray) -> np.ndarray:
    """Return the marginal of each tuple in `rows`, and 0 for the others."""
    selection = tuples.take_rows(rows)
    selection.extras = [rows]
    possible, marginals = compute_marginals(selection, is_logged=False)
    return np.bincount(possible.extras[0], marginals, len(tuples.groups))


def _estimate_posteriors(
    tuples: AggregateInput, values: np.ndarray, group_rows: list[np.ndarray]
) -> list[np.ndarray | None]:
    """Return the distribution of each group that depends on a model with `calibration_data`, and None for others."""
    execution = tuples.execution
    inputs = execution.service(PredictionLog).calibrated_inputs.get(tuples.span, {})
    if names := [name for name, is_propagated in inputs.items() if not is_propagated]:
        raise UsageError(
            f"{tuples.span}: `credible_interval` cannot include the error of `{names[0]}`, which has "
            "`calibration_data`, because the input lacks its full distribution; declare it without `decide`, `top`, "
            "`optional` or `score_threshold`, and aggregate it with `count` or `sum`, without `!` or `probability`"
        )
    if not inputs or not group_rows or (tuples.tags is None and execution.options.dry_run):
        return [None] * len(group_rows)
    from neurodl.probability.estimation.posterior import PosteriorSampler
    from neurodl.probability.provenances.exact import ExactProvenance

    if type(tuples.provenance) is not ExactProvenance:
        raise UsageError(
            f"{tuples.span}: with `calibration_data`, `credible_interval` needs the provenance exact, not "
            f"{tuples.provenance.name}; if a sum of floats has too many outcomes, round its terms to integers"
        )
    if tuples.tags is None:
        return [None] * len(group_rows)
    sampler, is_grouped = PosteriorSampler(tuples.provenance), bool(tuples.keys)
    try:
        return [sampler.estimate_probabilities(tuples.tags[rows], values[rows], is_grouped) for rows in group_rows]
    except LimitError as error:
        raise LimitError(f"{tuples.span}: {error}") from None
