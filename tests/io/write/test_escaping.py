"""Data and model responses never become markup, terminal control or a spreadsheet formula."""

import csv
import io
import os
import re
import zipfile

import pytest

import neurodl
from neurodl.testing import FakeModel

CONTROL = "\x1b]0;title\x07\x9b2J\x7f\r\u202e"
MARKUP = '<img src=x onerror=alert(1)>"><!--</template>'
CONTROL_CHARACTER = re.compile("[\x1b\x07\x9b\x7f\r\u202e]")
PROGRAM = """@gpt("{{text}} means {{meaning}}") type means(bound text: String, meaning: String)
type note(String)
rel read(text, meaning) = note(text) and means(text, meaning)
rel unread(text) = note(text) and not read(text, _)
rel total(text, n) = n := count(m: read(text, m) and coin())
rel 0.5::coin()
query read  query total
"""


@pytest.fixture
def result():
    model = FakeModel(lambda text: f"reply {MARKUP}{CONTROL} end")
    return neurodl.compile(PROGRAM, model=model, quiet=True).run({"note": [MARKUP + CONTROL]})


def test_terminal_formats_have_no_control_characters(result):
    explanations = [result.why(fact) for fact in ("read(_, _)", "unread(_)", "total(_, 1)")]
    texts = [str(result), repr(result), *map(result.render, ("text", "table", "json", "html"))]
    texts += [item.render(format_) for item in explanations for format_ in ("text", "json", "dot")]
    texts += [repr(item) for item in (explanations[0].proofs, explanations[1].stops)]
    assert [text for text in texts if CONTROL_CHARACTER.search(text)] == []


def test_html_has_no_markup_from_data(result):
    objects = [result, result["read"], result.why("read(_, _)"), result.why("unread(_)")]
    for page in (result.render("html"), *(item._repr_html_() for item in objects)):
        assert "&lt;img src=x" in page and "<img src=x" not in page and "<!--" not in page


@pytest.mark.parametrize(
    "source", ["rel r($load_image_url(t)) = note(t)", "rel r(t as i32) = note(t)", "rel r($load_image(t)) = note(t)"]
)
def test_exceptions_have_no_control_characters(source):
    with pytest.raises(neurodl.Error) as error:
        neurodl.compile(f"type note(String) {source}").run({"note": [CONTROL]})
    assert not CONTROL_CHARACTER.search(str(error.value))


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_output_path_that_is_a_terminal():
    screen, terminal = os.openpty()
    program = neurodl.compile("type note(String)", output=os.ttyname(terminal))
    try:
        program.run({"note": ["\x1b[2J"]}, format="csv")
        assert b"\x1b" not in os.read(screen, 4096)
        with pytest.raises(neurodl.UsageError, match="terminal"):
            program.run({"note": ["\x1b[2J"]}, format="parquet")
    finally:
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize("text", ["=1+1", " +1", "-A1", "@SUM(1)", "\t=1", "\uff1d1+1", "{=1+1}", "http://a.b"])
def test_spreadsheet_cells_are_text(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = 'type note(text: String)  @file("own.csv") query note'
    neurodl.compile(source).run({"note": [text]}, output=["note=out.csv", "note=out.xlsx"])
    for path in (tmp_path / "own.csv", tmp_path / "out.csv"):
        [cell] = list(csv.reader(io.StringIO(path.read_text("utf-8"))))[-1]
        assert cell.lstrip()[0] not in "=+-@\uff1d"
        assert list(neurodl.compile("type note(text: String)").run({"note": path})["note"]) == [(text,)]
    with zipfile.ZipFile("out.xlsx") as book:
        assert not re.search(rb"<f[ >]|<hyperlink", book.read("xl/worksheets/sheet1.xml"))
