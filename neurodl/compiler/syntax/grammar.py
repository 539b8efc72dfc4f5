"""The Lark parser for `grammar.lark`, and its cache on disk.

Analysing the grammar takes longer than running a small program, so the parser is stored with `Lark.save`. Lark's
`cache` option is not used because it neither writes atomically nor checks who wrote the pickle that it loads.
"""

import hashlib
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import lark

from neurodl.compiler.syntax.postlexer import TokenClassifier
from neurodl.compiler.syntax.transformer import TreeBuilder

_GRAMMAR_PATH = Path(__file__).with_name("grammar.lark")
_CACHE_NAME = f"grammar.{sys.implementation.cache_tag}.pickle"
_OPTIONS = {"parser": "lalr", "lexer": "basic", "g_regex_flags": re.ASCII}


@cache
def load_parser() -> lark.Lark:
    """Return the parser from the first valid cache file, or build it and cache it in the first writable directory."""
    grammar = _GRAMMAR_PATH.read_text("utf-8")
    cache_key = repr((grammar, _OPTIONS, TokenClassifier.always_accept, lark.__version__)).encode()
    for directory in _iter_cache_directories():
        with suppress(Exception):  # Unpickling can raise anything.
            if parser := _read_cache(directory / _CACHE_NAME, cache_key):
                return parser
    parser = lark.Lark(grammar, transformer=TreeBuilder(), postlex=TokenClassifier(), **_OPTIONS)
    for directory in _iter_cache_directories():
        with suppress(OSError):
            _write_cache(directory / _CACHE_NAME, cache_key, parser)
            break
    return parser


def _iter_cache_directories() -> Iterator[Path]:
    """Yield the bytecode directory, and then the user's cache directory for read-only installations."""
    yield _GRAMMAR_PATH.with_name("__pycache__")
    from platformdirs import user_cache_path

    yield user_cache_path("neurodl")


def _read_cache(path: Path, cache_key: bytes) -> lark.Lark | None:
    """Return None if the file is stale or corrupt, or if another user could have written it."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if os.name == "posix":
            # Whoever owns the installation can already run code in this process.
            trusted_users = os.geteuid(), _GRAMMAR_PATH.stat().st_uid
            if status.st_uid not in trusted_users or status.st_mode & 0o022:
                return None
        checksum, pickled = file.read(32), file.read()
    is_valid = checksum == hashlib.sha256(cache_key + pickled).digest()
    return lark.Lark.load(io.BytesIO(pickled)) if is_valid else None


def _write_cache(path: Path, cache_key: bytes, parser: lark.Lark) -> None:
    parser.save(buffer := io.BytesIO())
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with open(temp_path, "xb", opener=partial(os.open, mode=0o644)) as file:
            file.write(hashlib.sha256(cache_key + buffer.getvalue()).digest() + buffer.getvalue())
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
