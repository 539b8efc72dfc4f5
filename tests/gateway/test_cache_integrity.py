"""Checksums, the migration from format 1, unreadable caches and full disks."""

import io
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from neurodl.cli.dispatch import execute_command
from neurodl.errors import DataError, LimitError
from neurodl.gateway import Origin, Reply
from neurodl.gateway.cache import store
from neurodl.gateway.cache.export import read_export, write_export
from neurodl.gateway.cache.store import AnswerCache
from neurodl.gateway.questions import compute_digests
from tests.gateway.doubles import UppercaseBackend, create_inputs, request_answers
from tests.gateway.test_cache import FIXTURE_INPUTS, FIXTURE_TASK, FIXTURES, replay_answers, start_process

PAGE_BYTES = 16384
# Large enough for the answers to need an interior page.
LONG_INPUTS = [input_text.ljust(400, "x") for input_text in create_inputs(100)]
FIXTURE_ANSWERS = [text.upper() for text in FIXTURE_INPUTS]
FORMAT_1_ROW_COUNT = 5000


@pytest.fixture
def cache_path():
    return Path(os.environ["NEURODL_CACHE"], "answers.sqlite")


@pytest.fixture
def format_1_path(cache_path):
    """The released sample, with further answers to its task."""
    shutil.copy(FIXTURES / "cache-1.sqlite", cache_path)
    inputs = create_inputs(FORMAT_1_ROW_COUNT)
    with closing(sqlite3.connect(cache_path)) as connection, connection:
        connection.executemany(
            "INSERT INTO answers SELECT id, ?, ? FROM tasks",
            zip(compute_digests(inputs), (f'"{text.upper()}"'.encode() for text in inputs), strict=True),
        )
    return cache_path


def assert_format_1_answers_are_complete():
    inputs = FIXTURE_INPUTS + create_inputs(FORMAT_1_ROW_COUNT)
    assert replay_answers(inputs, task=FIXTURE_TASK) == [text.upper() for text in inputs]


def read_format_version(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def flip_bit(content, offset, bit=0):
    return content[:offset] + bytes([content[offset] ^ 1 << bit]) + content[offset + 1 :]


def test_no_flipped_bit_gives_a_wrong_answer_or_an_unnoticed_miss(cache_path):
    older_origin = Origin("http://older.test/v1")
    request_answers(
        UppercaseBackend(known_origin=older_origin, batch_size=100, hook=lambda *_: Reply("older")), LONG_INPUTS
    )
    request_answers(UppercaseBackend(batch_size=100), LONG_INPUTS)
    content = cache_path.read_bytes()
    offsets = [offset for offset, byte in enumerate(content) if byte not in b"\0X"]
    header_offsets = [offset for offset in offsets if offset % PAGE_BYTES < 128]
    task_offsets = [offset for offset in offsets if offset // PAGE_BYTES in (1, 2, 3)]
    rng, detection_count = random.Random(1), 0
    for offset in [
        sampled_offset for group in (offsets, header_offsets, task_offsets) for sampled_offset in rng.sample(group, 100)
    ]:
        for origin_arguments in {}, {"known_origin": None}:
            cache_path.write_bytes(flip_bit(content, offset, rng.randrange(8)))
            backend = UppercaseBackend(**origin_arguments)
            try:
                assert request_answers(backend, LONG_INPUTS).answers == [text.upper() for text in LONG_INPUTS]
            except DataError:
                detection_count += 1
            assert not backend.received_inputs
    assert detection_count > 100


@pytest.mark.parametrize("target", [b'"W7"', compute_digests(["w7"])[0]], ids=["answer", "key"])
def test_a_corrupt_row_is_reported_in_a_large_cache_and_repair_deletes_only_it(cache_path, target, monkeypatch, capsys):
    monkeypatch.setattr(store, "_MAX_VERIFIED_BYTES", 0)
    request_answers(UppercaseBackend(batch_size=50), create_inputs(50))
    content = cache_path.read_bytes()
    cache_path.write_bytes(flip_bit(content, content.index(target) + len(target) - 2))
    with pytest.raises(DataError, match=r"fails its checksum.*cache repair"):
        request_answers(UppercaseBackend(), create_inputs(50))
    assert execute_command(["cache", "info"]) == execute_command(["cache", "export"]) == 1
    assert not capsys.readouterr().out
    assert execute_command(["cache", "repair"]) == 0 and capsys.readouterr().err == "Removed 1 answer.\n"
    backend = UppercaseBackend()
    assert request_answers(backend, create_inputs(50)).answers == [
        input_text.upper() for input_text in create_inputs(50)
    ]
    assert backend.received_inputs == ["w7"]


def test_every_flipped_bit_of_an_export_is_detected(cache_path, tmp_path):
    request_answers(UppercaseBackend(), ["oak", "elm"])
    with AnswerCache(cache_path.parent) as source, AnswerCache(tmp_path) as destination:
        write_export(source, export := io.BytesIO())
        content = export.getvalue()
        for offset in range(len(content)):
            for bit in range(8):
                with pytest.raises(DataError):
                    read_export(destination, io.BytesIO(flip_bit(content, offset, bit)), "export")
        assert not destination.count_answers()
        assert read_export(destination, io.BytesIO(content.replace(b"\n", b"\r\n")), "export") == 2


def test_the_format_2_samples_open(cache_path, tmp_path):
    shutil.copy(FIXTURES / "cache-2.sqlite", cache_path)
    assert execute_command(["cache", "import", str(FIXTURES / "export-2.jsonl"), "--cache", str(tmp_path)]) == 0
    for directory in cache_path.parent, tmp_path:
        assert replay_answers(FIXTURE_INPUTS, task=FIXTURE_TASK, cache=str(directory)) == FIXTURE_ANSWERS


def test_a_run_migrates_format_1_and_its_answers_gain_checksums(format_1_path):
    assert_format_1_answers_are_complete()
    assert read_format_version(format_1_path) == 2 and execute_command(["cache", "info"]) == 0
    format_1_path.write_bytes(format_1_path.read_bytes().replace(b'"OAK"', b'"OAJ"'))
    with pytest.raises(DataError, match="checksum"):
        replay_answers(FIXTURE_INPUTS, task=FIXTURE_TASK)


def test_info_export_and_a_dry_run_do_not_modify_format_1(format_1_path, tmp_path, capsys):
    content = format_1_path.read_bytes()
    assert execute_command(["cache", "info"]) == execute_command(["cache", "export", str(tmp_path / "export")]) == 0
    assert f"answers: {FORMAT_1_ROW_COUNT + len(FIXTURE_INPUTS)}" in capsys.readouterr().out
    assert (
        request_answers(UppercaseBackend(known_origin=None), FIXTURE_INPUTS, FIXTURE_TASK, dry_run=True).answers
        == FIXTURE_ANSWERS
    )
    assert format_1_path.read_bytes() == content


def test_concurrent_processes_migrate_format_1(format_1_path):
    code = f"""
import sys
print(flush=True), sys.stdin.read()
backend = UppercaseBackend()
inputs = create_inputs({FORMAT_1_ROW_COUNT}) + [str(os.getpid())]
assert request_answers(backend, inputs, {FIXTURE_TASK!r}).answers == [text.upper() for text in inputs]
assert len(backend.received_inputs) == 1
"""
    processes = [start_process(code, stdin=subprocess.PIPE) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    for process in processes:
        with process:
            assert process.wait(120) == 0, process.stderr.read()
    assert_format_1_answers_are_complete()


@pytest.mark.parametrize("signal_number", [9, 2], ids=["SIGKILL", "SIGINT"])
def test_an_interrupted_migration_leaves_format_1_intact(format_1_path, signal_number):
    code = f"""
import itertools, zlib
from neurodl.gateway.cache import tables
counter = itertools.count()
def crash_midway(*arguments):
    if next(counter) == {FORMAT_1_ROW_COUNT // 2}:
        os.kill(os.getpid(), {signal_number})
    return zlib.crc32(*arguments)
tables.crc32 = crash_midway
request_answers(UppercaseBackend(), ["a"])
"""
    process = start_process(code)
    process.communicate()
    assert process.returncode == -signal_number and read_format_version(format_1_path) == 1
    assert_format_1_answers_are_complete()


def test_read_only_format_1_is_read_without_migration(format_1_path, monkeypatch):
    content = format_1_path.read_bytes()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert_format_1_answers_are_complete()
    assert [path.read_bytes() for path in format_1_path.parent.iterdir()] == [content]


@pytest.mark.parametrize("max_file_bytes", [0, 100_000])
def test_format_1_is_read_without_migration_when_the_migration_runs_out_of_space(format_1_path, max_file_bytes):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes},) * 2)
print(*request_answers(UppercaseBackend(), create_inputs(2), {FIXTURE_TASK!r}).answers)
request_answers(UppercaseBackend(hook=lambda *_: print("requested")), ["new"])
"""
    output, errors = start_process(code).communicate()
    assert output == "W0 W1\n" and "LimitError: cannot write to the cache" in errors
    assert read_format_version(format_1_path) == 1
    assert_format_1_answers_are_complete()


def test_the_migration_does_not_start_without_enough_free_space(format_1_path, monkeypatch):
    usage = shutil.disk_usage(format_1_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_format_1_answers_are_complete()
    with pytest.raises(LimitError, match=r"needs 0\.\d MB of free disk space"):
        request_answers(UppercaseBackend(), ["new"])


@pytest.mark.parametrize("unreadable_path", ["cache", "cache/answers.sqlite"])
def test_an_unreadable_cache_is_an_error(unreadable_path):
    # Root ignores file modes, so the process becomes another user once its modules are loaded.
    code = f"""
import neurodl.io.write.atomic_files, neurodl.gateway.cache.export
from neurodl.cli.dispatch import execute_command
execute_command(["cache", "info"])
if os.getuid() == 0:
    os.setuid(65534)
with TemporaryDirectory() as directory:
    os.chdir(directory)
    request_answers(UppercaseBackend(), ["a"], cache="cache")
    os.chmod({unreadable_path!r}, 0)
    for action in ["info"], ["export"], ["export", "answers.jsonl"], ["clear"], ["repair"]:
        assert execute_command(["cache", "--cache", "cache", *action]) == 1, action
    assert os.listdir() == ["cache"]
"""
    process = start_process(
        f"from tempfile import TemporaryDirectory\nrequest_answers(UppercaseBackend(), ['a']){code}"
    )
    output, errors = process.communicate()
    assert process.returncode == 0 and "neurodl-cache" not in output, errors
    assert errors.count("error: cannot use the cache in cache") == 5


def store_answers_of_two_models():
    request_answers(UppercaseBackend(batch_size=500), [input_text * 200 for input_text in create_inputs(500)])
    other_backend = UppercaseBackend()
    other_backend.name = "test:other"
    request_answers(other_backend, ["kept"])


def test_clear_frees_the_space_when_no_file_can_grow(cache_path):
    store_answers_of_two_models()
    code = """
import resource
from neurodl.cli.dispatch import execute_command
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(execute_command(["cache", "clear", "--model", "test:shouter"]), execute_command(["cache", "clear"]))
"""
    output, errors = start_process(code).communicate()
    assert output == "3 0\n" and "TMPDIR" in errors and "Removed 501 answers" in errors
    assert sum(path.stat().st_size for path in cache_path.parent.iterdir()) == 0
    assert request_answers(UppercaseBackend(), ["a"]).answers == replay_answers(["a"]) == ["A"]


@pytest.mark.parametrize("free_bytes", [0, 40_000, 200_000])
def test_clear_keeps_the_other_models_on_a_full_file_system(cache_path, tmp_path, free_bytes):
    command = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    mount = f"mount -t tmpfs -o size=1m tmpfs '{tmp_path}'"
    if not shutil.which("unshare") or subprocess.run([*command, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    store_answers_of_two_models()
    script = f"""{mount}; cd '{tmp_path}'; cp '{cache_path}' .
        cat /dev/zero > filler || truncate -s -{free_bytes} filler
        '{sys.executable}' -m neurodl cache clear --cache . --model test:shouter
        cp answers.sqlite '{cache_path}'"""
    outcome = subprocess.run([*command, script], capture_output=True, text=True)
    assert outcome.returncode == 0 and "Removed 500 answers" in outcome.stderr, outcome.stderr
    assert cache_path.stat().st_size <= 4 * PAGE_BYTES
    with AnswerCache(cache_path.parent) as cleared:
        cleared.verify_integrity()
        assert {group[0]: count for group, count in cleared.count_answers().items()} == {"test:other": 1}


def test_clear_on_a_full_disk_does_not_truncate_a_cache_that_is_in_use(cache_path):
    store_answers_of_two_models()
    code = """
import resource
from neurodl.cli.dispatch import execute_command
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
execute_command(["cache", "clear"])
"""
    with AnswerCache(cache_path.parent) as open_cache:
        open_cache.verify_integrity()
        assert "stop the runs that are using it" in start_process(code).communicate()[1]
        assert open_cache.count_answers().total() == 501
