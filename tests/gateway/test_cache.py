"""The cache file: sharing between processes, unusable files, full disks, and the `cache` command."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from neurodl.errors import DataError, LimitError
from neurodl.gateway import Gateway, RowFault
from neurodl.gateway.cache.store import AnswerCache
from neurodl.gateway.dispatch import pending_requests
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from tests.gateway.doubles import UppercaseBackend, create_inputs, request_answers, request_in_execution

FIXTURES = Path(__file__).with_name("fixtures")
# The task and the inputs whose answers are in the fixtures.
FIXTURE_TASK = {"header": "Shout.", "examples": [["ho", "HO"]], "temperature": 0.5}
FIXTURE_INPUTS = ["oak", "größe", 'a "b"\nc']


@pytest.fixture
def cache_path():
    return Path(os.environ["NEURODL_CACHE"], "answers.sqlite")


def start_process(code, stdin=None):
    return subprocess.Popen(
        [sys.executable, "-c", f"import os\nfrom tests.gateway.doubles import *\n{code}"],
        cwd=Path(__file__).parents[2],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def replay_answers(inputs, **options):
    return request_answers(UppercaseBackend(known_origin=None), inputs, cached_only=True, **options).answers


def test_a_killed_run_resumes(cache_path):
    process = start_process("""
backend = UppercaseBackend(batch_size=10, hook=lambda text, _: text == "w35" and os.kill(os.getpid(), 9))
request_answers(backend, create_inputs(50))
""")
    process.communicate()
    assert process.returncode == -9
    backend = UppercaseBackend()
    request_answers(backend, create_inputs(50))
    assert backend.received_inputs == create_inputs(50)[30:]


def test_eight_processes_share_a_new_cache_and_send_each_request_once(cache_path):
    code = """
import time
backend = UppercaseBackend(batch_size=2, remote={0} % 2, hook=lambda *_: time.sleep(0.005))
inputs = create_inputs(400)[{0} * 20 :]
assert request_answers(backend, inputs).answers == [text.upper() for text in inputs]
print(*backend.received_inputs)
"""
    requests = []
    for process in [start_process(code.format(number)) for number in range(8)]:
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        requests += output.split()
    assert sorted(requests) == sorted(create_inputs(400))
    assert replay_answers(create_inputs(400)) == [text.upper() for text in create_inputs(400)]


def test_threads_send_each_request_once_and_count_the_others_as_hits():
    backend = UppercaseBackend(remote=True, hook=lambda *_: time.sleep(0.01))

    def run_job(_):
        with Execution(Options()) as execution:
            answers = request_in_execution(execution, backend, create_inputs(100)).answers
        return answers, execution.stats.model_calls + execution.stats.cache_hits

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run_job, range(6))) == [([text.upper() for text in create_inputs(100)], 100)] * 6
    assert sorted(backend.received_inputs) == sorted(create_inputs(100))


@pytest.mark.parametrize("has_cache_file", [False, True])
def test_a_miss_is_looked_up_once_without_other_writers(has_cache_file):
    if has_cache_file:
        request_answers(UppercaseBackend(), ["a"])
    with mock.patch.object(AnswerCache, "find_answers", autospec=True, side_effect=AnswerCache.find_answers) as spy:
        request_answers(UppercaseBackend(), create_inputs(20))
    assert spy.call_count == 1


@pytest.mark.parametrize("has_cache_file", [False, True])
def test_an_answer_that_another_run_stores_after_the_lookup_is_used(monkeypatch, has_cache_file):
    if has_cache_file:
        request_answers(UppercaseBackend(), ["c"])

    def find_answers_and_race(*arguments, **options):
        monkeypatch.setattr(AnswerCache, "find_answers", find_answers)
        hits = find_answers(*arguments, **options)
        request_answers(UppercaseBackend(), ["a"])
        return hits

    find_answers = AnswerCache.find_answers
    monkeypatch.setattr(AnswerCache, "find_answers", find_answers_and_race)
    backend = UppercaseBackend()
    assert request_answers(backend, ["a", "b"]).answers == ["A", "B"]
    assert backend.received_inputs == ["b"]


def test_a_lock_is_taken_over_when_its_owner_dies_or_times_out(monkeypatch):
    code = """
import time
backend = UppercaseBackend(batch_size=2, hook=lambda *_: [print(flush=True), time.sleep(60)])
request_answers(backend, create_inputs(2))
"""
    with start_process(code) as process:
        process.stdout.readline()
        backend = UppercaseBackend()
        with pytest.raises(LimitError, match="time limit"):
            request_answers(backend, create_inputs(3), timeout=0.3)
        assert backend.received_inputs == ["w2"]
        with monkeypatch.context() as patch:
            patch.setattr(pending_requests, "LOCK_TIMEOUT_SECONDS", 0.05)
            assert request_answers(backend, ["w0"]).answers == ["W0"]
        threading.Timer(0.1, process.kill).start()
        assert request_answers(backend, create_inputs(3), timeout=30).answers == ["W0", "W1", "W2"]
    assert backend.received_inputs == ["w2", "w0", "w1"]


def test_a_lock_is_taken_over_from_a_suspended_owner_but_not_from_a_slow_one(monkeypatch):
    monkeypatch.setattr(pending_requests, "SUSPENDED_LOCK_TIMEOUT_SECONDS", 0.01)
    code = "import time; request_answers(UppercaseBackend(hook=lambda *_: [print(flush=True), time.sleep(60)]), ['a'])"
    with start_process(code) as process:
        try:
            process.stdout.readline()
            with pytest.raises(LimitError, match="time limit"):
                request_answers(UppercaseBackend(), ["a"], timeout=0.2)
            process.send_signal(signal.SIGSTOP)
            assert request_answers(UppercaseBackend(), ["a"], timeout=30).answers == ["A"]
        finally:
            process.kill()


def test_a_row_that_one_run_rejects_is_retried_by_another():
    answers = []

    def inject_error(text, attempt):
        if text == "a":
            return RowFault("refused")
        answers.extend(request_answers(UppercaseBackend(), ["a"], timeout=30).answers)

    assert request_answers(UppercaseBackend(hook=inject_error), ["a", "b"], keep_going=True).failures == [
        (0, "refused")
    ]
    assert answers == ["A"]


def test_the_cache_is_private_and_stores_no_prompt(tmp_path):
    directory = tmp_path / "new"
    with Execution(Options(cache=str(directory))) as execution:
        request_in_execution(execution, UppercaseBackend(), ["my-question"], task="my-task")
        files = list(directory.iterdir())
        assert len(files) == 4
        assert not any(path.stat().st_mode & 0o077 for path in [directory, *files])
        assert not any(b"my-" in path.read_bytes() for path in files)


def test_a_read_only_cache_is_read_and_not_modified(cache_path, monkeypatch, recwarn):
    request_answers(UppercaseBackend(), ["a"])
    before, files = cache_path.read_bytes(), set(cache_path.parent.iterdir())
    # The tests may run as root, who ignores file modes.
    monkeypatch.setattr(os, "access", lambda *_: False)
    backend = UppercaseBackend()
    with Execution(Options()) as execution:
        for _ in range(2):
            assert request_in_execution(execution, backend, ["a", "b"]).answers == ["A", "B"]
        assert set(cache_path.parent.iterdir()) == files
    assert backend.received_inputs == ["b"] and cache_path.read_bytes() == before
    assert sum("read-only" in str(warning.message) for warning in recwarn) == 1


def test_a_read_only_copy_of_a_killed_runs_cache_is_read_without_its_index(cache_path, monkeypatch):
    start_process("""
with Execution(Options()) as execution:
    request_in_execution(execution, UppercaseBackend(), ["a"])
    os.kill(os.getpid(), 9)
""").communicate()
    Path(f"{cache_path}-shm").unlink()
    before = {path: path.read_bytes() for path in cache_path.parent.iterdir()}
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert replay_answers(["a"]) == ["A"]
    assert {path: path.read_bytes() for path in cache_path.parent.iterdir()} == before


def corrupt_header(cache_path):
    cache_path.write_bytes(b"not a database, " * 100)


def corrupt_pages(cache_path):
    content = cache_path.read_bytes()
    cache_path.write_bytes(content[:16384] + b"\xff" * (len(content) - 16384))


def set_newer_version(cache_path):
    with closing(sqlite3.connect(cache_path)) as connection:
        connection.execute("PRAGMA user_version = 99")


def replace_with_other_database(cache_path):
    cache_path.unlink()
    with closing(sqlite3.connect(cache_path)) as connection:
        connection.execute("CREATE TABLE diary (entry)")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (corrupt_header, "corrupt"),
        (corrupt_pages, "corrupt"),
        (set_newer_version, "newer"),
        (replace_with_other_database, "other"),
    ],
)
def test_an_unusable_cache_is_reported_and_never_overwritten(cache_path, cli, corrupt, message):
    request_answers(UppercaseBackend(), ["a"])
    corrupt(cache_path)
    before = cache_path.read_bytes()
    backend = UppercaseBackend()
    with pytest.raises(DataError, match=message):
        request_answers(backend, ["b"])
    cleared = cli("cache", "clear")
    assert cleared.status == 1 and message in cleared.stderr
    assert not backend.received_inputs and cache_path.read_bytes() == before


def test_corruption_in_an_unread_page_is_detected_before_any_write(cache_path, cli):
    request_answers(UppercaseBackend(batch_size=2000), create_inputs(2000))
    request_answers(UppercaseBackend(batch_size=2000), create_inputs(2000), task="later")
    cli("cache", "export", "sound.jsonl")
    content = bytearray(cache_path.read_bytes())
    offset = content.index(b'"W7"')
    content[offset - 40 : offset + 40] = bytes(80)
    cache_path.write_bytes(content)
    with pytest.raises(DataError, match="corrupt"):
        request_answers(UppercaseBackend(), ["new"], task="latest")
    for command in ["info"], ["export"], ["import", "sound.jsonl"], ["clear"]:
        outcome = cli("cache", *command)
        assert outcome.status == 1 and "corrupt" in outcome.stderr
    assert cache_path.read_bytes() == content


@pytest.mark.parametrize("answer", [b'"A","Z"', b'"\xff"', 7])
def test_a_corrupt_answer_is_never_used(cache_path, answer):
    request_answers(UppercaseBackend(), ["a"])
    with closing(sqlite3.connect(cache_path)) as connection, connection:
        connection.execute("UPDATE answers SET answer = ?", [answer])
    with pytest.raises(DataError, match="fails its checksum"):
        request_answers(UppercaseBackend(), ["a", "b"])


def test_a_directory_that_cannot_be_created_is_reported_before_any_call(tmp_path):
    (tmp_path / "file").touch()
    backend = UppercaseBackend()
    with pytest.raises(DataError, match="cannot use the cache"):
        request_answers(backend, ["a"], cache=str(tmp_path / "file"))
    assert not backend.received_inputs


def test_a_full_disk_stops_the_run_and_keeps_the_cache_intact():
    inputs = [text * 300 for text in create_inputs(200)]
    with Execution(Options()) as execution, pytest.raises(LimitError, match="full"):
        request_in_execution(execution, UppercaseBackend(), inputs[:1])
        execution.service(Gateway)._cache._connection.execute("PRAGMA max_page_count = 8")
        request_in_execution(execution, UppercaseBackend(), inputs)
    backend = UppercaseBackend()
    request_answers(backend, inputs)
    assert 0 < len(backend.received_inputs) < 199


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"], ids=["closed", "killed"])
def test_a_warm_cache_is_read_on_a_full_disk(ending):
    start_process(f"""
with Execution(Options()) as execution:
    request_in_execution(execution, UppercaseBackend(), create_inputs(3))
    {ending}
""").communicate()
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
backend = UppercaseBackend(hook=lambda text, _: print("requested", text))
print(*request_answers(backend, create_inputs(3)).answers)
request_answers(backend, create_inputs(4))
"""
    output, errors = start_process(code).communicate()
    assert output == "W0 W1 W2\n" and "LimitError: cannot write to the cache" in errors


def test_info_export_import_and_clear(cli, tmp_path):
    assert "answers: 0" in cli("cache", "info").stdout
    request_answers(UppercaseBackend(), create_inputs(3))
    assert "test:shouter at http://first.test/v1, revision r1: 3" in cli("cache", "info").stdout
    assert cli("cache", "export", "team.jsonl").status == 0
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]
    assert cli("cache", "import", "team.jsonl", "--cache", "other").stderr == "Imported 3 answers.\n"
    assert replay_answers(create_inputs(3), cache=str(tmp_path / "other")) == ["W0", "W1", "W2"]
    assert cli("cache", "clear", "--model", "absent").status == 2
    assert cli("cache", "clear").stderr == "Removed 3 answers.\n"
    assert "answers: 0" in cli("cache", "info").stdout
    assert cli("cache", "--cache", "other", "export").stdout == (tmp_path / "team.jsonl").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[:-1], "truncated"),
        (lambda lines: lines[:2] + lines[3:], "expected the last line"),
        (lambda lines: [*lines[:3], "{oops\n", *lines[3:]], "line 4"),
        (lambda lines: [lines[0].replace("1", "99"), *lines[1:]], "newer release"),
        (lambda lines: ["a,b\n"], "not an export"),
    ],
)
def test_a_bad_export_imports_nothing(cli, cache_path, change, message):
    lines = (FIXTURES / "export-1.jsonl").read_text("utf-8").splitlines(keepends=True)
    outcome = cli("cache", "import", "-", stdin="".join(change(lines)))
    assert outcome.status == 1 and message in outcome.stderr
    backend = UppercaseBackend()
    request_answers(backend, FIXTURE_INPUTS, task=FIXTURE_TASK)
    assert backend.received_inputs == FIXTURE_INPUTS


def test_a_cache_of_format_1_is_read_completely(cache_path):
    shutil.copy(FIXTURES / "cache-1.sqlite", cache_path)
    assert replay_answers(FIXTURE_INPUTS, task=FIXTURE_TASK) == [text.upper() for text in FIXTURE_INPUTS]


def test_an_export_of_format_1_is_read_completely(cli):
    assert cli("cache", "import", FIXTURES / "export-1.jsonl").status == 0
    assert replay_answers(FIXTURE_INPUTS, task=FIXTURE_TASK) == [text.upper() for text in FIXTURE_INPUTS]
