"""The content of HTML reports: proofs, charts, thumbnails and size limits."""

import re
from html import unescape

import pytest
from PIL import Image

import neurodl
from neurodl.probability import PROVENANCES
from neurodl.testing import FakeModel

FLOOD = """
rel blocked = {0.5::("east", 1), 0.25::("east", 2), 0.9::("west", 1)}
rel flood(zone) = blocked(zone, _)
rel drains(zone, n) = n := count(d: blocked(zone, d))
"""
CHAIN = "type link(i32, i32) rel reach(a, b) = link(a, b) or (reach(a, m) and link(m, b)) query reach"


def render_report(source, facts=None, **options):
    return neurodl.compile(source).run(facts, **options).render("html")


def extract_rows(html):
    return re.findall(r"^<tr>.*", html, re.MULTILINE)


@pytest.mark.parametrize("provenance", PROVENANCES)
def test_every_row_has_a_proof_under_every_provenance(provenance):
    source = re.sub(r"0\.[0-9]+::", "2::" if "tropical" in provenance else "0.75::", FLOOD)
    table_rows = extract_rows(render_report(source + 'query flood query blocked("east", _)', provenance=provenance))
    assert len(table_rows) == 4 and all("<template>" in row and 'blocked("' in unescape(row) for row in table_rows)


def test_a_row_has_the_proofs_that_why_gives():
    result = neurodl.compile(FLOOD + "query flood").run()
    for (zone,), row in zip(result["flood"], extract_rows(result.render("html")), strict=True):
        assert re.search("<template>(.*)</template>", row)[1] in result.why(f'flood("{zone}")')._repr_html_()


def test_only_an_uncertain_total_is_charted():
    assert re.findall("<title>([0-9].*?)</title>", render_report(FLOOD + "query drains")) == [
        "1: 0.5",
        "2: 0.125",
        "1: 0.9",
    ]
    assert "<svg" not in render_report(FLOOD + "query blocked")
    assert "<svg" not in render_report(FLOOD + "query drains", provenance="unit")


def test_an_estimate_shows_its_interval():
    east = extract_rows(render_report(FLOOD + "query flood", provenance="sample"))[0]
    low, high = map(float, re.search(r"--lower:(.*?)%;--upper:(.*?)%", east).groups())
    # The exact probability is 62.5%. One interval in twenty excludes it, but only narrowly.
    assert 60.5 < low < high < 64.5 and re.search(r"</span>0\.6[0-9]* \[0\.6", east)


def test_report_states_evidence_and_threshold():
    text = render_report(FLOOD + 'evidence flood("east")', min_probability=0.5)
    assert 'Given that flood("east")' in unescape(text) and "below 0.5 are left out" in text


def test_large_result_is_truncated_with_a_note(monkeypatch):
    monkeypatch.setattr("neurodl.io.write.html.report.MAX_REPORT_ROWS", 20)
    monkeypatch.setattr("neurodl.api.jobs.report_context._MAX_STEPS_PER_ROW", 9)
    text = render_report(CHAIN, {"link": [(n, n + 1) for n in range(100)]})
    assert len(extract_rows(text)) == 20 and "5,050 rows" in text and "only the first 20 rows" in text
    assert "The proof has 10 steps" in extract_rows(text)[4]
    facts = neurodl.Facts(range(1, 51), probabilities=[n / 100 for n in range(1, 51)])
    text = render_report("type r(i32)", {"r": facts})
    assert "20 most probable" in text and ">31<" in extract_rows(text)[0]


def test_proofs_beyond_a_limit_are_omitted_with_a_note(monkeypatch):
    monkeypatch.setattr("neurodl.api.jobs.report_context._MAX_HTML_LENGTH", 1)
    assert "reached its size limit" in render_report(FLOOD)
    monkeypatch.setattr("neurodl.explain.proofs.witnesses._MAX_DERIVATIONS", 1)
    assert "derivations, and the limit is 1." in render_report(FLOOD)
    monkeypatch.setattr("neurodl.api.jobs.report_context._BASE_TIMEOUT_SECONDS", -100)
    text = render_report(FLOOD)
    assert "No row has a proof here: stopped at the time limit" in text and len(extract_rows(text)) == 8


@pytest.mark.parametrize("no_cache", [False, True])
def test_proofs_show_prompts_without_further_model_calls(no_cache):
    model = FakeModel({"rye": 0.75, "tin": 0.25})
    source = """@gpt("Can one eat {{x}}?") type edible(bound x: String)
        rel thing = {"rye", "tin"} rel food(x) = thing(x) and edible(x) query food"""
    assert "Can one eat rye?" in extract_rows(render_report(source, model=model, no_cache=no_cache))[0]
    assert len(model.calls) == 2


def test_only_images_that_the_run_loaded_have_thumbnails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, colour in (("a.jpg", "red"), ("copy.jpg", "red"), ("private.jpg", "blue")):
        Image.new("RGB", (600, 400), colour).save(name)
    (tmp_path / "broken.jpg").write_text("not an image")
    source = """rel name = {"a.jpg", "broken.jpg", "copy.jpg", "private.jpg"}
        rel photo(p, $load_image(p)) = name(p) and p != "private.jpg" query name query photo"""
    assert [row.count('<img src="data:image/jpeg') for row in extract_rows(render_report(source))] == [
        1,
        0,
        1,
        0,
        2,
        0,
        2,
    ]


def test_empty_result_and_nullary_relations(cli, tmp_path):
    assert "No results" in render_report("")
    (tmp_path / "p.ndl").write_text('rel yes() rel 0.5::maybe() type none(i32) rel at(t"2030-01-02", 1.5)')
    assert cli("run", "p.ndl", "--output", "p.html").status == 0
    text = (tmp_path / "p.html").read_text("utf-8")
    assert text == cli("run", "p.ndl", "--format", "html").stdout
    assert "<title>p.ndl" in text and "0 rows" in text and text.count("<template>") == 3


def test_explanations_in_a_notebook():
    result = neurodl.compile('rel 0.5::a("<i>$x$") rel b(x) = a(x) and x != "z"').run()
    explanation = result.why('b("<i>$x$")')
    for displayed in (explanation, explanation.proofs[0], result.why('b("<i>")'), result):
        markup = displayed._repr_html_()
        assert "&lt;i&gt;" in markup and "<i>" not in markup and "mathjax_ignore" in markup
    assert "if false" in explanation._repr_html_()
