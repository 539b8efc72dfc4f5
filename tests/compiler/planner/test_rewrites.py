"""Programs that are correct, or finish within their timeout, only because the planner rewrites them."""

import numpy as np
import pytest

import neurodl

SIZE = 200_000


def run_query(source, facts=None):
    return list(neurodl.compile(f"{source} query out").run(facts, timeout=30)["out"])


@pytest.mark.parametrize(
    ("equation", "count"),
    [
        ("y == x / 2", SIZE),
        ("x == y * 4", SIZE // 4),
        ("x * 5 == y * 4", SIZE // 5 + 1),
        ("u == x * 5 and v == y * 4 and u == v", SIZE // 5 + 1),
        ("v == y * 4 and v == u * 5 and u == x", SIZE // 5 + 1),
        ("a(z) and z == x + 1 and x * 2 + z * 2 == y * 2", SIZE // 2),
    ],
)
def test_an_equation_joins_from_either_side(equation, count):
    source = f"type a(i32), b(i32) rel out = count(x, y: a(x) and b(y) and {equation})"
    assert run_query(source, {"a": np.arange(SIZE), "b": np.arange(SIZE + 1)}) == [(count,)]


def test_joined_values_may_lie_outside_their_type():
    source = "type a(u8), b(u8) rel a = {100, 200} rel b = {36, 100} rel out(x, y) = a(x), b(y), x * 2 == y * 4"
    assert run_query(source) == [(200, 100)]


def test_demand_for_a_computed_argument_is_linear():
    source = f"""
        type digits(bound n: i32, k: i32)
        rel digits(0, 0)
        rel digits(n, k + 1) = n > 0 and digits(n / 3, k)
        rel out = count(n: n in 1..{SIZE} and digits(n, 5))
    """
    assert run_query(source) == [(3**5 - 3**4,)]


CHAIN = np.stack([np.arange(SIZE // 10), np.arange(SIZE // 10) + 1], axis=1)


@pytest.mark.parametrize(
    "step",
    [
        "p(x, z, n + 1) = p(x, y, n) and e(y, z)",
        "p(x, z, 1 + n) = e(x, y) and p(y, z, n)",
        "p(x, z, n) = p(x, y, a) and p(y, z, b) and n == a + b",
    ],
)
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("p(19900, _, n)", 100),
        ("p(_, 100, n)", 100),
        ("p(x, _, n) and x >= 19900", 100),
        ("p(_, y, n) and (y < 30 or y == 100)", 100),
        ("late(x) and p(x, _, n)", 100),
        ("n := count(y: p(x, y, _) where x: late(x))", 2),
    ],
)
def test_closure_is_searched_only_from_selected_rows(step, use, expected):
    source = f"type e(i32, i32) rel late(x) = e(x, 19901) or e(x, 19999) rel p(x, y, 1) = e(x, y) rel {step}"
    result = neurodl.compile(f"{source} rel out(n) = {use} query out").run({"e": CHAIN}, timeout=30)
    assert len(result["out"]) == expected
    assert sum(rule.rows for rule in result.stats.rules.values()) < 100_000


@pytest.mark.parametrize(
    ("rules", "count"),
    [
        ("p(x, z) = e(x, z) or p(x, y) and e(y, z) rel out(y) = p(9, y) and p(y, 9)", 5000),
        ("p(x, z) = e(x, z) or e(x, y) and p(y, z) rel out(y) = p(9, y) and p(y, 9)", 5000),
        ("p(x, y) = e(x, y) or e(x, a) and p(a, b) and e(y, b) rel out(y) = start(x) and p(x, y)", 1),
    ],
)
def test_recursion_is_derived_only_for_demanded_values(rules, count):
    ring = np.stack([np.arange(5000), (np.arange(5000) + 1) % 5000], axis=1)
    source = f"type e(i32, i32), start(i32) rel {rules} query out"
    chain = np.stack([np.arange(5000, 200_000), np.arange(5001, 200_001)], axis=1)
    result = neurodl.compile(source).run({"e": np.concatenate([ring, chain]), "start": [199_999]}, timeout=30)
    assert len(result["out"]) == count
    assert sum(rule.rows for rule in result.stats.rules.values()) < 150_000


SQUARES = "type n(i16), few(i16) rel n = {2, 3, 30000} rel square(x, x * x) = n(x)"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("rel out(y) = square(x, y) and x < 100", [4, 9]),
        ("rel out(y) = square(_, y) and y < 5", [4]),
        ("rel out(y) = square(x, y) and (x == 2 or x < 4 and x != 2)", [4, 9]),
        ("rel next(x + 1, y) = square(x, y) rel out(y) = next(k, y) and k != 30001", [4, 9]),
        ("rel out(x) = n(x) and x < 9 and not square(x, 4)", [3]),
        ("rel out(y) = few(x) and square(x, y)", [9]),
        ("rel total(x, s) = s := sum[k](y: n(x) and n(k) and y == x) rel out(s) = total(x, s) and x < 3", [6]),
    ],
)
def test_no_overflow_is_reported_for_a_row_that_another_rule_removes(rules, expected):
    assert run_query(f"{SQUARES} {rules}", {"few": [3]}) == [(value,) for value in expected]


@pytest.mark.parametrize("rule", ["out(1) = s > 250", "out(s / 200) = s != 44", "out(1) = not n(s)"])
def test_a_sum_that_is_not_stored_may_lie_outside_its_type(rule):
    assert run_query(f"type n(u8) rel n = {{44, 100, 156}} rel {rule} and s := sum(x: n(x))") == [(1,)]


def test_an_overflow_that_one_use_needs_is_reported():
    with pytest.raises(neurodl.Error, match="overflow"):
        run_query(f"{SQUARES} rel out(y) = square(x, y) and (x < 3 or x > 9)")


def test_failing_filter_removes_no_row_from_another_use():
    assert run_query(f"{SQUARES} rel half(x - 2) = n(x) rel out(x) = half(x) and (9 / x > 5 or x < 1)") == [(0,), (1,)]


@pytest.mark.parametrize(
    ("path_rules", "result", "expected"),
    [
        ("d(1, 0, 0) rel d(y, c + w, k + 1) = d(x, c, k)", "(m) = m := min(c: d(3, c, _))", [(5,)]),
        ("d(1, 0, 0) rel d(y, c + w, k + 1) = d(x, c, k)", "(m, n) = (m, n) := min(c, k: d(3, c, k))", [(5, 1)]),
        (
            'd(1, 0, "1") rel d(y, c + w, $format("{}{}", r, y)) = d(x, c, r)',
            "(s) = s := argmin[r](c: d(3, c, r))",
            [("123",), ("13",)],
        ),
        ("d(1, 0) rel d(y, if w > 2 then c + w else c) = d(x, c)", "(m) = m := min(c: d(3, c))", [(3,)]),
        ("d(1, 0) rel d(y, c + w) = d(x, c)", "(m) = m := min(t: d(3, c) and t == 3.0 * (c as f64) / 2.0)", [(7.5,)]),
    ],
)
def test_shortest_path_terminates_with_payload_columns(path_rules, result, expected):
    source = (
        f"rel road = {{(1, 2, 2), (2, 1, 4), (2, 3, 3), (1, 3, 5)}} rel {path_rules} and road(x, y, w) rel out{result}"
    )
    assert run_query(source) == expected


@pytest.mark.parametrize("step", ["r(x, y) and e(y, z)", "e(x, y) and r(y, z)", "r(x, y) and r(y, z)"])
def test_minimum_reachable_node_avoids_the_full_closure(step):
    source = f"type e(i32, i32) rel r(x, z) = e(x, z) or {step} rel out(x, m) = m := min(y: r(x, y)) query out"
    edges = np.random.default_rng(0).integers(0, 5000, (20_000, 2))
    result = neurodl.compile(source).run({"e": edges}, timeout=30)
    assert sum(rule.rows for rule in result.stats.rules.values()) < 500_000


def test_label_propagation_is_not_partitioned():
    source = """
        type e(i32, i32)
        rel label(x, x) = e(x, _)
        rel label(y, c) = label(x, c) and e(x, y)
        rel out(x, m) = m := min(c: label(x, c))
        query out
    """
    edges = np.random.default_rng(0).integers(0, SIZE, (3 * SIZE, 2))
    result = neurodl.compile(source).run({"e": edges}, timeout=30)
    assert sum(rule.rows for rule in result.stats.rules.values()) < 100 * SIZE


def test_a_solved_distance_is_pruned():
    source = """
        rel road = {(1, 2), (2, 1), (2, 3)}
        rel hops(1, 0)
        rel hops(y, n) = hops(x, n - 1) and road(x, y)
        rel out(y, m) = m := min(n: hops(y, n))
    """
    assert run_query(source) == [(1, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize(
    "body",
    [
        'height($parse_entity("Up(Up(Ground()))"), n)',
        "height(new Up(new Up(new Ground())), n)",
        "build(2, e) and height(e, n)",
        'e == $parse_entity("Up(Up(Up(Ground())))") and case e is Up(below) and height(below, n)',
        'e == $parse_entity("Up(Up(Ground()))") and same == e and height(same, n)',
        "e == new Ground() and height(e, k) and build(k + 2, tall) and height(tall, n)",
    ],
)
@pytest.mark.parametrize("rule", ["out(n) =", "out(n) = asked(7, n) rel asked(m, n) = m > 0 and"])
def test_a_rule_finds_the_entity_that_it_creates(rule, body):
    source = f"""
        type Tower = Ground() | Up(Tower)
        type build(bound n: i32, e: Tower), asked(bound i32, i32)
        rel build(0, new Ground())
        rel build(n, new Up(e)) = n > 0 and build(n - 1, e)
        rel height(Ground(), 0)
        rel height(Up(e), n + 1) = height(e, n)
        rel {rule} {body}
    """
    assert run_query(source) == [(2,)]


def test_on_demand_rule_creates_only_demanded_entities():
    source = """
        type Box = Empty() | Holding(i32)
        type doubled(bound n: i32, i32)
        rel content(Holding(n), n)
        rel doubled(n, 2 * k) = content(new Holding(n), k)
        rel out(d) = doubled(4, d) or doubled(5, d)
    """
    assert run_query(source) == [(8,), (10,)]


def test_existence_check_is_evaluated_once():
    source = "type a(i32) rel out = count(x: a(x) and a(y) and a(z) and y > 5 and z > 7)"
    assert run_query(source, {"a": np.arange(SIZE)}) == [(SIZE,)]


def test_a_computed_cell_is_looked_up():
    source = "type side(i32), cell(i32) rel out = count(x, y: side(x) and side(y) and cell(x * y))"
    assert run_query(source, {"side": np.arange(400), "cell": np.arange(SIZE)}) == [(400**2,)]


@pytest.mark.parametrize("test", ["not gap(x)", "small(x)"])
def test_a_test_does_not_bound_the_demand(test):
    source = f"""
        type small(bound i64), run(i64, i64)
        rel small(x) = x < 9
        rel gap = {{7}}
        rel run = {{(1, 0), (2, 0)}}
        rel run(z, z) = run(x, _) and run(z, _) and x == z - 1 and {test}
        rel out(y) = run(2, y)
    """
    assert run_query(source) == [(0,), (2,)]


@pytest.mark.parametrize("query", ["path", "path(1, _)", "path(_, 3)"])
def test_the_statistics_name_only_rules(query):
    source = f"""
        type path(i32, i32)
        rel path = {{(1, 2), (2, 3)}}
        rel path(x, z) = path(x, y) and path(y, z)
        query {query}
    """
    lines = {span.line for span in neurodl.compile(source).run().stats.rules}
    assert lines <= {4, 5}
    assert 4 in lines
