"""The conversions from and to Python objects."""

import math
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

from neurodl.images import Image
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.python import Duration, ValueConversionError, from_python, infer_value_type, to_python
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

TENSOR = Type.TENSOR
NOON = datetime(2027, 3, 4, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("type_", "objects", "expected"),
    [
        (Type.I8, [np.int64(-128), 127], [-128, 127]),
        (Type.U64, np.array([2**64 - 1, 1], dtype=np.uint64), [2**64 - 1, 1]),
        (Type.U128, [2**128 - 1, np.uint8(3)], [2**128 - 1, 3]),
        (Type.F64, [1, np.float32(0.5), math.inf], [1.0, 0.5, math.inf]),
        (Type.F32, np.arange(2), [0.0, 1.0]),
        (Type.BOOL, [True, np.False_], [True, False]),
        (Type.STRING, [np.str_("a"), Path("b")], ["a", "b"]),
        (Type.STRING, np.array(["a", "b"]), ["a", "b"]),
        (Type.STRING, [], []),
        (Type.DATETIME, [NOON.replace(tzinfo=None), NOON.astimezone(timezone(timedelta(hours=3)))], [NOON] * 2),
        (Type.DATETIME, [date(1, 1, 1), np.datetime64("2027-03-04T12")], [datetime(1, 1, 1, tzinfo=UTC), NOON]),
        (Type.DATETIME, np.array(["9000-02"], dtype="M8[M]"), [datetime(9000, 2, 1, tzinfo=UTC)]),
        (Type.DURATION, np.array([-90], dtype="m8[m]"), [timedelta(minutes=-90)]),
        (Type.DURATION, [Duration(0, timedelta(1)), Duration(-2)], [timedelta(1), Duration(-2)]),
        (TENSOR, np.eye(2), list(map(Tensor, np.eye(2)))),
    ],
)
def test_python_objects_round_trip(type_, objects, expected):
    dictionary = ValueDictionary()
    restored = to_python(dictionary, from_python(dictionary, objects, type_), type_)
    assert restored == expected and list(map(type, restored)) == list(map(type, expected))


@pytest.mark.parametrize(
    ("type_", "objects", "reason"),
    [
        (Type.I32, [1, None], "missing"),
        (Type.I32, [1, math.nan], "missing"),
        (Type.I32, [1, 2.0], "expected i32, but got 2.0"),
        (Type.I32, [1, True], "bool"),
        (Type.U8, np.array([1, -1]), "-1 lies outside"),
        (Type.I128, [1, 10**5000], "outside"),
        (Type.F64, np.array([1, math.nan]), "missing"),
        (Type.F64, [1, "2"], "str"),
        (Type.F64, [1, 10**400], "too large"),
        (Type.F32, [1, 1e39], "outside"),
        (Type.STRING, ["a", 1], "int"),
        (Type.CHAR, ["a", "ab"], "one character"),
        (Type.DATETIME, np.array(["2027", "NaT"], dtype="M8[s]"), "missing"),
        (Type.DATETIME, [NOON, np.datetime64("12000")], "outside"),
        (Type.DURATION, [timedelta(1), Duration(2**40)], "too long"),
        (TENSOR, [np.ones(1), np.array(["a"])], "numbers"),
        (TENSOR, [np.ones(1), "absent.png"], "absent.png"),
    ],
)
def test_conversion_error_has_the_index_of_the_invalid_object(type_, objects, reason):
    with pytest.raises(ValueConversionError, match=reason) as caught:
        from_python(ValueDictionary(), objects, type_, Image)
    assert caught.value.index == 1


def test_images_and_paths_are_tensors(tmp_path):
    from PIL.Image import new

    pil_image, dictionary = new("RGB", (3, 2), (9, 8, 7)), ValueDictionary()
    pil_image.save(tmp_path / "a.png")
    images = to_python(dictionary, from_python(dictionary, [pil_image, tmp_path / "a.png"], TENSOR, Image), TENSOR)
    assert [image.array.tolist() for image in images] == [[[[9, 8, 7]] * 3] * 2] * 2


def test_infer_value_type():
    objects = [True, 3, 2**40, np.uint8(1), 0.5, np.float32(1), "a", NOON, Duration(1), np.ones(2), None]
    names = "bool i32 i64 u8 f64 f32 String DateTime Duration Tensor None"
    assert [str(infer_value_type(item)) for item in objects] == names.split()
