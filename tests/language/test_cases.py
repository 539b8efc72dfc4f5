"""Runs each case of the `.ndl` files here as `neurodl test` does, in an empty directory and with these additions:

// given FILE: "TEXT"    is written beside the program first; `// writes FILE: "TEXT"` is expected after
// input REL=FILE        is passed as `--input`
"""

import json
import re
from pathlib import Path

import pytest

from neurodl.cli.dispatch import execute_command
from neurodl.cli.subcommands.test.cases import split_cases
from neurodl.errors import Source


def load_cases():
    for path in sorted(Path(__file__).parent.glob("*.ndl")):
        for section in re.split(r"(?m)^//= ", path.read_text("utf-8"))[1:]:
            name, _, text = section.partition("\n")
            yield pytest.param(text, id=f"{path.stem}: {name}")


def find_directives(text, verb):
    return re.findall(rf"(?m)^// {verb} (.*)$", text)


def parse_files(text, verb):
    pairs = (line.split(": ", 1) for line in find_directives(text, verb))
    return {Path(name): json.loads(content) for name, content in pairs}


@pytest.mark.parametrize("text", list(load_cases()))
def test_case(text, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for path, content in (parse_files(text, "given") | {Path("case.ndl"): text}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, "utf-8")
    [case] = split_cases(Source("case.ndl", text))
    assert case.get_values(">") or case.get_values("!") or "// writes" in text, "the case expects nothing"

    status = execute_command(["test", "case.ndl", *(f"--input={pair}" for pair in find_directives(text, "input"))])

    assert status == 0, capfd.readouterr().out
    for path, content in parse_files(text, "writes").items():
        assert path.read_text("utf-8") == content
