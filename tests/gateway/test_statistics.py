"""The calls, cache hits and rule times in a run's statistics."""

import time

import pytest

import neurodl
from neurodl import tuning
from neurodl.testing import FakeModel

EMBEDDER = "@embed type $vector(String) -> Tensor  rel text(i as String) = i in 0..20\n"


def embed_slowly(text):
    time.sleep(0.005)
    return [1.0, float(text)]


@pytest.mark.parametrize("no_cache", [False, True])
def test_each_answer_is_counted_once_as_a_call_or_a_hit(no_cache):
    rules = "rel a(s, $vector(s)) = text(s)  rel b($vector(s), s) = text(s)"
    program = neurodl.compile(EMBEDDER + rules, model={"vector": FakeModel(embed_slowly)}, no_cache=no_cache)
    counts = [(stats.model_calls, stats.cache_hits) for stats in (program.run().stats, program.run().stats)]
    assert counts == [(20, 0), (20, 0) if no_cache else (0, 20)]


def test_a_rule_is_not_charged_for_the_on_demand_relation_that_it_reads():
    rules = """
        rel u(s, $vector(s)) = text(s)
        rel v(s, $vector(s + "1")) = text(s)
        rel out($dot(x, y)) = u(_, x) and v(_, y)
        query out
    """
    stats = neurodl.compile(EMBEDDER + rules, model={"vector": FakeModel(embed_slowly)}).run().stats
    assert 0.005 * stats.model_calls <= sum(rule.seconds for rule in stats.rules.values()) <= stats.seconds


def test_rule_times_on_several_threads_add_up_to_at_most_the_run_time(monkeypatch):
    monkeypatch.setattr(tuning, "PARTITION_DELTA", 2048)
    program = neurodl.compile("""
        rel edge(i, (i * k + 1) % 1200) = i in 0..1200 and k in 1..8
        rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))
        rel size = count(a, b: path(a, b))
        query size
    """)
    stats = program.run(threads=8).stats
    assert 0 < sum(rule.seconds for rule in stats.rules.values()) <= stats.seconds
