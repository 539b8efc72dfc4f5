"""A private cluster on the loopback interface gives the same results as a local run."""

import os
import random
import socket
import sys
import threading
from functools import partial
from typing import override
from unittest import mock

import numpy as np
import psutil
import pytest

import neurodl
from neurodl import tuning
from neurodl.cluster import connection
from neurodl.evaluator.strategies import remote_solver
from neurodl.gateway import Backend, Origin, PortableSpec, Reply, RowFault
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from tests.cluster.markers import requires_ray
from tests.differential.test_random_programs import THRESHOLDS
from tests.gateway.doubles import create_inputs, request_answers, request_in_execution
from tests.models.attributes.test_clip_models import IMAGE_PATHS, save_open_clip
from tests.oracle.generator import generate_program
from tests.oracle.naive import Evaluation
from tests.oracle.source import SourceWriter
from tests.oracle.trials import check_seeds, get_seeds

pytestmark = requires_ray

RING = "rel node(i) = i in 0..40 rel edge(i, (i + 1) % 40) = node(i)"


@pytest.fixture(scope="module", autouse=True)
def private_cluster():
    """The first run with `cluster="local"` starts the cluster, and later runs share it."""
    yield
    if ray := sys.modules.get("ray"):
        ray.shutdown()


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr(tuning, "PARTITION_DELTA", 8)


def compare_with_local_run(source):
    program = neurodl.compile(source)
    local_result, remote_result = program.run(), program.run(cluster="local")
    assert str(remote_result) == str(local_result) and all(len(rows) for rows in local_result.values())
    assert remote_result.stats.rules.keys() == local_result.stats.rules.keys()
    return remote_result.stats


def test_the_cluster_outlives_the_thread_that_started_it(small_partitions, monkeypatch):
    # If Ray resolved this variable itself, it would start a cluster that is open to the network.
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert connection._resolve_address("auto") == "local"
    closure = f"{RING} rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))"
    thread = threading.Thread(target=compare_with_local_run, args=(closure,))
    thread.start()
    thread.join()
    assert compare_with_local_run(closure).remote_tasks


def test_random_programs():
    task_counts = []

    def check_program(program, seed):
        expected = Evaluation(program).get_answers(program.queries)
        rng = random.Random(seed)
        thresholds = {name: rng.choice(values) for name, values in THRESHOLDS.items()}
        with mock.patch.multiple(tuning, **thresholds | {"PARTITION_DELTA": 1}):
            result = neurodl.compile(SourceWriter(rng).format_program(program)).run(cluster="local")
        assert {name: list(rows) for name, rows in result.items()} == {
            name: sorted(rows) for name, rows in expected.items()
        }
        task_counts.append(result.stats.remote_tasks)

    check_seeds(get_seeds(200), generate_program, check_program)
    print(f"{np.count_nonzero(task_counts)} programs sent {sum(task_counts)} tasks")
    assert np.count_nonzero(task_counts) >= 5


def test_the_local_cluster_listens_only_on_loopback(small_partitions):
    compare_with_local_run(f"{RING} rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))")
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    alive = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    hosts = {connection_info.laddr.ip for process in alive for connection_info in process.net_connections()}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not any("dashboard.py" in " ".join(process.cmdline()[:3]) for process in alive)


@pytest.mark.parametrize(
    ("rules", "is_remote"),
    [
        ('rel e(a as String, b as String) = edge(a, b) rel p(a, c) = e(a, c) or (p(a, b) and e(b, c) and b != "7")', 1),
        ("rel p(a, a) = node(a) rel p(a, 100 / (b - 5) % 40) = p(a, b) rel p(a, c) = p(a, b) and edge(b, c)", 1),
        ('rel p(a, "") = node(a) rel p(a, s + "x") = p(a, s) and $string_length(s) < 9', 0),
        ("type p(i32, i128) rel p(a, 1) = node(a) rel p(a, n * 1000) = p(a, n) and n < 10000000000000000000000000", 1),
        ("type T = Leaf() | Up(T) rel p(a, new Leaf(), 0) = node(a) "
         "rel p(a, new Up(t), n + 1) = p(a, t, n) and n < 4", 0),
        ("rel 0.9::e(a, b) = edge(a, b) rel p(a, c) = e(a, c) or (p(a, b) and e(b, c) and c < 6)", 0),
    ],
    ids=["compares text", "fails", "makes text", "makes large integers", "makes entities", "uncertain"],
)  # fmt: skip
def test_recursion_that_needs_the_dictionary_or_tags_runs_on_the_driver(small_partitions, rules, is_remote):
    stats = compare_with_local_run(f"{RING} {rules} query p")
    assert bool(stats.remote_tasks) == is_remote
    assert bool(stats.failed) == ("/" in rules)


def test_a_worker_continues_path_doubling(monkeypatch):
    monkeypatch.setattr(tuning, "PARTITION_DELTA", 1000)
    stats = compare_with_local_run(
        "rel e(i, i + 1) = i in 0..600 rel p(a, c, 1) = e(a, c) rel p(a, c, n + 1) = p(a, b, n) and e(b, c) query p"
    )
    assert stats.remote_tasks and max(rule.rounds for rule in stats.rules.values()) < 600


def test_an_overflow_on_a_worker_is_reported_as_usual(small_partitions):
    program = neurodl.compile(f"{RING} type p(String, u8) rel p(a as String, 0) = node(a) rel p(a, n + 50) = p(a, n)")
    with pytest.raises(neurodl.DataError, match=r'(?s)300 does not fit in u8.*a = "\d+"'):
        program.run(cluster="local")


def test_a_worker_receives_the_thresholds_and_a_crashed_task_is_retried(small_partitions, monkeypatch, tmp_path):
    marker = tmp_path / "killed"

    def create_crashing_worker(*shared):
        # Modules are pickled by name, so on the worker this is the unpatched class.
        worker = remote_solver._PartitionWorker(*shared)
        assert tuning.PARTITION_DELTA == 8
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), 9)
        return worker

    monkeypatch.setattr(remote_solver, "_PartitionWorker", create_crashing_worker)
    assert compare_with_local_run(f"{RING} rel path(a, c) = edge(a, c) or (path(a, b) and edge(b, c))").remote_tasks
    assert marker.exists()


def test_infinite_recursion_on_a_worker_stops_at_the_timeout():
    program = neurodl.compile("type grows(i64, i64) rel grows(a, 0) = a in 0..50000 rel grows(a, n + 1) = grows(a, n)")
    with pytest.raises(neurodl.LimitError, match="time limit of 1 s, while deriving `grows`"):
        program.run(cluster="local", timeout=1)
    # This would time out if the infinite tasks still occupied the cores.
    closure = neurodl.compile(f"{RING} rel p(a, c) = edge(a, c) or (p(a, b) and edge(b, c)) query p")
    with mock.patch.object(tuning, "PARTITION_DELTA", 8):
        assert len(closure.run(cluster="local", timeout=60)["p"]) == 1600


def create_backend_class(marker):
    """A local class is pickled by value, so the workers need not import the tests."""

    class ProcessIdBackend(Backend):
        """Replies with its input and process id. It kills its process the first time it receives `w7`."""

        name = "test:stamper"

        def __init__(self, run=None, revision="r1"):
            self.revision = revision

        @override
        def origin(self):
            return Origin(revision=self.revision)

        def portable(self, task):
            return PortableSpec(partial(ProcessIdBackend, revision="r1"), 0, 4)

        def answer(self, task, inputs):
            if "w7" in inputs and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), 9)
            return [RowFault("no") if text == "bad" else Reply(f"{text} {os.getpid()}") for text in inputs]

    return ProcessIdBackend


def test_batches_go_to_actors_and_the_driver_keeps_cache_and_budget(tmp_path, capfd):
    backend_class = create_backend_class(tmp_path / "killed")
    with pytest.raises(neurodl.LimitError, match="14 more calls"):
        request_answers(backend_class(), create_inputs(24), cluster="local", max_calls=10)
    assert (tmp_path / "killed").exists()
    with Execution(Options(cluster="local")) as execution:
        results = request_in_execution(execution, backend_class(), [*create_inputs(24), "bad"], keep_going=True)
    assert (execution.stats.model_calls, execution.stats.cache_hits, execution.stats.remote_tasks) == (15, 10, 4)
    texts, processes = zip(*map(str.split, results.answers[:-1]), strict=True)
    assert list(texts) == create_inputs(24) and str(os.getpid()) not in processes
    assert results.failures == [(24, "no")] and not capfd.readouterr().out
    with pytest.raises(neurodl.ModelError, match="has model revision r1, but this machine has r2"):
        request_answers(backend_class(revision="r2"), ["w0"], cluster="local")


def test_clip_gives_the_same_probabilities_on_a_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_open_clip(tmp_path / "tiny", 1)
    (broken := tmp_path / "broken.jpg").write_bytes(b"no picture")
    program = neurodl.compile("""
        @clip(["cat", "dog"], model = "tiny", on_error = "failed") type kind(bound Tensor, String)
        rel label(p, l) = photo(p) and kind($load_image(p), l)
        query label query failed
    """)
    photos = {"photo": [*map(str, IMAGE_PATHS), str(broken)]}
    remote_result, local_result = (
        program.run(photos, no_cache=True, threads=1, cluster=cluster) for cluster in ("local", None)
    )
    assert remote_result["label"].probabilities() == pytest.approx(local_result["label"].probabilities(), abs=1e-4)
    assert len(remote_result["failed"]) == 1 and remote_result.stats.remote_tasks == 2


def test_a_ray_that_cannot_be_kept_on_loopback_is_not_started(monkeypatch):
    import ray

    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    monkeypatch.setattr(ray, "is_initialized", bool)
    monkeypatch.setattr(ray, "init", start := mock.Mock())
    with pytest.raises(neurodl.UsageError, match=r"has no .*start_api_server.*install Ray"):
        connection.connect_cluster(Execution(Options(cluster="local")))
    assert not start.called


def test_an_invalid_address_is_rejected_and_ray_is_imported_lazily(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address, message in {
            "nonsense": "expected",
            f"127.0.0.1:{closed.getsockname()[1]}": "cannot connect",
        }.items():
            process = cli("run", "-", "--cluster", address, stdin="rel a(1)")
            assert process.status == 2 and message in process.stderr
    process = cli("run", "-", "--cluster", "local", stdin="rel a(1)", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert process.stdout == "a: {(1)}\n" and " ray\n" not in process.stderr
