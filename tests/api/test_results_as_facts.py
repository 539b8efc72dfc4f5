"""Uncertain rows of one run as the facts of another."""

import pickle

import pytest

import neurodl
from neurodl import Facts

PETS = 'rel pet = {0.5::"cat"; 0.5::"dog"}'
COMBINATIONS = neurodl.compile("""
    type a(String), b(String)
    rel both() = a("cat") and a("dog")
    rel either() = a(_)
    rel crossed() = a("cat") and b("dog")
""")


def derive_relation(source, name="pet", **options):
    return neurodl.compile(source).run(**options)[name]


def get_probability(name, facts, **options):
    return COMBINATIONS.run(facts, **options)[name].probabilities().get((), 0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda relation: relation,
        lambda relation: relation[:],
        lambda relation: relation[::-1][:2],
        lambda relation: relation[:1] + relation[1:],
        lambda relation: pickle.loads(pickle.dumps(relation)),
        lambda relation: pickle.loads(pickle.dumps(relation[:])),
    ],
)
def test_an_exclusion_group_is_kept(convert):
    facts = {"a": convert(derive_relation(PETS))}
    assert get_probability("both", facts) == 0
    assert get_probability("either", facts) == 1


def test_a_slice_keeps_its_probabilities():
    rows = derive_relation('rel pet = {0.5::"cat"; 0.25::"dog"; 0.125::"ant"}')[1:]
    assert rows == [("cat",), ("dog",)]
    assert COMBINATIONS.run({"a": rows})["a"].probabilities() == {("cat",): 0.5, ("dog",): 0.25}
    assert get_probability("either", {"a": rows}) == 0.75


def test_a_slice_cannot_be_mixed_with_other_rows():
    rows = derive_relation(PETS)[:1]
    rows.append(("owl",))
    with pytest.raises(neurodl.DataError, match="mix a slice"):
        COMBINATIONS.run({"a": rows})


@pytest.mark.parametrize("provenance", ["exact", "sample"])
def test_derived_rows_that_exclude_one_another(provenance):
    source = "rel on = {0.5::(1, 1), 0.5::(1, 2), 0.5::(2, 1)}  rel n(k, c) = c := count(x: on(k, x))"
    counts = derive_relation(source, "n", provenance=provenance)
    program = neurodl.compile("rel same() = n(1, 1) and n(1, 2)  rel other() = n(1, 2) and n(2, 1)")
    result = program.run({"n": counts})
    assert len(result["same"]) == 0
    assert result["other"].probabilities() == {(): pytest.approx(0.125, abs=0.02)}


def test_independent_derived_rows_stay_independent():
    source = 'rel seen = {0.5::("cat", 1), 0.5::("cat", 2), 0.5::("dog", 1), ("ant", 1)}  rel pet(p) = seen(p, _)'
    assert get_probability("both", {"a": derive_relation(source)}) == 0.375


def test_rows_below_the_threshold_leave_the_rest_aligned():
    pets = derive_relation('rel pet = {0.01::"ant"}  rel pet = {0.5::"dog"; 0.25::"cat"}', min_probability=0.1)
    assert get_probability("either", {"a": pets}) == 0.75


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ('rel 0.25::open()  rel pet("cat") = open()  rel pet("dog") = open()', {}),
        ('rel pet = {0.5::"cat", 0.5::"dog"}  rel some() = pet(_)  evidence some()', {}),
        (PETS, {"provenance": "topkproofs"}),
    ],
)
def test_other_dependence_is_rejected_unless_wrapped(source, options):
    pets = derive_relation(source, **options)
    with pytest.raises(neurodl.DataError, match=r"(?s)`a` are uncertain rows.*neurodl\.Facts"):
        COMBINATIONS.run({"a": pets})
    cat, dog = pets.probabilities().values()
    assert get_probability("both", {"a": Facts(pets)}) == pytest.approx(cat * dog)
    assert get_probability("either", {"a": pets[:1]}) == pytest.approx(cat)
    assert get_probability("both", {"a": pets}, provenance="minmaxprob") == min(cat, dog)


def test_dependence_between_two_inputs_is_rejected():
    pets = derive_relation(PETS)
    with pytest.raises(neurodl.DataError, match="`a` and `b`"):
        COMBINATIONS.run({"a": pets[:1], "b": pets[1:]})
    assert get_probability("crossed", {"a": pets, "b": derive_relation(PETS)}) == 0.25
    independent = derive_relation('rel pet = {0.5::"cat", 0.5::"dog"}')
    assert get_probability("crossed", {"a": independent[:1], "b": independent[1:]}) == 0.25
