"""`why`: proofs, influences, stops and output formats, with random programs checked against the oracle."""

import json
import random

import pytest

import neurodl
from neurodl.testing import FakeModel
from tests.oracle.generator import generate_program
from tests.oracle.source import SourceWriter, format_query, format_terms
from tests.oracle.trials import check_seeds, get_seeds
from tests.oracle.worlds import compute_marginals, enumerate_worlds

ROUTES = """
rel reach(a, b) = link(a, b)
rel reach(a, c) = reach(a, b) and link(b, c)
"""
FLOOD = """rel 0.2::storm()
rel 0.5::blocked("east")
rel 0.1::burst("east")
rel 0.8::flood(z) = storm() and blocked(z)
rel flood(z) = burst(z)
"""
TRIAGE = """
@gpt("The note {{text}} is about {{topic}}", choices = ["fees", "bugs"])
type about(bound text: String, free topic: String)
type note(i32, String)
rel filed(i, topic) = note(i, text) and about(text, topic)
"""


def explain_fact(source, fact, facts=None, **options):
    return neurodl.compile(source, quiet=True, **options).run(facts).why(fact)


def list_leaves(proof):
    return sorted(step.text for step in proof.steps if not step.premises)


def test_a_certain_proof_is_the_shortest_and_names_its_lines():
    source = "rel link(1, 2)\nrel link(2, 3)\nrel link(3, 1)\nrel link(3, 4)\nrel link(1, 3)" + ROUTES
    assert str(explain_fact(source, "reach(1, 4)")).splitlines() == [
        "reach(1, 4) holds.",
        "",
        "reach(1, 4)  [<string>:7: rel reach(a, c) = reach(a, b) and link(b, c)]",
        "├─ reach(1, 3)  [<string>:6: rel reach(a, b) = link(a, b)]",
        "│  └─ link(1, 3)  [fact at <string>:5]",
        "└─ link(3, 4)  [fact at <string>:4]",
    ]
    [proof] = explain_fact(source, "reach(1, 1)").proofs
    assert list_leaves(proof) == ["link(1, 3)", "link(3, 1)"]
    assert (proof.steps[0].relation, proof.steps[0].values) == ("reach", (1, 1))


def test_proofs_are_sorted_by_probability_and_inputs_by_influence():
    explanation = explain_fact(FLOOD, 'flood("east")')
    assert explanation.probability == pytest.approx(0.172)
    assert [proof.probability for proof in explanation.proofs] == pytest.approx([0.1, 0.08])
    assert list_leaves(explanation.proofs[1]) == ['blocked("east")', "storm()", 'the rule applies to flood("east")']
    first, second = explanation.influences[:2]
    assert (first.step.text, second.step.text) == ('burst("east")', "storm()")
    assert (first.if_true, first.if_false, second.if_true) == pytest.approx((1, 0.08, 0.46))
    assert len(explain_fact(FLOOD, 'flood("east")', k=1).proofs) == 1


def test_evidence_conditions_the_proofs():
    explanation = explain_fact(FLOOD + 'evidence not burst("east")', 'flood("east")')
    assert [proof.probability for proof in explanation.proofs] == pytest.approx([0.08])
    assert 'given not burst("east")' in str(explanation)


def test_a_proof_never_joins_exclusive_facts():
    source = """rel die = {0.9::1; 0.06::2; 0.04::3}
    rel low() = die(1) or die(3)
    rel high() = die(2) or die(3)
    rel both() = low() and high()
    rel neither() = die(1) and high()"""
    [proof] = explain_fact(source, "both()").proofs
    assert (set(list_leaves(proof)), proof.probability) == ({"die(3)"}, pytest.approx(0.04))
    [stop] = explain_fact(source, "neither()").stops
    assert stop.part == "high()"


def test_inputs_below_negations_and_aggregates_have_influence():
    source = """rel vote = {0.5::"a", 0.25::"b"}  rel 0.125::veto()  rel barred() = veto()
    rel passes() = n := count(v: vote(v)) and n == 2 and not barred()"""
    explanation = explain_fact(source, "passes()")
    assert [influence.step.text for influence in explanation.influences] == ['vote("b")', 'vote("a")', "veto()"]
    assert [step.kind for step in explanation.proofs[0].steps] == ["rule", "aggregate", "fact", "fact", "negation"]


@pytest.mark.parametrize(
    ("provenance", "best"),
    [("minmaxprob", "storm()"), ("topkproofs", 'burst("east")'), ("realtropical", 'burst("east")')],
)
def test_other_provenances_rank_proofs_in_their_own_way(provenance, best):
    assert best in list_leaves(explain_fact(FLOOD, 'flood("east")', provenance=provenance).proofs[0])


def test_each_rule_reports_its_failing_literal():
    source = """rel stock = {("nut", 4), ("bolt", 90)}  rel recalled = {"bolt"}
    rel ships(p) = stock(p, n) and n > 10 and not recalled(p)
    rel ships("cog") = stock(_, _)
    rel ships(p) = kinds := count(n: stock(p, n)) and kinds > 1
    rel lines(p, n) = n := count(m: stock(p, m))"""
    stops = explain_fact(source, 'ships("nut")').stops
    assert [stop.place for stop in stops] == ["<string>:2", "<string>:3", "<string>:4"]
    assert [stop.attempts for stop in stops] == [["n > 10 with n = 4"], [], ["kinds > 1 with kinds = 1"]]
    assert explain_fact(source, 'ships("bolt")').stops[0].attempts == ['not recalled("bolt")']
    assert explain_fact(source, 'ships("pin")').stops[0].attempts == ['stock("pin", n)']
    assert explain_fact(source, 'lines("nut", 3)').stops[0].attempts[0].endswith("count = 1")
    absent = explain_fact(source, 'stock("pin", _)')
    assert not absent.holds and absent.probability == 0 and "No rule" in str(absent)


def test_on_demand_relations_and_entities():
    source = """type Chain = End() | Link(Chain)
    type grow(bound n: i32, c: Chain)
    rel grow(0, new End())
    rel grow(n, new Link(c)) = n > 0 and grow(n - 1, c)
    rel outer(c) = grow(2, c) and case c is Link(_)"""
    [proof] = explain_fact(source, "outer(_)").proofs
    assert [step.values[0] for step in proof.steps if step.relation == "grow"] == [2, 1, 0]
    assert explain_fact(source, "grow(-1, _)").stops[1].attempts == ["n > 0 with n = -1"]


def test_a_shortest_path_through_cycles():
    source = """rel road = {(0, 1, 2), (1, 0, 1), (1, 2, 2), (0, 2, 7), (2, 1, 1)}
    rel far(a, b, d) = road(a, b, d)
    rel far(a, c, d + w) = far(a, b, d) and road(b, c, w)
    rel best(a, b, m) = m := min(d: far(a, b, d))  query best"""
    assert list_leaves(explain_fact(source, "best(0, 2, _)", timeout=20).proofs[0]) == [
        "road(0, 1, 2)",
        "road(1, 2, 2)",
    ]
    assert explain_fact(source, "best(0, 2, 7)", timeout=20).stops[0].attempts[0].endswith("d = 4")


WALKS = """rel road = {(0, 1, 2), (1, 0, 1), (1, 2, 2), (0, 2, 9), (2, 1, 3)}
    rel far(a, b, d) = road(a, b, d)
    rel far(a, c, d + w) = far(a, b, d) and road(b, c, w)
    rel trip(b, d + 1) = far(0, b, d)
    rel best(b, m) = m := min(d: trip(b, d))  query best"""


@pytest.mark.parametrize(
    ("fact", "roads"),
    [
        ("far(0, 2, 4)", 2),
        ("far(0, 1, _)", 1),
        ("far(0, 2, 7)", 4),
        ("trip(2, 8)", 4),
        ("far(0, 2, 3)", 0),
        ("far(0, 2, 8)", 0),
        ("far(0, 3, _)", 0),
    ],
)
def test_a_relation_that_only_pruning_keeps_finite(fact, roads):
    explanation = explain_fact(WALKS, fact, timeout=20)
    assert explanation.holds == bool(roads) != bool(explanation.stops)
    steps = [step for proof in explanation.proofs for step in proof.steps]
    assert sum(step.relation == "far" for step in steps) == roads


def test_a_column_that_the_aggregation_ignores_is_still_explained():
    source = WALKS.replace("far(0, b, d)", "far(_, b, d)")
    assert explain_fact(source, "far(0, 2, _)", timeout=20).holds
    assert not explain_fact(source, "far(3, 2, _)", timeout=20).holds


def test_a_walk_may_pass_through_a_worse_value():
    source = WALKS.replace("(1, 0, 1), ", "").replace("(2, 1, 3)", "(2, 3, -4)")
    assert explain_fact(source, "far(0, 3, 5)").holds
    assert explain_fact(source.replace("min", "max"), "far(0, 2, 4)").holds


def test_a_deep_proof_has_a_text_of_linear_size():
    explanation = explain_fact(
        "type link(i32, i32) query reach(0, 1)" + ROUTES, "reach(0, 2500)", {"link": [(n, n + 1) for n in range(2500)]}
    )
    assert len(explanation.proofs[0].steps) == 5000
    assert max(map(len, str(explanation).splitlines())) < 160
    assert str(explanation).count("[from the facts passed for `link`]") == 2500
    assert len(json.loads(explanation.render("json"))["proofs"][0]["steps"]) == 5000


def test_model_answers_include_their_prompts_and_are_not_requested_again():
    model = FakeModel(lambda text: {"fees": 0.75, "bugs": 0.25})
    result = neurodl.compile(TRIAGE, model=model, no_cache=True).run({"note": [(1, "late"), (2, "slow")]})
    answer = result.why('filed(2, "bugs")').proofs[0].steps[-1]
    assert (answer.kind, answer.values, answer.probability) == ("model", ("slow", "bugs"), 0.25)
    assert "The note slow is about" in answer.prompt
    assert result.why('filed(1, "tax")').stops[0].attempts == ['about("late", "tax")']
    assert len(model.calls) == 2


def test_only_the_answers_that_the_fact_needs_are_requested():
    model = FakeModel(lambda text: "fees")
    source = TRIAGE + 'rel late(i) = filed(i, _) and not filed(i + 1, "bugs")  query note'
    assert explain_fact(source, "late(5)", {"note": [(n, f"text {n}") for n in range(50)]}, model=model).holds
    assert sorted(call.inputs for call in model.calls) == [("text 5",), ("text 6",)]


def test_calls_of_functions_are_shown():
    @neurodl.function
    def to_upper(text: str) -> str:
        return text.upper()

    [proof] = explain_fact(
        'rel word = {"hi"}  rel loud($to_upper(w)) = word(w)', 'loud("HI")', extensions=[to_upper]
    ).proofs
    assert list_leaves(proof) == ['$to_upper("hi") == "HI"', 'word("hi")']


def test_data_is_escaped_in_every_format():
    text = 'a"]; x -> y\\N &lt;\x1b[2J\nz'
    explanation = explain_fact(TRIAGE, "filed(1, _)", {"note": [(1, text)]}, model=FakeModel(lambda text: "fees"))
    assert all("\x1b" not in explanation.render(format_name) for format_name in ("text", "json", "dot"))
    assert explanation.to_dict()["proofs"][0]["steps"][1]["values"] == [1, text]
    dot = explanation.render("dot")
    assert "&amp;lt;" in dot
    unescaped = dot.replace("\\\\", "").replace('\\"', "")
    assert "\\N" not in unescaped and "x -> y" not in "".join(unescaped.split('"')[::2])


def test_why_command(cli, tmp_path):
    (tmp_path / "links.csv").write_text("1,2\n2,3\n")
    (tmp_path / "map.ndl").write_text('@file("links.csv") type link(i32, i32)' + ROUTES)
    outcome = cli("why", "map.ndl", "reach(1, 3)", "--format", "json")
    step = json.loads(outcome.stdout)["proofs"][0]["steps"][-1]
    assert (step["kind"], step["values"]) == ("input", [2, 3]) and "links.csv" in step["place"]
    outcome = cli("why", "map.ndl", "reach(3, 1)")
    assert outcome.status == 0 and "link(3, 1)" in outcome.stdout
    outcome = cli("why", "map.ndl", "raech(3, 1)")
    assert outcome.status == 1 and "reach" in outcome.stderr and "Traceback" not in outcome.stderr


def assert_well_founded(proof):
    proved = set()
    while len(proved) < len(proof.steps):
        ready = {index for index, step in enumerate(proof.steps) if proved.issuperset(step.premises)}
        assert ready > proved
        proved = ready


def assert_explains(explanation, matching, expected):
    """`matching` has the probability of each row that the fact matches."""
    probabilities = matching.values()
    assert max(probabilities, default=0) - 1e-9 <= explanation.probability <= sum(probabilities) + 1e-9, explanation
    assert explanation.holds == bool(explanation.proofs) == bool(matching), explanation
    assert "#" not in str(explanation)
    assert "search for causes stopped" not in str(explanation)
    for proof in explanation.proofs:
        assert_well_founded(proof)
        assert (proof.probability or 0) <= matching[proof.steps[0].values] + 1e-9
        for step in proof.steps:
            assert step.kind != "rule" or step.values in expected.get(step.relation, [step.values])


@pytest.mark.parametrize("uncertain", [False, True])
def test_random_programs_explain_what_they_derive(uncertain):
    def check_program(program, seed):
        rng = random.Random(seed)
        # The oracle rejects a program that overflows or grows too large.
        expected = compute_marginals(enumerate_worlds(program))
        result = neurodl.compile(SourceWriter().format_program(program), quiet=True, timeout=20).run()
        on_demand = {relation.name for relation in program.relations if relation.bound}
        for query in program.queries:
            name, probabilities = format_query(query), expected[format_query(query)]
            if name in on_demand:
                continue
            rows = sorted(probabilities)
            if not rows or not isinstance(query, str):
                assert_explains(result.why(name), probabilities, expected)
                continue
            for row in {rng.choice(rows), tuple(map(rng.choice, zip(*rows, strict=True)))}:
                matching = {row: probabilities[row]} if row in probabilities else {}
                assert_explains(result.why(f"{name}({format_terms(row)})"), matching, expected)

    check_seeds(get_seeds(12), lambda seed: generate_program(seed, uncertain=uncertain), check_program)
