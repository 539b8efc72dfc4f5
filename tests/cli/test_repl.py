"""The REPL: entries, commands, scripts on standard input, and the line editor."""

import io
import os
from pathlib import Path

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from neurodl.api.session import Session
from neurodl.cli.dispatch import execute_command
from neurodl.cli.subcommands.repl import prompt
from neurodl.cli.subcommands.repl.entries import split_entries
from neurodl.cli.subcommands.repl.interpreter import ReplInterpreter

ROADS = "rel road = {(1, 2), (2, 3)}\nrel route(a, b) = road(a, b) or (route(a, m) and road(m, b))\n"


@pytest.fixture
def repl(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("roads.ndl").write_text(ROADS + "query road\n")

    def run_script(script, *arguments):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(script.encode(errors="surrogateescape"))))
        return execute_command(["repl", *arguments]), *capsys.readouterr()

    return run_script


def test_items_and_queries(repl):
    assert repl(ROADS + "query route\nrel road(3, 4)\nroute(2, _)\n") == (
        0,
        "route: {(1, 2), (1, 3), (2, 3)}\nroute(2, _): {(2, 3), (2, 4)}\n",
        "",
    )


def test_piped_facts_and_rules_are_checked_together_and_fail_one_by_one(repl, monkeypatch):
    compile_calls, original_compile = [], Session.compile
    monkeypatch.setattr(
        Session, "compile", lambda *args, **kwargs: compile_calls.append(1) or original_compile(*args, **kwargs)
    )
    facts = [f"rel n({number})" + " = n(0)" * (number % 2) for number in range(500)]
    facts[70] = 'rel n("seventy")'
    status, output, errors = repl("\n".join([*facts, "rel size(c) = c := count(x: n(x))", "size"]))
    assert (status, output) == (1, "size: {(499)}\n") and errors.count("error[") == 1
    assert len(compile_calls) < 30


def test_a_session_starts_from_a_file(repl):
    status, output, _ = repl(":run\nwhy route(1, 3)\n:relations\n:quit\nroute\n", "roads.ndl")
    assert status == 0 and output.startswith("road: {(1, 2), (2, 3)}\n") and "road(2, 3)" in output
    assert output.endswith("road(i32, i32)\nroute(a: i32, b: i32)\n")


def test_evidence_can_be_dropped(repl):
    script = "rel 0.5::a() rel 0.5::b()\nrel c() = a() or b()\nevidence c()\na\n:drop\na\n"
    assert repl(script)[1] == "a: {0.666667::()}\na: {0.5::()}\n"


@pytest.mark.parametrize(
    ("invalid_entry", "expected_message"),
    [
        ('rel road("x", 1)', "<repl>:1:"),
        ("rel road(7, 8) rel x(y) = road(", "error"),
        ("rel road(7, 8) rel big(a * 2000000000) = road(a, _) query big", "overflow"),
        ("rout", "did you mean `route`"),
        ("why", "takes a fact"),
        (":lst", "did you mean `:list`"),
        (":drop 1", "no item"),
        (":save roads.ndl", "already exists"),
        ('rel a("\udcff")', "error"),
    ],
)
def test_an_error_leaves_the_session_unchanged(repl, invalid_entry, expected_message):
    status, output, messages = repl(f"{invalid_entry}\n:list\nroad\n", "roads.ndl")
    assert status and output == "road: {(1, 2), (2, 3)}\n" and expected_message in messages


def test_a_warning_is_printed_once(repl):
    assert repl("rel a(x) = road(x, y)\nrel b(1)\nb\n", "roads.ndl")[2].count("warning") == 1


def test_save_writes_a_loadable_program(repl):
    os.mkdir("kept")
    script = "rel road(3, 4)\nrel road(4, 5)\n:drop 1\n:list\n:save kept/a.ndl\n:reset\n:list\n"
    assert repl(script, "roads.ndl") == (0, "  1  rel road(4, 5)\n", "")
    assert repl("road\n", "kept/a.ndl")[1] == "road: {(1, 2), (2, 3), (4, 5)}\n"


@pytest.mark.parametrize(
    "expected",
    [
        ["rel a(x)\n  = b(x)\n  // why\n  and c(x)", "a"],
        ["rel a = {\n1,\n\n2\n}", "why a(\n1)", ":list"],
        ['@gpt("""One\nrel two\n""")\ntype t(bound x: String)', "query t"],
        ["rel a(x) = b(x) and\nc(x)", "rel broken(", "rel b(1)", "rel c(x) =", "query b"],
        ["/* rel\nrel */", "type C = A\n  | B", "evidence a()", "evidence"],
    ],
)
def test_a_script_is_split_into_entries(expected):
    assert list(split_entries("\n".join(expected).split("\n"))) == expected


def test_a_query_is_yielded_before_the_next_line_is_read():
    lines = iter(["query a", "rel b(1)"])
    assert (next(split_entries(lines)), list(lines)) == ("query a", ["rel b(1)"])


def test_key_bindings_and_history(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(prompt, "user_state_path", lambda name, **_: tmp_path / name)
    monkeypatch.setattr(prompt, "create_output", lambda **_: DummyOutput())
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text("rel a = {1,\r2}\rrel b(x) = a(x)\x1b\rand x > 1\rjunk\x03rel c(\r\r\rb\r\x04")
        prompt.run_prompt_loop(ReplInterpreter("", {}))
    output, messages = capsys.readouterr()
    assert output == "b: {(2)}\n" and messages.count("error[") == 1
    history = tmp_path / "neurodl/history"
    assert "+rel a = {1,\n+2}" in history.read_text() and history.stat().st_mode & 0o077 == 0


def test_completion(repl):
    completer = prompt._ReplCompleter(ReplInterpreter("roads.ndl", {}))

    def get_completions(text):
        return [completion.text for completion in completer.get_completions(Document(text), CompleteEvent())]

    assert get_completions("why ro") == ["road", "route"]
    assert get_completions("rel a($string_up") == ["$string_upper"]
    assert get_completions(":re") == [":relations", ":reset"]
    assert get_completions("@hid") == ["@hidden"]


def test_help_and_quit_need_no_colon_unless_a_relation_has_the_name(repl):
    status, output, _ = repl("help\nrel exit = {1}\nexit\nquit\nexit\n")
    assert status == 0 and ":save PATH" in output and output.count("exit: {(1)}") == 1
