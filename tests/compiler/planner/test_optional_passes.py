"""Disabling any one optional pass changes no result, on seeded facts and on seeded random programs."""

import random
from contextlib import nullcontext
from itertools import product

import numpy as np
import pytest

import neurodl
from neurodl.compiler import planner
from neurodl.testing import FakeModel
from tests.compiler.planner.passes import disable_pass
from tests.differential.test_random_programs import mark_builtins_costly
from tests.oracle.generator import generate_program
from tests.oracle.naive import Evaluation
from tests.oracle.source import SourceWriter
from tests.oracle.trials import check_seeds, get_seeds

OPTIONAL_PASSES = {entry.rewrite.__name__: entry.rewrite for entry in planner.PASSES if entry.is_optional}
HEADER = "type a(i32, i32), b(i32, i32), point(i32, Tensor) query out"
# For each optional pass, rules that it rewrites.
EXAMPLES = {
    "split_long_sums": "rel out(x + y + z) = a(_, x) and b(_, y) and a(0, z)",
    "linearize_closures": "rel out(x, z) = a(x, z) or out(x, y) and out(y, z)",
    "plan_knn_joins": "rel out(i, j) = (_, j) := nearest<2>[j](x, y: point(i, x) and point(j, y) and i != j)",
    "add_stop_conditions": 'rel out(x) = a(x, y) and $gpt(y as String) == "text"',
    "order_searches_first": 'rel h(x, y) = a(x, y) and $gpt(y as String) == "text" '
    "rel top_row(x, m) = m := max(y: h(x, y)) rel out(x, y) = h(x, y) and top_row(x, y)",
    "order_clauses_by_cost": 'rel out(x) = a(x, _) and $gpt(x as String) == "text" rel out(x) = b(x, _)',
    "reduce_by_semijoins": "rel h(x, $gpt(x as String)) = a(x, _) rel out(x, t) = h(x, t) and x != 1",
    "drop_unused_domains": "rel h(x, $gpt(x as String)) = a(x, _) rel all(x, t) = h(x, t) query all "
    "rel out(x, t) = h(x, t) and x != 1",
    "extract_existence_checks": "rel out(x) = a(x, _) and b(y, z) and y > z",
    "precompute_join_keys": "rel out(x, y) = a(x, _) and b(_, y) and y == x / 2",
}


def generate_facts(seed):
    rng = random.Random(seed)
    pairs = list(product(range(4), repeat=2))
    facts = {name: neurodl.Facts(rng.sample(pairs, 6), [rng.random() for _ in range(6)]) for name in "ab"}
    return {**facts, "point": list(enumerate(np.random.default_rng(seed).normal(size=(6, 3))))}


@pytest.mark.parametrize("name", OPTIONAL_PASSES)
def test_example_has_the_same_probabilities(name):
    def run_example():
        program = neurodl.compile(f"{HEADER} {EXAMPLES[name]}", model=FakeModel({}, default="text"))
        return program.plan(), [program.run(generate_facts(seed))["out"].probabilities() for seed in range(3)]

    optimized_plan, optimized_results = run_example()
    with disable_pass(OPTIONAL_PASSES[name]):
        plan, results = run_example()
    assert plan != optimized_plan
    assert any(results)
    assert results == [pytest.approx(result) for result in optimized_results]


def test_random_programs_match_the_oracle():
    def compare_with_oracle(program, seed):
        expected, source = Evaluation(program).get_answers(program.queries), SourceWriter().format_program(program)
        for name, rewrite in OPTIONAL_PASSES.items():
            # Semijoin reduction applies only to programs with costly literals.
            with disable_pass(rewrite), mark_builtins_costly(seed) if seed % 2 else nullcontext():
                result = neurodl.compile(source).run(timeout=10)
            assert {query: set(result[query]) for query in result} == expected, f"without {name}"

    check_seeds(get_seeds(30), generate_program, compare_with_oracle)
