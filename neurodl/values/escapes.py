"""Backslash escapes, and the escaping of characters that a terminal would interpret."""

import re

# The character that each letter represents after a backslash.
ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "0": "\0", '"': '"', "'": "'", "\\": "\\"}
_LETTERS = {character: letter for letter, character in ESCAPES.items()}
# Control characters, line separators, bidirectional controls and lone surrogates.
_UNSAFE_CHARACTER = "[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def escape_controls(text: str, keep_layout: bool = False) -> str:
    """Replace unsafe characters with escapes such as `\\u{1b}`. With `keep_layout`, newlines and tabs remain."""
    pattern = r"(?![\n\t])" + _UNSAFE_CHARACTER if keep_layout else _UNSAFE_CHARACTER
    return text if text.isprintable() else re.sub(pattern, _escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    letter = _LETTERS.get(match[0])
    return f"\\{letter}" if letter else f"\\u{{{ord(match[0]):x}}}"
