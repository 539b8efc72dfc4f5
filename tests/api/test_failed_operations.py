"""Failed operations under the Python API, in extensions, under each provenance and in `why`."""

import math

import numpy as np
import pytest

import neurodl
from neurodl import scallopy, tuning
from neurodl.editors.formatter import format_source
from neurodl.errors import Source
from neurodl.testing import FakeModel

PROVENANCES = ["unit", "exact", "minmaxprob", "addmultprob", "topkproofs", "sample", "mpe"]


@pytest.mark.parametrize("provenance", PROVENANCES)
def test_every_provenance_reports_failures(provenance):
    source = "rel divisor = {0.5::0, 0.9::2}\nrel ratio(6 / d) = divisor(d)\nquery ratio\n"
    with pytest.warns(neurodl.NeurodlWarning, match="dropped 1 derivation; .*division by zero"):
        assert list(neurodl.compile(source).run(provenance=provenance)["ratio"]) == [(3,)]
    with pytest.raises(neurodl.DataError, match="division by zero"):
        neurodl.compile(source + "rel size = count(r: ratio(r))").run(provenance=provenance)


@pytest.mark.filterwarnings("error")
def test_why_does_not_fail_on_rejected_rows():
    result = neurodl.compile("""
        rel cell = {("a", "1"), ("b", "n/a")}
        rel numeric = {"a"}
        rel positive(k) = cell(k, s) and s as i32 > 0 and numeric(k)
        rel road = {(0, 1, 1), (1, 0, 2147483647)}
        rel trip(0, 0)
        rel trip(y, d + w) = trip(x, d) and road(x, y, w)
        rel best(y, m) = m := min(d: trip(y, d))
        query positive  query best""").run()
    assert 'cell("a", "1")' in str(result.why('positive("a")'))
    assert "s as i32 > 0" in str(result.why('positive("b")'))
    assert "road(0, 1, 1)" in str(result.why("best(1, 1)"))


@pytest.mark.parametrize("comparison", ["b - a > span", 'b - a > d"1 month"', "b > a + span"])
def test_a_range_join_compares_durations_by_length(comparison, monkeypatch):
    monkeypatch.setattr(tuning, "LARGE_ROWS", 1)
    monkeypatch.setattr(tuning, "RANGE_JOIN_FAN_OUT", 0)
    source = f"""rel day(t"2029-01-01" + d"1 day" * n) = n in 0..40
        rel start(t"2029-01-01", d"1 month 1 hour")
        rel out = count(b: start(a, span) and day(b) and {comparison} and span > d"0s")
        query out"""
    # January is longer than the mean month.
    assert list(neurodl.compile(source).run()["out"]) == [(8 if "+" in comparison else 9,)]


def test_a_dropped_row_is_not_sent_to_a_model():
    fake = FakeModel(lambda text: [1.0, 0.0])
    source = """@embed type $vector(String) -> Tensor
        rel item = {("a", 1), ("b", 0)}
        rel out(t) = item(t, n) and 6 / n > 1 and $dim($vector(t)) == 1
        query out"""
    with pytest.warns(neurodl.NeurodlWarning, match="division by zero"):
        assert list(neurodl.compile(source, model={"vector": fake}).run()["out"]) == [("a",)]
    assert len(fake.calls) == 1


@neurodl.function
def compute_reciprocal(value: float) -> float | None:
    return None if value < 0 else math.nan if value == 1 else 1 / value


def run_with_extension(source):
    return list(neurodl.compile(source + "\nquery out", extensions=[compute_reciprocal]).run()["out"])


@pytest.mark.filterwarnings("error")
def test_try_catches_the_exception_of_an_extension():
    source = "rel n = {-1.0, 0.0, 1.0, 2.0}\nrel out(x, $try($compute_reciprocal(x), 9.0)) = n(x)"
    assert run_with_extension(source) == [(-1, 9), (0, 9), (1, 9), (2, 0.5)]


def test_none_from_an_extension_is_a_test_and_nan_is_a_failure():
    rule = "rel out = count(y: n(x) and y == $compute_reciprocal(x))"
    assert run_with_extension("rel n = {-1.0, 2.0}\n" + rule) == [(1,)]
    with pytest.raises(neurodl.DataError, match="returned NaN"):
        run_with_extension("rel n = {1.0, 2.0}\n" + rule)


@scallopy.foreign_function
def is_banned(name: str) -> bool:
    raise NameError("name 'BANNED' is not defined")


@scallopy.foreign_predicate
def list_offences(name: str) -> scallopy.Facts[None, tuple[str]]:
    if name == "bo":
        raise NameError("name 'BANNED' is not defined")
    yield "spam"


def run_scallopy(*rules):
    context = scallopy.Context()
    context.register_foreign_function(is_banned)
    context.register_foreign_predicate(list_offences)
    context.add_program('rel user = {"ann", "bo"}\n' + "\n".join(f"rel {rule}" for rule in rules))
    context.run()
    return context.relation("out")


@pytest.mark.parametrize(
    "rules",
    [
        ["bad(u) = user(u) and $is_banned(u) == true", "out(u) = user(u) and not bad(u)"],
        ["bad(u) = user(u) and list_offences(u, _)", "out(u) = user(u) and not bad(u)"],
        ["out(u) = user(u) and not list_offences(u, _)"],
    ],
)
def test_a_scallopy_exception_under_negation_is_an_error(rules):
    with pytest.raises(neurodl.DataError, match="raised NameError: name 'BANNED'"):
        run_scallopy(*rules)


def test_a_scallopy_exception_is_otherwise_a_warning():
    with pytest.warns(neurodl.NeurodlWarning, match="dropped 2 derivations; .*NameError"):
        assert run_scallopy("out(u) = user(u) and $is_banned(u) == true") == []
    with pytest.warns(neurodl.NeurodlWarning, match="dropped 1 derivation; .*NameError"):
        assert run_scallopy("out(u) = user(u) and list_offences(u, _)") == [("ann",)]


@pytest.mark.parametrize("literal", ["z == x + y", "z == $dot(x, y)", "soft_eq<Tensor>(x, y) and z == x"])
def test_tensor_operations_name_both_shapes(literal):
    source = f"type pair(Tensor, Tensor)\nrel out(z) = pair(x, y) and {literal}\nquery out\n"
    facts, shapes = {"pair": [(np.ones(3), np.ones(4))]}, r"\(3,\) and \(4,\)"
    with pytest.warns(neurodl.NeurodlWarning, match=shapes):
        assert not list(neurodl.compile(source).run(facts)["out"])
    with pytest.raises(neurodl.DataError, match=shapes):
        neurodl.compile(source + "rel empty() = not out(_)").run(facts)


def test_layout_and_order_do_not_change_a_sampled_estimate():
    rules = ["rel e = {(1,2), (2,3)}", "rel 0.5::p(x,y) = e(x,y), x<y", "rel 0.5::q(x) = e(x,_)", "query p query q"]
    source = "\n".join(rules)
    variants = [
        format_source(Source("rules.ndl", source)),
        "\n".join(reversed(rules)),
        source.replace("e(x,y), x<y", "x < y /* a comment */ and e(x, y)"),
    ]

    def estimate_probabilities(text):
        result = neurodl.compile(text).run(provenance="sample")
        return {name: result[name].probabilities() for name in result}

    assert [estimate_probabilities(variant) for variant in variants] == [estimate_probabilities(source)] * len(variants)


def test_identical_rules_are_sampled_independently():
    result = neurodl.compile("rel e(1)\n" + "rel 0.5::p(x) = e(x)\n" * 2).run(provenance="sample")
    assert result["p"].probabilities()[1,] == pytest.approx(0.75, abs=0.03)
