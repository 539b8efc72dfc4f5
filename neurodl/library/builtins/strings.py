"""The string built-ins, which run once per distinct input. Indices count Unicode characters from 0."""

import operator
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.errors import DataError, LimitError
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite, Generic, Signature
from neurodl.library.builtins.formatting import compile_pattern
from neurodl.library.builtins.kernels.distinct import answer_distinct, apply_batched, apply_distinct, define_scalar
from neurodl.library.builtins.numeric import expand_counts
from neurodl.values.types import ANY, INTEGERS, Type

# Unicode's White_Space property. `str.strip` would also remove U+001C to U+001F.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_MAX_STRING_LENGTH = 1_000_000_000
_SUBSTRING_TESTS: list[tuple[str, Callable[[str, str], bool], str]] = [
    ("$string_contains", operator.contains, "contains"),
    ("$string_starts_with", str.startswith, "starts with"),
    ("$string_ends_with", str.endswith, "ends with"),
]


def _get_lengths(texts: list[str]) -> np.ndarray:
    return np.fromiter(map(len, texts), np.int64, len(texts))


def _check_allocation(call_site: CallSite, lengths: np.ndarray) -> None:
    """Check the limits before allocating strings of `lengths`, since one round can square a string's length."""
    total = int(lengths.sum(dtype=float))
    if total > _MAX_STRING_LENGTH and lengths.max() > _MAX_STRING_LENGTH:
        raise LimitError(
            f"{call_site.span}: stopped before making a string of {lengths.max():,} characters, "
            f"while {call_site.run.operation_name}; the limit is {_MAX_STRING_LENGTH:,}"
        )
    call_site.run.check_allocation(total)


def _concatenate_batch(call_site: CallSite, *columns: list[str]) -> list[str]:
    if not columns:
        return [""]
    _check_allocation(call_site, reduce(np.add, map(_get_lengths, columns)))
    return list(map("".join, zip(*columns, strict=True)))


concatenate_strings = partial(apply_batched, _concatenate_batch)


def _replace_batch(call_site: CallSite, texts: list[str], substrings: list[str], replacements: list[str]) -> list[str]:
    counts = np.fromiter(map(str.count, texts, substrings), np.int64, len(texts))
    _check_allocation(call_site, _get_lengths(texts) + counts * (_get_lengths(replacements) - _get_lengths(substrings)))
    return list(map(str.replace, texts, substrings, replacements))


def _get_char_at(text: str, position: int) -> str | None:
    return text[position] if 0 <= position < len(text) else None


def _get_substring(text: str, start: int, stop: int | None = None) -> str | None:
    stop = len(text) if stop is None else stop
    return text[start:stop] if 0 <= start <= stop <= len(text) else None


def _find_index(text: str, substring: str) -> int | None:
    position = text.find(substring)
    return position if position >= 0 else None


def _strip_accents(text: str) -> str:
    if text.isascii():
        return text
    characters = unicodedata.normalize("NFD", text)
    return unicodedata.normalize("NFC", "".join(c for c in characters if not unicodedata.category(c).startswith("M")))


def _format_batch(call_site: CallSite, patterns: list[str], *columns: list[Any]) -> list[str | None]:
    rows_by_pattern: dict[str, list[int]] = {}
    for row, pattern in enumerate(patterns):
        rows_by_pattern.setdefault(pattern, []).append(row)
    results: list[str | None] = [None] * len(patterns)
    for pattern, rows in rows_by_pattern.items():
        try:
            template, formatters = compile_pattern(pattern, call_site.types[1:-1])
        except ValueError:
            continue
        texts = [
            list(map(format_value, map(column.__getitem__, rows)))
            for format_value, column in zip(formatters, columns, strict=True)
        ]
        _check_allocation(call_site, reduce(np.add, map(_get_lengths, texts), np.full(len(rows), len(pattern))))
        for row, values in zip(rows, zip(*texts, strict=True) if texts else [()] * len(rows), strict=True):
            results[row] = template % values
    return results


def _generate_positions(call_site: CallSite, texts: np.ndarray) -> Answers:
    rows, positions = expand_counts(call_site, _get_lengths(call_site.run.dictionary.get_objects(texts).tolist()))
    return Answers(rows, [positions])


def _generate_chars(call_site: CallSite, texts: np.ndarray) -> Answers:
    dictionary, answers = call_site.run.dictionary, _generate_positions(call_site, texts)
    code_points = np.frombuffer("".join(dictionary.get_objects(texts)).encode("utf-32-le", "surrogatepass"), "<u4")
    groups, first_rows = group_rows([code_points], len(code_points))
    answers.columns.append(dictionary.intern_objects(list(map(chr, code_points[first_rows].tolist())))[groups])
    return answers


def _find_occurrences(text: str, substring: str) -> tuple[list[int], list[int]]:
    starts = []
    start = text.find(substring)
    while start >= 0:
        starts.append(start)
        start = text.find(substring, start + (len(substring) or 1))
    return starts, [start + len(substring) for start in starts]


def _split_string(text: str, separator: str) -> tuple[dict[str, None]]:
    # An empty separator occurs before and after every character.
    return (dict.fromkeys(text.split(separator) if separator else ["", *text]),)


def _generate_chunks(call_site: CallSite, texts: np.ndarray, sizes: np.ndarray, overlaps: np.ndarray) -> Answers:
    if (invalid_mask := (overlaps < 0) | (overlaps >= sizes)).any():
        raise DataError(
            f"{call_site.span}: `chunks` requires 0 <= overlap < size, "
            f"but the size is {sizes[invalid_mask][0]} and the overlap is {overlaps[invalid_mask][0]}"
        )
    return answer_distinct(_enumerate_chunks, call_site, texts, sizes, overlaps)


def _enumerate_chunks(text: str, size: int, overlap: int) -> tuple[range, list[str]]:
    chunks = list(_iter_chunks(text.strip(), size, overlap))
    return range(len(chunks)), chunks


@cache
def _compile_word_patterns() -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in (r"\S+", r"(?<!\S)\S", r"(?s).*\S(?=\s)")]


def _iter_chunks(text: str, size: int, overlap: int) -> Iterator[str]:
    """Yield chunks of whole words, each with at least one new word. Only a word longer than `size` is split."""
    word, word_start, whole_words = _compile_word_patterns()
    start = 0
    while len(text) - start > size:
        whole_word_match = whole_words.match(text, start, start + size + 1)
        stop = whole_word_match.end() if whole_word_match else start + size
        yield text[start:stop]
        if not whole_word_match:
            start = stop - overlap
            continue
        next_word = word.search(text, stop)
        assert next_word, "the text ends in a word"
        # The overlap shrinks as far as necessary for the next word to fit.
        overlap_match = word_start.search(text, max(stop - overlap, next_word.end() - size), stop)
        start = (overlap_match or next_word).start()
    if text:
        yield text[start:]


_STRING, _USIZE = Type.STRING, Type.USIZE
_INTEGER = Generic("", INTEGERS)


FUNCTIONS = (
    define_scalar("$string_length", (_STRING, _USIZE), len, "The number of characters", never_fails=True),
    Function(
        "$string_concat",
        (Signature((), _STRING, rest=_STRING),),
        concatenate_strings,
        "The concatenation",
        never_fails=True,
    ),
    define_scalar(
        "$string_char_at",
        (_STRING, _USIZE, Type.CHAR),
        _get_char_at,
        "The character at an index. Fails if out of range",
    ),
    Function(
        "$substring",
        (Signature((_STRING, _USIZE, _USIZE), _STRING, optional=1),),
        partial(apply_distinct, _get_substring),
        "The text from a start index up to a stop index, or to the end. Fails unless start <= stop <= length",
    ),
    define_scalar(
        "$string_index_of", (_STRING, _STRING, _USIZE), _find_index, "The first index of a substring. Fails if absent"
    ),
    *(
        define_scalar(
            name, (_STRING, _STRING, Type.BOOL), test, f"Whether the first string {verb} the second", never_fails=True
        )
        for name, test, verb in _SUBSTRING_TESTS
    ),
    Function(
        "$string_replace",
        (Signature((_STRING, _STRING, _STRING), _STRING),),
        partial(apply_batched, _replace_batch),
        "The first string, with each occurrence of the second replaced by the third",
    ),
    define_scalar("$string_upper", (_STRING, _STRING), str.upper, "The string in Unicode upper case"),
    define_scalar("$string_lower", (_STRING, _STRING), str.lower, "The string in Unicode lower case"),
    define_scalar("$string_trim", (_STRING, _STRING), lambda text: text.strip(_WHITE_SPACE), "Strips white space"),
    define_scalar("$strip_accents", (_STRING, _STRING), _strip_accents, "The string without combining marks"),
    Function(
        "$format",
        (Signature((_STRING,), _STRING, rest=Generic("", ANY)),),
        partial(apply_batched, _format_batch),
        "Replaces each `{}` or `{:spec}` with one value. Fails if the values do not match the pattern",
        is_partial=True,
    ),
)


PREDICATES = (
    Predicate("string_index", (_STRING, _USIZE), (True, False), _generate_positions, "Each index"),
    Predicate(
        "string_chars", (_STRING, _USIZE, Type.CHAR), (True, False, False), _generate_chars, "Each index and char"
    ),
    Predicate(
        "string_find",
        (_STRING, _STRING, _USIZE, _USIZE),
        (True, True, False, False),
        partial(answer_distinct, _find_occurrences),
        "The start and stop index of each non-overlapping occurrence of the second string, searching from the left",
    ),
    Predicate(
        "string_split",
        (_STRING, _STRING, _STRING),
        (True, True, False),
        partial(answer_distinct, _split_string),
        "Each substring between occurrences of the second string, including empty substrings",
    ),
    Predicate(
        "chunks",
        (_STRING, _INTEGER, _INTEGER, _USIZE, _STRING),
        (True, True, True, False, False),
        _generate_chunks,
        "Splits a text into chunks of a maximum size and overlap in characters, and yields the index and text of each. "
        "A word is split only if it is longer than the size",
    ),
)
