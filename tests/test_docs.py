"""The examples in the README and the docs, and the programs in `programs/`."""

import re
import textwrap
from pathlib import Path

import pytest

import neurodl
from neurodl.cli.dispatch import execute_command

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", flags=re.MULTILINE | re.DOTALL)
# Any attribute but these reads a file or calls a model.
NEEDS_THE_WORLD = re.compile(
    r"@(?!(hidden|demand|goal|scheduler|tagged|storage|no_temp_relation|py_eval)\b)\w"
    r"|\b(gpt|gemini|load_image\w*)\("
)


def blocks(page, language):
    """(line, text) of each fenced block."""
    text = page.read_text("utf-8")
    return [
        (text.count("\n", 0, match.start()) + 1, textwrap.dedent(match[3]))
        for match in FENCE.finditer(text)
        if match[2] == language
    ]


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(text, id=f"{page.name}:{line}")
        for page in PAGES
        # `test_recipes.py` runs the recipes, which share their declarations.
        if page.name != "recipes.md"
        for line, text in blocks(page, "ndl")
    ],
)
def test_program(source, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("example.ndl").write_text(source, "utf-8")
    if NEEDS_THE_WORLD.search(source):
        neurodl.load("example.ndl")
        return
    assert execute_command(["test", "example.ndl"]) == 0, capfd.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for line, text in blocks(page, "python"):
        exec(compile("\n" * line + text, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text("utf-8"))))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("programs/**/*.ndl")), ids=lambda path: path.name)
def test_bundled_program_has_no_errors_or_warnings(path):
    assert [str(warning) for warning in neurodl.load(path).warnings] == []
