"""Inputs that are large enough to trigger the evaluator's strategies, with independently computed results."""

import gc
import random
import re
from itertools import accumulate, combinations, pairwise

import numpy as np
import pytest

import neurodl
from neurodl.evaluator.storage.relations import SemiNaiveRelation, StoredRelation
from neurodl.evaluator.storage.views import AtomView

CLOSURES = {
    "left": "path(a, b) and edge(b, c)",
    "right": "edge(a, b) and path(b, c)",
    "nonlinear": "path(a, b) and path(b, c)",
}


def compile_closure(form, query="path"):
    return neurodl.compile(f"type edge(i64, i64) rel path(a, c) = edge(a, c) or ({CLOSURES[form]}) query {query}")


def get_max_rounds(result):
    return max(rule.rounds for rule in result.stats.rules.values())


def count_derived_rows(result):
    return sum(rule.rows for rule in result.stats.rules.values())


def iter_reachable_pairs(edges):
    successors = {}
    for source, target in edges:
        successors.setdefault(source, set()).add(target)
    for start, neighbors in successors.items():
        seen, pending = set(neighbors), list(neighbors)
        while pending:
            new_nodes = successors.get(pending.pop(), set()) - seen
            seen |= new_nodes
            pending += new_nodes
        yield from ((start, node) for node in seen)


@pytest.mark.parametrize("form", CLOSURES)
@pytest.mark.parametrize(
    ("node_count", "edge_count", "id_scale"),
    [(400, 3200, 1), (400, 1200, 10**15), (400, 500, 10**15), (50_000, 40_000, 1)],
    ids=str,
)
def test_closure_matches_graph_search(form, node_count, edge_count, id_scale):
    graph = (np.random.default_rng(edge_count).integers(0, node_count, (edge_count, 2)) - node_count // 3) * id_scale
    result = compile_closure(form).run({"edge": graph}, threads=2)
    assert list(result["path"]) == sorted(iter_reachable_pairs(graph.tolist()))


@pytest.mark.parametrize("form", CLOSURES)
@pytest.mark.parametrize("query", ["path(0, _)", "path(_, 20000)"])
def test_closure_from_a_constant_derives_few_rows_in_few_rounds(form, query):
    middle = random.Random(1).sample(range(1, 20_000), 19_999)
    chain = [0, *middle, 20_000]
    result = compile_closure(form, query).run({"edge": np.array([chain[:-1], chain[1:]]).T})
    assert len(result[query]) == 20_000
    assert count_derived_rows(result) < 200_000
    assert get_max_rounds(result) < 2_000


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("n(x + 3, y - 1) = n(x, y) and x < 60000", [(3 * i, -i) for i in range(20_001)]),
        ("n(x + 1, y) = n(x, y) and x != 7777", [(i, 0) for i in range(7778)]),
        ("n(x + 1, y) = n(x, y) and 1 / (x - 9000) < 1", [(i, 0) for i in range(9001)]),
    ],
)
def test_counting_recursion(rule, expected):
    result = neurodl.compile(f"rel n(0, 0) rel {rule}").run()
    assert list(result["n"]) == expected
    assert sum(result.stats.failed.values()) == ("/" in rule)


@pytest.mark.parametrize(
    ("step", "increment"), [("d + w", lambda w: w), ("2 + d - w", lambda w: 2 - w), ("d - 1", lambda w: -1)]
)
def test_path_doubling_accumulates_a_total_in_few_rounds(step, increment):
    rng = random.Random(2)
    node_ids = [0, *rng.sample(range(1, 30_000), 29_999)]
    edges = [(a, b, rng.randrange(9)) for a, b in pairwise(node_ids)]
    source = f"rel at(0, 5) rel at(b, {step}) = at(a, d) and leg(a, b, w) and not shut(b) query at"
    result = neurodl.compile(source).run({"leg": edges, "shut": [node_ids[25_000]]})
    totals = accumulate((increment(w) for *_, w in edges), initial=5)
    assert list(result["at"]) == sorted(zip(node_ids[:25_000], totals, strict=False))
    assert get_max_rounds(result) < 1_000


def test_path_doubling_reports_the_first_overflow():
    source = "type at(i32, i16) rel at(0, 0) rel at(b, d + 7) = at(a, d) and leg(a, b) query at"
    assert len(neurodl.compile(source).run({"leg": list(pairwise(range(4682)))})["at"]) == 4682
    with pytest.raises(neurodl.Error, match="32774 does not fit in i16"):
        neurodl.compile(source).run({"leg": list(pairwise(range(9000)))})


def test_path_doubling_ignores_failures_on_unreachable_edges():
    source = "rel at(0, 0) rel at(b, d + 6 / w) = at(a, d) and leg(a, b, w) query at"
    result = neurodl.compile(source).run({"leg": [*((a, a + 1, 3) for a in range(200)), (-5, -6, 0)]})
    assert list(result["at"]) == [(a, 2 * a) for a in range(201)]
    assert not result.stats.failed


def test_same_generation_on_sparse_ids():
    rng = random.Random(3)
    ids = [rng.randrange(-(2**63), 2**63) for _ in range(900)]
    parents = [rng.randrange(child) for child in range(1, len(ids))]
    depths = [0]
    for parent in parents:
        depths.append(depths[parent] + 1)
    program = neurodl.compile("""
        type parent(i64, i64, f64)
        rel level(x, y) = parent(x, p, _) and parent(y, p, _) and x != y
        rel level(x, y) = parent(x, a, _) and level(a, b) and parent(y, b, _) and x != y
        query level
    """)
    result = program.run({"parent": [(ids[n], ids[parent_index], n / 7) for n, parent_index in enumerate(parents, 1)]})
    id_depth_pairs = list(zip(ids, depths, strict=True))
    assert list(result["level"]) == sorted(
        (x, y) for x, a in id_depth_pairs for y, b in id_depth_pairs if a == b and x != y
    )


def test_counting_with_a_changing_increment():
    result = neurodl.compile("rel n(0, 0) rel n(x + 1, if x < 150 then 0 else y + x) = n(x, y) and x < 400").run()
    assert list(result["n"]) == [(x, sum(range(150, x))) for x in range(401)]


def test_counting_past_the_type_is_an_overflow():
    with pytest.raises(neurodl.Error, match="32768 does not fit in i16"):
        neurodl.compile("type n(i16) rel n(0) rel n(x + 1) = n(x)").run()


@pytest.mark.parametrize("type_", ["i32", "u64", "i128", "f64"])
def test_shortest_paths_terminate_on_a_cycle(type_):
    program = neurodl.compile(f"""
        type road(i32, i32, {type_})
        rel road = {{(0, 1, 7), (0, 2, 1), (2, 1, 2), (1, 0, 1)}}
        rel walk(y, w) = road(0, y, w)
        rel walk(y, d + w) = walk(x, d) and road(x, y, w)
        rel best(y, m) = m := min(d: walk(y, d))
        query best
    """)
    assert list(program.run(timeout=20)["best"]) == [(0, 4), (1, 3), (2, 1)]


def test_triangle_join_is_not_quadratic_in_the_maximum_degree():
    spokes = np.arange(1, 100_001)
    hub = np.zeros_like(spokes)
    edges = np.concatenate([np.stack([spokes, hub], 1), np.stack([hub, spokes], 1), [[5, 9]]])
    program = neurodl.compile("rel t(a, b, c) = e(a, b) and e(b, c) and e(c, a) query t")
    assert list(program.run({"e": edges}, timeout=20)["t"]) == [(0, 5, 9), (5, 9, 0), (9, 0, 5)]


def test_a_long_join_projects_early():
    complete = [(a, b) for a in range(30) for b in range(30)]
    body = " and ".join(f"e(v{i}, v{i + 1})" for i in range(12))
    result = neurodl.compile(f"rel far(v0, v12) = {body} query far").run({"e": complete}, timeout=20)
    assert list(result["far"]) == complete


def test_a_builtin_receives_values_outside_the_column_type():
    program = neurodl.compile("type top(u8) rel top(254) rel near(y) = top(x) and y in x..(x + 2) query near")
    assert list(program.run()["near"]) == [(254,), (255,)]


def test_a_computed_fact_of_an_on_demand_relation_needs_no_demand():
    assert list(neurodl.compile("type f(bound i32, i32) rel f(1 + 1, 2 * 3)").run()["f"]) == [(2, 6)]


@pytest.mark.parametrize("step", [1, -1])
def test_a_guard_bounds_the_demand_in_any_literal_order(step):
    body = " and ".join(["f(1, n)", "f(n + 1, 5)"][::step])
    source = f"type f(bound i32, i32) rel f = {{(1, 3), (4, 5)}} rel f(n, 7) = {body} query f(3, _)"
    assert list(neurodl.compile(source).run(timeout=10)["f(3, _)"]) == [(3, 7)]


@pytest.mark.parametrize(
    "rules",
    [
        "rel p(x, y) = e(x, y) or (p(x, z) and e(z, y)) rel n(x) = p(x, x)",
        "type f(bound i32, i32) rel f(x, y) = e(x, y) rel n(y) = e(_, x) and f(x, y)",
        "rel 0.5::p(x, y) = e(x, y) rel n(x) = p(x, _)",
    ],
)
def test_relations_are_freed_without_the_garbage_collector(rules):
    def count_live_objects():
        return sum(type(instance) in (StoredRelation, SemiNaiveRelation, AtomView) for instance in gc.get_objects())

    program = neurodl.compile(f"{rules} query n")
    gc.collect()
    gc.disable()
    try:
        initial_count = count_live_objects()
        assert len(program.run({"e": [(1, 2), (2, 1)]})["n"]) == 2
        assert count_live_objects() == initial_count
    finally:
        gc.enable()


def test_a_relation_above_max_rows_raises_limit_error(monkeypatch):
    monkeypatch.setattr("neurodl.columns.index.MAX_ROWS", 5)
    with pytest.raises(neurodl.LimitError, match="needs an index of more than"):
        compile_closure("left").run({"edge": list(pairwise(range(9)))})


def test_boolean_state_along_sparse_ids():
    ids = [5 + n * 10**12 for n in range(1200)]
    program = neurodl.compile("""
        type next(i64, i64), turn(i64, bool, bool)
        rel lit(5, false)
        rel lit(y, new_state) = lit(x, state) and next(x, y) and turn(y, state, new_state)
        query lit
    """)
    turns = [(y, state, state or n == 700) for n, y in enumerate(ids) for state in (False, True)]
    result = program.run({"next": list(pairwise(ids)), "turn": turns})
    assert list(result["lit"]) == [(y, n >= 700) for n, y in enumerate(ids)]


def test_partitions_apply_subsumption_with_payload_columns(monkeypatch):
    monkeypatch.setattr("neurodl.tuning.PARTITION_DELTA", 64)
    program = neurodl.compile("""
        type road(i32, i32, u8), walk(i32, i32, i32, u8)
        rel walk(x, y, y, w) = road(x, y, w)
        rel walk(s, y, first, d + w) = walk(s, x, first, d) and road(x, y, w)
        rel best(s, y, first, m) = (first, m) := min[first](d: walk(s, y, first, d))
        query best
    """)
    ids = random.Random(4).sample(range(20_000), 200)
    roads = [(ids[n], ids[n ^ 1], 70) for n in range(200)]
    expected = [(a, end, b, d) for a, b, _ in roads for end, d in ((b, 70), (a, 140))]
    result = program.run({"road": [*roads, (-1, -2, 250)]})
    assert list(result["best"]) == sorted([*expected, (-1, -2, -2, 250)])


def test_partitions_keep_the_subsumed_rows_that_a_proof_needs(monkeypatch):
    monkeypatch.setattr("neurodl.tuning.PARTITION_DELTA", 64)
    program = neurodl.compile("""
        rel low(s, -1, 5) = source(s)
        rel low(s, y, $min(d, w)) = low(s, x, d) and road(x, y, w)
        rel best(s, y, m) = m := min(d: low(s, y, d))
        query best
    """)
    roads = [(-1, 0, 9), (0, 1, 2), (1, 0, 9), (1, 2, 9), *((2, n, 9) for n in range(3, 9))]
    result = program.run({"source": range(20), "road": roads})
    assert "low(0, 0, 5)" in str(result.why("best(_, 1, 2)"))


def test_an_overflow_in_bitset_rows_names_an_actual_row():
    program = neurodl.compile("type h(i32, u8) rel h(x, w + 100) = a(x, y) and b(y, w) query h")
    a = [(x, y) for x in range(1000, 1200) for y in range(200)]
    with pytest.raises(neurodl.DataError, match=r"with: x = 1[01]\d\d, w = 156"):
        program.run({"a": a, "b": [(y, w) for y in range(200) for w in range(150, 160)]})


@pytest.mark.parametrize(
    ("rule", "options", "expected"),
    [
        ("p(a, c) = p(a, b) and e(b, c)", {}, ["dense renumbering", "partitioning", "path doubling"]),
        ("p(a, c + 1) = p(a, c) and e(a, c)", {}, ["partitioning"]),
        ("p(x, y) = e(x, a) and p(a, b) and e(y, b)", {}, ["dense renumbering"]),
        ("p(a, c) = p(a, b) and e(b, c)", {"provenance": "addmultprob"}, ["dense renumbering"]),
    ],
)
def test_the_plan_lists_the_sound_strategies(rule, options, expected):
    plan = neurodl.compile(f"rel e(1, 2) rel p(a, b) = e(a, b) rel {rule} query p").plan(**options)
    assert re.findall("strategy: (dense renumbering|partitioning|path doubling)", plan) == expected


def test_partitions_continue_path_doubling(monkeypatch):
    monkeypatch.setattr("neurodl.tuning.PARTITION_DELTA", 1000)
    result = compile_closure("left").run({"edge": list(pairwise(range(600)))}, threads=2)
    assert list(result["path"]) == list(combinations(range(600), 2))
    assert get_max_rounds(result) < 600
