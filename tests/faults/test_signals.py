"""SIGINT, SIGTERM and SIGHUP stop the command line in the same way."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import neurodl
from neurodl.testing import FakeModel

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
PROGRAM = """
@gpt("Twice {{x}} is {{y}}") type twice(bound x: i32, y: i32)
rel a(y) = twice(2, y)
"""
RUN_COMMAND = ("run", "twice.ndl", "--model", "openai:m", "--quiet")


@pytest.fixture
def blocking_server(server, tmp_path):
    """Sets `received` on a request, and responds once `released` is set."""
    (tmp_path / "twice.ndl").write_text(PROGRAM)
    server.received, server.released = threading.Event(), threading.Event()

    def create_reply(prompt, body):
        server.received.set()
        server.released.wait(60)
        return server.build_completion({"y": 4})

    server.script = create_reply
    yield server
    server.released.set()


@pytest.mark.parametrize("signals", [[number] for number in STOP_SIGNALS] + [[signal.SIGTERM, signal.SIGTERM]], ids=str)
def test_the_answer_in_flight_is_cached(cli, start, blocking_server, signals):
    process = start(*RUN_COMMAND)
    assert blocking_server.received.wait(60)
    for number in signals:
        process.send_signal(number)
        time.sleep(0.1)
    blocking_server.released.set()
    assert process.communicate(timeout=30) == ("", "interrupted\n")
    assert process.returncode == 128 + signals[0]
    assert cli(*RUN_COMMAND, "--cached-only").stdout == "a: {(4)}\n"


def test_sighup_stays_ignored_under_nohup(start, blocking_server):
    process = start(*RUN_COMMAND, setup="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)")
    assert blocking_server.received.wait(60)
    process.send_signal(signal.SIGHUP)
    blocking_server.released.set()
    assert (process.communicate(timeout=30)[0], process.returncode) == ("a: {(4)}\n", 0)


@pytest.mark.parametrize("number", STOP_SIGNALS)
@pytest.mark.parametrize(
    "blocking_call",
    ["time.sleep(60)", "hashlib.pbkdf2_hmac('sha256', b'', b'', 10**9)"],
    ids=["interruptible", "uninterruptible"],
)
def test_no_temporary_file_is_left(start, tmp_path, number, blocking_call):
    (tmp_path / "answers.jsonl").write_text("older")
    setup = f"import hashlib, os, time; os.fsync = lambda _: [print(flush=True), {blocking_call}]"
    process = start("cache", "export", "answers.jsonl", setup=setup)
    process.stdout.readline()
    time.sleep(0.1)
    assert len(list(tmp_path.iterdir())) == 2
    process.send_signal(number)
    assert process.wait(30) == 128 + number
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"answers.jsonl": "older"}


def test_sigterm_ends_the_repl_at_its_prompt(tmp_path):
    controller, terminal = os.openpty()
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "neurodl", "repl"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        try:
            output = b""
            while b"ndl>" not in output:
                output += os.read(controller, 1024)
            process.terminate()
            assert process.wait(30) == 143
        finally:
            process.kill()
            os.close(controller)


def test_sigterm_ends_the_language_server():
    command = [sys.executable, "-m", "neurodl", "lsp"]
    request = b'{"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"capabilities": {}}}'
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(request), request))
            process.stdin.flush()
            process.stdout.readline()
            process.terminate()
            assert process.wait(30) == -signal.SIGTERM
        finally:
            process.kill()


def test_the_library_installs_no_signal_handler():
    handlers_during_run = []

    def record_handlers(value):
        handlers_during_run.extend(map(signal.getsignal, STOP_SIGNALS))
        return 4

    expected_handlers = list(map(signal.getsignal, STOP_SIGNALS))
    neurodl.compile(PROGRAM).run(model=FakeModel(record_handlers))
    assert handlers_during_run == expected_handlers == list(map(signal.getsignal, STOP_SIGNALS))
