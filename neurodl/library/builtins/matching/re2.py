"""Regular expressions on lists of strings, through Arrow's RE2 kernels, which take linear time.

Arrays are built from buffers, because `pyarrow.array` imports pandas if it is installed.
"""

import re
from functools import lru_cache
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neurodl.diagnostics.report import format_count

# A quotation, an escape, a character class, or the start of a capturing group.
_TOKEN = re.compile(
    r"(?P<quoted>\\Q.*?)(?:\\E|\Z)|\\.|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]|(?P<group>\((?:\?P?<\w+>|(?!\?)))",
    re.S,
)
_FLAGS = {"c": "(?-i)", "i": "(?i)", "s": "(?s)", "m": "(?-s)", "n": "(?-s)", "p": "(?-s)", "l": "", "g": ""}


class Regex:
    """A valid pattern with DuckDB's `options`. The constructor raises `ValueError` for an invalid one."""

    def __init__(self, pattern: str, options: str) -> None:
        if unknown := sorted(set(options) - _FLAGS.keys()):
            raise ValueError(f"{unknown[0]!r} is not an option; the options are {', '.join(sorted(_FLAGS))}")
        if "l" in options:
            pattern = "".join(f"\\x{{{ord(character):x}}}" for character in pattern)
        try:
            pc.match_substring_regex(_build_array([""]), pattern)
        except (pa.ArrowInvalid, UnicodeError) as error:
            raise ValueError(str(error).replace("Invalid", "invalid", 1)) from None
        group_numbers = count(1)

        def rewrite_token(token: re.Match[str]) -> str:
            if token[0] == r"\C":
                raise ValueError(r"invalid regular expression: \C could split a character")
            if token["quoted"]:
                return rf"{token['quoted']}\E"
            return f"(?P<g{next(group_numbers)}>" if token["group"] else token[0]

        # Arrow extracts only named groups, so group 1 is named `g1`, and so on.
        self._pattern = f"(?:{''.join(map(_FLAGS.__getitem__, options))}{_TOKEN.sub(rewrite_token, pattern)})"
        self._group_count = next(group_numbers) - 1
        self._is_global = "g" in options

    def match_texts(self, texts: list[str], is_anchored: bool) -> list[bool]:
        pattern = rf"\A{self._pattern}\z" if is_anchored else self._pattern
        return pc.match_substring_regex(_build_array(texts), pattern).to_pylist()

    def extract_group(self, texts: list[str], group: int) -> list[str | None]:
        """Return the text of `group` in each first match, or None without a match."""
        if not 0 <= group <= self._group_count:
            raise ValueError(f"the pattern has {format_count(self._group_count, 'group')}, so it has no group {group}")
        pattern = self._pattern if group else f"(?P<g0>{self._pattern})"
        return _decode_array(pc.struct_field(pc.extract_regex(_build_array(texts), pattern), f"g{group}"))

    def replace_matches(self, texts: list[str], replacement: str) -> list[str | None]:
        """Replace the first match in each text, or all matches under the option `g`."""
        # Literal texts alternate with the characters that follow a backslash.
        fragments = re.split(r"(?s)\\(.?)", replacement)
        for escape in fragments[1::2]:
            if not re.fullmatch(r"[0-9\\]", escape):
                raise ValueError("in a replacement, a backslash must precede a digit or another backslash")
            if escape != "\\":
                self.extract_group([], int(escape))
        array = _build_array(texts)
        if self._is_global:
            rewrite = replacement.encode(errors="surrogatepass")
            return _decode_array(pc.replace_substring_regex(array, self._pattern, rewrite))
        # Arrow's `max_replacements` matches a second time without the context, which breaks `\b` and `$`.
        groups = pc.extract_regex(array, rf"\A(?P<prefix>(?s:.*?))(?P<g0>{self._pattern})(?P<suffix>(?s:.*))")
        literals = _build_array([*fragments, ""])
        operands = [
            groups.field(f"g{fragment}") if index % 2 and fragment != "\\" else literals[index]
            for index, fragment in enumerate(fragments)
        ]
        prefixes, suffixes = pc.struct_field(groups, "prefix"), groups.field("suffix")
        return _decode_array(
            pc.coalesce(pc.binary_join_element_wise(prefixes, *operands, suffixes, literals[-1]), array)
        )


compile_regex = lru_cache(maxsize=4096)(Regex)


def _build_array(texts: list[str]) -> pa.Array:
    data = (joined := "".join(texts)).encode(errors="surrogatepass")
    offsets = np.append(0, np.fromiter(map(len, texts), np.int64, len(texts)).cumsum())
    if len(data) != len(joined):
        character_starts = (np.frombuffer(data, np.uint8) & 0xC0 != 0x80).nonzero()[0]
        offsets = np.append(character_starts, len(data))[offsets]
    return pa.Array.from_buffers(pa.large_string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _decode_array(array: pa.Array) -> list[str | None]:
    try:
        return array.to_pylist()
    except UnicodeDecodeError:  # Python's strings may contain lone surrogates.
        rows = array.view(pa.large_binary()).to_pylist()
        return [None if data is None else data.decode(errors="surrogatepass") for data in rows]
