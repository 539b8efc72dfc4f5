"""`neurodl.diff_runs` and `neurodl diff`."""

import json
from pathlib import Path

import pytest

import neurodl
from neurodl.cli.dispatch import execute_command
from neurodl.testing import FakeModel

ACCESS = """
type edge(a: i32, b: i32), report(node: i32, reason: String?)
rel reach(0)
rel reach(b) = reach(a) and edge(a, b)
rel blocked(node) = report(node, _)
rel open(node) = reach(node) and not blocked(node)
rel total(n) = n := count(node: open(node))
query open  query total
"""
TICKETS = """
rel ticket = {(1, "x"), (2, "y"), (3, "z")}
@gpt("Is it urgent? {{text}}" OPTIONS) type urgent(bound text: String)
rel calm(id) = ticket(id, text) and not urgent(text)
query calm
"""


def summarize_changes(relation):
    return {
        (kind, *change.tuple): sorted(cause.text for cause in change.causes)
        for kind in ("inserted", "deleted", "changed")
        for change in getattr(relation, kind)
    }


def test_facts_are_causes_through_recursion_negation_and_aggregation():
    old_facts = {"edge": [(0, 1), (2, 3), (7, 8)], "report": [(9, "spam")]}
    facts = {"edge": [(0, 1), (1, 2), (2, 3)], "report": [(1, None)]}
    result = neurodl.diff_runs(neurodl.compile(ACCESS), facts=facts, old_facts=old_facts)
    edge, report = "inserted fact edge(1, 2)", "inserted fact report(1, null)"
    assert summarize_changes(result["open"]) == {
        ("inserted", 2): [edge],
        ("inserted", 3): [edge],
        ("deleted", 1): [report],
    }
    assert summarize_changes(result["total"]) == {("inserted", 3): [edge, report], ("deleted", 2): [edge, report]}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("", {("changed", 2): ['model answer urgent("y"): 0.25::true -> 0.75::true']}),
        (", decide = true", {("deleted", 2): ['model answer urgent("y"): false -> true']}),
    ],
)
@pytest.mark.parametrize("no_cache", [False, True])
def test_model_answers_are_causes_and_no_call_is_repeated(option, expected, no_cache):
    old_model, model = FakeModel({}, default=0.25), FakeModel({"y": 0.75}, default=0.25)
    program = neurodl.compile(TICKETS.replace(" OPTIONS", option), no_cache=no_cache)
    assert summarize_changes(neurodl.diff_runs(program, old_model=old_model, model=model)["calm"]) == expected
    if not no_cache:
        assert (
            summarize_changes(neurodl.diff_runs(program, old_model=old_model, model=model, max_calls=0)["calm"])
            == expected
        )
    assert len(old_model.calls) == len(model.calls) == 3


def test_a_changed_rule_or_probability_is_a_cause_and_a_changed_layout_is_not():
    old = neurodl.compile("rel p = {0.5::1, 0.5::2} rel q(x) = p(x) and x < 2 rel r(x) = p(x) query q query r")
    new = neurodl.compile("rel p = {0.5::1, 0.75::2} rel q(x) = p(x) and x > 1 rel r(x)=p( x ) query q query r")
    result = neurodl.diff_runs(old, new)
    assert summarize_changes(result["r"]) == {("changed", 2): ["fact p(2): 0.5 -> 0.75"]}
    assert [cause.kind for cause in result["q"].deleted[0].causes] == ["rule"]
    assert not neurodl.diff_runs(old, new, min_change=0.3)["r"].changed


def test_the_command_compares_two_inputs(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("p.ndl").write_text('@file("new.csv") type age(name: String, years: i32?) @file("out.csv") query age')
    Path("new.csv").write_text("name,years\nann,\nbo,4\n")
    Path("old.csv").write_text("name,years\nann,0\nbo,4\n")
    assert execute_command(["diff", "p.ndl", "--old-input", "age=old.csv", "--format", "json"]) == 0
    changes = json.loads(capfd.readouterr().out)["age"]
    assert {kind: [row["tuple"] for row in rows] for kind, rows in changes.items()} == {
        "inserted": [["ann", None]],
        "deleted": [["ann", 0]],
        "changed": [],
    }
    assert changes["inserted"][0]["causes"][0]["tuple"] == ["ann", None] and not Path("out.csv").exists()
    assert execute_command(["diff", "p.ndl", "p.ndl"]) == 0 and execute_command(["diff", "p.ndl"]) == 2
