"""Completion candidates for the language server and the REPL: keywords, built-ins, plugins and program names."""

from neurodl.compiler.checks.resolve import plugins
from neurodl.compiler.checks.resolve.attributes import BUILTIN_ATTRIBUTES
from neurodl.compiler.syntax import postlexer, tokens
from neurodl.library import builtins
from neurodl.library.aggregators import AGGREGATORS
from neurodl.values.types import Type

KEYWORDS = postlexer.KEYWORDS | postlexer.SOFT_KEYWORDS | {"relation"}


def collect_completions(*texts: str) -> dict[str, str]:
    """Map each name that is built in, installed or used in the programs `texts` to its kind."""
    all_tokens = (token for text in texts for token in tokens.iter_tokens(text))
    names = (token for token in all_tokens if token.kind in ("NAME", "FUNCTION"))
    # A qualified name is completed one part at a time.
    completions = {part: token.kind.lower() for token in names for part in token.text.split(".")}
    for name in plugins.get_entry_points(plugins.BUILTINS):
        completions[name] = "function" if name.startswith("$") else "predicate"
    for kind, candidates in {
        "aggregator": AGGREGATORS,
        "predicate": builtins.PREDICATES,
        "function": builtins.FUNCTIONS,
        "attribute": [f"@{name}" for name in (*BUILTIN_ATTRIBUTES, *plugins.get_entry_points(plugins.ATTRIBUTES))],
        "type": [type_.value for type_ in Type],
        "keyword": [*KEYWORDS, "null"],
    }.items():
        completions.update(dict.fromkeys(candidates, kind))
    return completions
