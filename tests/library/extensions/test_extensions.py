"""Python functions and predicates, called from programs."""

import math
import pickle
import threading
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated, Literal, NamedTuple, NewType

import numpy as np
import pytest
from numpy.typing import NDArray

import neurodl


def get_rows(source, *extensions, facts=None):
    return list(neurodl.compile(source, extensions=extensions).run(facts or {})["out"])


@neurodl.function
def triple_value(n: int) -> int:
    return 3 * n


def scale_value(factor: int, n: int) -> int:
    return factor * n


def test_a_decorated_function_stays_callable_and_picklable():
    assert triple_value(2) == 6 and triple_value.__name__ == "triple_value"
    assert pickle.loads(pickle.dumps(triple_value)) is triple_value
    tenfold = neurodl.function(partial(scale_value, 10), name="tenfold")
    program = neurodl.compile("rel out($triple_value(2), $tenfold(2))", extensions=[triple_value, tenfold])
    assert list(pickle.loads(pickle.dumps(program)).run()["out"]) == [(6, 20)]


def test_postponed_annotations_may_name_locals_and_other_forms_of_a_type():
    Code = NewType("Code", int)

    @neurodl.predicate
    def list_sizes(code: "Code", *, unused: "Undefined" = None) -> Iterator[tuple["Code", Literal["S", "L"]]]:  # noqa: F821
        yield code + 1, "S"

    assert get_rows("rel out(n, size) = list_sizes(1, n, size)", list_sizes) == [(2, "S")]


def test_int_fits_any_integer_column():
    source = "type n(i64), out(u128)  rel n = {4000000000}  rel out($triple_value(x)) = n(x)"
    assert get_rows(source, triple_value) == [(12 * 10**9,)]
    with pytest.raises(neurodl.CompileError):
        get_rows('rel out($triple_value("a"))', triple_value)


def test_optional_variadic_and_failing_functions():
    @neurodl.function(name="join")
    def join_strings(first: str, second: str = "?", *rest: Annotated[str, "char"]) -> str | None:
        return first + second + "".join(rest) if first else None

    @neurodl.function
    def take_root(x: "float") -> "float":
        return math.sqrt(x) if x >= 0 else math.nan

    source = """rel out($join("a"))  rel out($join("a", "b", 'c', 'd'))  rel out($join(""))"""
    assert get_rows(source, join_strings) == [("a?",), ("abcd",)]
    assert get_rows("rel x = {-1.0, 9.0}  rel out($take_root(v)) = x(v)", take_root) == [(3.0,)]


def test_times_and_tensors():
    @neurodl.function
    def get_age(moment: datetime) -> timedelta:
        return moment - datetime(2027, 1, 1, tzinfo=UTC)

    @neurodl.function
    def create_ramp(size: np.uint8) -> np.ndarray:
        return np.arange(size)

    @neurodl.function
    def sum_and_clear(array: np.ndarray) -> float:
        total = array.sum()
        array[:] = 0
        return total

    source = 'rel out($get_age(t"2027-01-03"), $sum_and_clear($create_ramp(4)), $sum_and_clear($create_ramp(4) * 2.0))'
    assert get_rows(source, get_age, create_ramp, sum_and_clear) == [(timedelta(2), 6.0, 12.0)]


@pytest.mark.parametrize("batch", [False, True])
def test_each_distinct_input_is_seen_once_after_the_filters_on_one_thread(batch):
    seen, threads = [], set()

    def call_per_row(n: int) -> int:
        seen.append(n)
        threads.add(threading.get_ident())
        return (n + 1) % 7

    def call_batched(numbers: list[int]) -> list[int]:
        return list(map(call_per_row, numbers))

    source = """
        rel out(i, $next(i % 10)) = i in 0..300000 and i % 10 < 3 and i < 100
        rel out(i, $next(n)) = out(i, n)
    """
    actual = get_rows(source, neurodl.function(call_batched if batch else call_per_row, name="next", batch=batch))
    assert len(actual) == 30 * 7 and sorted(seen) == list(range(7)) and len(threads) == 1


def test_memoization_distinguishes_integers_beyond_64_bits():
    @neurodl.function
    def format_integer(n: int) -> str:
        return str(n)

    @neurodl.function(batch=True)
    def get_dtypes(values: NDArray[np.int64]) -> list[str]:
        return [values.dtype.name] * len(values)

    source = f"type n(u64)  rel n = {{1, {2**63}}}  rel out($format_integer(x * x + 1)) = n(x)"
    assert get_rows(source, format_integer) == [("2",), (str(2**126 + 1),)]
    assert get_rows(f"rel out($get_dtypes({2**63 - 1}))", get_dtypes) == [("int64",)]


def test_a_function_without_parameters_is_called_once():
    calls = []

    @neurodl.function
    def count_calls() -> int:
        calls.append(None)
        return len(calls)

    assert get_rows("rel out(n, $count_calls()) = n in 0..2  rel out(2, $count_calls())", count_calls) == [
        (n, 1) for n in range(3)
    ]


def test_batches_of_arrays():
    @neurodl.function(batch=True)
    def halve_values(values: NDArray[np.int64]) -> NDArray[np.float32]:
        return values / 2

    @neurodl.function(batch=True)
    def square_values(values: np.ndarray) -> np.ndarray:
        values *= values
        return values

    assert get_rows("rel out(n, $square_values($halve_values(n))) = n in 1..3", halve_values, square_values) == [
        (1, 0.25),
        (2, 1.0),
    ]


def test_the_forms_of_a_predicate():
    class Letter(NamedTuple):
        position: int
        letter: str

    @neurodl.predicate
    def list_letters(text: str) -> Iterator[Letter]:
        yield from map(Letter._make, enumerate(text))

    @neurodl.predicate(batch=True, name="word")
    def split_words(texts: list[str]) -> list[list[str]]:
        return [text.split() for text in texts]

    @neurodl.predicate
    def is_even(n: int) -> bool:
        return n % 2 == 0

    @neurodl.predicate
    def list_lines() -> list[tuple[str]]:
        return [("abc de abc",), ("",)]

    source = "rel out(i, c) = list_lines(t) and word(t, w) and list_letters(w, i, c) and is_even(i)"
    assert get_rows(source, list_letters, split_words, is_even, list_lines) == [(0, "a"), (0, "d"), (2, "c")]
    assert get_rows("rel out(t) = list_lines(t) and not word(t, _)", split_words, list_lines) == [("",)]


@pytest.mark.parametrize(("exclusive", "expected"), [(False, 0.625), (True, 0.75)])
def test_uncertain_answers(exclusive, expected):
    @neurodl.predicate(exclusive=exclusive)
    def guess_number(n: int) -> Iterator[tuple[float, tuple[int]]]:
        yield 0.5, (n,)
        yield 0.25, (n + 1,)

    result = neurodl.compile("rel out() = guess_number(1, _)", extensions=[guess_number]).run()
    assert result["out"].probabilities() == {(): pytest.approx(expected)}


@pytest.mark.parametrize("batch", [False, True])
def test_an_exception_names_the_row(batch):
    def call_per_row(label: str, n: int) -> Iterator[int]:
        yield 100 // (n - 37)

    def call_batched(labels: list[str], numbers: list[int]) -> Iterator[Iterator[int]]:
        return map(call_per_row, labels, numbers)

    extension = neurodl.predicate(call_batched if batch else call_per_row, name="split", batch=batch)
    with pytest.raises(neurodl.DataError, match=r':1:\d+: split\("a", 37\) raised ZeroDivisionError') as caught:
        get_rows('rel out(m) = n in 0..99 and split("a", n, m)', extension)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(("result", "problem"), [("x", "'x'"), (None, "missing"), (2**31, "range of i32")])
def test_a_bad_result_names_the_row(result, problem):
    @neurodl.function
    def copy_except_two(n: int) -> int:
        return result if n == 2 else n

    with pytest.raises(neurodl.DataError, match=rf"\$copy_except_two\(2\) .*{problem}"):
        get_rows("rel out($copy_except_two(n)) = n in 0..4", copy_except_two)


@pytest.mark.parametrize(
    ("answers", "problem"),
    [
        (None, "a list or a generator"),
        ([0.5], "a probability and a tuple"),
        ([(0.5, (1, 2))], "a tuple of 1"),
        ([(1.5, (1,))], "not from 0 to 1"),
        ([(0.6, (1,)), (0.6, (2,))], "add up to 1.2"),
    ],
)
def test_bad_answers_name_the_row(answers, problem):
    @neurodl.predicate(exclusive=True)
    def guess_number(n: int) -> list[tuple[float, tuple[int]]]:
        return answers if n == 2 else []

    with pytest.raises(neurodl.DataError, match=rf"guess_number\(2\) .*{problem}"):
        get_rows("rel out(m) = n in 0..4 and guess_number(n, m)", guess_number)


def test_a_batch_must_answer_every_row():
    @neurodl.function(batch=True)
    def drop_first(numbers: list[int]) -> list[int]:
        return numbers[1:]

    with pytest.raises(neurodl.DataError, match="batch of 4 that returned 3"):
        get_rows("rel out($drop_first(n)) = n in 0..4", drop_first)


def test_invalid_definitions_are_rejected():
    def omit_annotation(n) -> int: ...
    def return_dict(n: int) -> dict[str, int]: ...
    def use_undefined(n: "Absent") -> int: ...  # noqa: F821
    async def run_async(n: int) -> int: ...

    problems = {
        omit_annotation: "parameter `n`",
        return_dict: "dict",
        use_undefined: "Absent",
        run_async: "async",
        lambda: 1: "name=",
    }
    for callback, problem in problems.items():
        with pytest.raises(neurodl.UsageError, match=problem):
            neurodl.function(callback)
    with pytest.raises(neurodl.UsageError, match="Iterator"):
        neurodl.predicate(scale_value)
    with pytest.raises(neurodl.UsageError, match="decorate it"):
        get_rows("rel out(1)", scale_value)
    with pytest.raises(neurodl.UsageError, match="two extensions"):
        get_rows("rel out(1)", triple_value, neurodl.function(scale_value, name="triple_value"))
