"""Helpers for aggregator kernels: positions within groups, marginals of the input, and construction of the output."""

import numpy as np

from neurodl.columns.groups import group_rows, mark_run_starts
from neurodl.columns.table import Table
from neurodl.errors import LimitError
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.foreign.prediction_log import PredictionLog

_SIGNIFICANT_DIGITS = 13
# A probability below this value is close to underflow.
_UNDERFLOW_THRESHOLD = 1e-290
# A model's interval up to this width may be replaced by its lower bound.
_MAX_NEGLIGIBLE_WIDTH = 1e-3


def mark_row_changes(*columns: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that differ from the previous row in any of the sorted `columns`."""
    return np.logical_or.reduce(list(map(mark_run_starts, columns)))


def get_run_first_rows(starts: np.ndarray) -> np.ndarray:
    """Return the first index of each row's run, given the mask `starts` of the rows that begin a run."""
    return np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))


def get_group_positions(groups: np.ndarray) -> np.ndarray:
    """Return each row's index within its group. A group's rows must be contiguous."""
    return np.arange(len(groups)) - get_run_first_rows(mark_run_starts(groups))


def compute_marginals(
    tuples: AggregateInput, relative: bool = False, *, allow_bounds: bool = False, is_logged: bool = True
) -> tuple[AggregateInput, np.ndarray]:
    """Return the tuples that are possible given the evidence, and their probabilities (1 if they have none).

    With `relative`, only the ratios within a group are meaningful, but they remain accurate if the probabilities
    underflow. A model's interval is replaced by its lower bound if it is negligible, or always with `allow_bounds`.
    Unless the caller logs how it combines the probabilities, each is logged as a result of its own.
    """
    provenance = tuples.provenance
    if tuples.tags is None or provenance.report_kind != "probability":
        tuples = tuples.drop_impossible()
        return tuples, np.ones(len(tuples.groups))
    if is_logged:
        tuples.execution.service(PredictionLog).add_marginal_sums(tuples.tags)
    report = provenance.report_tags(tuples.tags)
    values = report.values
    if report.lower is not None and report.from_event_bounds is not None and report.from_event_bounds.any():
        assert report.upper is not None
        problem = "the model gives only bounds on some probabilities in this aggregate's input"
        values = np.where(report.from_event_bounds, report.lower, values)
        scale = np.bincount(tuples.groups, report.lower)[tuples.groups] if relative else 1
        if not allow_bounds and (report.upper - values > _MAX_NEGLIGIBLE_WIDTH * scale).any():
            raise LimitError(f"{tuples.span}: {problem}; use `decide`, `samples` or `--provenance sample`")
        tuples.execution.progress.warn_once(f"{tuples.span}: warning: {problem}, so it uses the lower bounds")
    tags, marginals = tuples.tags[report.present], values[report.present]
    tuples = tuples.take_rows(report.present)
    if relative and (marginals < _UNDERFLOW_THRESHOLD).any():
        underflow_rows = (np.bincount(tuples.groups, marginals)[tuples.groups] < _UNDERFLOW_THRESHOLD).nonzero()[0]
        underflow_rows = underflow_rows[tuples.groups[underflow_rows].argsort()]
        for rows in np.split(underflow_rows, mark_run_starts(tuples.groups[underflow_rows]).nonzero()[0])[1:]:
            if (ratios := provenance.get_relative_probabilities(tags[rows])) is not None:
                marginals[rows] = ratios
    if np.isnan(marginals).any():
        raise LimitError(
            f"{tuples.span}: this aggregate needs exact probabilities, but inference on its input found only "
            "bounds; simplify the input, or estimate it with `--provenance sample`"
        )
    return tuples, marginals


def round_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Round away the last digits, which depend on the order of the arithmetic and would break ties."""
    exponents = np.floor(np.log10(np.maximum(probabilities, _UNDERFLOW_THRESHOLD)))
    scale = 10.0 ** (_SIGNIFICANT_DIGITS - 1 - exponents)
    return np.where(probabilities > _UNDERFLOW_THRESHOLD, np.rint(probabilities * scale) / scale, probabilities)


def create_output(groups: np.ndarray, columns: list[np.ndarray], tags: np.ndarray | None = None) -> AggregateOutput:
    return AggregateOutput(groups, Table(columns, len(groups), tags))


def merge_duplicates(
    tuples: AggregateInput, groups: np.ndarray, columns: list[np.ndarray], tags: np.ndarray | None
) -> AggregateOutput:
    """Return an output in which the duplicate results of a group are merged by disjoining their tags."""
    result_ids, first_rows = group_rows([groups, *columns], len(groups))
    if len(first_rows) == len(groups):
        return create_output(groups, columns, tags)
    if tags is not None:
        tags = tuples.provenance.disjoin_groups(tags, result_ids, len(first_rows))
    return create_output(groups[first_rows], [column[first_rows] for column in columns], tags)
