"""Range joins: compared with a nested-loop join, and run at sizes at which a quadratic join would time out."""

import math
import random
from datetime import UTC, datetime, timedelta
from itertools import product

import numpy as np
import pytest

import neurodl

CONDITIONS = {
    "lo <= t and t < hi": lambda t, lo, hi: lo <= t < hi,
    "hi >= t && lo < t": lambda t, lo, hi: lo < t <= hi,
    "t > lo and t - lo <= WIDTH": lambda t, lo, hi, width: t > lo and t - lo <= width,
    "lo - t > WIDTH": lambda t, lo, hi, width: lo - t > width,
    "WIDTH + t < hi and t + WIDTH >= lo": lambda t, lo, hi, width: lo <= t + width < hi,
    "$abs(t - lo) < WIDTH": lambda t, lo, hi, width: abs(t - lo) < width,
    "d == t - lo and d < WIDTH": lambda t, lo, hi, width: t - lo < width,
    "lo + WIDTH > t and t < hi - WIDTH": lambda t, lo, hi, width: lo + width > t and t < hi - width,
    "$abs(t - lo) > WIDTH": lambda t, lo, hi, width: abs(t - lo) > width,
}
START = datetime(2110, 1, 1, tzinfo=UTC)
# By type: a generator of random values, and a distance as program text and as a Python value.
TYPES = {
    "i32": (lambda rng: rng.randrange(-40, 40), "3", 3),
    "u64": (lambda rng: rng.choice([0, 2**63 - 20, 2**64 - 40]) + rng.randrange(40), "3", 3),
    "i128": (lambda rng: rng.choice([0, 2**62 - 20, -(2**90)]) + rng.randrange(40), "3", 3),
    "f64": (lambda rng: rng.choice([math.inf, -math.inf, *(i / 10 for i in range(-30, 30))]), "0.3", 0.3),
    "DateTime": (lambda rng: START + timedelta(days=100 * rng.randrange(40)), 'd"300 days"', timedelta(300)),
}


@pytest.mark.parametrize("key_count", [1, 3])
@pytest.mark.parametrize(
    ("type_", "condition"), [pair for pair in product(TYPES, CONDITIONS) if pair[0] != "DateTime" or "$" not in pair[1]]
)
def test_range_join_matches_the_nested_loop_join(type_, condition, key_count):
    (generate_value, text, width), rng = TYPES[type_], random.Random(condition)
    points = [(n, rng.randrange(key_count), generate_value(rng)) for n in range(rng.choice([150, 250]))]
    spans = [(n, rng.randrange(key_count), *sorted([generate_value(rng), generate_value(rng)])) for n in range(200)]
    key, test = "k" if key_count > 1 else "_", condition.replace("WIDTH", text)
    program = neurodl.compile(f"""
        type point(i32, i32, {type_}), span(i32, i32, {type_}, {type_})
        rel hit(p, s) = point(p, k, t) and span(s, {key}, lo, hi) and {test}
        query hit
    """)
    predicate, extra = CONDITIONS[condition], [width] * ("WIDTH" in condition)
    expected = [(p, s) for (p, k, t), (s, j, *ends) in product(points, spans) if k == j and predicate(t, *ends, *extra)]
    assert list(program.run({"point": points, "span": spans})["hit"]) == expected


@pytest.mark.parametrize("has_long_interval", [False, True])
def test_interval_join_is_not_quadratic(has_long_interval):
    row_count = 200_000
    lows = np.random.default_rng(0).permutation(row_count) * 10
    spans = np.stack([lows, np.where(has_long_interval & (lows == 0), 10**9, lows + 10)], 1)
    program = neurodl.compile("rel hit(t, lo) = at(t) and span(lo, hi) and lo <= t and t < hi query hit")
    result = program.run({"at": np.arange(2 * row_count) * 5, "span": spans}, timeout=30)
    assert len(result["hit"]) == 2 * row_count + has_long_interval * (2 * row_count - 2)


@pytest.mark.parametrize(("operator", "extreme"), [(">", max), ("<", min)])
def test_existential_comparison_takes_one_witness(operator, extreme):
    times = np.random.default_rng(0).permutation(300_000)
    program = neurodl.compile(f"""
        rel passed(u, s) = seen(u, s) and seen(u, t) and t {operator} s
        rel last(u, s) = seen(u, s) and not passed(u, s)
        query last
    """)
    result = program.run({"seen": np.stack([times % 3, times], 1)}, timeout=30)
    assert list(result["last"]) == [(user, extreme(range(user, 300_000, 3))) for user in range(3)]


def test_every_uncertain_witness_counts():
    program = neurodl.compile("rel beaten(s) = mark(s) and rival(t) and t > s query beaten")
    rivals = neurodl.Facts(range(100), probabilities=[0.01] * 100)
    result = program.run({"mark": range(100), "rival": rivals})["beaten"].probabilities()
    assert result == pytest.approx({(s,): 1 - 0.99 ** (99 - s) for s in range(99)})


@pytest.mark.parametrize(
    ("test", "predicate"),
    [
        ("t != s", lambda s, t: t != s),
        ("!(t <= s) and 60 / (t % 5) > 40", lambda s, t: t > s and t % 5 == 1),
        ("t >= s / 50 * 50 + 49 and t < $max(s, 90) + 60", lambda s, t: s // 50 * 50 + 49 <= t < max(s, 90) + 60),
        ("t > s and t - s < 90", lambda s, t: 0 < t - s < 90),
        ("$abs($abs(t - s) - 90) < 2", lambda s, t: abs(abs(t - s) - 90) < 2),
        ("d == t - s and d > 0 and d % 7 == 0", lambda s, t: t > s and (t - s) % 7 == 0),
    ],
)
def test_existential_comparison_matches_the_nested_loop_join(test, predicate):
    seen = [(n % 2, t) for n, t in enumerate(random.Random(1).sample(range(9000), 400))] + [(2, 0)]
    program = neurodl.compile(f"rel hit(u, s) = seen(u, s) and seen(u, t) and {test} query hit")
    expected = {(u, s) for (u, s), (v, t) in product(seen, seen) if u == v and predicate(s, t)}
    assert list(program.run({"seen": seen})["hit"]) == sorted(expected)


@pytest.mark.parametrize("test", ["t != s", "t > s and t - s < 900000", "d == t - s and 0 < d"])
def test_existential_comparison_is_not_quadratic(test):
    program = neurodl.compile(f"rel hit(s) = seen(s) and seen(t) and {test} query hit")
    assert len(program.run({"seen": np.arange(200_000)}, timeout=30)["hit"]) == 200_000 - ("!" not in test)


@pytest.mark.parametrize("row_count", [600, 200_000])
def test_overlap_join_with_one_long_interval(row_count):
    lows = np.random.default_rng(0).permutation(row_count) * 10
    spans = np.stack([lows, np.where(lows == 0, 10**9, lows + 11)], 1)
    program = neurodl.compile("rel meet(a, c) = span(a, b) and span(c, d) and a < d and c < b query meet")
    assert len(program.run({"span": spans}, timeout=30)["meet"]) == (2 * row_count - 1) + (3 * row_count - 5)


def test_time_window_join_is_not_quadratic():
    program = neurodl.compile("""
        rel at(t"2030-01-01" + d"1h" * n) = n in 0..100000
        rel near(s, t) = at(s) and at(t) and s < t + d"2h" and t < s + d"2h"
        query near
    """)
    assert len(program.run(timeout=30)["near"]) == 3 * 100_000 - 2


@pytest.mark.parametrize(
    ("extreme", "value", "test", "function", "predicate"),
    [
        (max, "s", "s <= t", lambda s, t: s, lambda s, t: s <= t),
        (min, "s", "s <= t and t - s < 20", lambda s, t: s, lambda s, t: 0 <= t - s < 20),
        (min, "d", "d == t - s and d > 0", lambda s, t: t - s, lambda s, t: t > s),
        (min, "d", "d == $abs(t - s) and d < 50", lambda s, t: abs(t - s), lambda s, t: abs(t - s) < 50),
        (max, "s", "s < t and p % 5 == 0", lambda s, t: s, lambda s, t: s < t and s % 5 == 0),
    ],
)
def test_asof_join_keeps_ties(extreme, value, test, function, predicate):
    quotes = [(s + 1000 * tie, s) for s in range(0, 400, 3) for tie in range(1 + s % 2)]
    program = neurodl.compile(f"""
        rel best(t, p, m) = (p, m) := {extreme.__name__}[p]({value}: trade(t) and quote(p, s) and {test})
        query best
    """)
    expected = []
    for t in range(420):
        matches = [(p, function(s, t)) for p, s in quotes if predicate(s, t)]
        best = extreme((m for _, m in matches), default=None)
        expected += [(t, p, m) for p, m in matches if m == best]
    assert list(program.run({"trade": range(420), "quote": quotes})["best"]) == sorted(expected)


@pytest.mark.parametrize(
    "rules",
    [
        "rel latest(t, m) = m := max(s: trade(t) and quote(s) and s <= t)",
        "rel latest(t, m) = m := max(s: trade(t) and quote(s) and s != 1 and t != 1 and s <= t)",
        "rel earlier(t, s) = trade(t) and quote(s) and s <= t rel latest(t, m) = m := max(s: earlier(t, s))",
    ],
)
def test_asof_join_is_not_quadratic(rules):
    program = neurodl.compile(f"{rules} query latest")
    result = program.run({"trade": np.arange(100_000) * 3, "quote": np.arange(150_000) * 2}, timeout=30)
    assert list(result["latest"]) == [(t, t - t % 2) for t in range(0, 300_000, 3)]


def test_uncertain_asof_join_keeps_earlier_matches():
    program = neurodl.compile("rel latest(t, m) = m := max(s: trade(t) and quote(s) and s <= t) query latest")
    quotes = neurodl.Facts(range(100), probabilities=[0.5] * 100)
    result = program.run({"trade": range(100), "quote": quotes})["latest"].probabilities()
    assert result[99, 97] == pytest.approx(0.125)


def test_forall_takes_one_counterexample():
    program = neurodl.compile("rel last(t) = forall(s: at(s) implies s <= t where t: at(t)) query last")
    assert list(program.run({"at": np.arange(200_000)}, timeout=30)["last"]) == [(199_999,)]
