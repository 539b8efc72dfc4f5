"""The Lark parser: spans, nesting limits, use from threads, and the grammar cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from lark import Lark

from neurodl.compiler.syntax import grammar
from neurodl.compiler.syntax.parser import parse_source
from neurodl.compiler.syntax.tokens import iter_tokens
from neurodl.diagnostics import CompileError, DiagnosticReport
from neurodl.errors import Source


def parse_text(text):
    report = DiagnosticReport()
    result = parse_source(Source("test.ndl", text), report)
    report.raise_if_errors()
    return result.items


def test_a_span_includes_the_parentheses_of_an_operand():
    [item] = parse_text("// note\n@hidden rel a(x) = (x + 1) * (2) > 3 // note")
    assert item.span.text == "@hidden rel a(x) = (x + 1) * (2) > 3"
    product = item.statement.body.left
    assert (product.span.text, product.left.span.text) == ("(x + 1) * (2)", "x + 1")


def test_synonyms_have_the_kind_of_their_keyword():
    kinds = [token.kind for token in iter_tokens(r"relation ~ /\ \/ => &str evidence")]
    assert kinds == ["rel", "not", "and", "or", "implies", "BUILT_IN_TYPE", "NAME", "$END"]


@pytest.mark.parametrize("opening", ["(", "-", "1 + ", "if true then 1 else "])
def test_parsing_stops_in_extreme_nesting(opening):
    """The unclosed String at the end would be a second error if the parser reached it."""
    with pytest.raises(CompileError) as caught:
        parse_text("rel a(" + opening * 20_000 + '"')
    assert [diagnostic.code for diagnostic in caught.value.diagnostics] == ["E112"]


def test_long_lists_do_not_count_as_nesting():
    items = parse_text("rel a = {" + "1, " * 20_000 + "}" + "query a " * 20_000)
    assert (len(items[0].statement.rows), len(items)) == (20_000, 20_001)


def test_threads_do_not_share_parse_state():
    def parse_names(name):
        return {item.statement.subject.span.text for item in parse_text(f"query {name} " * 2000)}

    names = ["a", "bb", "ccc", "dddd"]
    with ThreadPoolExecutor(len(names)) as executor:
        assert list(executor.map(parse_names, names)) == [{name} for name in names]


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    """Return a valid cache file, in the only directory that the cache may use."""
    monkeypatch.setattr(grammar, "_iter_cache_directories", lambda: [tmp_path / "cache"])
    grammar.load_parser.__wrapped__()
    [path] = (tmp_path / "cache").iterdir()
    return path


def is_cache_used(monkeypatch):
    loaded, load = [], Lark.load
    with monkeypatch.context() as patch:
        patch.setattr(Lark, "load", lambda file: loaded.append(file) or load(file))
        assert [token.type for token in grammar.load_parser.__wrapped__().lex("rel a")] == ["REL", "NAME"]
    return bool(loaded)


@pytest.mark.parametrize("defect", ["truncated", "modified", "stale", "world-writable"])
def test_an_invalid_cache_is_replaced_without_unpickling(defect, cache_path, monkeypatch):
    content = cache_path.read_bytes()
    if defect == "truncated":
        cache_path.write_bytes(content[:-50])
    elif defect == "modified":
        cache_path.write_bytes(content.replace(b"implies", b"implied"))
    elif defect == "stale":
        monkeypatch.setattr("lark.__version__", "0.0")
    elif os.name == "posix":
        cache_path.chmod(0o666)
    else:
        pytest.skip("needs POSIX permissions")
    assert not is_cache_used(monkeypatch)
    assert is_cache_used(monkeypatch)
    assert list(cache_path.parent.iterdir()) == [cache_path]


def test_an_unwritable_cache_falls_back_to_the_next_directory(tmp_path, monkeypatch):
    blocked, fallback = tmp_path / "blocked", tmp_path / "fallback"
    blocked.write_text("a file, so no directory can be created here")
    monkeypatch.setattr(grammar, "_iter_cache_directories", lambda: [blocked, fallback])
    assert not is_cache_used(monkeypatch)
    assert is_cache_used(monkeypatch)
    monkeypatch.setattr(grammar, "_iter_cache_directories", lambda: [blocked])
    assert not is_cache_used(monkeypatch)


def test_a_compilation_imports_no_optional_module():
    script = (
        "import sys; from neurodl.compiler.checks import check_source; from neurodl.errors import Source;"
        "check_source(Source('', 'rel a(1) rel b(x) = a(x)'));"
        "print([name for name in ('importlib.metadata', 'difflib') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
