"""String functions and predicates, and `$hash`."""

import random
import struct
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from neurodl.errors import DataError
from neurodl.foreign.function import Function
from neurodl.library.builtins import BINARY, CAST, FUNCTIONS
from neurodl.library.builtins.kernels.distinct import apply_distinct
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.values.tensor import Tensor
from neurodl.values.types import MONTH, Type
from tests.library.builtins.kernels import call_function, call_predicate

TEXT, SIZE = Type.STRING, Type.USIZE


def test_string_functions_count_characters():
    word = ["größe😀"]
    assert call_function(FUNCTIONS["$string_length"], (TEXT, SIZE), word) == [6]
    char_at = call_function(FUNCTIONS["$string_char_at"], (TEXT, SIZE, Type.CHAR), word, [5, 6, -1, 2**64 - 1])
    assert char_at == ["😀", None, None, None]
    substring = FUNCTIONS["$substring"]
    assert call_function(substring, (TEXT, SIZE, TEXT), word, [4, 6, 7]) == ["e😀", "", None]
    assert call_function(substring, (TEXT, SIZE, SIZE, TEXT), word, [2, 3, 0], [4, 2, 7]) == ["öß", None, None]
    assert call_function(FUNCTIONS["$string_index_of"], (TEXT, TEXT, SIZE), word, ["e", "x", ""]) == [4, None, 0]
    assert call_function(FUNCTIONS["$string_upper"], (TEXT, TEXT), word) == ["GRÖSSE😀"]
    assert call_function(FUNCTIONS["$string_lower"], (TEXT, TEXT), ["ÅB"]) == ["åb"]
    assert call_function(FUNCTIONS["$string_trim"], (TEXT, TEXT), ["\u2003 a b\n", "\x1fa\xa0"]) == ["a b", "\x1fa"]
    assert call_function(FUNCTIONS["$string_replace"], (TEXT,) * 4, ["a.b.c"], ["."], ["\\1"]) == ["a\\1b\\1c"]
    assert call_function(FUNCTIONS["$string_concat"], (TEXT,)) == [""]
    assert call_function(FUNCTIONS["$string_concat"], (TEXT,) * 4, ["a", "b"], ["-"], ["x", "y"]) == ["a-x", "b-y"]
    assert call_function(BINARY["+"], (TEXT,) * 3, ["a", "b", "a"], ["!"]) == ["a!", "b!", "a!"]


def test_format_treats_other_braces_as_text():
    templates = ["{}: {}", "{{}} {0} 5%s {}", "{}", "{}{}{}"]
    formatted = call_function(FUNCTIONS["$format"], (TEXT, TEXT, Type.F64, TEXT), templates, ["{}"], [4.0])
    assert formatted == ["{}: 4", "{{}} {0} 5%s 4", None, None]
    assert call_function(FUNCTIONS["$format"], (TEXT, TEXT), ["100%", "{}"]) == ["100%", None]


def test_a_python_function_runs_once_per_distinct_combination():
    seen = []
    function = Function("$f", (), partial(apply_distinct, lambda *row: seen.append(row) or len(seen)))
    types = (TEXT, Type.F32, Type.BOOL, Type.I128, SIZE)
    results = call_function(function, types, ["a", "b"] * 50, [1.5] * 100, [True] * 100, [2**100, 1, 1, 1] * 25)
    assert len(seen) == len(set(seen)) == len(set(results)) == 3


def test_large_batches_are_memoized_within_an_execution():
    seen, execution, generator = [], Execution(Options()), random.Random(5)

    def scale_odd_number(text, scale):
        seen.append(text)
        return int(text) * scale if int(text) % 2 else None

    for limit in (500, 3000, 3000, 2):
        numbers = [generator.randrange(limit) for _ in range(2000)]
        texts = list(map(str, numbers))
        function = Function("$f", (), partial(apply_distinct, scale_odd_number))
        results = call_function(function, (TEXT, Type.F64, Type.F64), texts, [0.5], execution=execution)
        assert results == [number / 2 if number % 2 else None for number in numbers]
        actual = call_predicate("string_find", (TEXT, TEXT, SIZE, SIZE), texts, ["1"] * 2000, execution=execution)
        assert actual == [[(index, index + 1) for index, digit in enumerate(text) if digit == "1"] for text in texts]
        large = [str(number * 10**30 * (limit > 500)) for number in numbers]
        assert call_function(CAST, (TEXT, Type.I128), large, execution=execution) == list(map(int, large))
    assert len(seen) == len(set(seen))


def test_string_predicates():
    assert call_predicate("string_index", (TEXT, SIZE), ["", "ñu"]) == [[], [(0,), (1,)]]
    assert call_predicate("string_chars", (TEXT, SIZE, Type.CHAR), ["ñu", "", "u"]) == [
        [(0, "ñ"), (1, "u")],
        [],
        [(0, "u")],
    ]
    assert call_predicate("string_chars", (TEXT, SIZE, Type.CHAR), [""]) == [[]]
    actual = call_predicate("string_find", (TEXT, TEXT, SIZE, SIZE), ["éaaaaa", "b", "b"], ["aa", "c", ""])
    assert actual == [[(1, 3), (3, 5)], [], [(0, 0), (1, 1)]]
    assert call_predicate("string_split", (TEXT,) * 3, ["x,,y,x", ""], [",", ","]) == [[("x",), ("",), ("y",)], [("",)]]


def split_chunks(text, size, overlap):
    (actual,) = call_predicate("chunks", (TEXT, Type.I32, Type.I32, SIZE, TEXT), [text], [size], [overlap])
    assert [index for index, _ in actual] == list(range(len(actual)))
    return [chunk for _, chunk in actual]


def test_chunks():
    assert split_chunks(" one two three four ", 9, 0) == ["one two", "three", "four"]
    assert split_chunks("one two three four", 10, 5) == ["one two", "two three", "three four"]
    assert split_chunks("a abcdefgh b", 4, 0) == ["a", "abcd", "efgh", "b"]
    assert split_chunks(" \n", 4, 0) == []
    with pytest.raises(DataError, match="overlap"):
        split_chunks("a b", 3, 3)


def test_chunks_cover_every_word_and_always_advance():
    generator = random.Random(2)
    for _ in range(200):
        words = [f"{index}{'x' * generator.randrange(6)}" for index in range(generator.randint(1, 40))]
        text = "".join(word + generator.choice([" ", "\n\n", "   "]) for word in words)
        size = generator.randint(7, 50)
        overlap, covered_count = generator.randrange(size), 0
        for chunk in split_chunks(text, size, overlap):
            chunk_words = chunk.split()
            first = words.index(chunk_words[0])
            assert len(chunk) <= size and chunk in text and chunk_words == words[first : first + len(chunk_words)]
            assert first <= covered_count < first + len(chunk_words)
            assert len(" ".join(words[first:covered_count])) <= overlap
            covered_count = first + len(chunk_words)
        assert covered_count == len(words)


@pytest.mark.skipif(sys.hash_info.algorithm != "siphash13", reason="needs CPython's own SipHash-1-3")
def test_hash_agrees_with_the_siphash_of_cpython():
    generator = random.Random(3)
    texts = ["é" * generator.randrange(3) + "x" * length for length in [*range(20), 300]]
    cases = [
        ((), [], [b""]),
        ((Type.I16,), [[-2, 7]], [b"\xfe\xff", b"\x07\0"]),
        ((Type.U64, Type.BOOL), [[2**64 - 1], [True]], [b"\xff" * 8 + b"\x01"]),
        ((Type.I128,), [[-3]], [(-3).to_bytes(16, "little", signed=True)]),
        ((Type.U128,), [[2**100 + 1, 5]], [number.to_bytes(16, "little") for number in (2**100 + 1, 5)]),
        ((Type.F32, Type.F64), [[1.5], [-0.1]], [struct.pack("<fd", 1.5, -0.1)]),
        ((TEXT, Type.CHAR, TEXT), [texts, ["€"], [""]], [t.encode() + b"\xff\xac\x20\0\0\xff" for t in texts]),
        ((Type.I32,), [range(9000)], [struct.pack("<i", number) for number in range(9000)]),
    ]
    messages = [len(types).to_bytes(8, "little") + body for types, _, bodies in cases for body in bodies]
    # With this seed, the hash of `bytes` has a key of zero.
    script = "import sys\nfor line in sys.stdin: print(hash(bytes.fromhex(line)) % 2**64)"
    expected = subprocess.check_output(
        [sys.executable, "-c", script],
        input="\n".join(message.hex() for message in messages),
        env={"PYTHONHASHSEED": "0"},
        text=True,
    )
    hashes = [call_function(FUNCTIONS["$hash"], (*types, Type.U64), *columns) for types, columns, _ in cases]
    assert [value for batch in hashes for value in batch] == list(map(int, expected.split()))


def test_the_hash_of_other_types_depends_on_the_value_alone():
    others = {
        Type.DATETIME: [-5, 10**20],
        Type.DURATION: [-5, -3 * MONTH],
        Type.SYMBOL: ["b", "a"],
        Type.ENTITY: [7, 2**63],
        Type.TENSOR: [Tensor(np.ones(2)), Tensor(np.zeros(2))],
    }
    for type_, values in others.items():
        individual_hashes = [call_function(FUNCTIONS["$hash"], (type_, Type.U64), [value])[0] for value in values]
        assert (
            call_function(FUNCTIONS["$hash"], (type_, Type.U64), values) == individual_hashes
            and individual_hashes[0] != individual_hashes[1]
        )
