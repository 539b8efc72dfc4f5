"""Output files: their content, and the paths that are rejected."""

import os
from pathlib import Path

import pytest
from PIL import Image

import neurodl
from neurodl.testing import FakeModel

ROUTED = """type routed(id: i32, team: String)
rel routed = {0.98::(1, "billing"); 0.01::(1, "delivery"); 0.01::(1, "#other")}
"""
EXPECTED_PROBABILITIES = {(1, "billing"): 0.98, (1, "delivery"): 0.01, (1, "#other"): 0.01}
MODEL_CALL = """@gpt("{{text}} is about {{topic}}") type about(bound text: String, topic: String)
rel out(topic) = about("tea", topic)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("docs/sub", "sales", "photos", "empty"):
        Path(name).mkdir(parents=True)
    Path("docs/a.txt").write_text("text")
    Path("sales/may.csv").write_text("1\n")
    Path("alias").symlink_to("sales")
    os.link("sales/may.csv", "hard_link.csv")
    Image.new("RGB", (2, 2)).save("photos/a.png")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "extension", ["csv", "tsv", "txt", "facts", "csv.gz", "csv.zst", "json", "jsonl", "parquet", "xlsx"]
)
def test_query_file_round_trips_probabilities(extension):
    neurodl.compile(f'{ROUTED} @file("routed.{extension}") query routed').run()
    for columns in ("id: i32, team: String", "i32, String"):
        result = neurodl.compile(f'@file("routed.{extension}") type routed({columns})').run()
        assert result["routed"].probabilities() == EXPECTED_PROBABILITIES


@pytest.mark.parametrize(
    ("facts", "options", "expected"),
    [
        ("{BIG}", "", "1\n"),
        ("{BIG}", ", header = true", "size\nBIG\n"),
        ("{0.5::BIG}", "", "size,probability\n1,0.5\n"),
        ("{0.5::BIG}", ", header = false", "1,0.5\n"),
    ],
)
def test_query_file_header(facts, options, expected):
    source = f'type Size = SMALL | BIG  type r(size: Size)  rel r = {facts}  @file("r.csv"{options}) query r'
    neurodl.compile(source).run()
    assert Path("r.csv").read_text() == expected


@pytest.mark.parametrize("name", ["shop.db", "tool.py", "Makefile", "book.xls", "link.csv"])
def test_query_file_needs_an_output_extension(name):
    Path("link.csv").symlink_to("script.sh")
    Path(name).write_text("original")
    with pytest.raises(neurodl.DataError, match="not an output format"):
        neurodl.compile(f'rel a(1) @file("{name}") query a').run()
    assert Path(name).read_text() == "original"


@pytest.mark.parametrize("name", ["shop.db", "tool.py"])
@pytest.mark.parametrize("format_", [None, "csv"])
def test_output_option_does_not_replace_a_script_or_database(name, format_):
    with pytest.raises(neurodl.UsageError, match="not an output format"):
        neurodl.compile("rel a(1)").run(output=name, format=format_)
    assert not Path(name).exists()


@pytest.mark.parametrize(
    ("declaration", "output"),
    [
        ('@files("docs") type r(String, String)', "docs/a.txt"),
        ('@files("docs") type r(String, String)', "docs/sub/report.html"),
        ('@files("docs") type r(String)', "docs/new.csv"),
        ('@files("**/*.txt") type r(String, String)', "new.txt"),
        ('@file("sales/*.csv") type r(i32)', "sales/total.csv"),
        ('@file("sales/*.csv") type r(i32)', "sales/TOTAL.CSV"),
        ('@file("sales/*.csv") type r(i32)', "alias/total.csv"),
        ('@file("alias/*.csv") type r(i32)', "docs/../sales/total.csv"),
        ('@file("sales") type r(i32)', "sales/total.json"),
        ('@file("empty/*.csv") type r(i32)', "empty/total.csv"),
        ('@file("sales/may.csv") type r(i32)', "hard_link.csv"),
        ('@file("absent.csv") type r(i32)', "absent.csv"),
    ],
)
def test_output_that_an_input_matches_is_rejected_before_any_model_call(declaration, output):
    source, model = f"{declaration}\n{MODEL_CALL}", FakeModel(lambda text: "drinks")
    original_files = read_all_files()
    with pytest.raises(neurodl.UsageError, match="also an input"):
        neurodl.compile(f"{source} query out").run(model=model, output=output)
    with pytest.raises(neurodl.UsageError, match="also an input"):
        neurodl.compile(f'{source} @file("{output}") query out').run(model=model)
    assert not model.calls
    with pytest.raises(neurodl.UsageError, match="also an input"):
        neurodl.compile(f"{source} query out").run(model=model).save(output)
    assert read_all_files() == original_files


@pytest.mark.parametrize(
    ("declaration", "output"),
    [
        ('@files("photos") type r(String, Tensor)', "photos/labels.csv"),
        ('@files("docs") type r(String, String)', "docs/out.csv"),
        ('@file("sales/*.csv") type r(i32)', "sales/total.json"),
        ('@file("*/*.csv") type r(i32)', "total.csv"),
    ],
)
def test_output_that_no_input_reads_is_written(declaration, output):
    program = neurodl.compile(f"{declaration} rel n = count(x: r(x{', _' * declaration.count(',')})) query n")
    first_rows = list(program.run(output=output, quiet=True)["n"])
    assert Path(output).exists()
    assert list(program.run(output=output, quiet=True)["n"]) == first_rows == [(1,)]


def test_input_option_and_imports_are_protected(cli):
    Path("lib.txt").write_text("type r(i32)")
    Path("p.ndl").write_text('import "lib.txt" query r')
    for flags in (["--output", "lib.txt"], ["--input", "r=sales", "--output", "sales/total.csv"]):
        outcome = cli("run", "p.ndl", *flags)
        assert outcome.status == 2 and "also an input" in outcome.stderr


@pytest.mark.parametrize("flag", ["--sample=r=1", "--iter-limit=1", "--stop-at-goal"])
def test_partial_run_prints_the_query_and_keeps_its_file(cli, flag):
    Path("r.csv").write_text("original")
    source = 'rel r = {1, 2, 3}  @goal rel done() = r(1)  @file("r.csv") query r'
    outcome = cli("run", "-", flag, stdin=source)
    assert outcome.status == 0 and outcome.stdout.startswith("r: {(")
    assert "'r.csv' is not written" in outcome.stderr
    assert Path("r.csv").read_text() == "original"


def test_partial_run_writes_an_explicit_output():
    program = neurodl.compile('rel r = {1, 2, 3}  @file("r.csv") query r')
    program.run(sample={"r": 1}, output={"r": "trial.csv"}, quiet=True)
    assert len(Path("trial.csv").read_text().splitlines()) == 2
    assert not Path("r.csv").exists()


@pytest.mark.parametrize(
    "source",
    [
        '@files("photos") type photo(String, Tensor)  rel r($save_image(img, path)) = photo(path, img)',
        '@files("photos") type photo(String, Tensor)  rel r($save_image(img, "photos/b.jpg")) = photo(_, img)',
        'rel r($save_image($load_image("photos/a.png"), "photos/a.png"))',
    ],
)
def test_saved_image_may_not_be_an_input(source):
    original_files = read_all_files()
    with pytest.raises(neurodl.Error, match="also an input"):
        neurodl.compile(source).run()
    assert read_all_files() == original_files
