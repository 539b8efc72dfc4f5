"""The formatter: its layout rules, its idempotence, and that it preserves the syntax tree."""

import os
import random
import re
from pathlib import Path

import pytest
from msgspec import Struct, structs

from neurodl.compiler.syntax.parser import parse_source
from neurodl.compiler.syntax.tokens import iter_tokens
from neurodl.diagnostics import CompileError, DiagnosticReport
from neurodl.editors.formatter import format_source
from neurodl.errors import Source, Span
from tests.oracle.generator import generate_program
from tests.oracle.source import SourceWriter
from tests.oracle.trials import get_seeds

ROOT = Path(__file__).parents[2]
GAPS = [" ", " ", " ", "  ", "\t", "\n", "\n\n\n   ", " // note {}\n", "/* note {} */", "\n/* note\n {} */ "]


def format_text(text):
    return format_source(Source("p.ndl", text))


def parse_without_spans(text):
    def strip_spans(node):
        if isinstance(node, Struct):
            return None if isinstance(node, Span) else (type(node), strip_spans(structs.astuple(node)))
        return list(map(strip_spans, node)) if isinstance(node, list | tuple) else node

    report = DiagnosticReport()
    items = parse_source(Source("p.ndl", text), report).items
    report.raise_if_errors()
    return strip_spans(items)


def randomize_whitespace(text, rng):
    return "".join(f"{lexeme} {rng.choice(GAPS).format(start)}" for _, lexeme, start, _ in iter_tokens(text))


def assert_format_invariants(text):
    formatted_text = format_text(text)
    assert parse_without_spans(formatted_text) == parse_without_spans(text)
    assert format_text(formatted_text) == formatted_text
    # The tokens are unchanged, so this checks that the comments are unchanged too.
    assert "".join(formatted_text.split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("\n\n// only this  \n\n", "// only this\n"),
        ("rel a ( 1 ,-2 )rel b(x - 1,- x)=a(x,_)", "rel a(1, -2)\nrel b(x - 1, -x) = a(x, _)\n"),
        ('rel a = { 0.5 :: ( 1,"x  y" ) ; 0.5::(2,"") }', 'rel a = {0.5::(1, "x  y"); 0.5::(2, "")}\n'),
        ("rel n = count ! ( x : a(x) )", "rel n = count!(x: a(x))\n"),
        ("rel t(x) = x:=top <2> [ y ] (z:a(y,z))", "rel t(x) = x := top<2>[y](z: a(y, z))\n"),
        ("rel r(x)=range < u8 > (0,4,x),x<3", "rel r(x) = range<u8>(0, 4, x), x < 3\n"),
        ("rel c(x>1?x: -x)= x in 0 .. 4 and ~ b(x)", "rel c(x > 1 ? x : -x) = x in 0..4 and ~b(x)\n"),
        ("rel a(x)=b(x)and(c(x)or not(d(x)))", "rel a(x) = b(x) and (c(x) or not (d(x)))\n"),
        ("evidence(a()or b())", "evidence (a() or b())\n"),
        ("query a(- 1,-2)", "query a(- 1, -2)\n"),
        ('@file( "e.csv",header=true )\n   type e(a:i32)', '@file("e.csv", header = true)\ntype e(a: i32)\n'),
        ("type $f(String)->i32 type C=RED|BLUE", "type $f(String) -> i32\ntype C = RED | BLUE\n"),
        ("rel a = {\n1,   // one\n\n\n    2,\n// end\n    }", "rel a = {\n  1,   // one\n\n  2,\n  // end\n}\n"),
        ("rel a(x) =\nb(x) and (\nc(x)\n)\nand d(x)", "rel a(x) =\n  b(x) and (\n    c(x)\n  )\n  and d(x)\n"),
        ("  /* a */  rel a(/*b*/1)/* c */rel b(2)", "/* a */ rel a( /*b*/ 1) /* c */\nrel b(2)\n"),
        ('\ufeffrel a( """x \r\n y""" )\r\nquery  a', '\ufeffrel a("""x \r\n y""")\r\nquery a\r\n'),
    ],
)
def test_layout(text, expected):
    assert format_text(text) == expected
    assert format_text(expected) == expected


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/language/*.ndl")), ids=lambda path: path.stem)
def test_the_language_cases(path):
    rng, checked_count = random.Random(0), 0
    for case in re.split(r"^(?=//= )", path.read_text("utf-8"), flags=re.MULTILINE):
        try:
            parse_without_spans(case)
        except CompileError:
            with pytest.raises(CompileError):
                format_text(case)
            continue
        assert_format_invariants(case)
        assert_format_invariants(randomize_whitespace(case, rng))
        checked_count += 1
    assert checked_count


def test_random_programs():
    for seed in get_seeds(30):
        text = SourceWriter().format_program(generate_program(seed, uncertain=seed % 2 == 0))
        assert_format_invariants(text)
        assert_format_invariants(randomize_whitespace(text, random.Random(seed)))


def test_fmt_command(cli, tmp_path):
    (tmp_path / "rules").mkdir()
    unformatted, clean, broken = (tmp_path / "rules" / f"{name}.ndl" for name in ("untidy", "tidy", "broken"))
    unformatted.write_bytes(b"rel a( 1 )\r\n")
    unformatted.chmod(0o640)
    clean.write_text("rel b(2)\n")
    modified_time = clean.stat().st_mtime_ns

    assert cli("fmt", "--check", "rules") == (1, os.path.join("rules", "untidy.ndl\n"), "")
    assert unformatted.read_bytes() == b"rel a( 1 )\r\n"

    broken.write_text("rel  c(")
    outcome = cli("fmt", "rules", "absent.ndl")
    assert outcome.status == 1 and "broken.ndl:1:" in outcome.stderr and "absent.ndl" in outcome.stderr
    assert (unformatted.read_bytes(), unformatted.stat().st_mode & 0o777) == (b"rel a(1)\r\n", 0o640)
    assert (broken.read_text(), clean.stat().st_mtime_ns) == ("rel  c(", modified_time)
    assert len(list(clean.parent.iterdir())) == 3

    assert cli("fmt", "--check", unformatted, clean) == (0, "", "")
    assert cli("fmt", "-", stdin='rel  a("é")') == (0, 'rel a("é")\n', "")
