"""SQLite and DuckDB files as inputs."""

import gzip
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

import neurodl
from neurodl.api.session import stamp_input_files
from neurodl.io.read import source
from neurodl.runtime.filesystem.sqlite import build_sqlite_uri

ACCESS_PROGRAM = """
    @file("{0}") type member(name: String)
    @file("{0}") type banned(name: String)
    @file("{0}") type unused(name: i32)
    rel allowed(u) = member(u) and not banned(u)
    query allowed"""


def create_database(path, journal_mode="wal"):
    connection = sqlite3.connect(path, isolation_level=None, timeout=0)
    connection.executescript(
        f"""pragma journal_mode = {journal_mode};
        create table member (name); create table banned (name);
        insert into member values ('ann'), ('bo'); insert into banned values ('ann')"""
    )
    return connection


def get_allowed_users(path):
    return list(neurodl.compile(ACCESS_PROGRAM.format(path)).run()["allowed"])


@pytest.mark.parametrize("is_initially_banned", [True, False])
def test_all_tables_come_from_one_snapshot(tmp_path, monkeypatch, is_initially_banned):
    transactions = [
        "begin; delete from member where name = 'ann'; delete from banned; commit",
        "begin; insert into member values ('ann'); insert into banned values ('ann'); commit",
    ]
    read_grid = source.read_grid

    def read_grid_then_write(*arguments, **keywords):
        grid = read_grid(*arguments, **keywords)
        writer.executescript(transactions[0])
        transactions.reverse()
        return grid

    with closing(create_database(tmp_path / "a.db")) as writer:
        if not is_initially_banned:
            writer.executescript(transactions[0])
            transactions.reverse()
        monkeypatch.setattr(source, "read_grid", read_grid_then_write)
        assert get_allowed_users(tmp_path / "a.db") == [("bo",)]


def test_no_lock_is_held_while_rules_run(tmp_path):
    @neurodl.function
    def record_user(name: str) -> int:
        return writer.execute("insert into banned values (?)", [name]).rowcount

    program = ACCESS_PROGRAM.format(tmp_path / "a.db") + " rel n($record_user(u)) = allowed(u) query n"
    with closing(create_database(tmp_path / "a.db", "delete")) as writer:
        assert list(neurodl.compile(program, extensions=[record_user]).run()["n"]) == [(1,)]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]])
def test_wal_mode_in_a_read_only_directory(tmp_path, suffixes):
    with tempfile.TemporaryDirectory() as directory, closing(create_database(tmp_path / "a.db")) as writer:
        if "-wal" not in suffixes:
            writer.execute("pragma wal_checkpoint(truncate)")
        # This also imports every module while they are all readable.
        assert get_allowed_users(tmp_path / "a.db") == [("bo",)]
        for suffix in suffixes:
            os.chmod(shutil.copy(tmp_path / f"a.db{suffix}", directory), 0o444)
        os.chmod(directory, 0o555)
        user_id = os.geteuid()
        os.seteuid(user_id or 65534)
        try:
            assert get_allowed_users(Path(directory, "a.db")) == [("bo",)]
        finally:
            os.seteuid(user_id)
        assert len(os.listdir(directory)) == len(suffixes)


@pytest.mark.parametrize("name", ["a.db", "History"])
def test_only_a_write_changes_the_stamps_of_a_wal_database(tmp_path, name):
    file_source = source.FileSource(str(tmp_path / name), {}, False)
    with closing(create_database(tmp_path / name)) as writer:
        stamps = stamp_input_files(file_source)
        get_allowed_users(tmp_path / name)
        assert stamp_input_files(file_source) == stamps
        writer.execute("delete from banned")
        assert stamp_input_files(file_source) != stamps


def test_a_compressed_database(tmp_path):
    create_database(tmp_path / "a.db").close()
    (tmp_path / "b.db.gz").write_bytes(gzip.compress((tmp_path / "a.db").read_bytes()))
    assert get_allowed_users(tmp_path / "b.db.gz") == [("bo",)]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (PureWindowsPath(r"\\server\share\a b.db"), "file:////server/share/a%20b.db"),
        (PureWindowsPath(r"C:\data\a#.db"), "file:///C:/data/a%23.db"),
        (PurePosixPath("/data/a?%.db"), "file:///data/a%3F%25.db"),
    ],
)
def test_sqlite_uri(path, expected):
    assert build_sqlite_uri(path) == expected


def test_duckdb_schemas(read_file, get_read_error, tmp_path):
    with pytest.importorskip("duckdb").connect(tmp_path / "d.duckdb") as connection:
        connection.sql("create schema sales; create schema archive")
        for number, table in enumerate(["sales.r", "main.a", "sales.a", "sales.b", "archive.b"]):
            connection.sql(f"create table {table} as select {number} n")
    assert list(read_file("n: i32", None, name="d.duckdb")) == [(0,)]
    for table, expected in {"a": 1, "main.a": 1, "sales.a": 2, "archive.b": 4}.items():
        assert list(read_file("n: i32", None, f', table = "{table}"', name="d.duckdb")) == [(expected,)]
    assert "'b'" in get_read_error("n: i32", None, ', table = "b"', name="d.duckdb")


def test_duckdb_types_that_arrow_lacks(read_file, get_read_error, tmp_path):
    with pytest.importorskip("duckdb").connect(tmp_path / "d.duckdb") as connection:
        connection.sql(
            f"create table r as select {2**128 - 1}::uhugeint a, '10:00:00+02'::timetz b, '101'::bit c, "
            f"-5::bignum d, [{2**127}::uhugeint] e"
        )
    rows = read_file("a: u128, b: String, c: String, d: i32, e: String", None, name="d.duckdb")
    assert list(rows) == [(2**128 - 1, "10:00:00+02", "101", -5, f"[{2**127}]")]
    assert "column `a`" in get_read_error("a: i128", None, name="d.duckdb")


def test_a_duckdb_relation_from_python_keeps_its_values():
    query = f"select {2**128 - 1}::uhugeint a, '10:00:00+02'::timetz b"
    facts = {"r": pytest.importorskip("duckdb").sql(query)}
    rows = neurodl.compile("type r(a: u128, b: String)").run(facts)["r"]
    assert list(rows) == [(2**128 - 1, "10:00:00+02")]
