"""A kNN join gives the same results as the cross product that it replaces."""

import numpy as np
import pytest

import neurodl
from neurodl.compiler.planner.optional.knn_join import plan_knn_joins
from neurodl.evaluator.operators import knn_join
from neurodl.testing import FakeModel
from tests.compiler.planner.passes import disable_pass

TYPES = "type ours(id: i32, shelf: i32, x: Tensor), theirs(id: i32, shelf: i32, y: Tensor)\nquery out\n"
PAIR = "ours(a, _, x) and theirs(b, _, y)"
SOFT = "soft_eq<Tensor>(x, y)"
RULES = [
    f"rel out(a, b, s) = (s, b) := nearest<3>[b](x, y: {PAIR})",
    f"rel out(a, b, s) = (s, a) := nearest<2>[a](x, y: {PAIR})",
    f"rel out(a, b, s) = (s, a, b) := nearest<7>[a, b](x, y: {PAIR} and a < b)",
    f"rel out(a, s) = s := nearest<4>(x, y: {PAIR} and b != a)",
    f"rel out(a, b, s) = (s, b) := nearest<0>[b](x, y: {PAIR})",
    f"rel out(a, b, s) = (s, b) := nearest<500>[b](x, y: {PAIR} and b >= a)",
    f"rel out(a, b, s) = (s, b) := nearest<3>[b](x, y: {PAIR} and a > 1000)",
    f"rel all(a, b) = (_, b) := nearest<3>[b](x, y: {PAIR})\nrel out(b) = all(4, b)",
    f"rel all(a, b) = (_, b) := nearest<3>[b](x, y: {PAIR})\nrel out(0)\nrel out(b) = out(a) and all(a, b)",
    "rel out(a, b, s) = (s, b) := nearest<2>[b](x, y: ours(a, c, x) and theirs(b, c, y) and a != b)",
    "rel out(a, c, b, s) = (s, b) := nearest<2>[b](x, y: ours(a, _, x) and theirs(b, c, y))",
    "rel out(c, b, s) = (s, b) := nearest<3>[b](x, y: ours(_, c, x) and (theirs(b, _, y) or ours(b, 1, y)))",
    f"rel out(a, b) = b := top<3>(b: {PAIR} and {SOFT})",
    f"rel out(a, b) = b := unique(b: {PAIR} and {SOFT} and a != b where a: ours(a, 0, _))",
    f"rel out(a, b) = (a, b) := top<5>(a, b: {PAIR} and soft_eq<Tensor>(x + 1.0, y))",
    f"rel out(a, c) = c := top<2>(c: ours(a, _, x) and theirs(_, c, y) and {SOFT})",
    f"rel out(c, b) = b := top<2>(b: ours(_, c, x) and theirs(b, _, y) and {SOFT})",
    f"rel out(a, b) = b := top<2>(b: ours(a, c, x) and theirs(b, c, y) and {SOFT})",
]


def generate_rows(seed, count):
    """Return vectors with few distinct directions, which causes many ties, and one all-zero vector."""
    generator = np.random.default_rng(seed)
    vectors = [*generator.integers(-2, 3, (count, 3)).astype(np.float32), np.zeros(3)]
    return [(number, number % 3, vector) for number, vector in enumerate(vectors)]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name, value in (("BLOCK_ROWS", 5), ("BLOCK_CELLS", 90), ("MIN_PRODUCT_PAIRS", 4)):
        monkeypatch.setattr(knn_join, name, value)


def assert_matches_cross_product(source, facts, **options):
    actual = neurodl.compile(source, quiet=True, **options).run(facts)["out"].probabilities()
    with disable_pass(plan_knn_joins):
        expected = neurodl.compile(source, quiet=True, **options).run(facts)["out"].probabilities()
    assert actual == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("uncertain", [(), ("theirs",), ("ours", "theirs")])
def test_results_match_the_cross_product(rule, uncertain):
    facts = {"ours": generate_rows(1, 6), "theirs": generate_rows(2, 60)}
    for name in uncertain:
        weights = np.random.default_rng(3).choice([0, 0.25, 1], len(facts[name]))
        facts[name] = neurodl.Facts(facts[name], weights)
    assert_matches_cross_product(TYPES + rule, facts)


@pytest.mark.parametrize("provenance", ["minmaxprob", "topkproofs"])
def test_results_match_under_other_provenances(provenance):
    assert_matches_cross_product(
        TYPES + RULES[12], {"ours": generate_rows(1, 6), "theirs": generate_rows(2, 60)}, provenance=provenance
    )


@pytest.mark.parametrize("rule", [RULES[index] for index in (0, 2, 9, 12, 17)])
@pytest.mark.parametrize("row_count", [1, 60])
def test_unequal_shapes_are_an_error(rule, row_count):
    facts = {"ours": generate_rows(1, 6), "theirs": [*generate_rows(2, row_count), (99, 0, np.ones(4))]}
    with pytest.raises(neurodl.DataError, match=r"different shapes, \(3,\) and \(4,\)"):
        neurodl.compile(TYPES + rule).run(facts)


def test_shapes_may_differ_between_groups_that_are_never_compared():
    vectors = [(1, 0, np.ones(3)), (2, 0, np.ones(3)), (3, 1, np.ones(4)), (4, 1, np.ones(4))]
    result = neurodl.compile(TYPES + RULES[9]).run({"ours": vectors, "theirs": vectors})
    assert [row[:2] for row in result["out"]] == [(1, 2), (2, 1), (3, 4), (4, 3)]


def test_differences_below_float32_precision_affect_the_order():
    generator = np.random.default_rng(4)
    centre = generator.normal(size=40)
    right_rows = [(n, 0, centre + generator.normal(size=40) * 1e-8) for n in range(80)]
    assert_matches_cross_product(TYPES + RULES[0], {"ours": [(0, 0, generator.normal(size=40))], "theirs": right_rows})


@pytest.mark.parametrize("rule", [RULES[rule_index] for rule_index in (0, 1, 2, 9, 10, 12, 17)])
def test_no_cross_product_is_built(monkeypatch, rule):
    sizes, join = [], knn_join.evaluate_knn_join

    def record_size(*arguments):
        table = join(*arguments)
        sizes.append(table.size)
        return table

    monkeypatch.setattr(knn_join, "evaluate_knn_join", record_size)
    vectors = np.random.default_rng(5).normal(size=(2, 150, 8))
    left_rows, right_rows = ([(n, n % 2, vector) for n, vector in enumerate(side)] for side in vectors)
    neurodl.compile(TYPES + rule).run({"ours": left_rows, "theirs": right_rows})
    assert 0 < sum(sizes) < 150 * 8


def test_only_the_texts_that_a_query_needs_are_embedded():
    fake = FakeModel(lambda text: [len(text), 1])
    source = """@embed type $v(String) -> Tensor
        rel asked = {(1, "aa"), (1, "unasked")}
        rel stock = {(1, "bbb"), (1, "bbbbbbbb"), (2, "elsewhere")}
        rel near(q, d) = (_, d) := nearest<1>[d](x, y: asked(c, q) and stock(c, d) and x == $v(q) and y == $v(d))
        rel out(d) = near("aa", d)
        query out"""
    assert list(neurodl.compile(source, model={"v": fake}).run()["out"]) == [("bbb",)]
    assert sorted(call.inputs[0] for call in fake.calls) == ["aa", "bbb", "bbbbbbbb"]


def test_a_neighbour_can_be_explained():
    result = neurodl.compile(TYPES + RULES[12]).run({"ours": generate_rows(1, 6), "theirs": generate_rows(2, 60)})
    assert "theirs(" in str(result.why("out({}, {})".format(*next(iter(result["out"])))))
