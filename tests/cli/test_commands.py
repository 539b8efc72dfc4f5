"""The subcommands' output, exit statuses and imports, and the generated reference."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from neurodl.cli.dispatch import COMMANDS, build_parser, execute_command

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "neurodl"]
ROUTES = """type road(start: i32, end: i32)
rel road = {(1, 2), (2, 3)}
rel route(a, b) = road(a, b) or (route(a, m) and road(m, b))
query route
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in a directory that contains `p.ndl`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run_command_line(line, program=ROUTES, stdin=""):
        Path("p.ndl").write_text(program)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return execute_command(line.split()), *capsys.readouterr()

    return run_command_line


def test_run(command):
    assert command("run p.ndl") == (0, "route: {(1, 2), (1, 3), (2, 3)}\n", "")
    assert command("run - --query route(2,_)", stdin=ROUTES)[1] == "route(2, _): {(2, 3)}\n"
    assert list(json.loads(command("run p.ndl --output-all --format json")[1])) == ["road", "route"]
    assert (
        command("run p.ndl --input road=- --query road(_,1)", stdin="END,start\n1,7\n")[1] == "road(_, 1): {(7, 1)}\n"
    )


def test_an_input_replaces_the_file_and_keeps_its_options(command):
    Path("b.csv").write_text("anything\n5\n")
    program = '@file("a.csv", header = true) type r(i32)'
    assert command("run p.ndl --input r=b.csv", program)[1] == "r: {(5)}\n"
    assert command("check p.ndl", program) == (0, "", "")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "usage"),
        ("rnu p.ndl", 2, "`run`"),
        ("p.ndl", 2, "neurodl run p.ndl"),
        ("run p.ndl --querry x", 2, "--query"),
        ("run p.ndl --format yaml", 2, "csv"),
        ("run p.ndl --threads many", 2, "--threads"),
        ("run p.ndl --input road", 2, "RELATION=PATH"),
        ("run p.ndl --input raod=x.csv", 2, "`road`"),
        ("run p.ndl --output-all --format csv", 2, "one relation"),
        ("run p.ndl --output a.csv --output route=./a.csv", 2, "two outputs"),
        ("run p.ndl --input road=a.csv --output a.csv", 2, "also an input"),
        ("run p.ndl --output p.ndl --format text", 2, "also an input"),
        ("run absent.ndl", 1, "absent.ndl"),
        ("run p.ndl --input road=absent.csv", 1, "absent.csv"),
        ("run p.ndl --query rout", 1, "route"),
        ("check p.ndl absent.ndl", 1, "absent.ndl"),
    ],
)
def test_a_user_error_gives_a_message_and_a_status(command, line, status, message):
    outcome = command(line)
    assert outcome[:2] == (status, "")
    assert message in outcome[2]


def test_a_limit_is_status_3(command):
    status, out, err = command("run p.ndl --timeout 0.1", "rel n(0)\nrel n(x + 1) = n(x)")
    assert (status, out) == (3, "")
    assert "time limit" in err


def test_check_reports_on_every_file(command):
    Path("q.ndl").write_text("rel a(x) = ")
    status, out, err = command("check q.ndl p.ndl", "rel a(x) = b(x)")
    assert (status, out) == (1, "")
    assert "q.ndl:1" in err
    assert "p.ndl:1" in err


def test_plan(command):
    status, out, _ = command("plan p.ndl")
    assert status == 0
    assert "route" in out


def test_outputs(command):
    assert command("run p.ndl --output-all --output road=r.tsv")[1] == "route: {(1, 2), (1, 3), (2, 3)}\n"
    assert Path("r.tsv").read_text() == "start\tend\n1\t2\n2\t3\n"
    assert command("run p.ndl --output a.json --output b.out --format csv") == (0, "", "")
    assert len(json.loads(Path("a.json").read_text())["route"]) == 3
    assert Path("b.out").read_text().startswith("a,b\n")


def test_a_query_file_outside_the_working_directory_needs_permission(command, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    program = """rel r = {0.5::("a b", 'k')}  @file("%s", deliminator = ";") query r"""
    assert command("run p.ndl", program % "out.csv") == (0, "", "")
    assert Path("out.csv").read_text() == "column1;column2;probability\na b;k;0.5\n"
    status, _, err = command("run p.ndl", program % "../out.csv")
    assert (status, "--allow write" in err, (tmp_path / "out.csv").exists()) == (1, True, False)
    assert command("run p.ndl --allow write", program % "../out.csv")[0] == 0
    assert (tmp_path / "out.csv").exists()


def test_stats_name_rules_and_failed_operations(command):
    status, out, err = command("run p.ndl --stats --query q", "rel n = {0, 2}\n\nrel q(6 / x) = n(x)")
    assert (status, out) == (0, "q: {(3)}\n")
    rules, failed = err.split("failed operation")
    assert "p.ndl:3" in rules
    assert failed.split()[:2] == ["1", "p.ndl:3"]


def test_a_dry_run_prints_a_count_and_writes_nothing(command):
    program = """@gpt("{{a}} rhymes with {{b}}") type rhyme(bound a: String, b: String)
    rel word = {"sun", "sea"}  rel r(b) = word(a) and rhyme(a, b)  query r"""
    status, out, _ = command("run p.ndl --dry-run --model openai:any --output r.csv", program)
    assert (status, Path("r.csv").exists()) == (0, False)
    assert "2 model calls" in out
    assert "r:" not in out


def test_pure_datalog_imports_no_large_library(cli):
    outcome = cli("run", "-", stdin=ROUTES, env={"PYTHONPROFILEIMPORTTIME": "1"})
    large_libraries = {"torch", "transformers", "pyarrow", "pandas", "oxidd", "rich", "PIL", "sqlite3", "asyncio"}
    assert outcome.status == 0 and not outcome.imported & large_libraries


def test_files_need_no_pandas(cli, tmp_path):
    (tmp_path / "a.csv").write_text("1,x\n")
    for source, target in (("a.csv", "b.parquet"), ("b.parquet", "c.csv")):
        arguments = ("run", "-", "--input", f"r={source}", "--output", target)
        outcome = cli(*arguments, stdin="type r(i32, String)", env={"PYTHONPROFILEIMPORTTIME": "1"})
        assert outcome.status == 0
        assert "pandas" not in outcome.imported


def start_process(tmp_path, program, *flags, stdout=subprocess.PIPE):
    (tmp_path / "p.ndl").write_text(program)
    return subprocess.Popen([*COMMAND, "run", tmp_path / "p.ndl", *flags], stdout=stdout, stderr=subprocess.PIPE)


def test_a_broken_pipe_exits_without_an_error(tmp_path):
    with start_process(tmp_path, "rel n(x) = x in 0..500000", "--format", "csv", "--quiet") as process:
        assert process.stdout.readline() == b"x\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_sigint_exits_with_status_130(tmp_path):
    with start_process(tmp_path, "rel n(0)\nrel n(x + 1) = n(x) or unknown(x)", "--timeout", "30") as process:
        assert b"warning" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, out, b"Traceback" in err) == (130, b"", False)


def test_a_terminal_gets_a_table(tmp_path):
    controller, terminal = os.openpty()
    with start_process(tmp_path, ROUTES, stdout=terminal) as process:
        assert process.wait() == 0
    assert b"route: 3 rows" in os.read(controller, 4096)
    os.close(controller)
    os.close(terminal)


def test_the_sample_program(cli):
    outcome = cli("run", ROOT / "programs/parts.ndl")
    assert (outcome.status, outcome.stderr) == (0, "")
    assert 'held_up: {("bicycle", "bearing"), ("hub", "bearing"), ("wheel", "bearing")}' in outcome.stdout


def test_the_cli_reference_matches_the_help_output(monkeypatch):
    """Run with UPDATE_DOCS=1 to regenerate the reference."""
    monkeypatch.setenv("COLUMNS", "110")
    monkeypatch.setenv("NO_COLOR", "1")
    parser = build_parser()
    sections = [f"## Reference\n\n```text\n{parser.format_help()}```\n"]
    for name in COMMANDS:
        subparser = parser._subparsers._group_actions[0].choices[name]
        sections.append(f"### neurodl {name}\n\n```text\n{subparser.format_help()}```\n")
    path = ROOT / "docs/cli.md"
    expected = path.read_text().partition("## Reference")[0] + "\n".join(sections)
    if os.environ.get("UPDATE_DOCS"):
        path.write_text(expected)
    assert path.read_text().split() == expected.split()
