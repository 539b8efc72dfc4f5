"""The TextMate grammar agrees with the parser and the registries."""

import json
import re
from pathlib import Path

from neurodl.compiler.syntax.grammar import load_parser
from neurodl.compiler.syntax.tokens import get_terminal_kind
from neurodl.editors.completion import KEYWORDS
from neurodl.library.aggregators import AGGREGATORS
from neurodl.values.types import Type

EXTENSION_DIRECTORY = Path(__file__).parents[2] / "editors/vscode"
GRAMMAR = json.loads((EXTENSION_DIRECTORY / "neurodl.tmLanguage.json").read_text())
TOKEN_KINDS = {get_terminal_kind(terminal.name) for terminal in load_parser().terminals}
PUNCTUATION = {kind for kind in TOKEN_KINDS if not re.search(r"\w", kind)}


def get_highlighted_names(*scopes):
    patterns = [rule["match"] for rule in GRAMMAR["patterns"] if rule["name"].startswith(scopes)]
    alternations = [match[1] for pattern in patterns if (match := re.match(r"\\b\(([\w|]+)\)", pattern))]
    return set("|".join(alternations).split("|"))


def test_keywords_match_the_parser():
    parser_keywords = {kind for kind in TOKEN_KINDS if kind.islower()}
    assert get_highlighted_names("keyword", "storage", "constant") == KEYWORDS == parser_keywords | {"relation"}
    assert get_highlighted_names("support.type") == {type_.value for type_ in Type}
    assert get_highlighted_names("support.function.aggregator") == set(AGGREGATORS) - KEYWORDS


def test_each_operator_is_matched_whole():
    [operator] = [rule["match"] for rule in GRAMMAR["patterns"] if rule["name"] == "keyword.operator.neurodl"]
    for symbol in PUNCTUATION - set("()[]{},;:"):
        assert re.match(operator, symbol)[0] == symbol


def test_the_manifest_references_existing_files():
    contributed = json.loads((EXTENSION_DIRECTORY / "package.json").read_text())["contributes"]
    [grammar], [language] = contributed["grammars"], contributed["languages"]
    assert json.loads((EXTENSION_DIRECTORY / grammar["path"]).read_text())["scopeName"] == grammar["scopeName"]
    assert json.loads((EXTENSION_DIRECTORY / language["configuration"]).read_text())["comments"]["lineComment"] == "//"
