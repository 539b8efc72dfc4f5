"""Quantiles and variances, as in DuckDB. Over uncertain tuples, both are functions of exact subset sums."""

import math
from fractions import Fraction

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core import exact_arithmetic
from neurodl.library.aggregators.core.exact_arithmetic import (
    get_max_magnitude,
    reduce_groups,
    sum_floats,
    widen_integers,
)
from neurodl.library.aggregators.core.inputs import (
    create_output,
    get_group_positions,
    mark_row_changes,
    merge_duplicates,
)
from neurodl.library.aggregators.core.possible_worlds import Outcomes, get_certain_mask, sum_subsets
from neurodl.library.aggregators.totals import (
    compute_means,
    encode_results,
    get_group_sizes,
    get_result_type,
    sum_uncertain_integers,
)
from neurodl.values.dictionary import build_integer_array
from neurodl.values.types import FLOATS

# From this mean group size, a selection within each group is faster than sorting all tuples.
_MIN_SELECTION_SIZE = 256

# For each outcome: its group id, the encoded values below and above the quantile, the upper one's weight, and its tag.
type QuantileBounds = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]


def aggregate_variance(correction: int, is_root: bool, tuples: AggregateInput) -> AggregateOutput:
    """Divide the sum of squared deviations by the count minus `correction`, and take the square root if `is_root`."""
    values = tuples.execution.dictionary.decode_values(tuples.vars[0], tuples.var_types[0])
    tags = None
    with np.errstate(all="ignore"):
        if tuples.tags is None:
            groups, sizes = np.arange(tuples.group_count), get_group_sizes(tuples)
            squares = _sum_squared_deviations(tuples, values, sizes)
        else:
            groups, sizes, squares, tags = _sum_uncertain_deviations(tuples, tuples.tags, values)
        rows = (sizes > correction).nonzero()[0]
        results = squares[rows] / (sizes[rows] - correction)
    if is_root:
        results = np.sqrt(results)
    name = "standard deviation" if is_root else "variance"
    tags = None if tags is None else tags[rows]
    if get_result_type(tuples) not in FLOATS:
        _reject_fractions(tuples, results % 1 != 0, tags)
        results = build_integer_array(list(map(int, results.tolist())))
    return encode_results(tuples, name, groups[rows], results, tags)


def _sum_squared_deviations(tuples: AggregateInput, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Use two passes of exact sums. Subtracting each group's minimum first makes equal values give exactly 0."""
    is_float = values.dtype.kind == "f"
    values = (
        values.astype(np.float64, copy=False) if is_float else widen_integers(values, 2 * get_max_magnitude(values))
    )
    minima = reduce_groups(np.minimum, values, tuples.groups, tuples.group_count, values.max(initial=0))
    deviations = (values - minima.take(tuples.groups)).astype(np.float64, copy=False)
    undefined_groups = tuples.groups[infinite_mask := ~np.isfinite(deviations)]
    deviations[infinite_mask] = 0
    deviations -= (sum_floats(deviations, tuples.groups, tuples.group_count) / np.maximum(sizes, 1)).take(tuples.groups)
    squares = sum_floats(np.square(deviations, out=deviations), tuples.groups, tuples.group_count)
    squares[undefined_groups] = math.nan
    return squares


def _sum_uncertain_deviations(tuples: AggregateInput, tags: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each outcome's group, count, sum of squared deviations and tag."""
    infinities, scale = np.zeros(len(values), dtype=np.int64), 0
    if values.dtype.kind == "f":
        infinities += np.isinf(values)
        values, scale = exact_arithmetic.to_fixed_point(np.where(infinities, 0, values))
    columns = [values, build_integer_array(values.astype(object) ** 2), np.ones_like(infinities), infinities]
    groups, (sums, squares, sizes, infinities), outcome_tags = sum_uncertain_integers(tuples, tags, columns)
    assert outcome_tags is not None
    scaled = exact_arithmetic.from_fixed_point(squares.astype(object) * sizes - sums.astype(object) ** 2, 2 * scale)
    return groups, sizes, np.where(infinities, math.nan, scaled / sizes), outcome_tags


def aggregate_discrete_quantile(tuples: AggregateInput) -> AggregateOutput:
    groups, lower, _, _, tags = _select_quantiles(tuples, interpolates=False)
    return create_output(groups, [lower]) if tags is None else merge_duplicates(tuples, groups, [lower], tags)


def aggregate_continuous_quantile(tuples: AggregateInput) -> AggregateOutput:
    groups, *bounds, weights, tags = _select_quantiles(tuples, interpolates=True)
    lower, upper = (tuples.execution.dictionary.decode_values(bound, tuples.var_types[0]) for bound in bounds)
    denominator = _get_fraction(tuples).denominator
    if lower.dtype.kind != "f":
        bound = (max(get_max_magnitude(lower), get_max_magnitude(upper)) + 1) * denominator
        sums = widen_integers(lower, bound) * (denominator - weights) + widen_integers(upper, bound) * weights
        if get_result_type(tuples) not in FLOATS:
            _reject_fractions(tuples, sums % denominator != 0, tags)
        return compute_means(tuples, groups, sums, np.full(len(sums), denominator), tags)
    fractions = (weights / denominator).astype(np.float64)
    with np.errstate(all="ignore"):
        results = np.where(lower == upper, lower, lower * (1 - fractions) + upper * fractions)
    return encode_results(tuples, "quantile", groups, results, tags)


def _get_fraction(tuples: AggregateInput) -> Fraction:
    """Return `q` as the decimal that the program wrote, so that the 0.07 quantile of 100 values is the seventh."""
    return Fraction(repr(tuples.parameters.get("q", 0.5)))


def _locate_quantiles(fraction: Fraction, sizes: np.ndarray, interpolates: bool) -> tuple[np.ndarray, ...]:
    """Return the sorted positions below and above each quantile, and the upper one's weight times the denominator."""
    numerator, denominator = fraction.as_integer_ratio()
    sizes = widen_integers(sizes, (get_max_magnitude(sizes) + 1) * denominator)
    if not interpolates:
        positions = (np.maximum(sizes * numerator - 1, 0) // denominator).astype(np.int64)
        return positions, positions, np.zeros_like(positions)
    positions, weights = (
        ((sizes - 1) * numerator // denominator).astype(np.int64),
        (sizes - 1) * numerator % denominator,
    )
    return positions, positions + (weights > 0), weights


def _select_quantiles(tuples: AggregateInput, interpolates: bool) -> QuantileBounds:
    if tuples.tags is not None:
        return _select_uncertain_quantiles(tuples, interpolates)
    sizes, (keys,) = get_group_sizes(tuples), tuples.get_var_keys()
    groups = sizes.nonzero()[0]
    lower, upper, weights = _locate_quantiles(_get_fraction(tuples), sizes[groups], interpolates)
    starts = (sizes.cumsum() - sizes)[groups]
    if len(keys) < _MIN_SELECTION_SIZE * len(groups):
        order = tuples.argsort_by([keys])
    else:
        order = tuples.argsort_by([]) if len(groups) > 1 else np.arange(len(keys))
        for start, size, low, high in zip(starts, sizes[groups], lower, upper, strict=True):
            rows = order[start : start + size]
            rows[:] = rows[keys[rows].argpartition(high)]
            if low < high:
                rows[low] = rows[keys[rows[:high]].argmax()]
    return groups, tuples.vars[0][order[starts + lower]], tuples.vars[0][order[starts + upper]], weights, None


def _select_uncertain_quantiles(tuples: AggregateInput, interpolates: bool) -> QuantileBounds:
    """Enumerate the histograms of each group's uncertain values, as sums with one mixed-radix digit per value."""
    tuples = tuples.take_rows(tuples.get_canonical_order())
    tuples = tuples.take_rows(tuples.argsort_by(tuples.get_var_keys()))
    assert tuples.tags is not None
    certain_mask = get_certain_mask(tuples.provenance, tuples.tags)
    certain, uncertain = tuples.take_rows(certain_mask), tuples.take_rows(~certain_mask)
    assert uncertain.tags is not None
    # A bin holds the uncertain tuples of one group and value.
    first_rows = mark_row_changes(uncertain.groups, uncertain.vars[0]).nonzero()[0]
    bin_groups, bin_sizes = uncertain.groups[first_rows], np.diff(first_rows, append=len(uncertain.groups))
    bin_positions, units = get_group_positions(bin_groups), np.ones(len(first_rows), dtype=object)
    for index in bin_positions.nonzero()[0].tolist():
        units[index] = units[index - 1] * (bin_sizes.item(index - 1) + 1)
    amounts = build_integer_array(units).repeat(bin_sizes)
    outcomes = sum_subsets(tuples, Outcomes(uncertain.groups, amounts, uncertain.tags))

    # For each digit: the outcomes that have it, their bins, and the numbers of tuples in those bins.
    digits, sizes = [], get_group_sizes(certain)[outcomes.groups]
    rows, quotients = np.arange(len(sizes)), outcomes.values
    bins = bin_groups.searchsorted(outcomes.groups)
    while (mask := quotients > 0).any():
        tuples.execution.check_limits(f"computing the aggregate at {tuples.span}")
        rows, quotients, bins = rows[mask], quotients[mask], bins[mask]
        counts = (quotients % (bases := bin_sizes[bins] + 1)).astype(np.int64)
        digits.append((rows[counts > 0], bins[counts > 0], counts[counts > 0]))
        sizes[rows] += counts
        quotients, bins = quotients // bases, bins + 1
    *positions, weights = _locate_quantiles(_get_fraction(tuples), np.maximum(sizes, 1), interpolates)

    # The index in `tuples` of each certain tuple and of each bin, and the number of certain tuples before each bin.
    certain_rows, bin_rows = certain_mask.nonzero()[0], (~certain_mask).nonzero()[0][first_rows]
    certain_before, bounds = bin_rows - first_rows, []
    for position in positions:
        # The position among the certain tuples, after subtracting the uncertain ones that precede it.
        indices, selected = position + certain.groups.searchsorted(outcomes.groups), np.full(len(sizes), -1)
        for rows, bins, counts in digits:
            offsets = np.where(selected[rows] < 0, indices[rows] - certain_before[bins], -1)
            is_inside = (offsets >= 0) & (offsets < counts)
            selected[rows[is_inside]] = bin_rows[bins[is_inside]]
            indices[rows] -= np.where(offsets >= counts, counts, 0)
        is_certain = (selected < 0) & (sizes > 0)
        selected[is_certain] = certain_rows[indices[is_certain]]
        bounds.append(tuples.vars[0][selected[sizes > 0]])
    return outcomes.groups[sizes > 0], bounds[0], bounds[1], weights[sizes > 0], outcomes.tags[sizes > 0]


def _reject_fractions(tuples: AggregateInput, fractional_mask: np.ndarray, tags: np.ndarray | None) -> None:
    """Raise `DataError` if a possible result is under `fractional_mask`, which an integer cannot hold."""
    if not fractional_mask.any():
        return
    possible_mask = None if tags is None else tuples.provenance.get_possible_mask(tags[fractional_mask])
    if possible_mask is None or possible_mask.any():
        raise DataError(
            f"{tuples.span}: the result of `{tuples.span.text}` is not an integer, but the program's types require "
            f"{get_result_type(tuples)}; store it in an f64 column, and cast each integer operand, as in `x as f64 - m`"
        )
