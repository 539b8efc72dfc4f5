import sys

import pytest

import neurodl
from neurodl.cluster.actor_pool import plan_placements
from neurodl.cluster.connection import ClusterNode


def test_the_cluster_option_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(neurodl.UsageError, match=r"needs Ray, which is not installed.*neurodl\[cluster\]"):
        neurodl.compile("rel a(1)").run(cluster="local")


def test_one_actor_per_gpu_or_per_core_within_the_memory_limit():
    cpu_node, gpu_node = ClusterNode("a", 16, 0, 32 << 30), ClusterNode("b", 8, 2, 32 << 30)
    assert list(plan_placements([cpu_node], 1 << 29).values()) == [1] * 16
    assert list(plan_placements([cpu_node], 7 << 30).values()) == [4] * 4
    assert [
        (placement.node_id, placement.uses_gpu) for placement in plan_placements([cpu_node, gpu_node], 7 << 30)
    ] == [("b", True)] * 2
