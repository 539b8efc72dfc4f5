"""Answers that release 0.2.0 cached are still found, for every attribute and backend.

Release 0.2.0 ran each program in `release_0_2_0/` under each of its `// options:` lines, with its real backends
and cache keys but with generated answers. `answers.jsonl` is its cache export, and the `//>` lines are its output.
A failure here means that users would pay for their answers again: never regenerate these files.
"""

import re
from pathlib import Path

import pytest

import neurodl
from neurodl.cli.dispatch import execute_command
from neurodl.testing import FakeModel

RELEASE_DIRECTORY = Path(__file__).parent / "release_0_2_0"
RECORDED_RUNS = [
    pytest.param(path.name, options, output, id=f"{path.stem} {options}")
    for path in sorted(RELEASE_DIRECTORY.glob("*.ndl"))
    for options, output in re.findall(r"// options: (.*)\n((?://> .*\n)+)", path.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def import_released_answers(private_environment, monkeypatch, tmp_path, capfd):
    monkeypatch.chdir(RELEASE_DIRECTORY)
    # The revision of a downloaded model would replace the recorded one.
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    # The address is part of the key. Nothing connects to it under `--cached-only`.
    for variable in ("OPENAI_BASE_URL", "GEMINI_BASE_URL"):
        monkeypatch.setenv(variable, "http://127.0.0.1:9/v1")
    monkeypatch.setenv("OLLAMA_HOST", "127.0.0.1:9")
    assert execute_command(["cache", "import", "answers.jsonl"]) == 0
    capfd.readouterr()


@pytest.mark.parametrize(("program", "options", "expected_output"), RECORDED_RUNS)
def test_released_answers_are_found(program, options, expected_output, capfd):
    status = execute_command(["run", program, "--cached-only", *options.split()])
    output, messages = capfd.readouterr()
    assert status == 0, messages
    assert output == expected_output.replace("//> ", "")


def test_released_answers_of_a_named_fake_are_found():
    program = neurodl.compile("""
        @gpt("{{x}} has {{y}} legs") type legs(bound x: String, y: i32)
        rel a(y) = legs("ant", y)
    """)
    assert list(program.run(model=FakeModel({}, name="pinned"))["a"]) == [(7,)]


def test_every_bundled_attribute_is_pinned():
    from importlib.metadata import distribution

    entry_points = distribution("neurodl").entry_points.select(group="neurodl.attributes")
    sources = "".join(path.read_text("utf-8") for path in RELEASE_DIRECTORY.glob("*.ndl"))
    # `@py_eval` calls no model, and `@classify` is newer than that release.
    assert entry_points.names - set(re.findall(r"@(\w+)", sources)) == {"py_eval", "classify"}
