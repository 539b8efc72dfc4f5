"""Diagnostics that depend on a run's inputs, and warnings in Python and on the command line."""

import gc
import pickle
import re
import warnings

import pandas as pd
import pytest

import neurodl
from neurodl import Facts, scallopy

ACCESS = "rel allowed(u) = user(u) and not banned(u)  query allowed"
TOP = "type n(i32)  rel first = top<1>(x: n(x))  query first"
TOTAL = "type sale(who: String, amount: i32)  rel total = sum(a: sale(_, a))  query total"
COPIED_TOTAL = TOTAL.replace("sum(a: sale", "sum(a: copy") + "  rel copy(w, a) = sale(w, a)"
SALES = [("ann", 10), ("ann", 10), ("bo", 4)]


@pytest.fixture
def issued():
    with warnings.catch_warnings(record=True, action="always") as records:
        yield records


def get_codes(records):
    return [code for record in records for code in re.findall(r"^warning\[(W\d+)\]", str(record.message))]


def test_a_compile_warning_is_issued_once_and_points_at_the_caller(issued):
    program = neurodl.compile("rel a(1, 2)  rel b(x) = a(x, unused)")
    program.run()
    assert [(record.category, record.filename) for record in issued] == [(neurodl.NeurodlWarning, __file__)]
    assert get_codes(issued) == ["W003"]


def test_an_input_warning_is_issued_only_if_the_input_is_missing(issued):
    program = neurodl.compile("type a(i32)  rel c(x) = a(x) or b(x)")
    program.run({"a": [1], "b": [2]})
    assert issued == []
    program.run({"a": [1]})
    pickle.loads(pickle.dumps(program)).run({"b": [1]})
    assert get_codes(issued) == ["W001", "W002"]


def test_quiet_hides_warnings(issued):
    neurodl.compile("rel b(x) = a(x, unused)", quiet=True).run()
    assert issued == []


def test_a_run_time_warning(tmp_path, capsys):
    (tmp_path / "empty.csv").touch()
    with pytest.warns(neurodl.NeurodlWarning, match="empty file"):
        neurodl.compile("type a(i32)").run({"a": tmp_path / "empty.csv"})
    assert capsys.readouterr().err == ""


def test_top_warns_only_over_certain_facts(issued):
    program = neurodl.compile(TOP)
    assert list(program.run({"n": Facts([1, 2], [0.25, 0.5])})["first"]) == [(2,)]
    assert issued == []
    assert list(program.run({"n": [1, 2]})["first"]) == [(1,)]
    neurodl.compile(TOP + "  rel n = {1, 2}").run()
    assert get_codes(issued) == ["W012", "W012"]


def test_the_command_line_prints_each_warning_once(cli):
    outcome = cli("run", "-", stdin=TOP + "  rel n = {1, 2}", env={"PYTHONWARNINGS": "error"})
    assert (outcome.status, outcome.stdout) == (0, "first: {(1)}\n")
    assert outcome.stderr.startswith("warning[W012]") and outcome.stderr.count("W012") == 1


def test_a_negated_input_must_be_supplied():
    program = neurodl.compile(ACCESS)
    assert list(program.run({"user": ["ann", "bo"], "banned": ["bo"]})["allowed"]) == [("ann",)]
    assert list(program.run({"user": ["ann"], "banned": []})["allowed"]) == [("ann",)]
    with pytest.raises(neurodl.CompileError, match=r"E409.*`banned`"):
        program.run({"user": ["ann", "bo"]})


def test_scallopy_refuses_a_negated_relation_without_facts(issued):
    context = scallopy.Context()
    context.add_program('rel user = {"ann", "bo"}  rel first(u) = user(u) and user(unused)')
    context.add_rule("allowed(u) = user(u) and not banned(u)")
    with pytest.raises(neurodl.CompileError, match="E409"):
        context.run()
    context.add_facts("banned", [("bo",)])
    context.run()
    assert context.relation("allowed") == [("ann",)]
    assert get_codes(issued) == ["W003"]


@pytest.mark.parametrize("command", [["check"], ["run"], ["why", 'allowed("bo")']])
def test_commands_refuse_a_negated_undefined_relation(cli, command):
    outcome = cli(command[0], "-", *command[1:], stdin='rel user("bo")  ' + ACCESS)
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "error[E409]" in outcome.stderr


def test_the_repl_refuses_only_the_queries_that_need_the_relation(cli):
    entries = ['rel user = {"ann", "bo"}', *ACCESS.split("  "), "user", 'rel banned("bo")', "allowed"]
    outcome = cli("repl", stdin="\n".join(entries) + "\n")
    assert outcome.stderr.count("error[E409]") == 1
    assert outcome.stdout.splitlines() == ['user: {("ann"), ("bo")}', 'allowed: {("ann")}']


@pytest.mark.parametrize("source", [TOTAL, COPIED_TOTAL])
@pytest.mark.parametrize("convert", [list, iter, pd.DataFrame, lambda rows: Facts(rows, 1.0)])
def test_a_sum_over_duplicate_rows_is_rejected(source, convert):
    program = neurodl.compile(source)
    with pytest.raises(neurodl.DataError, match=r"would miss rows.*facts passed for `sale`"):
        program.run({"sale": convert(SALES)})
    assert list(program.run({"sale": convert(SALES[1:])})["total"]) == [(14,)]


def test_equal_uncertain_rows_are_one_tuple():
    result = neurodl.compile(TOTAL).run({"sale": Facts(SALES, [0.5, 0.5, None])})
    assert result["total"].probabilities() == {(4,): 0.25, (14,): 0.75}


@pytest.mark.parametrize(
    ("rules", "is_reported"),
    [
        ("rel x(w, a) = sale(_, w, a)", True),
        ("rel y(w, a) = sale(_, w, a)  rel x(w, a * 2) = y(w, a)", True),
        ("rel x(w, p) = sale(_, w, a) and p == a + 1", True),
        ("rel x(i, a) = sale(i, _, a)", False),
        ("rel x(i, a * r) = sale(i, w, a) and rate(w, r)", False),
        ("rel customer(w) = sale(_, w, _)  rel x(w, r) = customer(w) and rate(w, r)", False),
        ("rel x(w, t) = t := sum(a: sale(_, w, a))", False),
        ("rel x(0, t) = t := sum(a: sale(_, w, a)) and rate(w, _)", True),
    ],
)
def test_a_projection_before_a_total(rules, is_reported):
    source = "type sale(id: i32, who: String, amount: i32), rate(who: String, i32)  rel t = sum(a: x(_, a))  "
    codes = [warning.code for warning in neurodl.compile(source + rules, quiet=True).warnings]
    assert ("W013" in codes) == is_reported


def test_a_mean_of_supplied_integers():
    program = neurodl.compile("rel mean = avg(s: stars(s))  rel high() = mean(m) and bar(b) and m > b")
    result = program.run({"stars": [1, 2], "bar": [1]})
    assert (list(result["mean"]), list(result["high"])) == ([(1.5,)], [()])
    assert [type(value) for (value,) in result["stars"]] == [int, int]


def test_compiling_does_not_disable_the_garbage_collector(monkeypatch):
    monkeypatch.setattr(gc, "disable", lambda: pytest.fail("gc.disable was called"))
    assert list(neurodl.compile("rel a(1)").run()["a"]) == [(1,)]
