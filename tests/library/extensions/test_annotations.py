"""The forms in which an extension's types may be annotated."""

from typing import TYPE_CHECKING, Annotated, NamedTuple

import pytest

import neurodl
from neurodl import scallopy

if TYPE_CHECKING:
    import datetime as dt
    from collections.abc import Iterator as Stream
    from decimal import Decimal

    import numpy
    from no_such_module import Missing
    from numpy.typing import NDArray

    type Word = str
    Words = list[Word]

type Count = Annotated[int, "u8"]
type Pair[T] = tuple[T, Count]
type Rows[T] = Stream[Pair[T]]
type Year = scallopy.i64


class Token(NamedTuple):
    word: Word
    length: "Count"  # noqa: UP037


def run_with_extension(source, extension):
    return list(neurodl.compile(source, extensions=[extension]).run()["r"])


def test_names_under_type_checking():
    @neurodl.function
    def get_year(time: dt.datetime, *, unused: Missing = None) -> Count | None:
        return time.year % 100

    assert run_with_extension('rel r($get_year(t"2029-03-01"))', get_year) == [(29,)]
    assert "dt" not in globals()


def test_batches_under_type_checking():
    @neurodl.function(batch=True)
    def repeat_text(texts: Words, counts: NDArray[numpy.int64]) -> "Words":  # noqa: UP037
        return [text * count for text, count in zip(texts, counts, strict=True)]

    assert run_with_extension('rel r($repeat_text("ab", 2))', repeat_text) == [("abab",)]


@pytest.mark.parametrize("annotation", ["Rows[Word]", "Stream[Token]", "Stream[tuple['Word', Count]]"])
def test_generic_aliases_and_named_tuples(annotation):
    def split_tokens(text: str):
        return ((word, len(word)) for word in text.split())

    split_tokens.__annotations__["return"] = annotation
    source = 'type r(String, u8)  rel r(w, n) = split_tokens("a bc", w, n)'
    assert run_with_extension(source, neurodl.predicate(split_tokens)) == [("a", 1), ("bc", 2)]


def test_a_local_alias():
    type Text = str

    @neurodl.predicate
    def split_letters(text: "Text") -> Stream[Text]:  # noqa: UP037
        yield from text

    assert run_with_extension('rel r(c) = split_letters("ba", c)', split_letters) == [("a",), ("b",)]


def test_standard_names_need_no_source():
    namespace = {}
    exec("def digit(n: int) -> Iterator[int]:\n    yield from map(int, str(n))", namespace)
    assert run_with_extension("rel r(d) = digit(42, d)", neurodl.predicate(namespace["digit"])) == [(2,), (4,)]


def test_undefined_and_unsupported_annotations():
    def use_missing(value: Missing) -> int: ...

    def use_unsupported(value: Decimal) -> int: ...

    with pytest.raises(neurodl.UsageError, match=r"`value` of `\$use_missing`.*`Missing`.*undefined"):
        neurodl.function(use_missing)
    with pytest.raises(neurodl.UsageError, match=r"Decimal.*not a type of the language"):
        neurodl.function(use_unsupported)


def test_scallopy():
    @scallopy.foreign_function
    def get_year(time: dt.datetime) -> Year:
        return time.year

    @scallopy.foreign_predicate
    def split_words(text: Word) -> scallopy.Facts[None, tuple[Word, Year]]:
        yield from ((None, (word, 1)) for word in text.split())

    context = scallopy.Context()
    context.register_foreign_function(get_year)
    context.register_foreign_predicate(split_words)
    context.add_program('rel r(w, $get_year(t"2029-03-01") + n) = split_words("a", w, n)')
    context.run()
    assert context.relation("r") == [("a", 2030)]
