"""`neurodl test`."""

from pathlib import Path

import pytest

from neurodl.cli.dispatch import execute_command


@pytest.fixture
def run_tests(tmp_path, monkeypatch, capfd):
    """Return a function that tests a file with the given text, and returns the exit status and the output."""
    monkeypatch.chdir(tmp_path)

    def run_tests(text, *arguments):
        Path("t.ndl").write_text(text, "utf-8")
        return execute_command(["test", "t.ndl", *arguments]), capfd.readouterr().out

    return run_tests


def test_cases_share_the_preamble_and_keep_their_line_numbers(run_tests):
    text = "rel b(x) = a(x)\nquery b\n//= good\nrel a(1)\n//> b: {(1)}\n//= bad\nrel a(2)\nassert b(1)\n"
    assert run_tests(text) == (
        1,
        "ok t.ndl: good\n"
        "FAILED t.ndl: bad\n"
        "  expected exit status 0, got 1\n"
        "  error: t.ndl:8:8: assertion failed: b(1)\n"
        "1 passed, 1 failed\n",
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rel a(1)\n//> a: {(2)}", "  -a: {(2)}\n  +a: {(1)}"),
        ("rel a(1) //> a: {(2)}", "+a: {(1)}"),
        ("rel a(1) rel b(1)\n  //> a: {(1)}", "+b: {(1)}"),
        ("rel a(1)\n//> a: {(1)}\n//> b: {}", "-b: {}"),
        ("rel a(", "E101"),
        ("rel a(1) //! error", "expected exit status 1, got 0"),
        ("rel a(x) //! error overflow", "contains 'overflow'"),
        ("rel a(x)\n//! error", "contains 't.ndl:2:'"),
        ("rel a(1) //! eror", "`//!` takes"),
        ("// provenance: exakt\nrel a(1)", "exact"),
        ("// options: --query 'a\nrel a(1)", "cannot split"),
        *((f"// options: --{flag} x\nrel a(1)", "Pass other flags") for flag in ("allow", "model", "output", "input")),
    ],
)
def test_failures_are_described(run_tests, text, expected):
    status, output = run_tests(text)
    assert status == 1
    assert expected in output


def test_strings_and_block_comments_hold_no_directives(run_tests):
    text = 'rel a("//> x", \'"\')\n/*\n//> y\n*/\n//> a: {("//> x", \'"\')}\n'
    assert run_tests(text) == (0, "ok t.ndl\n1 passed, 0 failed\n")


def test_an_unreadable_file_fails_without_stopping_the_others(run_tests):
    status, output = run_tests("rel a(1) assert a(1)", "missing.ndl", "t.ndl", "--quiet")
    assert status == 1
    assert output.startswith("FAILED missing.ndl\n")
    assert output.endswith("2 passed, 1 failed\n")
