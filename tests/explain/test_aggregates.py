"""Below an aggregate, `why` shows the most probable input tuples first, each with its most probable derivation."""

import pytest

import neurodl

BIRDS = """rel seen = {0.001::"bittern"; 0.999::"peacock"}
rel is_a = {("bittern", "bird"), ("peacock", "bird")}
"""
BODY = "seen(v) and is_a(v, c)"
VOTES = """type label(i32, String)
rel volume(t, n) = n := count(i: label(i, t))
rel busiest(t) = t := argmax[t](n: volume(t, n))
rel best(t, n) = (t, n) := max[t](n: volume(t, n))
rel beats(a, b) = volume(a, n) and volume(b, m) and n > m
rel position(t, r) = r := count(o: beats(o, t) where t: label(_, t))
""" + "\n".join(
    f'rel label = {{{probability}::({index}, "billing"); {1 - probability:.2f}::({index}, "delivery")}}'
    for index, probability in enumerate([0.01] * 8 + [0.99] * 12)
)


def explain_fact(source, fact, **options):
    return neurodl.compile(source, quiet=True, **options).run().why(fact)


def list_texts(explanation, relation):
    return [step.text for step in explanation.proofs[0].steps if step.relation == relation]


@pytest.mark.parametrize("provenance", ["exact", "topkproofs", "minmaxprob"])
@pytest.mark.parametrize(
    "aggregate",
    [
        *(f"k := {name}(c: {BODY})" for name in ("top<1>", "unique", "uniform<1>", "categorical<1>")),
        *(f"k := {name}(c: {BODY})" for name in ("max", "min", "count!", "normalize", "string_join!")),
        *(f"(_, k) := {name}(c: {BODY})" for name in ("rank", "sort", "enumerate", "probability")),
        f"k := argmax[c](n: {BODY} and n == 1)",
        f"k := exists!(v, c: {BODY})",
    ],
)
def test_most_probable_derivation_comes_first(aggregate, provenance):
    explanation = explain_fact(f"{BIRDS} rel shelf(k) = {aggregate}", "shelf(_)", provenance=provenance)
    assert list_texts(explanation, "seen")[0] == 'seen("peacock")'


def test_member_proof_does_not_join_exclusive_facts():
    source = """rel die = {0.5::1; 0.4::2; 0.1::3}
    rel low() = die(1) or die(3)  rel high() = die(2) or die(3)
    rel kept(x) = x := top<1>(y: low() and high() and y == 7)"""
    assert set(list_texts(explain_fact(source, "kept(7)"), "die")) == {"die(3)"}


@pytest.mark.parametrize(
    ("aggregate", "fact", "expected"),
    [
        ("p := argmax[q](s: score(q, s)) and i == 0", 'r(0, "a")', 'score("a", 9)'),
        ("(i, p) := argsort[q](s: score(q, s))", 'r(2, "a")', 'score("a", 1)'),
    ],
)
def test_omitted_value_is_the_one_that_decides(aggregate, fact, expected):
    source = f'rel score = {{("a", 1), ("a", 9), ("b", 5)}}  rel r(i, p) = {aggregate}'
    assert list_texts(explain_fact(source, fact), "score") == [expected]


@pytest.mark.parametrize(
    "fact", ['busiest("billing")', 'best("billing", _)', 'beats("billing", "delivery")', 'position("delivery", 1)']
)
def test_ranking_by_an_uncertain_count_fits_one_screen(fact):
    explanation = explain_fact(VOTES, fact)
    assert list_texts(explanation, "volume")[0] == 'volume("billing", 12)'
    assert len(explanation.influences) == 5
    assert len(str(explanation).splitlines()) <= 30


def test_count_of_zero_lists_no_member():
    source = "rel vote = {0.1::1, 0.2::2}  rel total = count(v: vote(v))"
    assert list_texts(explain_fact(source, "total(0)"), "vote") == []
    assert list_texts(explain_fact(source, "total(1)"), "vote") == ["vote(2)"]
