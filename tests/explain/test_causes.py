"""`why` traces a fact that does not hold to the inputs that cause that."""

import json
import re

import pytest

import neurodl
from neurodl.explain.why_not import cause_search
from neurodl.testing import FakeModel

ACCESS = """type member(String, String)
rel member = {("ann", "ops"), ("bo", "ops"), ("cy", "hr")}
rel grant = {("ops", "plan"), ("team9", "plan")}
rel frozen = {"team9"}  rel flagged = {"bo"}  rel appeal = {("ann", 1)}
rel cleared(u) = appeal(u, _)
rel blocked(u) = flagged(u) and not cleared(u)
rel gives(g, d) = grant(g, d) and not frozen(g)
rel shared(u, d) = member(u, g) and gives(g, d) and not blocked(u)
rel can(u, d) = member(u, _) and shared(u, d)
rel denied(u) = member(u, _) and not can(u, "plan")
rel trusted(u) = member(u, _) and forall(g: member(u, g) implies not frozen(g))
rel active(u) = n := count(d: shared(u, d) where u: member(u, _)) and n > 0
"""
MANY_GROUPS = {"member": [("di", f"team{index}") for index in range(10)]}
RECURSIONS = [
    "rel reach(a, c) = link(a, b) and reach(b, c)",
    "rel reach(a, c) = reach(a, b) and link(b, c)",
    "rel reach(a, c) = reach(a, b) and reach(b, c)",
]


def explain_fact(source, fact, facts=None, **options):
    return neurodl.compile(source, quiet=True, **options).run(facts).why(fact)


def list_inputs(explanation):
    """Return the attempts of the stops with no cause, and the facts in the proofs of causes."""
    inputs = set()
    for stop in explanation.stops:
        inputs.update(() if stop.causes else stop.attempts)
    for cause in [*explanation.causes, *(cause for stop in explanation.stops for cause in stop.causes)]:
        inputs.update(step.text for proof in cause.proofs for step in proof.steps if step.kind == "fact")
        inputs.update(list_inputs(cause))
    return inputs


@pytest.mark.parametrize("provenance", ["exact", "unit", "minmaxprob"])
@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        ('can("bo", "plan")', {'flagged("bo")', 'appeal("bo", _)'}),
        ('can("cy", "plan")', {'grant("hr", "plan")'}),
        ('can("di", "plan")', {'grant("team0", "plan")', 'frozen("team9")'}),
        ('denied("cy")', {'grant("hr", "plan")'}),
        ('trusted("di")', {'frozen("team9")'}),
        ('active("cy")', {'grant("hr", d)'}),
    ],
)
def test_a_missing_fact_is_traced_to_its_inputs(fact, expected, provenance):
    explanation = explain_fact(ACCESS, fact, MANY_GROUPS, provenance=provenance)
    assert list_inputs(explanation) == expected
    assert "#" not in str(explanation) and len(str(explanation).splitlines()) < 30


def test_every_format_has_the_causes():
    explanation = explain_fact(ACCESS, 'can("bo", "plan")')
    [shared] = json.loads(explanation.render("json"))["stops"][0]["causes"]
    [blocked] = shared["stops"][0]["causes"]
    assert (shared["holds"], blocked["holds"], blocked["fact"]) == (False, True, 'blocked("bo")')
    assert blocked["causes"][0]["fact"] == 'cleared("bo")'
    assert "flagged(&#34;bo&#34;)" in explanation._repr_html_()
    dot = explanation.render("dot")
    nodes = re.findall(r"^ *(\w+) \[label", dot, flags=re.MULTILINE)
    assert len(nodes) == len(set(nodes)) and r"flagged(\"bo\")" in dot
    assert {name for edge in re.findall(r"(\w+) -> (\w+)", dot) for name in edge} == set(nodes)


@pytest.mark.parametrize("rule", RECURSIONS)
def test_long_recursion_ends_at_the_missing_link(rule):
    links = [(index, index + 1) for index in range(80) if index != 60]
    source = f"type link(i32, i32)  rel reach(a, b) = link(a, b)  {rule}"
    explanation = explain_fact(source, "reach(0, 61)", {"link": links})
    assert len(str(explanation).splitlines()) < 60
    assert any(text.startswith(("link(60, ", "link(1, 61)")) for text in list_inputs(explanation))


def test_recursion_shows_a_failing_negation_far_from_its_start():
    source = """type link(i32, i32)  rel closed = {300}
    rel reach(a, b) = link(a, b)
    rel reach(a, c) = link(a, b) and not closed(b) and reach(b, c)"""
    links = [(index, index + 1) for index in range(500)]
    assert "closed(300)" in list_inputs(explain_fact(source, "reach(0, 400)", {"link": links}))


@pytest.mark.parametrize(
    ("source", "fact"),
    [
        ("rel n(0)  rel n(x + 1) = n(x) and x < 5", "n(-1)"),
        (
            "rel link(a, b) = a in 0..40 and b in 0..40  "
            "rel r(a, b) = link(a, b)  rel r(a, c) = link(a, b) and r(b, c)",
            "r(0, 99)",
        ),
        ("rel e(i, i + 1) = i in 0..500  rel r(0)  rel r(b) = r(a) and e(a, b)  rel ok() = not r(500)", "ok()"),
    ],
    ids=["infinite regress", "dense cycles", "long proof"],
)
def test_explanation_size_is_bounded(source, fact):
    explanation = explain_fact(source, fact)
    assert explanation.stops[-1].causes and len(str(explanation).splitlines()) < 60


def test_timeout_keeps_the_verdict(monkeypatch):
    monkeypatch.setattr(cause_search, "_TIMEOUT_SECONDS", -1000)
    explanation = explain_fact(ACCESS, 'can("bo", "plan")')
    assert explanation.stops[0].attempts == ['shared("bo", "plan")']
    assert "time limit" in explanation.notes[0]


def test_cause_search_calls_the_model_only_for_the_fact():
    source = """@gpt("{{text}} is about {{topic}}") type about(bound text: String, topic: String)
    type note(i32, String)
    rel filed(i, topic) = note(i, text) and about(text, topic)
    rel urgent(i) = filed(i, "fire")  query note"""
    model = FakeModel(lambda text: "fees")
    explanation = explain_fact(source, "urgent(3)", {"note": [(n, f"text {n}") for n in range(9)]}, model=model)
    assert list_inputs(explanation) == {'about("text 3", "fire")'}
    assert [call.inputs for call in model.calls] == [("text 3",)]


def test_failed_operation_is_a_cause_and_not_an_error():
    source = """rel age = {("ann", "20"), ("bo", "x")}  rel numeric = {"ann"}  rel pair = {(1, 0)}
    rel years(k, n) = age(k, s) and n == s as i32 and numeric(k)
    rel adult(k) = years(k, n) and n >= 18
    rel ratio(x, $try(x / y)) = pair(x, y)"""
    assert list_inputs(explain_fact(source, 'adult("bo")')) == {'n == s as i32 with s = "x"'}
    assert explain_fact(source, "ratio(1, _)").stops[0].reason == "an operation in the head fails"


def test_solved_equation_adds_no_step():
    source = 'rel paid = {t"2029-02-28"}  rel start(d) = paid(e) and d + d"1 month" == e'
    assert [step.relation for step in explain_fact(source, "start(_)").proofs[0].steps] == ["start", "paid"]


def test_fallback_of_a_failed_call_has_a_proof():
    @neurodl.function
    def find_price(name: str) -> int | None:
        return None

    source = 'rel item = {"nut"}  rel price(i, $try($find_price(i), 0)) = item(i)'
    [proof] = explain_fact(source, 'price("nut", 0)', extensions=[find_price]).proofs
    assert proof.steps[-1].text == 'item("nut")'


def test_the_depth_limit_has_a_note():
    rules = " ".join(f"rel r{index}(x) = r{index + 1}(x)" for index in range(30))
    result = neurodl.compile(f"{rules} rel r30 = {{1}}").run()
    assert "stops at 24 levels" in str(result.why("r0(2)"))
    assert "stops at 24 levels" not in str(result.why("r20(2)"))
