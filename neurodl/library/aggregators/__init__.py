"""The registry of aggregators: the kernel and the declared properties of each, by name."""

from functools import partial
from typing import Literal

from neurodl.foreign.aggregator import Aggregator, AggregatorParameter
from neurodl.library.aggregators import (
    assignment,
    extrema,
    intervals,
    marginals,
    ordering,
    samplers,
    statistics,
    strings,
    totals,
    tournament,
)
from neurodl.values.types import ANY, FLOATS, NUMBERS, Type

_K = (AggregatorParameter("k", int, 1, positional=True),)
_Q = (AggregatorParameter("q", float, 0.5, positional=True, bounds=(0, 1)),)
_DIRECTION = (AggregatorParameter("asc", bool, False), AggregatorParameter("desc", bool, True))

# Each group of related aggregators shares these properties.
_per_world = partial(Aggregator, over_worlds=True)
_total = partial(
    _per_world, results=("vars",), args="optional", var_count_range=(1, 1), allowed_types=NUMBERS, per_binding=True
)
_weighted_total = partial(_total, allowed_types=FLOATS, reads_marginals=True)
_statistic = partial(_total, fractional=True)
_quantifier = partial(
    _per_world, results=(Type.BOOL,), var_count_range=(0, None), is_quantifier=True, identifies_empty_input=True
)
_ranking = partial(Aggregator, reads_marginals=True, ranks_by_probability=True)
_exclusion_group = partial(Aggregator, results=("vars",), reads_marginals=True, creates_events=True)
_sampler = partial(Aggregator, results=("vars",), parameters=_K, is_random=True)


def _define_extremum(name: Literal["min", "max"], doc: str) -> Aggregator:
    kernel = partial(extrema.aggregate_extremum, name == "max")
    return _per_world(name, kernel, ("args", "vars"), doc, args="optional", extremum=name)


def _define_arg_extremum(name: Literal["min", "max"]) -> Aggregator:
    kernel, doc = partial(extrema.aggregate_arg_extremum, name == "max"), f"The `args` of `{name}`."
    return _per_world(f"arg{name}", kernel, ("args",), doc, args="required", extremum=name, full_form=name)


def _define_variance(name: str, correction: int, is_root: bool, doc: str) -> Aggregator:
    return _statistic(name, partial(statistics.aggregate_variance, correction, is_root), doc=doc)


def _define_top_k(name: str, doc: str, parameters: tuple[AggregatorParameter, ...] = ()) -> Aggregator:
    kernel = partial(ordering.aggregate_most_probable, name)
    return _ranking(name, kernel, ("vars",), doc, parameters, selects_top_k=True)


_DEFINITIONS = [
    _per_world(
        "count",
        totals.aggregate_count,
        (Type.USIZE,),
        "The number of tuples.",
        is_additive=True,
        identifies_empty_input=True,
    ),
    _total("sum", totals.aggregate_sum, doc="The sum, which is 0 for an empty input.", is_additive=True),
    _total("prod", totals.aggregate_prod, doc="The product, which is 1 for an empty input."),
    _total("avg", totals.aggregate_avg, doc="The mean, which for integers defaults to `f64`.", fractional=True),
    _statistic(
        "median",
        statistics.aggregate_continuous_quantile,
        doc="The middle value, or the mean of the two middle values.",
    ),
    _total(
        "quantile",
        statistics.aggregate_discrete_quantile,
        doc="The smallest value such that a fraction `q` of the values are at most that value.",
        parameters=_Q,
        allowed_types=ANY - {Type.TENSOR},
    ),
    _statistic(
        "quantile_cont",
        statistics.aggregate_continuous_quantile,
        doc="The quantile, interpolated linearly between two adjacent values.",
        parameters=_Q,
    ),
    _define_variance("stddev", 1, True, "The sample standard deviation, which needs two values."),
    _define_variance("variance", 1, False, "The sample variance, which needs two values."),
    _define_variance("stddev_pop", 0, True, "The population standard deviation."),
    _define_variance("var_pop", 0, False, "The population variance."),
    _weighted_total("weighted_sum", totals.aggregate_weighted_sum, doc="The sum of each value times its probability."),
    _weighted_total("weighted_avg", totals.aggregate_weighted_avg, doc="The mean, weighted by probability."),
    _define_extremum("min", "The smallest tuple, with all its ties."),
    _define_extremum("max", "The largest tuple, with all its ties."),
    _define_arg_extremum("min"),
    _define_arg_extremum("max"),
    _quantifier("exists", partial(extrema.aggregate_quantifier, True), doc="Whether there is any tuple."),
    _quantifier("forall", partial(extrema.aggregate_quantifier, False), doc="Whether there is no counterexample."),
    _per_world(
        "string_join",
        strings.aggregate_string_join,
        (Type.STRING,),
        "The strings in order, with a separator. With `all`, each value of `args` must have exactly one string.",
        (AggregatorParameter("separator", str, "", positional=True), AggregatorParameter("all", bool, False)),
        args="optional",
        var_count_range=(1, 1),
        allowed_types=frozenset({Type.STRING}),
    ),
    Aggregator("enumerate", ordering.aggregate_enumerate, (Type.USIZE, "vars"), "Each tuple with its index from 0."),
    Aggregator(
        "sort",
        ordering.aggregate_sort,
        (Type.USIZE, "args", "vars"),
        "Each tuple with its index in descending order, or in ascending order with `asc`.",
        _DIRECTION,
        args="optional",
    ),
    Aggregator(
        "argsort",
        ordering.aggregate_argsort,
        (Type.USIZE, "args"),
        "The index and the `args` of `sort`.",
        _DIRECTION,
        args="required",
        full_form="sort",
    ),
    Aggregator(
        "sort_by",
        tournament.aggregate_sort_by,
        (Type.USIZE, "args", "vars"),
        "The first `k` tuples, or all, with their indices, where `comparator(a, b)` says that `a` precedes `b`.",
        (AggregatorParameter("k", int, None, positional=True), AggregatorParameter("comparator", str, None)),
        args="optional",
        var_count_range=(1, 1),
    ),
    _ranking("rank", ordering.aggregate_rank, (Type.USIZE, "vars"), "Like `sort`, but by probability.", _DIRECTION),
    _exclusion_group("normalize", marginals.aggregate_normalize, doc="An exclusion group that sums to 1."),
    _exclusion_group("softmax", marginals.aggregate_softmax, doc="An exclusion group with softmax probabilities."),
    _exclusion_group(
        "disjunct",
        marginals.aggregate_disjunct,
        results=("args", "vars"),
        doc="One exclusion group for each value of `args`.",
        args="optional",
    ),
    Aggregator(
        "probability",
        marginals.aggregate_probability,
        (Type.F64, "vars"),
        "Each tuple with its probability, as a certain fact.",
        var_count_range=(0, None),
        reads_marginals=True,
        certain=True,
    ),
    Aggregator(
        "credible_interval",
        intervals.aggregate_credible_interval,
        (Type.F64, Type.F64, Type.F64),
        "The mean of an uncertain number, and the bounds of its central interval with the probability `level`.",
        (AggregatorParameter("level", float, 0.95, positional=True),),
        var_count_range=(1, 1),
        allowed_types=NUMBERS,
        reads_marginals=True,
        reads_predictions=True,
        certain=True,
    ),
    _define_top_k("top", "The `k` most probable tuples.", _K),
    _define_top_k("unique", "The most probable tuple."),
    Aggregator(
        "any",
        ordering.aggregate_any,
        ("vars",),
        "`k` of the tuples, selected by their content and the seed.",
        _K,
        selects_by_hash=True,
    ),
    _sampler("uniform", samplers.sample_uniform, doc="`k` uniform samples, with replacement."),
    _sampler(
        "categorical", samplers.sample_categorical, doc="Like `uniform`, but by probability.", reads_marginals=True
    ),
    Aggregator(
        "nearest",
        ordering.aggregate_nearest,
        (Type.F64, "args"),
        "The cosine similarity and the `args` of the `k` most similar pairs of tensors.",
        _K,
        args="optional",
        var_count_range=(2, 2),
        allowed_types=frozenset({Type.TENSOR}),
        certain=True,
        selects_top_k=True,
    ),
    Aggregator(
        "text_search",
        ordering.aggregate_text_search,
        (Type.F64, "args"),
        "The lexical similarity and the `args` of the `k` most similar pairs of a query and a text.",
        _K,
        args="optional",
        var_count_range=(2, 2),
        allowed_types=frozenset({Type.STRING}),
        certain=True,
        selects_top_k=True,
        reads_all_groups=True,
    ),
    Aggregator(
        "max_weight_matching",
        assignment.aggregate_max_weight_matching,
        ("args", "vars"),
        "The one-to-one pairs of the two `args` with the largest total weight.",
        args="required",
        arg_count=2,
        var_count_range=(1, 1),
        allowed_types=NUMBERS,
    ),
]

AGGREGATORS: dict[str, Aggregator] = {aggregator.name: aggregator for aggregator in _DEFINITIONS}
