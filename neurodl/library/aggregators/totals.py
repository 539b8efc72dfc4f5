"""`count`, `sum`, `prod`, `avg` and the weighted totals: exact for certain tuples, and by subset sums otherwise."""

import math

import numpy as np
from msgspec.structs import replace

from neurodl.errors import DataError
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.library.aggregators.core import exact_arithmetic
from neurodl.library.aggregators.core.exact_arithmetic import (
    get_max_magnitude,
    reduce_groups,
    sum_integers,
    widen_integers,
)
from neurodl.library.aggregators.core.inputs import compute_marginals, create_output, merge_duplicates
from neurodl.library.aggregators.core.possible_worlds import Outcomes, fold_subsets, sum_subsets
from neurodl.values.dictionary import build_integer_array, find_out_of_range
from neurodl.values.types import FLOATS, Type

# A larger product is reported by its magnitude, because computing its digits could be slow.
_MAX_PRODUCT_BITS = 512
_SELF_ENCODED_TYPES = frozenset({Type.I8, Type.I16, Type.I32, Type.I64, Type.ISIZE, Type.U8, Type.U16, Type.U32})

# For each outcome: its group id, its sum in each column, and its tag.
type Sums = tuple[np.ndarray, list[np.ndarray], np.ndarray | None]


def aggregate_count(tuples: AggregateInput) -> AggregateOutput:
    if tuples.tags is None:
        return create_output(np.arange(tuples.group_count), [get_group_sizes(tuples)])
    groups, counts, tags = _sum_columns(tuples, [np.ones(len(tuples.groups), dtype=np.int64)])
    return create_output(groups, counts, tags)


def aggregate_sum(tuples: AggregateInput) -> AggregateOutput:
    groups, (sums,), tags = _sum_columns(tuples, [_decode_values(tuples)])
    return encode_results(tuples, "sum", groups, sums, tags)


def aggregate_avg(tuples: AggregateInput) -> AggregateOutput:
    if tuples.tags is None:
        groups, (sums,), _ = _sum_columns(tuples, [_decode_values(tuples)])
        return compute_means(tuples, groups, sums, get_group_sizes(tuples), None)
    groups, (sums, sizes), tags = _sum_columns(tuples, [_decode_values(tuples), np.ones(len(tuples.groups), np.int64)])
    return compute_means(tuples, groups, sums, sizes, tags)


def aggregate_weighted_sum(tuples: AggregateInput) -> AggregateOutput:
    tuples, weights = _compute_weights(tuples)
    groups, (sums,), tags = _sum_columns(tuples, [_decode_values(tuples) * weights])
    return encode_results(tuples, "sum", groups, sums, tags)


def aggregate_weighted_avg(tuples: AggregateInput) -> AggregateOutput:
    tuples, weights = _compute_weights(tuples, relative=True)
    groups, (sums, masses), tags = _sum_columns(tuples, [_decode_values(tuples) * weights, weights])
    return compute_means(tuples, groups, sums, masses, tags)


def aggregate_prod(tuples: AggregateInput) -> AggregateOutput:
    is_float = tuples.var_types[0] in FLOATS
    if is_float or tuples.tags is not None:
        tuples = tuples.take_rows(tuples.get_canonical_order())
    values = _decode_values(tuples) if is_float else _widen_factors(tuples, _decode_values(tuples))
    if tuples.tags is not None:
        outcomes = fold_subsets(tuples, Outcomes(tuples.groups, values, tuples.tags), np.multiply, 1)
        return encode_results(tuples, "product", outcomes.groups, outcomes.values, outcomes.tags)
    with np.errstate(all="ignore"):
        products = reduce_groups(np.multiply, values, tuples.groups, tuples.group_count, 1)
    products = products if is_float else build_integer_array(products)
    return encode_results(tuples, "product", np.arange(tuples.group_count), products, None)


def _widen_factors(tuples: AggregateInput, values: np.ndarray) -> np.ndarray:
    """Convert the integers `values` to a dtype in which each group's product is exact."""
    if tuples.tags is None:
        has_zero = np.bincount(tuples.groups[values == 0], minlength=tuples.group_count) > 0
        values = np.where(has_zero[tuples.groups], 0, values)
    bits = exact_arithmetic.estimate_product_bits(values, tuples.groups, tuples.group_count).max(initial=0)
    if tuples.tags is None and bits > _MAX_PRODUCT_BITS:
        raise _create_overflow_error(tuples, "product", _describe_magnitude(bits))
    return values.astype(object if bits > 62 else np.int64, copy=False)


def get_group_sizes(tuples: AggregateInput) -> np.ndarray:
    if tuples.group_count == 1:
        return np.array([len(tuples.groups)])
    return np.bincount(tuples.groups, minlength=tuples.group_count)


def _decode_values(tuples: AggregateInput) -> np.ndarray:
    if tuples.var_types[0] in _SELF_ENCODED_TYPES and tuples.tags is None:
        # These types encode a value as itself, and widening the array would cost more than summing it.
        return tuples.vars[0]
    return tuples.execution.dictionary.decode_values(tuples.vars[0], tuples.var_types[0])


def _compute_weights(tuples: AggregateInput, relative: bool = False) -> tuple[AggregateInput, np.ndarray]:
    tuples, weights = compute_marginals(tuples, relative, is_logged=False)
    if tuples.tags is not None and (log := tuples.execution.service(PredictionLog)).is_enabled:
        values = _decode_values(tuples)
        if relative:
            masses = np.bincount(tuples.groups, weights)[tuples.groups]
            values = (values - np.bincount(tuples.groups, weights * values)[tuples.groups] / masses) / masses
        log.add_marginal_sums(tuples.tags, tuples.groups, values)
    return replace(tuples, tags=None) if tuples.forced else tuples, weights


def _sum_columns(tuples: AggregateInput, columns: list[np.ndarray]) -> Sums:
    """Return each group's possible sums of `columns`. Integer sums are exact, and float sums are rounded once."""
    if tuples.tags is None:
        sum_column = exact_arithmetic.sum_floats if columns[0].dtype.kind == "f" else sum_integers
        sums = [sum_column(column, tuples.groups, tuples.group_count) for column in columns]
        return np.arange(tuples.group_count), sums, None
    # A float column is summed as three integer columns: its fixed-point values, and its counts of each infinity.
    integer_columns, scales = [], []
    for column in columns:
        if column.dtype.kind == "f":
            digits, scale = exact_arithmetic.to_fixed_point(np.where(np.isinf(column), 0, column))
            integer_columns += [digits, (column == math.inf).astype(np.int64), (column == -math.inf).astype(np.int64)]
            scales.append(scale)
        else:
            integer_columns.append(column)
    groups, totals, tags = sum_uncertain_integers(tuples, tuples.tags, integer_columns)
    sums = []
    for column in columns:
        values = totals.pop(0)
        if column.dtype.kind == "f":
            positive, negative = totals.pop(0) > 0, totals.pop(0) > 0
            finite = exact_arithmetic.from_fixed_point(values, scales.pop(0))
            values = np.select([positive & negative, positive, negative], [math.nan, math.inf, -math.inf], finite)
        sums.append(values)
    return groups, sums, tags


def sum_uncertain_integers(tuples: AggregateInput, tags: np.ndarray, columns: list[np.ndarray]) -> Sums:
    """Sum `columns` together as the digits of one mixed-radix integer. Only the first column may be negative."""
    bases = [get_max_magnitude(sum_integers(column, tuples.groups, tuples.group_count)) + 1 for column in columns[1:]]
    bound = (get_max_magnitude(columns[0]) + 1) * math.prod(bases)
    amounts = widen_integers(columns[0], bound)
    for column, base in zip(columns[1:], bases, strict=True):
        amounts = amounts * base + widen_integers(column, bound)
    outcomes = sum_subsets(tuples, Outcomes(tuples.groups, amounts, tags).take_rows(tuples.get_canonical_order()))
    quotients, digits = widen_integers(outcomes.values, max(bound, get_max_magnitude(outcomes.values))), []
    for base in reversed(bases):
        digits.append(quotients % base)
        quotients = quotients // base
    return outcomes.groups, [build_integer_array(column) for column in (quotients, *reversed(digits))], outcomes.tags


def compute_means(
    tuples: AggregateInput, groups: np.ndarray, sums: np.ndarray, sizes: np.ndarray, tags: np.ndarray | None
) -> AggregateOutput:
    nonempty_mask = sizes > 0
    sums, sizes = sums[nonempty_mask], sizes[nonempty_mask]
    if sums.dtype.kind == "f":
        means = sums / sizes
    elif get_result_type(tuples) not in FLOATS:
        means = (sums + (sums < 0) * (sizes - 1)) // sizes
    else:
        # Beyond 2**53 only the division of Python integers rounds correctly.
        dtype = np.int64 if get_max_magnitude(sums) < 2**53 else object
        means = (sums.astype(dtype) / sizes.astype(dtype)).astype(np.float64)
    return encode_results(tuples, "mean", groups[nonempty_mask], means, None if tags is None else tags[nonempty_mask])


def get_result_type(tuples: AggregateInput) -> Type:
    return (tuples.result_types or tuples.var_types)[0]


def encode_results(
    tuples: AggregateInput, result_name: str, groups: np.ndarray, values: np.ndarray, tags: np.ndarray | None
) -> AggregateOutput:
    """Encode `values` in the result type. NaN is an arithmetic failure, and an overflow raises `DataError`."""
    type_ = get_result_type(tuples)
    invalid_mask = np.isnan(values) if type_ in FLOATS else find_out_of_range(values, type_)
    if invalid_mask is not None and invalid_mask.any():
        possible_mask = None if tags is None else tuples.provenance.get_possible_mask(tags[invalid_mask])
        invalid_values = values[invalid_mask] if possible_mask is None else values[invalid_mask][possible_mask]
        if len(invalid_values) and type_ in FLOATS:
            _report_nan(tuples, result_name, len(invalid_values))
        elif len(invalid_values):
            value = min(invalid_values.tolist(), key=lambda value: (abs(value), value))
            bits = value.bit_length()
            text = _describe_magnitude(bits) if bits > _MAX_PRODUCT_BITS else str(value)
            raise _create_overflow_error(tuples, result_name, text)
        groups, values = groups[~invalid_mask], values[~invalid_mask]
        tags = None if tags is None else tags[~invalid_mask]
    with np.errstate(over="ignore"):
        columns = [tuples.execution.dictionary.encode_values(values, type_)]
    return create_output(groups, columns) if tags is None else merge_duplicates(tuples, groups, columns, tags)


def _report_nan(tuples: AggregateInput, result_name: str, result_count: int) -> None:
    problem = f"the {result_name} in `{tuples.span.text}` is NaN"
    if tuples.dependent:
        raise DataError(
            f"{tuples.span}: {problem}, and the negation, aggregate or evidence at {tuples.dependent} depends "
            "on it; filter out the infinite values"
        )
    dropped = f"{result_count:,} result{'s' * (result_count != 1)}"
    tuples.execution.progress.warn_once(f"{tuples.span}: warning: {problem}, which dropped {dropped}")


def _describe_magnitude(bits: float) -> str:
    return f"a number of about {math.ceil(bits * math.log10(2)):,} digits"


def _create_overflow_error(tuples: AggregateInput, result_name: str, value: str) -> DataError:
    type_ = get_result_type(tuples)
    wider = "f64" if type_ in (Type.I128, Type.U128) else "a wider type"
    return DataError(
        f"{tuples.span}: integer overflow: the {result_name} in `{tuples.span.text}` is {value}, "
        f"which does not fit `{type_}`; cast the values to {wider}"
    )
