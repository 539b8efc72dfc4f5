"""Compares the aggregator kernels with Python reference implementations, in each world of seeded random input."""

import itertools
import math
import random
import statistics
from collections import defaultdict
from fractions import Fraction

import numpy as np
import pytest

from neurodl import probability
from neurodl.errors import DataError, LimitError, Source, Span
from neurodl.foreign.aggregator import AggregateInput
from neurodl.library.aggregators import AGGREGATORS
from neurodl.library.aggregators.core.exact_arithmetic import sum_floats
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

SPAN = Span(Source("sums.ndl", "sum(x: p(x))"), 0, 12)


def run_aggregator(
    name, rows, type_, *, count=1, weights=None, exclusion_groups=None, forced=False, options=None, **parameters
):
    """Aggregate `rows` of (group, argument, value), and return {(group, *result): probability}."""
    aggregator, execution = AGGREGATORS[name], Execution(Options(**options or {}))
    provenance, dictionary = probability.create_provenance(execution), execution.dictionary
    groups, args, values = zip(*rows, strict=True) if rows else ((), (), ())
    arg_types = () if aggregator.args == "none" else (Type.STRING,) * (aggregator.arg_count or 1)
    columns = [[pair[side] for pair in values] for side in (0, 1)] if aggregator.var_count_range == (2, 2) else [values]
    var_types = (type_,) * len(columns)
    tags = None
    if weights is not None:
        tags = provenance.create_events(
            np.array(weights, float), None if exclusion_groups is None else np.array(exclusion_groups, int)
        )
    output = aggregator.kernel(
        AggregateInput(
            execution=execution,
            provenance=provenance,
            span=SPAN,
            parameters={parameter.name: parameter.default for parameter in aggregator.parameters} | parameters,
            groups=np.array(groups, dtype=np.int64),
            group_count=count,
            args=[dictionary.encode_constants(args, Type.STRING)] * len(arg_types),
            vars=[dictionary.encode_constants(column, type_) for column in columns],
            extras=[],
            arg_types=arg_types,
            var_types=var_types,
            tags=tags,
            forced=forced,
            keys=[np.arange(count)],
            key_types=(Type.I32,),
        )
    )
    types = [
        t
        for result_spec in aggregator.results
        for t in {"args": arg_types, "vars": var_types}.get(result_spec, [result_spec])
    ]
    decoded = [dictionary.decode_constants(column, t) for column, t in zip(output.results.columns, types, strict=True)]
    results = list(zip(output.groups.tolist(), *decoded, strict=True))
    assert len(set(results)) == len(results) == output.results.size
    if output.results.tags is None:
        return dict.fromkeys(results, 1.0)
    report = provenance.report_tags(output.results.tags)
    return {row: p for row, p, is_present in zip(results, report.values, report.present, strict=True) if is_present}


def create_rows(*values):
    return [(0, f"r{index:04}", value) for index, value in enumerate(values)]


def sum_values(values):
    return math.fsum(values) if any(isinstance(value, float) for value in values) else sum(values)


def compute_mean(values):
    return sum_values(values) / len(values) if isinstance(values[0], float) else int(Fraction(sum(values), len(values)))


def compute_median(values):
    return compute_mean([statistics.median_low(values), statistics.median_high(values)])


def select_extremes(select, pairs):
    return [(arg, value) for arg, value in pairs if value == select(value for _, value in pairs)]


# Each maps one group's sorted (argument, value) pairs in one world to its result rows.
REFERENCE_AGGREGATORS = {
    "count": lambda pairs: [(len(pairs),)],
    "sum": lambda pairs: [(sum_values([value for _, value in pairs]),)],
    "prod": lambda pairs: [(math.prod(value for _, value in pairs),)],
    "avg": lambda pairs: [(compute_mean([value for _, value in pairs]),)] if pairs else [],
    "median": lambda pairs: [(compute_median([value for _, value in pairs]),)] if pairs else [],
    "quantile": lambda pairs: [(statistics.median_low(value for _, value in pairs),)] if pairs else [],
    "min": lambda pairs: select_extremes(min, pairs),
    "max": lambda pairs: select_extremes(max, pairs),
    "argmin": lambda pairs: [(arg,) for arg, _ in select_extremes(min, pairs)],
    "argmax": lambda pairs: [(arg,) for arg, _ in select_extremes(max, pairs)],
    "exists": lambda pairs: [(bool(pairs),)],
    "forall": lambda pairs: [(not pairs,)],
    "string_join": lambda pairs: [("+".join(value for _, value in pairs),)],
}
VALUES = {
    Type.I64: [-7, -1, 0, 1, 2, 3, 12],
    Type.I128: [-(2**15), -3, 0, 6, 2**15],
    Type.F64: [-2.5, -0.5, 0.0, 0.25, 1.0, 3.0, 1024.0],
    Type.STRING: ["", "pear", "fig", "é", "Fig"],
}
CASES = [
    (name, type_) for name in REFERENCE_AGGREGATORS for type_ in VALUES if type_ in AGGREGATORS[name].allowed_types
]


def generate_input(rng, type_):
    rows = {(rng.randrange(3), rng.choice("abcd"), rng.choice(VALUES[type_])) for _ in range(rng.randrange(8))}
    rows = rng.sample(sorted(rows), len(rows))
    exclusion_groups = list(itertools.accumulate(int(index > 0 and rng.random() < 0.6) for index in range(len(rows))))
    weights = [
        rng.choice([0.0, 0.25, 0.5, 0.875, 1.0]) / exclusion_groups.count(group_id) for group_id in exclusion_groups
    ]
    return rows, weights, exclusion_groups


def enumerate_worlds(reference, rows, weights, exclusion_groups):
    choices = defaultdict(list)
    for row, weight, group_id in zip(rows, weights, exclusion_groups, strict=True):
        choices[group_id].append((row, weight))
    options = [[*members, (None, 1 - sum(weight for _, weight in members))] for members in choices.values()]
    expected = defaultdict(float)
    for world in itertools.product(*options):
        if (world_probability := math.prod(weight for _, weight in world)) > 1e-14:
            for group in range(4):
                for result in reference(sorted(row[1:] for row, _ in world if row and row[0] == group)):
                    expected[group, *result] += world_probability
    return dict(expected)


STATISTICS = [
    ("quantile", {"q": 0.3}, 1, lambda values: np.quantile(values, 0.3, method="inverted_cdf")),
    ("quantile_cont", {"q": 0.3}, 1, lambda values: np.quantile(values, 0.3)),
    ("stddev", {}, 2, statistics.stdev),
    ("var_pop", {}, 1, statistics.pvariance),
]


@pytest.mark.parametrize(("name", "parameters", "min_size", "compute"), STATISTICS)
def test_statistic_matches_world_enumeration(name, parameters, min_size, compute):
    def compute_rows(pairs):
        return [(round(compute([value for _, value in pairs]), 6),)] if len(pairs) >= min_size else []

    rng = random.Random(name)
    for provenance in ("exact", "topkproofs") * 6:
        rows, weights, exclusion_groups = generate_input(rng, Type.F64)
        settings = {"exclusion_groups": exclusion_groups, "options": {"provenance": provenance, "k": 500}, **parameters}
        actual = defaultdict(float)
        for (group, value), weight in run_aggregator(
            name, rows, Type.F64, count=4, weights=weights, **settings
        ).items():
            actual[group, round(value, 6)] += weight
        assert actual == pytest.approx(enumerate_worlds(compute_rows, rows, weights, exclusion_groups))


@pytest.mark.parametrize(("name", "type_"), CASES)
def test_aggregator_matches_world_enumeration(name, type_):
    rng = random.Random(f"{name}{type_}")
    settings = {"count": 4, "separator": "+"}
    for _ in range(8):
        rows, weights, exclusion_groups = generate_input(rng, type_)
        if name == "median" and type_ in (Type.I64, Type.I128):
            # The result has an integer type here, and a median of even values has no fraction.
            rows = [(group, arg, value - value % 2) for group, arg, value in rows]
        certain = enumerate_worlds(REFERENCE_AGGREGATORS[name], rows, [1] * len(rows), range(len(rows)))
        assert run_aggregator(name, rows, type_, **settings) == certain
        expected = pytest.approx(enumerate_worlds(REFERENCE_AGGREGATORS[name], rows, weights, exclusion_groups))
        for provenance in ("exact", "topkproofs", "topbottomkclauses"):
            options = {"provenance": provenance, "k": 500}
            actual = run_aggregator(
                name, rows, type_, weights=weights, exclusion_groups=exclusion_groups, options=options, **settings
            )
            assert actual == expected, provenance


@pytest.mark.parametrize("name", ["count", "sum", "min", "argmax"])
def test_addmultprob_is_exact_on_independent_input(name):
    rng = random.Random(name)
    for _ in range(10):
        rows, weights, _ = generate_input(rng, Type.I64)
        actual = run_aggregator(name, rows, Type.I64, count=4, weights=weights, options={"provenance": "addmultprob"})
        assert actual == pytest.approx(enumerate_worlds(REFERENCE_AGGREGATORS[name], rows, weights, range(len(rows))))


def test_minimum_and_count_of_large_group():
    size, options = 700, {"provenance": "addmultprob"}
    rows, weights = create_rows(*range(size)), [0.01] * size
    lowest = run_aggregator("min", rows, Type.I32, weights=weights, options=options)
    assert list(lowest.values()) == pytest.approx([0.01 * 0.99**index for index in range(size)])
    counts = run_aggregator("count", rows, Type.I32, weights=weights, options=options)
    assert counts[0, 9] == pytest.approx(math.comb(size, 9) * 0.01**9 * 0.99 ** (size - 9))


@pytest.mark.parametrize("spread", [0, 3, 40, 300])
def test_float_sums_are_rounded_once(spread):
    rng = np.random.default_rng(spread)
    values = rng.normal(size=40_000) * 10.0 ** rng.integers(-spread, spread + 1, 40_000)
    groups = rng.integers(0, 3000, len(values))
    assert sum_floats(values, groups, 3000).tolist() == [math.fsum(values[groups == g]) for g in range(3000)]


@pytest.mark.parametrize(
    "values", [(1e100, 1.0, -1e100), (1.0, 2.0**-53, 2.0**-200), (1.0, 2.0**-53, -(2.0**-200)), (5e-324, 1e308, -1e308)]
)
def test_float_sums_survive_cancellation_and_ties(values):
    assert run_aggregator("sum", create_rows(*values), Type.F64) == {(0, math.fsum(values)): 1}
    assert (0, math.fsum(values)) in run_aggregator("sum", create_rows(*values), Type.F64, weights=[0.5] * 3)


def test_infinities_add_up_unless_they_cancel():
    assert run_aggregator("sum", create_rows(math.inf, 4.0), Type.F64) == {(0, math.inf): 1}
    assert run_aggregator("sum", create_rows(math.inf, -math.inf), Type.F64) == {}
    actual = run_aggregator("sum", create_rows(math.inf, -math.inf, 4.0), Type.F64, weights=[0.5, 0.5, 1])
    assert actual == pytest.approx({(0, math.inf): 0.25, (0, -math.inf): 0.25, (0, 4.0): 0.25})


def test_integer_results_are_exact_despite_intermediate_overflow():
    assert run_aggregator("sum", create_rows(2**62, 2**62, -(2**62), 5), Type.I64) == {(0, 2**62 + 5): 1}
    assert run_aggregator("sum", create_rows(2**63, 2**63 - 1), Type.U64) == {(0, 2**64 - 1): 1}
    assert run_aggregator("avg", create_rows(2**64 - 1, 2**64 - 3), Type.U64) == {(0, 2**64 - 2): 1}
    assert run_aggregator("prod", create_rows(2**60, 2**60, -3), Type.I128) == {(0, -3 * 2**120): 1}
    assert run_aggregator("prod", create_rows(*[99] * 400, 0), Type.I8) == {(0, 0): 1}
    actual = run_aggregator("sum", create_rows(2**100, 1), Type.U128, weights=[0.5, 0.5])
    assert set(actual) == {(0, 0), (0, 1), (0, 2**100), (0, 2**100 + 1)}


@pytest.mark.parametrize(
    ("name", "values", "expected_text"),
    [("sum", (200, 100), "300"), ("prod", (20, 30), "600"), ("prod", (100,) * 999, "1,99. digits")],
)
def test_overflow_error_has_location_value_and_type(name, values, expected_text):
    with pytest.raises(DataError, match=f"sums.ndl:1:1.*{expected_text}.*u8"):
        run_aggregator(name, create_rows(*values), Type.U8)


def test_only_a_possible_overflow_is_an_error():
    rows = create_rows(200, 100)
    actual = run_aggregator("sum", rows, Type.U8, weights=[0.25, 0.75], exclusion_groups=[0, 0])
    assert actual == pytest.approx({(0, 200): 0.25, (0, 100): 0.75})
    with pytest.raises(DataError, match="300"):
        run_aggregator("sum", rows, Type.U8, weights=[0.25, 0.75])


def test_outcome_limit_error_lists_alternatives():
    rows = create_rows(*np.random.default_rng(5).random(70).tolist())
    with pytest.raises(LimitError, match=r"weighted_sum!.*decide.*--provenance sample"):
        run_aggregator("sum", rows, Type.F64, weights=[0.5] * 70, options={"provenance": "addmultprob"})
    exclusive = run_aggregator("sum", rows, Type.F64, weights=[1 / 70] * 70, exclusion_groups=[0] * 70)
    assert exclusive == pytest.approx({(0, value): 1 / 70 for _, _, value in rows})


def test_weighted_forms():
    rows, weights = create_rows(8.0, 2.0), [0.5, 0.25]
    assert run_aggregator("weighted_sum", rows, Type.F64, weights=weights, forced=True) == {(0, 4.5): 1}
    assert run_aggregator("weighted_avg", rows, Type.F64, weights=weights, forced=True) == {(0, 6.0): 1}
    actual = run_aggregator("weighted_avg", rows, Type.F64, weights=weights)
    assert actual == pytest.approx({(0, 8.0): 0.375, (0, 2.0): 0.125, (0, 6.0): 0.125})
    assert run_aggregator("weighted_sum", [], Type.F64) == {(0, 0.0): 1}
    assert run_aggregator("weighted_avg", [], Type.F64) == {}


def test_joining_one_string_for_each_argument():
    rows = [(0, "1", "x"), (0, "1", "y"), (0, "2", "z")]
    actual = run_aggregator("string_join", rows, Type.STRING, weights=[0.5, 0.25, 0.5], all=True, separator=" ")
    assert actual == pytest.approx({(0, "x z"): 0.1875, (0, "y z"): 0.0625})
    assert run_aggregator("string_join", rows[1:], Type.STRING, all=True) == {(0, "yz"): 1}


def test_positions():
    rows = [(0, "c", -1.5), (0, "b", 2.0), (1, "d", 9.0), (0, "a", 2.0)]
    assert list(run_aggregator("argsort", rows, Type.F64, count=2)) == [
        (0, 0, "a"),
        (0, 1, "b"),
        (0, 2, "c"),
        (1, 0, "d"),
    ]
    for direction in ({"asc": True}, {"desc": False}):
        ascending = list(run_aggregator("sort", rows, Type.F64, count=2, **direction))
        assert ascending[:3] == [(0, 0, "c", -1.5), (0, 1, "a", 2.0), (0, 2, "b", 2.0)]
    actual = run_aggregator("enumerate", create_rows("yew", "ash", "elm"), Type.SYMBOL, weights=[0.5, 0.0, 0.25])
    assert actual == {(0, 0, "elm"): 0.25, (0, 1, "yew"): 0.5}


def test_aggregators_that_read_probabilities():
    def aggregate_weighted(name, **parameters):
        return run_aggregator(name, create_rows(4, 3, 2, 1), Type.I32, weights=[0.1 + 0.2, 0.3, 0.2, 0], **parameters)

    assert aggregate_weighted("unique") == aggregate_weighted("top") == pytest.approx({(0, 3): 0.3})
    assert set(aggregate_weighted("top", k=9)) == {(0, 2), (0, 3), (0, 4)}
    assert list(aggregate_weighted("rank")) == [(0, 0, 3), (0, 1, 4), (0, 2, 2)]
    assert list(aggregate_weighted("rank", asc=True)) == [(0, 0, 2), (0, 1, 3), (0, 2, 4)]
    assert aggregate_weighted("probability") == {(0, 0.3, 4): 1, (0, 0.3, 3): 1, (0, 0.2, 2): 1}
    assert aggregate_weighted("normalize") == pytest.approx({(0, 4): 0.375, (0, 3): 0.375, (0, 2): 0.25})
    assert aggregate_weighted("softmax")[0, 2] == pytest.approx(1 / (1 + 2 * math.exp(0.1)))


def test_disjunct_makes_exclusion_groups():
    rows = [(0, "a", 1), (0, "a", 2), (0, "a", 3), (0, "b", 1)]
    actual = run_aggregator("disjunct", rows, Type.I32, weights=[0.5, 1, 1, 1])
    assert actual == pytest.approx({(0, "a", 1): 0.5, (0, "a", 2): 0.25, (0, "a", 3): 0.25, (0, "b", 1): 1})
    with pytest.raises(DataError, match=r"1\.5"):
        run_aggregator("disjunct", rows, Type.I32, weights=[0.5] * 4)


@pytest.mark.parametrize(("name", "expected_fraction"), [("uniform", 0.5), ("categorical", 0.8)])
def test_draws_are_unbiased_seeded_and_independent_of_order(name, expected_fraction):
    rows = [(group, "", text) for group in range(2000) for text in ("often", "seldom")]

    def draw_rows(rows, **settings):
        weights = [0.8 if text == "often" else 0.2 for _, _, text in rows]
        options = {"provenance": "minmaxprob", "seed": settings.pop("seed", 1)}
        return run_aggregator(name, rows, Type.STRING, count=2000, weights=weights, options=options, **settings)

    drawn = draw_rows(rows)
    assert len(drawn) == 2000
    assert sum(text == "often" for _, text in drawn) / 2000 == pytest.approx(expected_fraction, abs=0.04)
    assert drawn == draw_rows(rows[::-1]) != draw_rows(rows, seed=2)
    assert len(draw_rows(rows, k=2)) == 4000


@pytest.mark.parametrize("candidate_count", [100, 2])
def test_nearest_keeps_the_highest_cosines(candidate_count):
    rng = np.random.default_rng(3)
    queries, candidates = rng.normal(size=(2, 100, 6))
    pairs = [(a, b) for a in range(100) for b in rng.permutation(100)[:candidate_count]]
    rows = [(a, str(b), (Tensor(queries[a]), Tensor(candidates[b]))) for a, b in pairs]
    rows.append((0, "zero", (Tensor(queries[0]), Tensor(np.zeros(6)))))
    cosines = defaultdict(list)
    for a, b in pairs:
        cosines[a].append(
            (queries[a] @ candidates[b] / np.linalg.norm(queries[a]) / np.linalg.norm(candidates[b]), str(b))
        )
    expected = {(a, b): cosine for a in cosines for cosine, b in sorted(cosines[a])[-3:]}
    actual = run_aggregator("nearest", rows, Type.TENSOR, count=100, k=3)
    assert {(a, b): cosine for a, cosine, b in actual} == pytest.approx(expected)


def test_nearest_rejects_tensors_of_different_shapes():
    with pytest.raises(DataError, match=r"\(3,\) and \(4,\)"):
        run_aggregator("nearest", [(0, "a", (Tensor(np.ones(3)), Tensor(np.ones(4))))], Type.TENSOR)


@pytest.mark.parametrize("name", AGGREGATORS)
def test_no_groups_give_no_results(name):
    type_ = next(t for t in (Type.F64, Type.STRING, Type.TENSOR) if t in AGGREGATORS[name].allowed_types)
    for provenance in ("exact", "minmaxprob", "topkproofs", "bool"):
        for weights in (None, []):
            assert run_aggregator(name, [], type_, count=0, weights=weights, options={"provenance": provenance}) == {}
