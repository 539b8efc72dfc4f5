"""Starts two Ray nodes on loopback and uses them by address. This is a script, as a process joins one cluster."""

import os
import subprocess
import sys
import time
from functools import partial

from neurodl.cluster.connection import connect_cluster, restrict_to_loopback
from neurodl.gateway import Backend, PortableSpec, Reply
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from tests.gateway.doubles import create_inputs, request_answers

CLOSURE = """
rel edge(i, i + 1) = i in 0..100000 and i % 10 < 9
rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))
rel size(n) = n := count(a, b: path(a, b))
query size
"""


class LocationBackend(Backend):
    """Replies with its node and GPU. Ray assigns GPUs by number, and never checks for the hardware."""

    name = "test:locator"

    def __init__(self, run=None):
        pass

    def portable(self, task):
        return PortableSpec(partial(LocationBackend), 0, 1)

    def answer(self, task, inputs):
        import ray

        time.sleep(0.05)
        return [Reply(f"{ray.get_runtime_context().get_node_id()} {os.environ['CUDA_VISIBLE_DEVICES']}")]


def wait_until_answered_by(address, expected_locations):
    """Actors start gradually and briefly outlive their node, so retry. Every run must succeed in the meantime."""
    while (
        locations := set(request_answers(LocationBackend(), create_inputs(8), cluster=address, no_cache=True).answers)
    ) != expected_locations:
        print(locations, file=sys.stderr)


with restrict_to_loopback() as settings:
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    head = cluster.add_node(num_gpus=1, no_monitor=True, **settings)
    second_node = cluster.add_node(num_gpus=2, **settings)

    command = [sys.executable, "-m", "neurodl", "run", "-", "--cluster", cluster.address, "--stats"]
    process = subprocess.run(command, input=CLOSURE, capture_output=True, text=True)
    assert process.stdout == "size: {(450000)}\n" and "remote tasks" in process.stderr, process

    # Another job holds the head's only GPU.
    connect_cluster(Execution(Options(cluster=cluster.address)))
    run_on_head = ray.remote(num_gpus=1, num_cpus=0, resources={"node:__internal_head__": 0.1})
    gpu_holder = run_on_head(type("Hog", (), {"wake": lambda self: None})).remote()
    ray.get(gpu_holder.wake.remote())
    wait_until_answered_by(cluster.address, {f"{second_node.node_id} 0", f"{second_node.node_id} 1"})

    ray.kill(gpu_holder)
    cluster.remove_node(second_node, allow_graceful=False)
    wait_until_answered_by("auto", {f"{head.node_id} 0"})
    ray.shutdown()
    cluster.shutdown()
print("done")
