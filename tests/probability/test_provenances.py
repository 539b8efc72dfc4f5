"""Tests of the semiring and proof-based provenances."""

import itertools
import math
import random

import pytest

import neurodl
from neurodl.probability import PROVENANCES
from neurodl.probability.provenances import dnf_store

ROUTES = """
rel reach(a, b) = link(a, b)
rel reach(a, c) = reach(a, b) and link(b, c)
"""
CYCLE = "rel link = {0.5::(0, 1), 0.25::(1, 2), 0.125::(0, 2), 0.75::(2, 0)}" + ROUTES


def run_program(source, provenance, **options):
    return neurodl.compile(source, provenance=provenance, quiet=True, **options).run()


def format_result(source, provenance, query, **options):
    return str(run_program(source, provenance, query=query, **options)).removeprefix(f"{query}: ")


@pytest.mark.parametrize("provenance", PROVENANCES)
def test_certain_program_is_independent_of_provenance(provenance):
    source = """rel link = {(0, 1), (1, 0), (1, 2)}
    rel end(b) = link(_, b) and not link(b, _)
    rel size(a, n) = n := count(b: reach(a, b))"""
    result = run_program(source + ROUTES, provenance)
    assert (list(result["end"]), list(result["size"])) == ([(2,)], [(0, 3), (1, 3)])


@pytest.mark.parametrize(
    ("provenance", "expected"),
    [
        ("unit", "{(0, 2)}"),
        ("bool", "{true::(0, 2)}"),
        ("minmaxprob", "{0.25::(0, 2)}"),
        ("realtropical", "{0.125::(0, 2)}"),
        ("topkproofs", "{0.234375::(0, 2)}"),
        ("topbottomkclauses", "{0.234375::(0, 2)}"),
        ("proofs", "{{{0, 1}, {0, 1, 2, 3}, {0, 1, 3}, {2}, {2, 3}}::(0, 2)}"),
    ],
)
def test_recursion_terminates_on_cycle(provenance, expected):
    assert format_result(CYCLE, provenance, "reach(0, 2)") == expected


def test_addmultprob_caps_at_one_and_propagates_once():
    source = """rel a = {0.75::1, 0.5::2}  rel any() = a(_)  rel twice() = a(2) and a(2)  rel no() = not a(1)
    rel link = {0.5::(0, 1), 0.5::(1, 1)}"""
    result = run_program(source + ROUTES, "addmultprob")
    assert [result[name].probabilities()[()] for name in ("any", "twice", "no")] == [1, 0.25, 0.25]
    assert result["reach"].probabilities()[0, 1] == 0.75


def test_false_tuples_are_dropped_under_bool():
    source = "rel lit = {true::1, false::2}  rel lamp = {1, 2}  rel dark(x) = lamp(x) and not lit(x)"
    assert format_result(source, "bool", "lit") == "{true::(1)}"
    assert format_result(source, "bool", "dark") == "{true::(2)}"


def test_tropical_costs_are_natural_numbers():
    source = "rel link = {4::(0, 1), 3::(1, 2), 9::(0, 2), (2, 3)}" + ROUTES
    assert format_result(source, "tropical", "reach(0, _)") == "{4::(0, 1), 7::(0, 2), 7::(0, 3)}"
    with pytest.raises(neurodl.Error, match="realtropical"):
        run_program(CYCLE, "tropical")


def test_proofs_honour_exclusion_and_have_no_negation():
    source = """rel coin = {0.5::"h"; 0.5::"t"}  rel both() = coin("h") and coin("t")
    rel no() = not coin("h")  rel sides = count(c: coin(c))"""
    result = run_program(source, "proofs")
    assert [list(result[name]) for name in ("both", "no", "sides")] == [[], [], [(2,)]]


@pytest.mark.parametrize(("k", "expected"), [(1, 0.5), (2, 0.625), (3, 0.671875)])
def test_the_best_k_proofs_are_kept(k, expected):
    source = "rel cause = {0.125::1, 0.5::2, 0.25::3}  rel effect() = cause(_) or (cause(2) and cause(x))"
    assert run_program(source, "topkproofs", k=k)["effect"].probabilities() == {(): expected}


def test_topbottomkclauses_does_not_truncate_negation():
    source = "rel part = {0.5::1, 0.25::2}  rel works() = part(1) and part(2)  rel fails() = not works()"
    assert run_program(source, "topkproofs", k=1)["fails"].probabilities() == {(): 0.75}
    assert run_program(source, "topbottomkclauses", k=1)["fails"].probabilities() == {(): 0.875}


def test_a_group_that_sums_above_one_still_excludes():
    source = 'rel hue = {0.75::"red"; 0.5::"tan"}  rel both() = hue("red") and hue("tan")'
    result = run_program(source, "topkproofs")
    assert result["hue"].probabilities() == {("red",): 0.75, ("tan",): 0.5}
    assert not len(result["both"])


@pytest.mark.parametrize("seed", range(5))
def test_one_proof_is_the_most_probable_path(seed):
    rng = random.Random(seed)
    links = {pair: rng.uniform(0.1, 0.9) for pair in rng.sample(list(itertools.permutations(range(7), 2)), 16)}
    best = dict(links)
    for via, start, end in itertools.product(range(7), repeat=3):
        if (start, via) in best and (via, end) in best:
            best[start, end] = max(best.get((start, end), 0), best[start, via] * best[via, end])
    source = "rel link = {" + ", ".join(f"{p}::{pair}" for pair, p in links.items()) + "}" + ROUTES
    assert run_program(source, "topkproofs", k=1)["reach"].probabilities() == pytest.approx(best)


def test_a_long_proof_does_not_underflow_in_the_ranking():
    links = [(n, n + 1) for n in range(300)]
    facts = {"link": neurodl.Facts(links, probabilities=[0.5] * 300)}
    program = neurodl.compile("type link(i32, i32)" + ROUTES, provenance="topkproofs", query="reach(0, 300)")
    [probability] = program.run(facts)["reach(0, 300)"].probabilities().values()
    assert math.log2(probability) == pytest.approx(-300)


def test_literal_limit_is_enforced(monkeypatch):
    monkeypatch.setattr(dnf_store, "MAX_LITERALS", 1000)
    links = ", ".join(f"0.5::{pair}" for pair in itertools.permutations(range(6), 2))
    with pytest.raises(neurodl.Error, match="topkproofs") as raised:
        run_program(f"rel link = {{{links}}}" + ROUTES, "proofs")
    assert raised.value.exit_status == 3


@pytest.mark.parametrize("provenance", ["topkproofs", "topbottomkclauses"])
def test_ties_do_not_depend_on_order(provenance):
    links = [(a, b) for a, b in itertools.permutations(range(9), 2) if abs(a - b) in (1, 3)]
    rules = [*ROUTES.strip().splitlines(), "rel 0.5::hub(a) = reach(0, a) and reach(a, 8) and not reach(4, a)"]
    outputs = set()
    for seed in range(4):
        random.Random(seed).shuffle(links)
        program = neurodl.compile(" ".join(random.Random(seed).sample(rules, 3)), provenance=provenance, quiet=True)
        outputs.add(str(program.run({"link": neurodl.Facts(links, probabilities=[0.5] * len(links))})))
    assert len(outputs) == 1


@pytest.mark.parametrize("provenance", ["topbottomkclauses", "diffnandmultprob", "diffsamplekproofs"])
def test_an_approximate_aggregate_does_not_depend_on_the_order_of_rows(provenance):
    sales = [f'0.{3 + index % 4}::("{name}", {1 + index % 2})' for index, name in enumerate("abcdefg")]
    rules = "rel total = sum(v: sale(_, v))  rel some = exists(n: sale(n, _))  query total  query some"
    first, second = (
        str(run_program(f"rel sale = {{{', '.join(rows)}}}  {rules}", provenance, k=2)) for rows in (sales, sales[::-1])
    )
    assert first == second


def test_draws_do_not_depend_on_the_order_of_a_body():
    def sample_body(body):
        source = f"rel a = {{1, 2}} rel b = {{1, 2}} rel 0.5::c(x) = {body} query c"
        return neurodl.compile(source).run(provenance="sample")["c"].probabilities()

    assert sample_body("a(x) and b(x)") == sample_body("b(x) and a(x)")


@pytest.mark.parametrize("unrelated", ["", "rel 0.5::r(9, 9)"])
def test_addmultprob_merges_the_rows_that_a_wildcard_matches(unrelated):
    source = f"rel 0.25::q(1) rel r = {{(1, 1), (1, 2), (1, 3)}} {unrelated} rel h(x) = q(x) and r(x, _)"
    assert run_program(source, "addmultprob")["h"].probabilities() == {(1,): 0.25}


def test_addmultprob_counts_the_derivations_of_a_large_join():
    count = 20_000
    program = neurodl.compile("rel h(k) = a(k, x) and b(x, m) and c(m, n) and d(n) query h")
    facts = {"a": [(0, x) for x in range(count)], "b": [(x, 0) for x in range(count)], "c": [(0, 0)]}
    result = program.run({**facts, "d": neurodl.Facts([0], probabilities=[1e-5])}, provenance="addmultprob")
    assert result["h"].probabilities() == pytest.approx({(0,): count * 1e-5})


def test_addmultprob_counts_a_derivation_from_two_new_rows_once():
    source = """
        type whole(bound i32), half(bound i32)
        rel 0.25::half(1)
        rel whole(n) = half(n) and n < 2
        rel whole(n) = whole(n - 1) and n > 1
        rel half(n) = whole(n - 1) and n > 5
        query whole(1)
    """
    assert run_program(source, "addmultprob")["whole(1)"].probabilities() == {(1,): 0.25}
