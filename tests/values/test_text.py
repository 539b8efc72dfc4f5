"""Formatting constants, and parsing the result."""

import math
import random
import struct

import numpy as np
import pytest

from neurodl.library.builtins import CAST
from neurodl.values.text import format_constant, parse_constant, unescape_string
from neurodl.values.types import DAY, MONTH, SECOND, Type
from tests.library.builtins.kernels import call_function

TEXT = Type.STRING


@pytest.mark.parametrize(
    ("constant", "type_", "unquoted", "quoted"),
    [
        (3.0, Type.F64, "3", None),
        (-0.0, Type.F64, "0", None),
        (1e23, Type.F64, "1" + "0" * 23, None),
        (2.5e-7, Type.F64, "0.00000025", None),
        (-math.inf, Type.F32, "-inf", None),
        (float(np.float32(0.3)), Type.F32, "0.3", None),
        (False, Type.BOOL, "false", None),
        (255, Type.ENTITY, "entity(0xff)", None),
        ("'", Type.CHAR, "'", r"'\''"),
        ("é\"\\\n\x1b'", TEXT, "é\"\\\n\x1b'", r'''"é\"\\\n\u{1b}'"'''),
        ("a\\b", Type.SYMBOL, "a\\b", r's"a\b"'),
        (DAY + 5 * 10**8, Type.DATETIME, "1970-01-02 00:00:00.500 UTC", 't"1970-01-02 00:00:00.500 UTC"'),
        (-1, Type.DATETIME, "1969-12-31 23:59:59.999999999 UTC", 't"1969-12-31 23:59:59.999999999 UTC"'),
        (0, Type.DURATION, "PT0S", 'd"PT0S"'),
        (3 * DAY, Type.DURATION, "P3D", 'd"P3D"'),
        (-2 * DAY - 1000, Type.DURATION, "-P2DT0.000001S", 'd"-P2DT0.000001S"'),
        (-5 * MONTH + 9 * SECOND, Type.DURATION, "R-5MO PT9S", 'd"R-5MO PT9S"'),
    ],
)
def test_printed_forms_round_trip(constant, type_, unquoted, quoted):
    assert format_constant(constant, type_) == (quoted or unquoted)
    assert call_function(CAST, (type_, TEXT), [constant]) == [unquoted]
    assert parse_constant(unquoted, type_) == constant


def test_floats_round_trip():
    generator = random.Random(1)
    for type_, code in ((Type.F32, "f"), (Type.F64, "d")):
        for _ in range(300):
            (number,) = struct.unpack(code, generator.randbytes(struct.calcsize(code)))
            if not math.isnan(number):
                text = format_constant(number, type_)
                assert "e" not in text and parse_constant(text, type_) == number


def test_escapes_are_replaced_in_one_pass():
    assert unescape_string(r"\\n\t\q\0") == "\\n\t\\q\0"
