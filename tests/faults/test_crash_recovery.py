"""A process that is killed, interrupted or out of disk space leaves the cache and its outputs valid."""

import re
import signal
import sqlite3
import threading
from collections import Counter
from contextlib import closing

import pytest

from neurodl.gateway.cache.store import AnswerCache
from neurodl.gateway.dispatch.congestion_control import MAX_WINDOW

ROW_COUNT = 400
PROGRAM = f"""
@gpt("Twice {{{{x}}}} is {{{{y}}}}") type twice(bound x: i32, y: i32)
rel right(n) = n := count(x: x in 0..{ROW_COUNT} and twice(x, y) and y == 2 * x)
query right
"""
COMMAND = ("run", "twice.ndl", "--model", "openai:m", "--cache", "cache", "--quiet")
EXPECTED_OUTPUT = f"right: {{({ROW_COUNT})}}\n"


@pytest.fixture
def doubling_server(server, tmp_path):
    """A server that blocks each request after the first `response_limit`, until `released` is set."""
    (tmp_path / "twice.ndl").write_text(PROGRAM)
    server.response_limit, server.blocked, server.released = (float("inf"), threading.Event(), threading.Event())

    def create_response(prompt, body):
        if len(server.prompts) > server.response_limit:
            server.blocked.set()
            server.released.wait(60)
        return server.build_completion({"y": 2 * int(re.search(r"Twice (\d+)", prompt)[1])})

    server.script = create_response
    yield server
    server.released.set()


def count_cached_answers(directory):
    with closing(sqlite3.connect(directory / "cache/answers.sqlite")) as cache:
        assert cache.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return cache.execute("SELECT count(*) FROM answers").fetchone()[0]


def assert_resumes(cli, server, directory):
    cached_count = count_cached_answers(directory)
    server.response_limit = float("inf")
    server.released.set()
    outcome = cli(*COMMAND, "--stats")
    assert (
        outcome.stdout == EXPECTED_OUTPUT
        and f"{ROW_COUNT - cached_count} model calls, {cached_count} cache hits" in outcome.stderr
    )
    assert sum(request_count > 1 for request_count in Counter(server.prompts).values()) <= MAX_WINDOW
    return cached_count


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_signal_loses_only_requests_in_flight(cli, start, doubling_server, tmp_path, signal_number, status):
    doubling_server.response_limit = 250
    process = start(*COMMAND)
    assert doubling_server.blocked.wait(60)
    process.send_signal(signal_number)
    output, errors = process.communicate(timeout=30)
    assert (process.returncode, output) == (status, "") and "Traceback" not in errors
    assert assert_resumes(cli, doubling_server, tmp_path) >= 250 - MAX_WINDOW


def test_a_full_disk_leaves_the_cache_intact(cli, start, doubling_server, tmp_path):
    process = start(*COMMAND, setup="import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (150_000,) * 2)")
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 3 and "cannot write to the cache" in errors
    assert 0 < assert_resumes(cli, doubling_server, tmp_path) < ROW_COUNT


def test_a_full_disk_leaves_an_existing_output_intact(start, tmp_path):
    (tmp_path / "p.ndl").write_text("rel n(i) = i in 0..100000")
    (tmp_path / "n.csv").write_text("older")
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100_000,) * 2)"
    process = start("run", "p.ndl", "--output", "n.csv", setup=limit)
    assert "cannot write 'n.csv'" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert {path.name for path in tmp_path.iterdir()} == {"n.csv", "p.ndl"}
    assert (tmp_path / "n.csv").read_text() == "older"


@pytest.mark.parametrize(
    "stderr_setup", ["sys.stderr = None", "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2)"]
)
def test_a_run_continues_without_stderr(start, tmp_path, stderr_setup):
    (tmp_path / "p.ndl").write_text("rel a(1) rel b(x) = a(x) and a(unused) query b")
    process = start("run", "p.ndl", "--stats", setup=f"import os, sys; {stderr_setup}")
    assert (process.communicate(timeout=60)[0], process.returncode) == ("b: {(1)}\n", 0)


@pytest.mark.parametrize("answer", ['["four"]', "[[4]]", "[4.5]", "[null]"])
def test_a_stored_answer_of_another_type_is_reported(cli, doubling_server, tmp_path, answer):
    (tmp_path / "twice.ndl").write_text(PROGRAM.replace(str(ROW_COUNT), "2"))
    assert cli(*COMMAND).status == 0
    with AnswerCache(tmp_path / "cache") as cache:
        [(task, keys)] = [(task, list(dict(answers))) for task, answers in cache.iter_tasks()]
        cache.delete_answers()
        cache.store_answers(task.scope, "", dict.fromkeys(keys, answer.encode()).items())
    outcome = cli(*COMMAND)
    assert outcome.status == 3 and "an answer for `twice` has the wrong form" in outcome.stderr
