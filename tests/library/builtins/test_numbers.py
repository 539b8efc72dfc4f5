"""Operators, casts and numeric functions, against plain Python on seeded values near the limits."""

import math
import operator
import random
import struct
from fractions import Fraction

import pytest

from neurodl.errors import LimitError
from neurodl.library.builtins import BINARY, CAST, FUNCTIONS, UNARY, can_cast
from neurodl.values.types import FLOATS, INTEGERS, NUMBERS, RANGES, Type
from tests.library.builtins.kernels import call_function, call_predicate

INTEGER_TYPES = sorted(INTEGERS, key=str)
FLOAT_TYPES = sorted(FLOATS, key=str)
FLOAT_VALUES = [0.0, 1.0, -1.0, 0.1, -2.5, 7.0, 1e-30, 16777217.0, 3e38, -3e38, 1e300, math.inf, -math.inf]


def round_to_type(number, type_):
    if type_ is Type.F64:
        return number
    try:
        return struct.unpack("<f", struct.pack("<f", number))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def sample_integers(generator, type_, size):
    """Sample around two magnitudes per batch, because a kernel chooses its dtype from the batch's bounds."""
    low, high = RANGES[type_]
    centres = generator.sample([0, 0, low, high, 2**31, 2**32, 2**62, 2**63, -(2**63)], 2)
    numbers = [generator.choice(centres) + generator.randint(-3, 3) for _ in range(size)]
    return [min(max(number, low), high) for number in numbers]


def divide_truncating(left, right):
    return int(Fraction(left, right)) if right else None


REFERENCES = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide_truncating,
    "%": lambda left, right: left - divide_truncating(left, right) * right if right else None,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "$min": min,
    "$max": max,
}


@pytest.mark.parametrize("type_", INTEGER_TYPES, ids=str)
def test_integer_operations_are_exact(type_):
    generator = random.Random(str(type_))
    for _ in range(60):
        sizes = generator.choice([(1, 1), (1, 6), (6, 1), (6, 6)])
        left, right = (sample_integers(generator, type_, size) for size in sizes)
        pairs = list(zip(left * (max(sizes) // len(left)), right * (max(sizes) // len(right)), strict=True))
        for name, reference in REFERENCES.items():
            result = Type.BOOL if name[0] in "=!<>" else type_
            actual = call_function({**BINARY, **FUNCTIONS}[name], (type_, type_, result), left, right)
            assert actual == [reference(*pair) for pair in pairs], (name, left, right)
        assert call_function(UNARY["-"], (type_, type_), left) == [-number for number in left]
        assert call_function(FUNCTIONS["$abs"], (type_, type_), left) == [abs(number) for number in left]
        assert call_function(FUNCTIONS["$sign"], (type_, type_), left) == [(n > 0) - (n < 0) for n in left]
        assert call_function(FUNCTIONS["$floor"], (type_, type_), left) == left
        exponents = [generator.choice([0, 1, 2, 3, 31, 63, 64]) for _ in left]
        powers = call_function(FUNCTIONS["$pow"], (type_, Type.U32, type_), left, exponents)
        assert powers == list(map(pow, left, exponents))


def test_operands_may_be_outside_their_type():
    bytes_ = (Type.U8, Type.U8, Type.U8)
    assert call_function(BINARY["/"], bytes_, [2**200, -900], [2**199, 7]) == [2, -128]
    assert call_function(BINARY["<"], (Type.U64, Type.U64, Type.BOOL), [-1, 5], [2**64 - 1]) == [True, True]
    assert call_function(FUNCTIONS["$pow"], (Type.I32, Type.U32, Type.I32), [2], [-1, 3]) == [None, 8]
    assert call_function(CAST, (Type.I32, Type.STRING), [10**5000]) == ["1" + "0" * 5000]
    assert call_function(CAST, (Type.I32, Type.F64), [-(10**400)]) == [-math.inf]


def test_a_power_has_a_size_limit():
    power, types = FUNCTIONS["$pow"], (Type.I64, Type.U32, Type.I64)
    assert call_function(power, types, [0, 1, -1, 5], [2**32 - 1] * 3 + [2]) == [0, 1, -1, 25]
    assert call_function(power, types, [2], [16_384]) == [2**16_384]
    with pytest.raises(LimitError, match=r"\$pow\(3, 4000000000\)"):
        call_function(power, types, [3], [4_000_000_000])


def compute_float_reference(name, left, right):
    if name == "/" and right == 0:
        return math.copysign(math.inf, left) if left else math.nan
    if name == "%":
        return math.nan if right == 0 or math.isinf(left) else math.fmod(left, right)
    return left / right if name == "/" else REFERENCES[name](left, right)


@pytest.mark.parametrize("type_", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", "+-*/%")
def test_float_operators_round_and_fail_on_nan(name, type_):
    values = [round_to_type(value, type_) for value in FLOAT_VALUES]
    pairs = [(left, right) for left in values for right in values]
    expected = [round_to_type(compute_float_reference(name, *pair), type_) for pair in pairs]
    actual = call_function(BINARY[name], (type_,) * 3, *zip(*pairs, strict=True))
    assert actual == [None if math.isnan(value) else value for value in expected]


@pytest.mark.parametrize("type_", FLOAT_TYPES, ids=str)
def test_real_functions(type_):
    generator = random.Random(4)
    values = [round_to_type(generator.uniform(-3, 3), type_) for _ in range(50)] + [0.0, 1.0, -1.0]
    references = {"abs": abs, "powf": math.pow, "sign": lambda value: (value > 0) - (value < 0)}
    for name in "exp exp2 log log2 sin cos tan asin acos atan floor ceil atan2".split():  # noqa: SIM905
        references[name] = getattr(math, name)
    for name, reference in references.items():
        columns = [values, values[1:] + values[:1]] if name in ("powf", "atan2") else [values]
        actual = call_function(FUNCTIONS[f"${name}"], (type_,) * (len(columns) + 1), *columns)
        for result, *arguments in zip(actual, *columns, strict=True):
            try:
                expected = pytest.approx(round_to_type(reference(*arguments), type_), rel=1e-14)
            except ValueError:
                expected = None
            assert result == expected, (name, arguments)


def test_min_and_max_fail_without_arguments():
    assert call_function(FUNCTIONS["$min"], (Type.I32,)) == [None]
    assert call_function(FUNCTIONS["$max"], (Type.F64,) * 4, [1.0, 9.0], [2.5], [-4.0, 3.0]) == [2.5, 9.0]


def test_bool_operators():
    left, right, types = [False, False, True, True], [False, True, False, True], (Type.BOOL,) * 3
    for name, reference in {"&&": operator.and_, "||": operator.or_, "^": operator.xor}.items():
        assert call_function(BINARY[name], types, left, right) == list(map(reference, left, right))
    assert call_function(UNARY["!"], types[:2], [True, False]) == [False, True]


@pytest.mark.parametrize("target", INTEGER_TYPES, ids=str)
def test_casts_to_integers(target):
    generator, (low, high) = random.Random(str(target)), RANGES[target]
    for source in INTEGER_TYPES * 5:
        values = sample_integers(generator, source, 4)
        expected = [value if low <= value <= high else None for value in values]
        assert call_function(CAST, (source, target), values) == expected
    for source in FLOAT_TYPES:
        edges = [float(low), low - 0.5, low - 1.0, float(high), high + 0.5, high + 1.0, -0.9, 2.9]
        values = [round_to_type(value, source) for value in FLOAT_VALUES + edges]
        expected = [int(v) if math.isfinite(v) and low <= int(v) <= high else None for v in values]
        assert call_function(CAST, (source, target), values) == expected
    valid_texts = {str(low): low, str(high): high, "+07": 7}
    invalid_texts = [str(low - 1), str(high + 1), "", "+", " 1", "1 ", "1\n", "1.0", "1_0", "٣", "0x1", "9" * 5000]
    assert call_function(CAST, (Type.STRING, target), [*valid_texts, *invalid_texts]) == [
        *valid_texts.values(),
        *[None] * len(invalid_texts),
    ]
    assert call_function(CAST, (Type.CHAR, target), ["0", "9", "a", "-", "²"]) == [0, 9, None, None, None]


def test_casts_to_floats():
    assert call_function(CAST, (Type.U64, Type.F64), [2**64 - 1, 3]) == [2.0**64, 3.0]
    assert call_function(CAST, (Type.F64, Type.F32), [0.1, 1e300]) == [round_to_type(0.1, Type.F32), math.inf]
    # Just above a tie, which rounding through f64 would lose.
    assert call_function(CAST, (Type.I128, Type.F32), [2**100 + 2**76 + 1]) == [2.0**100 + 2.0**77]
    texts = {"1e3": 1000.0, "-.5": -0.5, "+4": 4.0, "-inf": -math.inf, "NaN": None, "1_0": None, " 1": None}
    assert call_function(CAST, (Type.STRING, Type.F64), list(texts)) == list(texts.values())


def test_allowed_casts():
    allowed = {(source, target) for source in NUMBERS | {Type.STRING, Type.CHAR} for target in NUMBERS}
    allowed |= {(source, Type.STRING) for source in Type} | {(Type.BOOL,) * 2, (Type.CHAR,) * 2}
    assert {(source, target) for source in Type for target in Type if can_cast(source, target)} == allowed


def test_range():
    actual = call_predicate("range", (Type.I8,) * 3, [-128, 5, 4], [-126, 5, 1])
    assert actual == [[(-128,), (-127,)], [], []]
    assert call_predicate("range", (Type.U128,) * 3, [2**127], [2**127 + 2]) == [[(2**127,), (2**127 + 1,)]]
    assert call_predicate("range", (Type.U64,) * 3, [2**64 - 1], [0]) == [[]]
    with pytest.raises(LimitError, match="limit"):
        call_predicate("range", (Type.I64,) * 3, [-(2**63)], [2**63 - 1])


def test_soft_comparisons():
    types, left, right = (Type.F64,) * 2, [2.0, -900.0, math.inf], [0.5, 900.0, math.inf]
    logistic, sech = 1 / (1 + math.exp(-1.5)), 1 / math.cosh(0.75)
    expected = {
        "soft_gt": [logistic, 0, 0.5],
        "soft_lt": [1 - logistic, 1, 0.5],
        "soft_eq": [sech, 0, 1],
        "soft_neq": [1 - sech, 1, 0],
    }
    for name, probabilities in expected.items():
        assert [actual[0][0] for actual in call_predicate(name, types, left, right)] == pytest.approx(probabilities)
    assert call_predicate("float_eq", types, [1.0, 1.0], [1.0009, 1.0011]) == [[()], []]
    assert call_predicate("new_tag_variable", ()) == [[(1.0,)]]
