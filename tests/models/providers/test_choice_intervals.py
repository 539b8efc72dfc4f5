"""A choice whose probability the server does not list has an interval, and so has what derives from it."""

import random

import pytest
from pytest import approx

import neurodl
from neurodl.testing import FakeModel
from tests.models.programs import get_probabilities, run_program

PETS = 'choices = ["cat", "dog", "eel", "fox"]'
DECLARATIONS = f"""
    @gpt("{{{{x}}}} is a {{{{y}}}}", {PETS}) type f(bound x: String, y: String)
    rel item = {{"a", "b", "c"}}
    rel pet(x, y) = item(x) and f(x, y)
    rel 0.5::coin()
"""
LISTED_PROBABILITIES = {"cat": 0.6, "dog": 0.3}


@pytest.fixture(autouse=True)
def list_two_choices(server):
    server.set_replies(server.build_completion("cat", tokens=[LISTED_PROBABILITIES]))


def run_rules(rules, model="openai:m", **options):
    return neurodl.compile(f"{DECLARATIONS} {rules} query out", model=model, **options).run(quiet=True)["out"]


def assert_bounds(actual, expected):
    assert actual == {row: approx(bounds, abs=1e-9) for row, bounds in expected.items()}


def test_interval_is_the_same_on_a_warm_cache(server):
    expected = {("cat",): (0.6, 2 / 3), ("dog",): (0.3, 1 / 3), ("eel",): (0, 0.1), ("fox",): (0, 0.1)}
    for _ in range(2):
        assert_bounds(run_program("y: String", PETS)["out"].bounds(), expected)
    assert len(server.requests) == 1


def test_unlisted_no_or_unknown_gives_interval(server):
    assert_bounds(
        run_program("y: String", 'choices = ["cat", "dog"], optional = true')["out"].bounds(),
        {("cat",): (0.6, 2 / 3), ("dog",): (0.3, 1 / 3)},
    )
    server.set_replies(server.build_completion("Yes", tokens=[{"Yes": 0.8, "Sure": 0.1}]))
    assert_bounds(run_program("", prompt="Is {{x}} salty?")["out"].bounds(), {(): (8 / 9, 1)})


def test_list_that_sums_to_one_is_exact(server):
    server.set_replies(server.build_completion("cat", tokens=[{"cat": 0.9, "dog": 0.1}]))
    assert get_probabilities("y: String", PETS) == approx({("cat",): 0.9, ("dog",): 0.1})


def test_unresolved_tie_affects_only_its_members(server):
    server.set_replies(server.build_completion("fee", tokens=[{"fee": 0.97, "card": 0.03}]))
    bounds = run_program("y: String", 'choices = ["card_lost", "card_late", "fee"]')["out"].bounds()
    assert_bounds(bounds, {("fee",): (0.97, 0.97), ("card_lost",): (0, 0.03), ("card_late",): (0, 0.03)})
    assert bounds["fee",][0] == bounds["fee",][1]


def test_two_closed_columns(server):
    tokens = [{'{"y": "': 1}, LISTED_PROBABILITIES, {'", "z":': 1}, {" true": 0.5, " false": 0.5}, {"}": 1}]
    server.set_replies(server.build_completion({"y": "cat", "z": True}, tokens=tokens))
    bounds = run_program("y: String, z: bool", PETS)["out"].bounds()
    assert bounds["cat", True] == approx((0.3, 1 / 3)) and bounds["eel", False] == approx((0, 0.1), abs=1e-9)


def test_decide_needs_no_interval():
    assert get_probabilities("y: String", f"{PETS}, decide = true") == {("cat",): 1}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ('rel out() = not pet("a", "eel")', (0.9, 1)),
        ('rel out() = pet("a", "eel") and coin()', (0, 0.05)),
        ('rel out() = pet("a", "eel") or pet("a", "fox")', (0, 0.1)),
        ('rel out() = pet(_, "cat")', (1 - 0.4**3, 1 - 1 / 27)),
        ('rel out() = pet("a", _)', (1, 1)),
        ('rel out() = coin()  evidence pet("a", "eel")', (0.5, 0.5)),
    ],
)
def test_bounds_of_simple_rules_are_tight(rules, expected):
    assert_bounds(run_rules(rules).bounds(), {(): expected})


@pytest.mark.parametrize(
    "rules",
    [
        'rel out(x) = pet(x, "cat") and not pet("b", "eel") or coin() and pet(x, "fox")',
        "rel out(x, z) = pet(x, y) and pet(z, y) and x != z",
        'rel out("a") = coin()  rel out(z) = out(x) and pet(x, y) and pet(z, y)',
        'rel out(y, n) = n := count(x: pet(x, y) where y: pet("a", y))',
        'rel n = count(x: pet(x, "cat"))  rel out() = n(k) and k > 1 and not pet("a", "dog")',
        'rel seen() = pet("a", "eel") or coin()  rel out(y) = pet("a", y)  evidence seen()',
        'rel seen() = pet("a", "dog") or coin()  rel out() = coin()  evidence seen()',
        'rel n = count(x: pet(x, "cat"))  rel out(x, y) = pet(x, y)  evidence n(2)',
    ],
)
def test_bounds_hold_for_every_completion_of_the_list(rules):
    bounds, generator = run_rules(rules).bounds(), random.Random(0)
    assert any(0 < upper - lower < 0.7 for lower, upper in bounds.values())
    completions = [{}, {"eel": 0.1}, {"fox": 0.1}, {"eel": 0.02, "fox": 0.05}]
    for _ in range(12):
        model = FakeModel({item: LISTED_PROBABILITIES | generator.choice(completions) for item in "abc"})
        probabilities = run_rules(rules, model).probabilities()
        assert probabilities.keys() <= bounds.keys()
        for row, (lower, upper) in bounds.items():
            assert lower <= probabilities.get(row, 0) <= upper


@pytest.mark.parametrize("provenance", ["sample", "minmaxprob"])
def test_other_provenances_report_that_they_use_estimates(provenance):
    with pytest.warns(neurodl.NeurodlWarning, match="uses estimates"):
        result = run_program("y: String", PETS, provenance=provenance, quiet=False)
    assert result["out"].probabilities()["cat",] == approx(0.62, abs=0.03)


def test_explanation_has_the_interval():
    result = neurodl.compile(f'{DECLARATIONS} rel out() = pet("a", "cat") and coin()', model="openai:m").run()
    explanation = result.why("out()")
    assert (explanation.lower, explanation.upper) == approx((0.3, 1 / 3)) and explanation.proofs


def test_count_per_choice_over_many_rows_has_narrow_bounds(server):
    server.set_replies(server.build_completion("cat", tokens=[{"cat": 0.7, "dog": 0.29999}]))
    rules = "rel item(i as String) = i in 0..100  rel out(y, n) = n := count(x: pet(x, y))"
    assert max(upper - lower for lower, upper in run_rules(rules).bounds().values()) == approx(103e-5, rel=0.01)


def test_ranking_uses_the_lower_bound():
    assert list(run_rules('rel out(y) = y := top<1>(y: pet("a", y))')) == [("cat",)]


@pytest.mark.parametrize(
    "rules",
    [
        'rel out(y) = (p, y) := probability(y: pet("a", y)) and p >= 0.5',
        'rel out(y) = y := normalize(y: pet("a", y) and y == "cat")',
    ],
)
@pytest.mark.parametrize("is_negligible", [True, False])
def test_computing_with_probabilities_needs_a_negligible_interval(server, rules, is_negligible):
    if not is_negligible:
        with pytest.raises(neurodl.Error, match="only bounds"):
            run_rules(rules)
        return
    server.set_replies(server.build_completion("cat", tokens=[{"cat": 0.7, "dog": 0.29999}]))
    with pytest.warns(neurodl.NeurodlWarning, match="lower bounds"):
        result = neurodl.compile(DECLARATIONS + rules, model="openai:m").run(quiet=False)
    assert list(result["out"]) == [("cat",)]
