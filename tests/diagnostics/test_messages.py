"""Each `NAME.ndl` here must give exactly the messages in `NAME.txt`.

After a deliberate change, `UPDATE_EXPECTED=1 pytest tests/diagnostics` rewrites them: read the diff.
"""

import os
import pickle
import re
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from neurodl.compiler.checks import check_source, read_source
from neurodl.compiler.checks.resolve import plugins
from neurodl.diagnostics import CompileError, codes, limits
from neurodl.errors import DataError, Source

CASES_DIRECTORY = Path(__file__).parent
KINDS = [kind for kind in vars(codes).values() if isinstance(kind, codes.DiagnosticKind)]


def get_diagnostics(source, **options):
    try:
        return check_source(Source("test.ndl", source) if isinstance(source, str) else source, **options)[1]
    except CompileError as error:
        return error.diagnostics


def get_codes(source, **options):
    return [diagnostic.code for diagnostic in get_diagnostics(source, **options)]


@pytest.mark.parametrize("name", sorted(path.name for path in CASES_DIRECTORY.glob("*.ndl")))
def test_messages(name, monkeypatch):
    monkeypatch.chdir(CASES_DIRECTORY)
    actual = "\n\n".join(map(str, get_diagnostics(read_source(name)))) + "\n"
    expected = Path(name).with_suffix(".txt")
    if os.environ.get("UPDATE_EXPECTED"):
        expected.write_text(actual, "utf-8")
    assert actual == expected.read_text("utf-8")


def test_codes_are_unique():
    assert len({kind.code for kind in KINDS}) == len(KINDS)


def test_every_code_is_tested():
    texts = "".join(path.read_text("utf-8") for path in [*CASES_DIRECTORY.glob("*.txt"), Path(__file__)])
    assert [kind.code for kind in KINDS if kind.code not in texts] == []


def test_docs_list_every_code_and_limit():
    errors_page, limits_page = (
        (CASES_DIRECTORY.parents[1] / "docs" / name).read_text("utf-8") for name in ("errors.md", "limits.md")
    )
    assert re.findall(r"(?m)^\| ([EW]\d+) \|", errors_page) == [kind.code for kind in KINDS]
    for limit in (limits.MAX_CHARACTERS, limits.MAX_DEPTH, limits.MAX_DNF_LITERALS, limits.MAX_DIAGNOSTICS):
        assert f"{limit:,}" in limits_page


@pytest.mark.parametrize("control", ["\x1b[2J", "\x9b2J", "\r", "\x07", "\u202e", "\x00"])
def test_control_characters_are_escaped(control):
    for source in (f'rel a("{control}" "{control}")', f'import "{control}x"', f"rel a({control}?)"):
        rendered = str(get_diagnostics(Source("name\x1b", source))[0])
        assert rendered.replace("\n", "").isprintable()


def test_caret_is_aligned_with_the_span():
    lines = str(get_diagnostics('\trel a("日本\x1b", ?)')[0]).splitlines()
    assert lines[2:4] == ['1 |  rel a("日本\\u{1b}", ?)', "  | " + " " * 21 + "^"]


def test_an_invisible_character_is_named():
    assert get_diagnostics("rel a(1,\xa02)")[0].message.endswith("the invisible character U+00A0")


def test_a_variable_bound_only_by_demand_is_not_a_singleton():
    assert get_codes("type p(bound i32, bound i32) rel p(x, y) = y > 0 query p(1, 2)") == []


def test_a_long_line_is_truncated():
    rendered = str(get_diagnostics("rel a = {" + "1, " * 5000 + "?" + ", 1" * 5000 + "}")[0])
    line, caret = rendered.splitlines()[2:4]
    assert len(line) < 200
    assert line[caret.index("^")] == "?"


def test_errors_survive_pickling():
    with pytest.raises(CompileError) as caught:
        check_source(Source("test.ndl", "rel a(x)"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_syntax_error_neither_hides_nor_causes_other_errors():
    assert get_codes('rel a(1 2)\nrel b(x) = a(x)\nrel c(1)\nrel c("one")\nquery a') == ["E101", "E302"]


def test_queries_and_evidence_from_outside_are_checked():
    actual = get_diagnostics("rel a(1)", queries=["a(1) rel b(2)", "a("], evidence=["not"])
    assert [(diagnostic.code, diagnostic.span.source.name) for diagnostic in actual] == [
        ("E101", "<query>"),
        ("E101", "<query>"),
        ("E101", "<evidence>"),
    ]


def test_a_plugin_that_fails_is_reported(monkeypatch):
    entries = {
        "lost": EntryPoint("lost", "neurodl.no_such_module:lost", plugins.ATTRIBUTES),
        "odd": EntryPoint("odd", "operator:neg", plugins.ATTRIBUTES),
    }
    monkeypatch.setattr(plugins, "get_entry_points", lambda group: entries)
    assert get_codes("@lost type a(i32) @odd type b(i32) rel c(x) = a(x), b(x)") == ["E408", "E408"]


def test_text_that_is_not_unicode(tmp_path):
    assert get_codes('rel a("\ud800")') == ["E114"]
    (tmp_path / "old.ndl").write_bytes(b'rel a("\xe9")')
    with pytest.raises(DataError, match="not UTF-8"):
        read_source(tmp_path / "old.ndl")


def test_too_long(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 100)
    assert get_codes("rel a(1) " * 12) == ["E111"]


@pytest.mark.parametrize(
    ("start", "opening", "core", "closing", "end"),
    [
        ("rel a(", "1 + ", "1", "", ")"),
        ("rel a(", "$abs(", "1", ")", ")"),
        ("rel a(", "if true then 1 else ", "1", "", ")"),
        ("rel b() rel a() = ", "b() and (b() implies (", "b()", "))", ""),
        ("rel b(1) rel a() = ", "exists(", "b(_)", ")", ""),
        ("rel b(1) rel a() = ", "forall(x: b(x) implies ", "b(x)", " where y: b(y))", ""),
        ("type T = E() | L(T) const C = ", "L(", "E()", ")", ""),
        ("type T = E() | L(T) rel a(e) = case e is ", "L(", "E()", ")", ""),
    ],
)
def test_nesting_compiles_up_to_the_limit(start, opening, core, closing, end):
    outcomes = []
    for depth in (10, 25, 31, 62, 124, 200, 5000):
        actual = get_codes(start + opening * depth + core + closing * depth + end)
        outcomes.append([code for code in actual if code.startswith("E")])
    assert outcomes[0] == []
    assert outcomes[-2:] == [["E112"]] * 2
    assert all(outcome in ([], ["E112"]) for outcome in outcomes)


def test_dnf_size_is_limited():
    def create_program(factor_count):
        return "rel p() rel q() rel a() = " + " and ".join(["(p() or q())"] * factor_count)

    assert get_codes(create_program(8)) == []
    assert get_codes(create_program(20)) == get_codes(create_program(2000)) == ["E113"]


def test_errors_and_warnings_are_capped():
    assert get_codes("rel a(x)\n" * 500) == ["E501"] * limits.MAX_DIAGNOSTICS
    assert get_codes("rel b(1)\n" + "rel a() = b(x)\n" * 500) == ["W003"] * limits.MAX_DIAGNOSTICS


def test_imports_that_double_at_each_level_are_refused(tmp_path):
    for level in range(40):
        (tmp_path / f"{level}.ndl").write_text(f'import "{level + 1}.ndl" as a import "{level + 1}.ndl" as b')
    (tmp_path / "40.ndl").write_text("")
    assert [diagnostic.code for diagnostic in get_diagnostics(read_source(tmp_path / "0.ndl"))] == ["E425"]
