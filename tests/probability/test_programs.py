"""End-to-end tests at sizes that require the right inference method, and at the limits of floating point."""

import math
import subprocess
import sys
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest

import neurodl
from neurodl.errors import DataError, LimitError
from neurodl.probability.inference import budget
from neurodl.probability.provenances.exact import ExactProvenance
from tests.probability.random_graphs import instantiate_provenance, to_int_array


def query_probabilities(source, relation, facts=None, **options):
    return neurodl.compile(source, **options).run(facts or {})[relation].probabilities()


def list_grid_edges(size):
    numbers = np.arange(size * size).reshape(size, size)
    return [pair for lines in (numbers, numbers.T) for line in lines.tolist() for pair in pairwise(line)]


def solve_grid_reachability(size, **options):
    """Return the report for reachability between opposite corners of an undirected `size` x `size` grid."""
    exact = instantiate_provenance(ExactProvenance, **options)
    ends = np.array(list_grid_edges(size))
    rows, edges = exact.create_recursive_tags(size * size), exact.create_events(np.full(len(ends), 0.7))
    exact.add_derivations(rows, to_int_array(0), exact.create_true_tags(1))
    for source, target in (ends.T, ends.T[::-1]):
        exact.add_derivations(rows, target, exact.conjoin_tags([rows[source], edges]))
    return exact.report_tags(rows[-1:])


def test_small_and_nearly_certain_probabilities_keep_their_digits():
    source = """
        rel 1.0e-30::a()  rel 3.0e-30::b()
        rel either() = a() or b()
        rel neither() = not either()
        rel doubt() = not neither()
        rel hue = {0.1::"red"; 0.2::"pink"; 0.7::"blue"}
        rel warm() = hue("red") or hue("pink")
        rel blank() = not hue(_)
    """
    assert query_probabilities(source, "doubt") == {(): pytest.approx(4e-30, rel=1e-12, abs=0)}
    assert query_probabilities(source, "warm") == {(): 0.3}
    assert query_probabilities(source, "blank") == {}


def test_single_precision_weights_that_sum_to_one_are_exhaustive():
    weights = np.random.default_rng(0).dirichlet(np.ones(7), 200).astype(np.float32)
    exact, groups = instantiate_provenance(ExactProvenance), np.arange(200).repeat(7)
    none = exact.negate_tags(
        exact.disjoin_groups(exact.create_events(weights.ravel().astype(float), groups), groups, 200)
    )
    assert not exact.report_tags(none).present.any()


def test_a_count_of_thousands_has_every_outcome():
    actual = query_probabilities("rel n = count(x: coin(x))", "n", {"coin": neurodl.Facts(range(3000), 0.5)})
    assert len(actual) == 3001
    assert actual[(1480,)] == pytest.approx(math.comb(3000, 1480) / 2**3000, rel=1e-9)


def test_evidence_whose_probability_underflows():
    source = "rel n = count(x: coin(x))  evidence n(3)  query coin"
    actual = query_probabilities(source, "coin", {"coin": neurodl.Facts(range(600), 0.9)})
    assert list(actual.values()) == pytest.approx([3 / 600] * 600)


def test_a_sum_of_many_amounts_has_the_right_mean():
    rng = np.random.default_rng(1)
    amounts, weights = rng.integers(-30, 60, 300), rng.random(300)
    facts = {"sale": neurodl.Facts(list(enumerate(amounts.tolist())), weights)}
    actual = query_probabilities("rel t = sum[i](v: sale(i, v))", "t", facts)
    assert sum(total * p for (total,), p in actual.items()) == pytest.approx(amounts @ weights)


def test_a_mean_of_many_integers_and_a_threshold_on_their_sum():
    facts = {"sale": neurodl.Facts([(i, 3 * i) for i in range(100)], 0.5)}
    means = query_probabilities("type m(i32)  rel m = avg[i](v: sale(i, v))", "m", facts)
    # The true mean is 148.5, and integer truncation subtracts about 0.5.
    assert sum(mean * p for (mean,), p in means.items()) == pytest.approx(148, abs=0.1)
    source = "rel t = sum[i](v: sale(i, v))  rel high() = t(v) and v > 7425  rel tie() = t(7425)"
    high, tie = (query_probabilities(source, name, facts)[()] for name in ("high", "tie"))
    assert 2 * high + tie == pytest.approx(1)


def test_minimum_of_many_uncertain_values():
    rng = np.random.default_rng(5)
    values, weights = rng.permutation(20_000), rng.random(20_000) / 5000
    actual = query_probabilities("rel m = min(v: bid(v))", "m", {"bid": neurodl.Facts(values, weights)})
    weights = weights[values.argsort()]
    assert list(actual.values()) == pytest.approx(weights * (1 - weights).cumprod() / (1 - weights))


def test_outcome_limit_is_enforced():
    facts = {"sale": neurodl.Facts(np.random.default_rng(2).random(60), 0.5)}
    with pytest.raises(LimitError, match=r"weighted_sum!.*decide.*--provenance sample"):
        query_probabilities("rel t = sum(v: sale(v))", "t", facts)


def test_opposing_observations_cancel_without_underflow():
    source = """
        rel 0.25::fault()
        rel 0.001::beep(i) = i in 0..300 and fault()
        rel 0.9::beep(i) = i in 0..300 and not fault()
        rel 0.9::beep(i) = i in 300..600 and fault()
        rel 0.001::beep(i) = i in 300..600 and not fault()
        rel silence() = i in 0..600 and not beep(i)
        evidence not silence()
    """
    assert query_probabilities(source + "query fault", "fault") == {(): pytest.approx(0.25)}
    assert query_probabilities(source + "query fault", "fault", provenance="mpe") == {}


def test_network_too_wide_for_frontier_dp():
    """Each node of a ternary tree has six values, and a probability table indexed by its parent and left sibling."""
    rng, size, rules, factors = np.random.default_rng(6), 40, [], []
    facts = {}
    for node in range(size):
        parents = [(node - 1) // 3][:node] + [node - 1] * (node % 3 != 1 and node > 0)
        table = rng.dirichlet(np.ones(6), [6] * len(parents))
        rows, parent_arguments = list(np.ndindex(table.shape)), "".join(f"v{parent}, " for parent in parents)
        facts[f"t{node}"] = neurodl.Facts(rows, table.ravel(), exclusive_by=list(range(len(parents))))
        body = "".join(f" and n{parent}(v{parent})" for parent in parents)
        rules.append(f"rel n{node}(v) = t{node}({parent_arguments}v){body}")
        factors += [table, [*parents, node]]
    for node in range(13, size, 2):
        rules.append(f"evidence n{node}({node % 6})")
        factors += [np.eye(6)[node % 6], [node]]
    expected = np.einsum(*factors, [5], optimize=("greedy", 10**6))
    actual = query_probabilities("\n".join([*rules, "query n5"]), "n5", facts)
    assert list(actual.values()) == pytest.approx(expected / expected.sum(), rel=1e-9)


def test_a_thousand_observations_of_one_class():
    weights = np.random.default_rng(7).uniform(0.45, 0.55, (4, 1000))
    source = """
        rel class = {0; 1; 2; 3}  rel seen(i) = class(c) and emits(c, i)
        rel gap() = i in 0..1000 and not seen(i)  evidence not gap()  query class
    """
    actual = query_probabilities(source, "class", {"emits": neurodl.Facts(list(np.ndindex(4, 1000)), weights.ravel())})
    odds = (2 * weights).prod(axis=1)
    assert list(actual.values()) == pytest.approx(odds / odds.sum(), rel=1e-9)


def test_underflowing_scores_keep_their_ratio():
    source = """
        rel class = {0.3::1; 0.7::2}  rel 0.1::says(c, i) = c in 1..3 and i in 0..400
        rel gap(c) = c in 1..3 and i in 0..400 and not says(c, i)  rel score(c) = class(c) and not gap(c)
        rel share = normalize(c: score(c))  rel best = top<1>(c: score(c))
        rel mean = weighted_avg!(x: score(c) and x == c as f64)
    """
    result = neurodl.compile(source).run()
    assert result["share"].probabilities() == pytest.approx({(1,): 0.3, (2,): 0.7})
    assert list(result["best"]) == [(2,)]
    assert list(result["mean"]) == [(pytest.approx(1.7),)]


def test_items_that_share_one_uncertain_fact():
    weights = np.random.default_rng(3).dirichlet(np.ones(4), 3000)
    rows = [(item, kind) for item in range(3000) for kind in range(4)]
    source = "rel 0.8::on()  rel pick(i) = (tag(i, 0) and on()) or (tag(i, 1) and not on())"
    actual = query_probabilities(source, "pick", {"tag": neurodl.Facts(rows, weights.ravel(), exclusive_by=0)})
    assert list(actual.values()) == pytest.approx(weights @ [0.8, 0.2, 0, 0])


def test_error_identifies_impossible_evidence():
    source = "rel 0.5::a()  rel 0.5::b()  rel c() = a() and b()  evidence b()  evidence c()  evidence not a()"
    for provenance in ("exact", "sample", "mpe"):
        with pytest.raises(DataError, match=r"not a\(\).*impossible"):
            query_probabilities(source, "c", provenance=provenance)


def test_bounds_tighten_with_the_budget(monkeypatch):
    expected, widths = solve_grid_reachability(5).values[0], []
    for nodes in (2**9, 2**13):
        monkeypatch.setattr(budget, "SIZE_LIMITS", [budget.SizeLimit(1, nodes)] * 2)
        report = solve_grid_reachability(5)
        assert np.isnan(report.values[0])
        assert 0 < report.lower[0] < expected < report.upper[0] < 1
        widths.append(report.upper[0] - report.lower[0])
    assert widths[1] < widths[0]


def test_a_time_limit_gives_bounds_and_no_error():
    report = solve_grid_reachability(12, timeout=3)
    assert np.isnan(report.values[0])
    assert 0 <= report.lower[0] < report.upper[0] <= 1


def test_a_lattice_is_bounded_by_its_forward_paths(monkeypatch):
    monkeypatch.setattr(budget, "SIZE_LIMITS", [budget.SizeLimit(2**12, 2**9)] * 2)
    assert solve_grid_reachability(9).lower[0] > 0.55


def test_a_count_of_the_nodes_that_a_lattice_reaches():
    source = "rel at(0)  rel at(b) = at(a) and (link(a, b) or link(b, a))  rel n = count(a: at(a))"
    facts = {"link": neurodl.Facts(list_grid_edges(5), 0.7)}
    counts, reached = (query_probabilities(f"{source}  query {name}", name, facts) for name in ("n", "at"))
    assert sum(n * p for (n,), p in counts.items()) == pytest.approx(sum(reached.values()))


def test_python_exits_cleanly_after_a_compilation_is_abandoned():
    script = """if True:
        from tests.probability.test_programs import budget, solve_grid_reachability
        budget.EXACT_SECONDS = budget.SECONDS_PER_NODE = budget.BOUNDS_SECONDS = 0
        budget.GRACE_SECONDS = 0.3
        solve_grid_reachability(10)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0


def test_sampling_is_seeded_and_exceeds_outcome_limit():
    amounts = np.random.default_rng(4).lognormal(size=60)
    facts = {"sale": neurodl.Facts(amounts, 0.5)}
    first, repeated, other = (
        query_probabilities("rel t = sum(v: sale(v))", "t", facts, provenance="sample", seed=seed) for seed in (1, 1, 2)
    )
    assert first == repeated != other
    assert sum(total * p for (total,), p in first.items()) == pytest.approx(amounts.sum() / 2, rel=0.02)
    assert sum(first.values()) == pytest.approx(1)
    source = f"rel t = sum(v: sale(v))  rel 0.5::on()  rel high() = t(v) and on() and v > {amounts.sum() / 2}"
    assert query_probabilities(source, "high", facts, provenance="sample")[()] == pytest.approx(0.25, abs=0.02)


def test_a_scheduler_sees_the_best_derivation_so_far():
    exact = instantiate_provenance(ExactProvenance)
    rows, events = exact.create_recursive_tags(2), exact.create_events(np.array([0.5, 0.2, 0.8]))
    exact.add_derivations(rows, to_int_array(0, 1), events[:2])
    assert exact.get_priorities(rows).tolist() == [0.5, 0.2]
    exact.add_derivations(rows, to_int_array(1), exact.conjoin_tags([rows[:1], events[2:]]))
    assert exact.get_priorities(rows).tolist() == [0.5, 0.4]


@pytest.mark.parametrize("provenance", ["sample", "mpe", "topkproofs", "diffsamplekproofs"])
def test_draws_and_ties_do_not_depend_on_the_order_of_rows(provenance):
    def run_with_row_order(step):
        edges = ", ".join([f'0.5::("{a}", "{b}")' for a, b in combinations("abcdefg", 2)][::step])
        starts = "; ".join(['0.25::"a"', '0.25::"b"', '0.25::"c"'][::step])
        colours = ", ".join(['"red"', '"tan"', '"jet"'][::step])
        source = f"""
            rel edge = {{{edges}}}  rel start = {{{starts}}}  rel colour = {{{colours}}}
            rel at(x) = start(x)  rel 0.9::at(y) = at(x) and edge(x, y)
            rel paint(x, c) = c := normalize(c: edge(x, "g") and colour(c))
            rel clash() = edge(x, y) and paint(x, c) and paint(y, c)
            query at  query edge  query paint  query clash
        """
        evidence = 'evidence at("g")  evidence not at("d")' * (provenance == "mpe")
        result = neurodl.compile(source + evidence, provenance=provenance).run()
        return {(name, *row): p for name in result for row, p in result[name].probabilities().items()}

    assert run_with_row_order(1) == pytest.approx(run_with_row_order(-1), rel=1e-12)


def test_duplicate_facts_are_sampled_independently():
    actual = query_probabilities("rel 0.5::twin()  rel 0.5::twin()", "twin", provenance="sample")
    assert actual[()] == pytest.approx(0.75, abs=0.02)
