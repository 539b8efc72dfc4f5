"""The scripts that `neurodl completion` prints."""

import shutil
import subprocess

import pytest

from neurodl.cli.dispatch import execute_command


@pytest.mark.parametrize("shell", ["zsh", "fish", "tcsh", "powershell"])
def test_a_script_is_printed(shell, capsys):
    assert execute_command(["completion", shell]) == 0
    assert "minmaxprob" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("r", ["repl", "review", "run"]),
        ("run tr", ["trips.ndl"]),
        ("run trips.ndl --wa", ["--watch"]),
        ("run trips.ndl --provenance minm", ["minmaxprob"]),
        ("why trips.ndl --format d", ["dot"]),
        ("cache ex", ["export"]),
    ],
)
def test_bash(line, expected, tmp_path, capsys):
    (tmp_path / "trips.ndl").touch()
    execute_command(["completion", "bash"])
    script = f"""{capsys.readouterr().out}
COMP_WORDS=(neurodl {line}); COMP_CWORD={len(line.split())}; _shtab_neurodl; echo "${{COMPREPLY[@]}}" """
    shell = subprocess.run(["bash"], input=script, capture_output=True, text=True, cwd=tmp_path)
    assert sorted(shell.stdout.split()) == expected


def test_a_run_imports_no_editor_support(cli):
    imported = cli("run", "-", stdin="rel a(1)", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "neurodl.evaluator" in imported
    for name in ("neurodl.editors", "evaluator.memo", "cli.watch\n", "pygls", "prompt_toolkit", "shtab"):
        assert name not in imported
