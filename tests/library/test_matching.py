"""`text_search` against its cross product, and `max_weight_matching` against a dense solver."""

import random

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import neurodl
from neurodl.compiler.planner.optional.knn_join import plan_knn_joins
from neurodl.evaluator.operators import knn_join, text_join
from tests.compiler.planner.passes import disable_pass

TYPES = "type ours(id: i32, brand: i32, x: String), theirs(id: i32, brand: i32, y: String)\nquery out\n"
PAIR = "ours(a, _, x) and theirs(b, _, y)"
SEARCHES = [
    f"(s, b) := text_search<3>[b](x, y: {PAIR})",
    f"(s, a) := text_search<2>[a](x, y: {PAIR} and a > b)",
    f"(s, a, b) := text_search<7>[a, b](x, y: {PAIR} and a < b)",
    f"(s, b) := text_search<2>[b](x, y: {PAIR} and b < a)",
    f"(s, b) := text_search<2>[b](x, y: {PAIR} and b < a where a: ours(a, 1, _))",
    "(s, b) := text_search<2>[b](x, y: theirs(a, _, x) and theirs(b, _, y) and a != b)",
    "(s, b) := text_search<2>[b](x, y: ours(a, c, x) and theirs(b, c, y))",
    "(s, b) := text_search<2>[b](x, y: ours(a, c, x) and theirs(b, d, y) and a < b and c > d)",
    "(s, _, b) := text_search<2>[c, b](x, y: ours(a, _, x) and theirs(b, c, t) and y == $string_upper(t))",
    "(s, b) := text_search<2>[b](x, y: ours(a, _, x) and (theirs(b, 1, y) or ours(b, 2, y)))",
    "(s, b) := text_search<2>[b](x, y: (ours(a, 0, x) or theirs(a, 0, x)) and (theirs(b, 1, y) or ours(b, 2, y)))",
    "(s, a) := text_search<2>[a](x, y: ours(a, c, x) and theirs(b, c, y) and (a < 5 or a > 12) and a != b)",
]
MATCHING = "rel out(g, a, b, w) = (a, b, w) := max_weight_matching[a, b](w: score(g, a, b, w))\n"
SCORE_TYPE = "type score(g: i32, a: String, b: String, w: f64)\n"


def generate_texts(seed, row_count, brand_count):
    """Return shuffled rows with few distinct words, which causes many ties."""
    rng, words = random.Random(seed), ["red", "reds", "wool", "scarf", "kettle", "x-1", "東京"]
    rows = [(n, n % brand_count, " ".join(rng.choices(words, k=rng.randrange(4)))) for n in range(row_count)]
    return rng.sample(rows, row_count)


FACTS = {"ours": generate_texts(1, 20, 3), "theirs": generate_texts(2, 60, 4)}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(knn_join, "MIN_PRODUCT_PAIRS", 4)
    monkeypatch.setattr(text_join, "BATCH_ROWS", 7)


def run_program(source, facts):
    return list(neurodl.compile(source).run(facts)["out"])


@pytest.mark.parametrize("search", SEARCHES)
def test_search_equals_its_cross_product_whatever_is_queried(search):
    source = f"{TYPES}rel hit(a, b, s) = {search}\nrel out(a, b, s) = hit(a, b, s)"
    assert "knn_join" in str(neurodl.compile(source).plan())
    actual = run_program(source, FACTS)
    with disable_pass(plan_knn_joins):
        assert actual == run_program(source, {name: rows[::-1] for name, rows in FACTS.items()})
    key = actual[-1][0]
    for constraint in (f"a == {key}", f"a >= {key}"):
        assert run_program(f"{source} and {constraint}", FACTS) == [row for row in actual if row[0] == key]


def test_branches_that_are_no_cross_product_keep_their_pairs():
    body = "(ours(a, 0, x) and theirs(b, 0, y)) or (ours(a, 1, x) and theirs(b, 1, y))"
    rows = run_program(f"{TYPES}rel out(a, b) = (_, b) := text_search<2>[b](x, y: {body})", FACTS)
    assert rows
    assert all(a % 3 == b % 4 for a, b in rows)


@pytest.mark.parametrize("options", [{"iter_limit": 1}, {"provenance": "addmultprob"}])
def test_search_uses_the_join_when_results_depend_on_rounds(options):
    source = f"{TYPES}rel out(a, b, s) = {SEARCHES[-2]}"
    program = neurodl.compile(source, **options)
    assert "knn_join" in str(program.plan())
    assert list(program.run(FACTS)["out"]) == run_program(source, FACTS)


def test_search_among_equal_texts_builds_no_cross_product(monkeypatch):
    sizes, join = [], knn_join.evaluate_knn_join

    def record_size(*arguments):
        sizes.append((table := join(*arguments)).size)
        return table

    monkeypatch.setattr(knn_join, "evaluate_knn_join", record_size)
    rows = [(n, 0, "red scarf") for n in reversed(range(100))]
    actual = run_program(f"{TYPES}rel out(a, b, s) = {SEARCHES[0]}", {"ours": rows, "theirs": rows})
    assert actual == [(a, b, 1) for a in range(100) for b in range(3)]
    assert 300 <= sum(sizes) <= 400


@pytest.mark.parametrize("seed", range(12))
def test_matching_is_optimal_and_independent_of_order_and_other_groups(seed):
    rng, size = random.Random(seed), [3, 12, 40][seed % 3]
    draw_weight = [lambda: 1.0, lambda: float(rng.randrange(-1, 4)), rng.random, lambda: rng.expovariate(1e-9)][
        seed % 4
    ]
    rows = [
        (rng.randrange(2), str(rng.randrange(size)), str(rng.randrange(size)), draw_weight()) for _ in range(size * 7)
    ]
    source = f"{SCORE_TYPE}{MATCHING}query out"
    actual = run_program(source, {"score": rows})
    assert set(actual) <= set(rows)
    for group in range(2):
        edges, matched = ([row for row in table if row[0] == group] for table in (rows, actual))
        assert len({row[1] for row in matched}) == len({row[2] for row in matched}) == len(matched)
        weights = np.zeros((size, size))
        for _, a, b, weight in edges:
            weights[int(a), int(b)] = max(weights[int(a), int(b)], weight)
        optimum = weights[linear_sum_assignment(weights, maximize=True)].sum()
        assert sum(row[3] for row in matched) == pytest.approx(optimum, rel=1e-12)
        assert run_program(source, {"score": edges[::-1]}) == matched


def test_an_infinite_weight_is_an_error():
    with pytest.raises(neurodl.DataError, match="is infinite"):
        run_program(SCORE_TYPE + MATCHING, {"score": [(0, "a", "b", float("inf"))]})
