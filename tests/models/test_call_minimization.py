"""A filter reduces the number of model calls, wherever in the program it is written."""

import pytest

import neurodl
from neurodl.testing import FakeModel

PARCELS = """
    @gpt("Weight of {{x}}: {{y}}") type weigh(bound x: String, free y: i32)
    @gpt("Sender of {{x}}: {{y}}") type sender(bound x: String, free y: String)
    @gpt("Class of {{x}}: {{y}}", choices = ["post", "freight"]) type sort(bound x: String, free y: String)
    @gpt("Depot of {{x}}: {{y}}") type depot(bound x: String, free y: String)
    rel parcel = {(1, "p1"), (2, "p2"), (3, "p3"), (4, "p4"), (5, "p5")}
    rel urgent = {1, 2}
    rel weight(i, w) = parcel(i, p) and weigh(p, w)
    query out
"""
PAIRS = """
    rel match = {(1, 3, "p1"), (2, 2, "p2"), (3, 4, "p3")}
    rel pair(i, j, w) = match(i, j, p) and weigh(p, w)
"""
ROUTES = "rel via(i, d) = parcel(i, p) and depot(p, d) rel"
HEAVY = '$gpt("Weight of " + p) == "20"'


def answer_prompt(prompt):
    question, number = prompt.split()[0], int(prompt.split()[2][1])
    if question == "Depot":
        return f"d{number}"
    return {"Weight": str(10 * number), "Sender": "Ida", "Class": {"post": 0.75, "freight": 0.25}}[question]


@pytest.mark.parametrize(
    ("rules", "expected_calls", "expected_rows"),
    [
        ("rel out(i, m) = m := max(w: weight(i, w)) and i < 3", 2, [(1, 10), (2, 20)]),
        ("rel out(i, n) = n := count(w: weight(i, w) where i: urgent(i))", 2, [(1, 1), (2, 1)]),
        ("rel out(i, n) = n := count(w: weight(i, w) where i: parcel(i, _)) and i > 4", 1, [(5, 1)]),
        (
            "rel out(i) = (q, c) := probability(c: parcel(i, p) and sort(p, c)) and q > 0.5 and not urgent(i)",
            3,
            [(3,), (4,), (5,)],
        ),
        (
            "rel out(i, c) = (q, i, c) := probability(i, c: parcel(i, p) and sort(p, c)) and q > 0.5 and urgent(i)",
            2,
            [(1, "post"), (2, "post")],
        ),
        ("rel out(i, w) = weight(i, w) and not urgent(1)", 0, []),
        ("rel out(w) = weight(_, w) and urgent(2) and w < 20", 5, [(10,)]),
        ("rel out(s) = parcel(_, p) and sender(p, s) and weigh(p, w) and w < 20", 6, [("Ida",)]),
        ("rel out(c) = parcel(_, p) and sort(p, c) and weigh(p, 10)", 6, [("freight",), ("post",)]),
        ("rel out(i) = parcel(i, p) and (i < 2 or i == 4 or weigh(p, 20))", 3, [(1,), (2,), (4,)]),
        ("rel out(i) = parcel(i, _) and (weight(i, 30) or urgent(i))", 3, [(1,), (2,), (3,)]),
        ("rel out(i) = parcel(i, p) and (urgent(i) implies weigh(p, 10))", 2, [(1,), (3,), (4,), (5,)]),
        ("rel out(i) = parcel(i, p) and (9 / (i - 1) > 2 or weigh(p, 10))", 2, [(1,), (2,), (3,), (4,)]),
        ("rel 0.0::out(i, w) = weight(i, w)", 0, []),
        ("rel rate = {(1, 0.0), (2, 0.5)} rel r::out(w) = rate(i, r) and weight(i, w)", 1, [(20,)]),
        (f"{PAIRS} rel out(i) = pair(i, i, _)", 1, [(2,)]),
        (f"{PAIRS} rel out(i) = pair(i, i, _) or pair(1, i, _)", 2, [(2,), (3,)]),
        (f"{ROUTES} via(i, e) = via(i, d) and depot(d, e) rel out(d) = via(i, d) and i * 2 > 9", 2, [("d5",)]),
        (
            "rel leg(p, d) = parcel(_, p) and depot(p, d)"
            "rel leg(p, e) = parcel(_, p) and depot(p, d) and leg(d, e)"
            'rel out(d) = leg(p, d) and $string_upper(p) == "P3"',
            1,
            [("d3",)],
        ),
        (f"rel out(i) = parcel(i, p) and (i < 3 && {HEAVY}) == true", 2, [(2,)]),
        (f"rel out(i) = parcel(i, p) and weigh(p, _) and !({HEAVY} || i > 1)", 2, [(1,)]),
        (f"rel out(i, {HEAVY} || i > 3) = parcel(i, p) and i > 2", 1, [(3, False), (4, True), (5, True)]),
        (f"rel out(i) = parcel(i, p) and (if i < 3 then {HEAVY} else false) == true", 2, [(2,)]),
    ],
)
def test_filter_reduces_call_count(rules, expected_calls, expected_rows):
    model = FakeModel(answer_prompt)
    result = neurodl.compile(PARCELS + rules, model=model, quiet=True).run()
    assert list(result["out"]) == expected_rows
    assert len(model.calls) == expected_calls


@pytest.mark.parametrize("provenance", ["exact", "minmaxprob"])
def test_uncertain_branch_does_not_skip_calls(provenance):
    source = f"{PARCELS} rel 0.75::known(1) rel out() = parcel(1, p) and (known(1) or weigh(p, 10))"
    result = neurodl.compile(source, model=FakeModel(answer_prompt), provenance=provenance).run()
    assert result["out"].probabilities() == {(): 1.0}


@pytest.mark.parametrize("test", [f"({HEAVY} || i > 0) == true", "(parcel(i, _) or weigh(p, 20))"])
def test_explanation_makes_no_additional_calls(test):
    model = FakeModel(answer_prompt)
    source = f"{PARCELS} rel out(i) = parcel(i, p) and {test}"
    assert neurodl.compile(source, model=model).run().why("out(2)").proofs
    assert not model.calls


def test_zero_tag_skips_calls_only_if_it_is_probability():
    program = neurodl.compile(f"{PARCELS} rel 0::out(w) = weight(1, w)", model=FakeModel(answer_prompt))
    assert [len(program.run(provenance=name)["out"]) for name in ("exact", "tropical", "unit")] == [0, 1, 1]


def test_no_entity_is_created_for_rejected_row():
    source = f"""{PARCELS}
        type Load = Empty() | Crate(i32)
        rel light(new Crate(i)) = parcel(i, p) and weigh(p, 10)
        rel out(i) = light(c) and case c is Crate(i)
        rel out(i) = case c is Crate(i)
    """
    assert list(neurodl.compile(source, model=FakeModel(answer_prompt)).run()["out"]) == [(1,)]
