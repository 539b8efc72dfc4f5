"""Directories and glob patterns as inputs."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

import neurodl


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read_rows(name, columns, options="", attribute="file"):
    return list(neurodl.compile(f'@{attribute}("{name}"{options}) type r({columns})').run()["r"])


@pytest.mark.parametrize("name", ["sales", "sales/**/*.parquet", "sales/*/*/*"])
def test_partition_directories_supply_columns(name):
    table = pa.table({"year": [2029, 2030, 2030], "city": ["São Paulo", "a/b", None], "amount": [1, 2, 3]})
    parquet.write_to_dataset(table, "sales", partition_cols=["year", "city"])
    assert read_rows(name, "city: String?, amount: i32, Year: i32") == [
        ("São Paulo", 1, 2029),
        ("a/b", 2, 2030),
        (None, 3, 2030),
    ]
    assert read_rows(name, "amount: i32") == [(1,), (2,), (3,)]
    assert read_rows(name, "i32, i32", ', fields = ["amount", "year"]') == [(1, 2029), (2, 2030), (3, 2030)]


def test_partitions_of_text_files():
    write_files({"t/id=007/a.csv": "n\n1\n", "t/id=8/a.csv": "2\n", "t/id=9/a.jsonl": '{"n": 3}\n'})
    assert read_rows("t", "id: String, n: i32") == [("007", 1), ("8", 2), ("9", 3)]
    assert read_rows("t/id=007", "i32, Symbol, String", ', keys = "id"') == [(7, "n", "1")]
    write_files({"t/id=x/a.csv": "n\n4\n"})
    with pytest.raises(neurodl.DataError, match=r"id=x.a.csv, row 2, column `id`: 'x'"):
        read_rows("t", "id: i32, n: i32")


def test_a_relation_of_only_partition_columns():
    parquet.write_to_dataset(pa.table({"year": [2029, 2030], "n": [1, 2]}), "t", partition_cols=["year"])
    write_files({"t/year=2031/a.csv": "n\n3\n"})
    assert read_rows("t", "year: i32") == [(2029,), (2030,), (2031,)]


@pytest.mark.parametrize("text", ["year,n\n1999,1\n", "1999,1\n"])
def test_a_column_in_the_file_takes_precedence_over_its_partition(text):
    write_files({"t/year=2029/a.csv": text})
    assert read_rows("t", "year: i32, n: i32") == [(1999, 1)]


def test_auxiliary_files_are_skipped_but_other_underscored_files_are_not():
    auxiliary = ["_SUCCESS", "_committed_1", "_started_1", "_metadata", "_temporary/0/a.csv", "Thumbs.db"]
    write_files({f"t/{name}": "9\n" for name in auxiliary} | {"t/a.csv": "1\n", "t/_b.csv": "2\n"})
    assert read_rows("t", "i32") == [(1,), (2,)]


def test_overwritten_and_uncommitted_files_are_skipped():
    write_files({f"t/part-0-tid-{n}-a.csv": f"{n}\n" for n in (1, 2, 3)})
    commit = {"added": ["part-0-tid-2-a.csv"], "removed": ["part-0-tid-1-a.csv"]}
    write_files({"t/_committed_2": json.dumps(commit), "t/_started_2": "", "t/_started_3": ""})
    assert read_rows("t", "i32") == [(2,)]


def test_delta_table_is_an_error():
    write_files({"t/a.csv": "1\n", "t/_delta_log/0.json": "{}"})
    with pytest.raises(neurodl.DataError, match="Delta Lake"):
        read_rows("t/*.csv", "i32")


@pytest.mark.parametrize("name", ["t", "t/**/*.csv", "t/*/*.csv", "t/private"])
def test_an_unreadable_subdirectory_is_an_error(monkeypatch, name):
    write_files({"t/public/a.csv": "1\n", "t/private/b.csv": "2\n"})
    scandir = os.scandir

    def deny_private_directory(path):
        if Path(path).name == "private":
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    # File modes would not stop a test that runs as root.
    monkeypatch.setattr(os, "scandir", deny_private_directory)
    with pytest.raises(neurodl.DataError, match=r"private.*Permission denied"):
        read_rows(name, "i32")


@pytest.mark.parametrize("target", [".", "..", "link", "sub", "sub/a.csv"])
@pytest.mark.parametrize("name", ["t", "t/**/*"])
def test_a_symbolic_link_neither_repeats_nor_adds_rows(name, target):
    write_files({"t/sub/a.csv": "5\n", "outside.csv": "6\n"})
    os.symlink(target, "t/link")
    assert read_rows(name, "i32, i32", ", row_number = true") == [(1, 5)]


def test_a_link_to_another_directory_is_followed_and_a_broken_link_is_an_error():
    write_files({"t/a.csv": "1\n", "other/b.csv": "2\n"})
    os.symlink("../other", "t/more")
    os.symlink("../t", "other/back")
    assert read_rows("t", "String", attribute="files") == [("t/a.csv",), ("t/more/b.csv",)]
    os.symlink("unmounted.csv", "t/c.csv")
    with pytest.raises(neurodl.DataError, match=r"c\.csv"):
        read_rows("t", "i32")


@pytest.mark.parametrize(
    ("declaration", "output", "expected"),
    [
        ('@files("docs") type r(String, String)', "docs/a.txt", True),
        ('@files("docs") type r(String, String)', "docs/sub/new.html", True),
        ('@files("docs") type r(String, String)', "docs/new.csv", False),
        ('@files("docs") type r(String)', "docs/new.csv", True),
        ('@file("link/*.csv") type r(i32)', "docs/NEW.CSV", True),
        ('@file("docs/*.csv") type r(i32)', "docs/sub/new.csv", False),
        ('@file("docs/*.csv") type r(i32)', "docs/.new.csv", False),
        ('@file("absent.csv") type r(i32)', "absent.csv", True),
    ],
)
def test_would_read(declaration, output, expected):
    write_files({"docs/a.txt": "a", "docs/sub/b.txt": "b"})
    os.symlink("docs", "link")
    job = neurodl.compile(declaration).create_job()
    assert job.get_file_inputs()["r"].would_read(job.program.relations["r"], Path(output)) == expected
