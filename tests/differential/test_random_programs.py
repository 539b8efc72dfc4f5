"""Differential tests of the engine against the oracle. `NEURODL_SEEDS=FIRST:END` selects other random programs."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
from msgspec.structs import force_setattr

import neurodl
from neurodl import tuning
from neurodl.library import builtins
from neurodl.probability.inference import budget
from tests.oracle.generator import generate_program
from tests.oracle.naive import Evaluation
from tests.oracle.source import SourceWriter
from tests.oracle.tree import sort_rows
from tests.oracle.trials import check_seeds, get_seeds
from tests.oracle.worlds import (
    add_evidence,
    compute_bottlenecks,
    compute_marginals,
    enumerate_worlds,
    get_most_probable_answers,
)

pytestmark = pytest.mark.filterwarnings("ignore::neurodl.NeurodlWarning")

# Threshold values at which small programs use the strategies that are meant for large inputs.
THRESHOLDS = {
    "CHUNK_ROWS": [1, 3, 16, tuning.CHUNK_ROWS],
    "DIRECT_BYTES": [0, 64, tuning.DIRECT_BYTES],
    "DIRECT_BYTES_PER_ROW": [0, tuning.DIRECT_BYTES_PER_ROW],
    "PARTITION_ROWS": [1, 8, tuning.PARTITION_ROWS],
    "PARTITION_DELTA": [1, 2, tuning.PARTITION_DELTA],
    "DOUBLING_ROUNDS": [2, 2, 3, tuning.DOUBLING_ROUNDS],
    "LARGE_ROWS": [1, 1, 8, tuning.LARGE_ROWS],
    "BITSET_FAN_OUT": [0, 1, tuning.BITSET_FAN_OUT],
    "RANGE_JOIN_FAN_OUT": [0, tuning.RANGE_JOIN_FAN_OUT],
    "BITSET_GAIN": [0, tuning.BITSET_GAIN],
    "SAMPLE_ROWS": [1, tuning.SAMPLE_ROWS],
}


def run_variants(program, seed, **options):
    """Yield the result of `program`, and then of a shuffled copy with input facts and random thresholds."""
    yield neurodl.compile(SourceWriter().format_program(program)).run(timeout=10, **options)

    rng = random.Random(seed)
    thresholds = {name: rng.choice(values) for name, values in THRESHOLDS.items()}
    threads = rng.choice([1, 2, 3])
    input_facts, inline_facts = {}, []
    for facts in program.facts:
        if seed % 2 and not facts.exclusive and all(tag is None and row for tag, row in facts.rows):
            input_facts.setdefault(facts.relation, []).extend(row for _, row in reversed(facts.rows))
        else:
            inline_facts.append(facts)
    source = SourceWriter(rng).format_program(replace(program, facts=tuple(inline_facts)))
    tables = {"QUICK_TABLE_BITS": 0, "TABLE_BITS": rng.choice([0, 0, 3])}
    input_facts = {name: list(dict.fromkeys(rows)) for name, rows in input_facts.items()}
    with mock.patch.multiple(tuning, **thresholds), mock.patch.multiple(budget, **tables):
        yield neurodl.compile(source).run(input_facts, threads=threads, timeout=10, **options)


def assert_rows(program, seed, expected, **options):
    for result in run_variants(program, seed, **options):
        assert {name: list(result[name]) for name in result} == {
            name: sort_rows(rows) for name, rows in expected.items()
        }


def assert_probabilities(program, seed, expected, **options):
    for result in run_variants(program, seed, **options):
        assert set(result) == set(expected)
        for name, rows in expected.items():
            assert result[name].probabilities() == pytest.approx(rows, abs=1e-9, rel=0), name


@contextmanager
def mark_builtins_costly(seed):
    """Give a random half of the built-ins a cost, so that the planner treats them like model calls."""
    rng = random.Random(seed)
    all_builtins = [*builtins.BINARY.values(), *builtins.FUNCTIONS.values(), *builtins.PREDICATES.values()]
    chosen = {builtin for builtin in all_builtins if not builtin.cost and rng.random() < 0.5}
    try:
        for builtin in filter(chosen.__contains__, all_builtins):
            force_setattr(builtin, "cost", rng.choice([0.2, 1.0]))
        yield
    finally:
        for builtin in chosen:
            force_setattr(builtin, "cost", 0.0)


def has_nulls(seed):
    return seed % 3 == 2


def generate_certain_program(seed):
    return generate_program(seed, nulls=has_nulls(seed))


def generate_uncertain_program(seed):
    return generate_program(seed, uncertain=True, nulls=has_nulls(seed))


def generate_observed_program(seed):
    return add_evidence(generate_uncertain_program(seed), random.Random(seed))


def generate_positive_program(seed):
    return generate_program(seed, uncertain=True, negation=False, nulls=has_nulls(seed))


def test_every_threshold_is_varied():
    assert set(THRESHOLDS) == {name for name in vars(tuning) if name.isupper()}


def test_plain_datalog():
    def compare_with_oracle(program, seed):
        assert_rows(program, seed, Evaluation(program).get_answers(program.queries))

    check_seeds(get_seeds(200), generate_certain_program, compare_with_oracle)


def test_costly_literals_change_no_row():
    def compare_with_oracle(program, seed):
        expected = Evaluation(program).get_answers(program.queries)
        with mark_builtins_costly(seed):
            assert_rows(program, seed, expected)

    check_seeds(get_seeds(60), generate_certain_program, compare_with_oracle)


def test_costly_literals_change_no_probability():
    def compare_with_oracle(program, seed):
        if worlds := enumerate_worlds(program):
            with mark_builtins_costly(seed):
                assert_probabilities(program, seed, compute_marginals(worlds))

    check_seeds(get_seeds(20), generate_observed_program, compare_with_oracle)


def test_unit_ignores_tags():
    def compare_with_oracle(program, seed):
        assert_rows(program, seed, Evaluation(program).get_answers(program.queries), provenance="unit")

    check_seeds(get_seeds(30), generate_uncertain_program, compare_with_oracle)


def test_exact_agrees_with_the_worlds():
    def compare_with_oracle(program, seed):
        if worlds := enumerate_worlds(program):
            assert_probabilities(program, seed, compute_marginals(worlds))
        else:
            with pytest.raises(neurodl.Error, match="evidence"):
                next(run_variants(program, seed))

    check_seeds(get_seeds(60), generate_observed_program, compare_with_oracle)


def test_bounds_contain_the_probability():
    """If the budget excludes every exact method, the results are intervals."""
    widths = []

    def compare_with_oracle(program, seed):
        if worlds := enumerate_worlds(program):
            budgets = [budget.SizeLimit(states=1, nodes=1)] * 2
            with mock.patch.multiple(budget, SIZE_LIMITS=budgets, QUICK_TABLE_BITS=0, TABLE_BITS=0):
                result = neurodl.compile(SourceWriter().format_program(program)).run()
            for name, rows in compute_marginals(worlds).items():
                bounds = result[name].bounds()
                assert set(rows) <= set(bounds)
                for row, (lower, upper) in bounds.items():
                    assert lower - 1e-9 <= rows.get(row, 0) <= upper + 1e-9, (name, row)
                    widths.append(upper - lower)

    check_seeds(get_seeds(25), generate_observed_program, compare_with_oracle)
    assert max(widths) > 0


def test_mpe_is_a_most_probable_world():
    def compare_with_oracle(program, seed):
        if worlds := enumerate_worlds(program):
            for result in run_variants(program, seed, provenance="mpe"):
                assert {name: set(result[name]) for name in result} in get_most_probable_answers(worlds)

    check_seeds(get_seeds(25), generate_observed_program, compare_with_oracle)


@pytest.mark.parametrize("provenance", ["topkproofs", "topbottomkclauses"])
def test_all_proofs_are_exact(provenance):
    def compare_with_oracle(program, seed):
        assert_probabilities(
            program, seed, compute_marginals(enumerate_worlds(program)), provenance=provenance, k=10_000
        )

    check_seeds(get_seeds(15), generate_uncertain_program, compare_with_oracle)


def test_minmaxprob_is_the_widest_derivation():
    def compare_with_oracle(program, seed):
        assert_probabilities(program, seed, compute_bottlenecks(program), provenance="minmaxprob")

    check_seeds(get_seeds(30), generate_positive_program, compare_with_oracle)
