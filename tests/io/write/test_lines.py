"""Vectorized line output and row sorting, against Python's own formatting and sorting."""

import numpy as np
import pytest

from neurodl.columns.table import Table
from neurodl.foreign.attribute import Column
from neurodl.io.write import lines
from neurodl.io.write.cells import format_float
from neurodl.io.write.output import OutputRelation, TagSpec
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.text import format_constant
from neurodl.values.types import Type


def render_fragment(fragment, row_count):
    return b"".join(lines.render_lines([fragment], row_count, separator="|")).decode().split("|")


@pytest.mark.parametrize("dtype", ["i4", "i8", "u8"])
def test_integers(dtype):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng(1)
    values = rng.integers(limits.min, limits.max, 40_000, dtype=dtype)
    values >>= rng.integers(0, limits.bits, len(values), dtype=dtype)
    values[:5] = limits.min, limits.max, 0, 10_000, 100_000_000
    assert render_fragment(lines.build_integer_fragment(values), len(values)) == list(map(str, values.tolist()))


@pytest.mark.parametrize("type_", [Type.F32, Type.F64])
def test_floats(type_):
    rng = np.random.default_rng(2)
    values = rng.normal(size=3000) * 10.0 ** rng.integers(-25, 25, 3000)
    values[:5] = 0, 100, 0.1, np.inf, -np.inf
    values = values.astype("f4" if type_ is Type.F32 else "f8")
    expected = [format_constant(value, type_) for value in values.tolist()]
    assert render_fragment(lines.build_float_fragment(values, format_float), len(values)) == expected


def test_long_and_short_texts_in_several_columns():
    texts = ["", "a\0", "é" * 40, "x" * 500, "\0"]
    left, right = np.random.default_rng(3).integers(0, len(texts), (2, 40_000))
    fragments = [lines.build_text_fragment(texts, left), ",", lines.build_text_fragment(texts, right), "\n"]
    expected = "".join(f"{texts[a]},{texts[b]}\n" for a, b in zip(left, right, strict=True))
    assert b"".join(lines.render_lines(fragments, len(left))).decode() == expected


SAMPLE_VALUES = {
    Type.I32: [-(2**31), -5, 0, 2**31 - 1],
    Type.I8: [-3, 0, 1, 9],
    Type.I64: [2**40, 2**40 + 1, 2**40 + 9],
    Type.U64: [2**63, 2**63 + 4, 2**63 + 7],
    Type.I128: [-(2**100), 3, 2**90],
    Type.F64: [-2.5, -1.0, 0.0, 7.0],
    Type.F32: [-0.5, 0.25],
    Type.STRING: ["b", "", "a", "é"],
    Type.BOOL: [True, False],
}


@pytest.mark.parametrize("seed", range(60))
def test_output_rows_are_sorted(seed):
    rng = np.random.default_rng(seed)
    types = rng.choice(list(SAMPLE_VALUES), rng.integers(1, 5)).tolist()
    rows = list({tuple(SAMPLE_VALUES[t][rng.integers(len(SAMPLE_VALUES[t]))] for t in types): 0 for _ in range(50)})
    dictionary = ValueDictionary()
    columns = [dictionary.encode_constants(column, t) for column, t in zip(zip(*rows, strict=True), types, strict=True)]
    columns = [encoded.astype("i4") if (encoded.astype("i4") == encoded).all() else encoded for encoded in columns]
    schema = tuple(Column(None, type_) for type_ in types)
    table = OutputRelation("r", schema, Table(columns, len(rows)), dictionary, TagSpec(None)).table
    decoded = [dictionary.decode_constants(encoded, type_) for encoded, type_ in zip(table.columns, types, strict=True)]
    assert list(zip(*decoded, strict=True)) == sorted(rows)
