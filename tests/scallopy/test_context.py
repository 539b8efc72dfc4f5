"""`scallopy.Context`: building a program, adding facts, provenances and custom provenances."""

import copy
import pickle
import subprocess
import sys
from datetime import date, timedelta

import pytest

import neurodl
import neurodl.scallopy as scallopy
from neurodl.scallopy.program import sources

REACH = "reach(a, c) = road(a, c) or (reach(a, b) and road(b, c))"


def create_road_context(provenance="unit", **options):
    ctx = scallopy.ScallopContext(provenance=provenance, **options)
    ctx.add_relation("road", (int, int))
    ctx.add_rule(REACH)
    return ctx


def compute_tags(ctx, name):
    ctx.run()
    return {row: tag for tag, row in ctx.relation(name)}


def test_adding_and_running_again():
    ctx = create_road_context()
    ctx.add_facts("road", [(4, 5), (5, 6)])
    assert not ctx.relation_is_computed("reach")
    with pytest.raises(neurodl.UsageError, match="call `run"):
        ctx.relation("reach")
    ctx.run()
    assert ctx.relation_is_computed("reach")
    assert list(ctx.relation("reach")) == [(4, 5), (4, 6), (5, 6)]
    ctx.add_facts("road", iter([(6, 7)]))
    ctx.add_rule("far(c) = reach(4, c) and not road(4, c)")
    assert len(ctx.relation("reach")) == 3
    ctx.run()
    assert ctx.relation("far") == [(6,), (7,)]


def test_context_without_gradients_imports_no_torch():
    script = (
        "import sys, neurodl.scallopy as s\n"
        "c = s.Context('minmaxprob'); c.add_relation('p', int, input_mapping=range(3))\n"
        "c.add_facts('p', [(0.5, 1)]); c.run()\n"
        "assert c.relation('p') == [(0.5, (1,))] and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_column_types():
    ctx = scallopy.Context()
    ctx.add_program("type Level = u8")
    ctx.add_relation("row", (float, str, bool, scallopy.usize, "Level", scallopy.char))
    ctx.add_relation("word", str)
    ctx.add_relation("flag", ())
    ctx.add_facts("row", [(0.1, "a", True, 2**40, 3, "z")])
    ctx.add_facts("word", ["yes", ("no",)])
    ctx.add_facts("flag", [()])
    ctx.run()
    assert ctx.relation("row") == [(0.10000000149011612, "a", True, 2**40, 3, "z")]
    assert (ctx.relation("word"), ctx.relation("flag")) == ([("no",), ("yes",)], [()])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda ctx: ctx.add_rule("lost(x, y) = road(x, _)"), r"<rule 3>:1:13"),
        (lambda ctx: ctx.add_program('\nrel road("a", 1)'), r"<program 3>:2:"),
        (lambda ctx: ctx.add_relation("road", int), "twice"),
        (lambda ctx: ctx.add_relation("lost", complex), "not a type"),
        (lambda ctx: ctx.add_relation("lost", int, input_mapping=["a"]), "expected i32"),
        (lambda ctx: ctx.add_facts("raod", [(1, 2)]), "did you mean `road`"),
        (lambda ctx: ctx.add_facts("road", [(1, "b")]), "expected i32"),
        (lambda ctx: ctx.add_facts("road", [(1, 2, 3)]), "2 columns"),
        (lambda ctx: ctx.add_facts("road", [(1, 2)], disjunctions=[[0, 1]]), "indices"),
        (lambda ctx: ctx.import_file("absent.scl"), "cannot read"),
        (lambda ctx: ctx.clone(provenance="topk"), "unknown provenance"),
    ],
)
def test_an_invalid_call_raises_immediately_and_changes_nothing(invalid_call, message):
    ctx = create_road_context()
    with pytest.raises(neurodl.Error, match=message):
        invalid_call(ctx)
    ctx.run()
    assert ctx.relations() == ["reach", "road"] and ctx.relation("reach") == []


def create_chain_context(length):
    ctx = scallopy.Context()
    ctx.add_program("const LOW = 1  rel link0 = {1, 2}  type even(bound n: i32)  rel even(n) = n % 2 == 0")
    for step in range(1, length):
        ctx.add_relation(f"cut{step}", int)
        ctx.add_facts(f"cut{step}", [2] * (step == 20))
        ctx.add_rule(f"link{step}(x) = link{step - 1}(x), x >= LOW, not cut{step}(x)")
    return ctx


def test_a_long_program_is_checked_incrementally(monkeypatch):
    checks, original = [], sources.Program
    monkeypatch.setattr(sources, "Program", lambda *args: checks.append(1) or original(*args))
    ctx = create_chain_context(40)
    ctx.add_rule("link39(x + 1) = link39(x), x < 3")
    ctx.run()
    assert ctx.relation("link39") == [(1,), (2,), (3,)] and len(checks) < 20


def test_incremental_checking_rejects_an_invalid_rule_immediately():
    ctx = create_chain_context(12)
    for rule in (
        "cut3(x) = link11(x)",
        "link2(n) = n := max(x: link9(x))",
        'link5("a")',
        "word(LOW) = link5(x), LOW == $string_concat(x as String)",
        'odd(x) = link5(x), even("a")',
        "lost(x, y) = link5(x)",
    ):
        with pytest.raises(neurodl.CompileError):
            ctx.add_rule(rule)
    # A later rule can still determine the type of an earlier literal.
    for rule in ("small(1)", "small(x as u8) = link1(x)"):
        ctx.add_rule(rule)
    ctx.run()
    assert ctx.relation("small") == [(1,), (2,)]


def test_times_and_entities_as_text():
    ctx = scallopy.Context()
    ctx.add_program("type Plan = Stay(i32) | Go(Plan) type trip(Plan, DateTime, Duration)")
    ctx.add_rule("back(t + d, n) = trip(Go(Stay(n)), t, d)")
    ctx.add_facts("trip", [("Go(Stay(4))", "2030-02-27", "2 days"), ("Stay(1)", date(2030, 1, 1), timedelta(1))])
    ctx.run()
    [(day, nights)] = ctx.relation("back")
    assert (day.date(), nights) == (date(2030, 3, 1), 4)
    assert len(ctx.run_batch({"trip": [[("Go(Stay(5))", "2030-01-01", "1h")]]}, "back")[0]) == 2
    with pytest.raises(neurodl.DataError, match="trip"):
        ctx.add_facts("trip", [("Stay(1)", "soon", "1h")])


def test_queries_and_inspection():
    ctx = scallopy.Context()
    ctx.add_program("type pet(owner: String, u8) @hidden rel age = {3, 9} rel young(n) = age(n), n < 5")
    assert ctx.add_item("query young query age(9)") == ["young", "age(9)"]
    assert ctx.add_item("rel spare()") == []
    ctx.run()
    assert ctx.relations() == ["pet", "spare", "young"] and ctx.num_relations(include_hidden=True) == 4
    assert ctx.has_relation("age") and not ctx.has_relation("old")
    assert ctx.relation_field_names("pet") == ["owner", None]
    assert ctx.relation("age(9)") == [(9,)]
    assert not ctx.relation_is_computed("age") and ctx.relation("age") == [(3,), (9,)]


def test_files(tmp_path):
    (tmp_path / "rules.scl").write_text(f'import "types.scl" rel {REACH}')
    (tmp_path / "types.scl").write_text("type Town = i32")
    (tmp_path / "roads.csv").write_text("p;from;to\n0.5;1;2\n")
    ctx = scallopy.Context("minmaxprob")
    ctx.import_file(tmp_path / "rules.scl")
    options = {"deliminator": ";", "has_header": True, "has_probability": True}
    ctx.add_relation("road", ("Town", "Town"), load_csv=scallopy.CSVFileOptions(tmp_path / "roads.csv", **options))
    ctx.add_facts("road", [(0.25, (2, 3))])
    (tmp_path / "types.scl").unlink()
    assert compute_tags(pickle.loads(pickle.dumps(ctx)), "reach") == {(1, 2): 0.5, (1, 3): 0.25, (2, 3): 0.25}
    assert ctx.relations() == ["reach", "road"]


@pytest.mark.parametrize(
    ("provenance", "expected"),
    [("minmaxprob", 0.5), ("addmultprob", 0.7), ("topkproofs", 0.6), ("topbottomkclauses", 0.6)],
)
def test_probabilities(provenance, expected):
    ctx = create_road_context(provenance)
    ctx.add_facts("road", [(0.5, (1, 2)), (None, (2, 3)), (0.2, (1, 3))])
    assert compute_tags(ctx, "reach") == pytest.approx({(1, 2): 0.5, (2, 3): 1, (1, 3): expected})


def test_other_tags():
    ctx = create_road_context("tropical")
    ctx.add_facts("road", [(2, (1, 2)), (3, (2, 3)), (9, (1, 3))])
    assert compute_tags(ctx, "reach")[1, 3] == 5
    ctx = create_road_context("bool")
    ctx.add_facts("road", [(True, (1, 2)), (False, (2, 3))])
    assert compute_tags(ctx, "reach") == {(1, 2): True}
    ctx = create_road_context("proofs")
    ctx.add_facts("road", [(1, 2), (2, 3), (1, 3), (3, 4)], disjunctions=[[0, 3]])
    results = compute_tags(ctx, "reach")
    assert sorted(map(len, results[1, 3])) == [1, 2] and len(results[1, 4]) == 1


def test_disjunction_indices_are_local_to_one_call():
    ctx = scallopy.Context("topkproofs", k=10)
    ctx.add_relation("face", (int, str))
    for coin in (1, 2):
        ctx.add_facts("face", [(0.5, (coin, "up")), (0.5, (coin, "down"))], disjunctions=[[0, 1]])
    ctx.add_facts("face", [(0.5, (3, "up")), (0.5, (3, "down"))])
    ctx.add_rule('both(c) = face(c, "up") and face(c, "down")')
    ctx.add_rule("alike() = face(1, s) and face(2, s)")
    assert compute_tags(ctx, "both") == {(3,): 0.25} and compute_tags(ctx, "alike") == {(): 0.5}


def test_tagged_and_demanded_rules():
    ctx = scallopy.Context("topkproofs")
    ctx.add_relation("n", int, non_probabilistic=True)
    ctx.add_facts("n", [1, 2])
    ctx.add_rule("lucky(x) = n(x)", tag=1e-5)
    ctx.add_rule("tri(0, 0)")
    ctx.add_rule("tri(x, t + x) = tri(x - 1, t), x > 0", demand="bf")
    ctx.add_rule("answer(t) = tri(10, t)")
    assert compute_tags(ctx, "lucky") == {(1,): 1e-5, (2,): 1e-5} and compute_tags(ctx, "answer") == {(55,): 1}


def test_clones_are_independent():
    ctx = create_road_context("topkproofs")
    ctx.add_facts("road", [(0.5, (1, 2)), (0.5, (2, 3)), (0.1, (1, 3))])
    for clone in (ctx.clone(), copy.deepcopy(ctx)):
        clone.add_facts("road", [(1.0, (3, 4))])
        clone.add_rule("start(a) = road(a, _)")
        assert (1, 4) in compute_tags(clone, "reach")
    assert (1, 4) not in compute_tags(ctx, "reach") and not ctx.has_relation("start")
    assert compute_tags(ctx.clone(k=1), "reach")[1, 3] == 0.25
    assert compute_tags(ctx.clone("minmaxprob"), "reach")[1, 3] == 0.5


def test_settings():
    ctx = scallopy.Context()
    ctx.add_program("rel n(0) rel n(i + 1) = n(i)")
    ctx.set_iter_limit(5)
    ctx.run()
    assert 5 <= len(ctx.relation("n")) <= 6
    ctx = scallopy.Context("minmaxprob")
    ctx.add_relation("guess", int, retain_topk=2)
    ctx.add_facts("guess", [(0.1, 1), (1.0, 2), (0.3, 3)])
    ctx.add_rule("doubt(x) = guess(x) and not guess(x)")
    assert compute_tags(ctx, "doubt") == {(3,): 0.3}
    ctx.set_early_discard(False)
    assert compute_tags(ctx, "doubt") == {(2,): 0, (3,): 0.3}


def test_a_batch_of_runs():
    ctx = create_road_context()
    ctx.add_facts("road", [(0, 1)])
    results = ctx.run_batch({"road": [[(1, 2)], []]}, "reach")
    assert results == [[(0, 1), (0, 2), (1, 2)], [(0, 1)]]


class Routes(scallopy.ScallopProvenance):
    """A tag is the set of routes to a town, and a route is a set of roads."""

    def tagging_fn(self, name):
        return {frozenset([name])}

    def recover_fn(self, routes):
        return sorted("".join(sorted(route)) for route in routes)

    def zero(self):
        return set()

    def one(self):
        return {frozenset()}

    def add(self, a, b):
        return a | b

    def mult(self, a, b):
        return {x | y for x in a for y in b}


class Fuzzy:
    zero, one, add, mult = (lambda _: 0.0), (lambda _: 1.0), max, min

    def negate(self, tag):
        return 1 - tag

    def discard(self, tag):
        return tag < 0.15


def test_a_custom_provenance_over_objects():
    ctx = create_road_context("custom", custom_provenance=Routes())
    ctx.add_facts("road", [("a", (1, 2)), ("b", (2, 3)), ("c", (1, 3)), ("d", (3, 4)), (None, (4, 4))])
    ctx.add_rule("trip() = (reach(1, 4)) // by any route", tag="t")
    assert compute_tags(ctx, "reach")[1, 4] == ["abd", "cd"]
    assert compute_tags(ctx, "reach")[4, 4] == [""] and compute_tags(ctx, "trip") == {(): ["abdt", "cdt"]}


def test_a_custom_provenance_agrees_with_the_built_in_one():
    results = []
    for ctx in (create_road_context("minmaxprob"), create_road_context(custom_provenance=Fuzzy())):
        ctx.add_facts("road", [(0.75, (1, 2)), (0.5, (2, 3)), (0.25, (1, 3)), (0.625, (3, 1))])
        ctx.add_program("rel 0.375::cut(a) = road(a, _), not reach(a, a) rel n = count(a: road(a, 3))")
        ctx.add_program("rel low = min(a: road(a, 3)) rel 0.125::faint()")
        results.append([compute_tags(ctx, name) for name in ("reach", "cut", "n", "low", "faint")])
    assert results[0][:-1] == results[1][:-1] and results[1][-1] == {}
