"""Validated conversion between encoded columns and the Python objects that users pass and receive."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Number
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from neurodl.errors import DataError
from neurodl.values.dictionary import ValueDictionary, build_integer_array, find_out_of_range
from neurodl.values.tensor import Tensor
from neurodl.values.times import EPOCH, is_valid_duration, split_duration, to_epoch_nanoseconds, to_nanoseconds
from neurodl.values.types import DAY, FLOATS, MONTH, RANGES, SECOND, TEXTS, Type

PATH_HINT = "a str is never read as a path, so pass a `pathlib.Path` to read a file"

_NANOSECONDS_BY_UNIT = {"W": 7 * DAY, "D": DAY, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}
_NANOSECONDS_BY_UNIT |= {"ms": 10**6, "us": 10**3, "ns": 1}


class Duration(Struct, frozen=True, order=True):
    """A duration with calendar months. A duration without months is returned as a `timedelta`."""

    months: int
    time: timedelta = timedelta(0)


class ValueConversionError(DataError):
    """The object at `index` cannot be converted to its column's type."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index = index
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class ImageFactory(Protocol):
    """The interface of the class `neurodl.images.Image`, which this package cannot import."""

    def from_path(self, path: Any, /) -> Tensor: ...

    def from_pil(self, image: Any, /) -> Tensor: ...


def to_python(dictionary: ValueDictionary, encoded: np.ndarray, type_: Type) -> list[Any]:
    return values_to_python(dictionary, dictionary.decode_values(encoded, type_), type_)


def values_to_python(dictionary: ValueDictionary, values: np.ndarray, type_: Type) -> list[Any]:
    """Convert `values` to Python objects. Times are truncated to microseconds, the resolution of `datetime`."""
    if type_ is Type.DATETIME:
        return ((values // 1000).astype("m8[us]").astype(object) + EPOCH).tolist()
    if type_ is Type.DURATION:
        if values.dtype == object:
            return list(map(_to_python_duration, values))
        return (values // 1000).astype("m8[us]").tolist()
    return dictionary.to_constants(values, type_)


def _to_python_duration(duration: int) -> timedelta | Duration:
    months, nanoseconds = split_duration(duration)
    fixed_time = timedelta(microseconds=nanoseconds // 1000)
    return Duration(months, fixed_time) if months else fixed_time


def infer_value_type(item: object) -> Type | None:
    """Return the default type of a column that holds objects like `item`."""
    if isinstance(item, np.number) and item.dtype.kind in "iuf":
        bits = 8 * item.itemsize
        return Type(f"{item.dtype.kind}{min(max(bits, 32), 64) if item.dtype.kind == 'f' else bits}")
    if isinstance(item, int) and not isinstance(item, bool):
        integer_types = (type_ for type_ in (Type.I32, Type.I64, Type.I128) if abs(item) <= RANGES[type_][1])
        return next(integer_types, Type.U128)
    candidates = (Type.BOOL, Type.F64, Type.STRING, Type.DATETIME, Type.DURATION, Type.TENSOR)
    return next((type_ for type_ in candidates if _is_convertible(type_, type(item))), None)


def from_python(
    dictionary: ValueDictionary,
    objects: Sequence[Any] | np.ndarray,
    type_: Type,
    image_factory: ImageFactory | None = None,
) -> np.ndarray:
    """Encode `objects`. With `image_factory`, a Tensor may also be a PIL image or an `os.PathLike`."""
    if not len(objects):
        return np.empty(0, dtype=np.int64)
    is_flat_array = isinstance(objects, np.ndarray) and objects.ndim == 1 and objects.dtype.kind in "biufmM"
    classes = {type(objects[0])} if is_flat_array else set(map(type, objects))
    if invalid_classes := {class_ for class_ in classes if not _is_convertible(type_, class_)}:
        index = next(index for index, item in enumerate(objects) if type(item) in invalid_classes)
        if isinstance(objects, np.ndarray) and is_flat_array and objects.dtype.kind == "f":
            # One empty cell makes pandas turn a whole column into floats.
            index = int(np.isnan(objects).argmax())
        raise ValueConversionError(index, _format_type_error(objects[index], type_))

    if type_ in TEXTS:
        values = dictionary.intern_objects(_convert_texts(objects, classes, type_))
    elif type_ in FLOATS:
        values = _convert_floats(objects, type_)
    elif type_ is Type.BOOL:
        values = np.array(objects, dtype=bool)
    elif type_ is Type.TENSOR:
        values = dictionary.intern_objects(_convert_tensors(objects, classes, image_factory))
    elif type_ is Type.DATETIME or type_ is Type.DURATION:
        if is_flat_array:
            values = _convert_numpy_times(np.asarray(objects))
        else:
            values = build_integer_array(_convert_each(_convert_time, objects))
    elif is_flat_array:
        values = np.array(objects, dtype=np.uint64 if classes == {np.uint64} else np.int64)
    else:
        values = build_integer_array(objects if classes == {int} else list(map(int, objects)))

    if (overflow_mask := find_out_of_range(values, type_)) is not None:
        index = int(overflow_mask.argmax())
        raise ValueConversionError(index, f"{format_short_repr(objects[index])} lies outside the range of {type_}")
    return dictionary.encode_values(values, type_)


def _is_convertible(type_: Type, class_: type) -> bool:
    if type_ in TEXTS:
        return issubclass(class_, str | os.PathLike)
    if type_ is Type.BOOL:
        return issubclass(class_, bool | np.bool_)
    if type_ is Type.DATETIME:
        return issubclass(class_, date | np.datetime64)
    if type_ is Type.DURATION:
        return issubclass(class_, timedelta | np.timedelta64 | Duration)
    if type_ is Type.TENSOR:
        arrays = (Tensor, np.ndarray, list, get_loaded_class("torch", "Tensor"))
        return issubclass(class_, (*arrays, os.PathLike, get_loaded_class("PIL.Image", "Image")))
    if issubclass(class_, bool | complex | np.complexfloating | np.timedelta64):
        return False
    return issubclass(class_, Number if type_ in FLOATS else int | np.integer)


def get_loaded_class(module: str, name: str) -> Any:
    """Return a class for `isinstance` without importing `module`. If it is not loaded, `()` matches nothing."""
    return getattr(sys.modules.get(module), name, ())


def is_missing_value(item: object) -> bool:
    """Return whether `item` is None, a NaN, or the `NA` or `NaT` of pandas or NumPy."""
    if isinstance(item, float | np.floating | np.datetime64 | np.timedelta64 | Decimal):
        return bool(item != item)
    return item is None or type(item).__name__ in ("NAType", "NaTType")


def _format_type_error(item: object, type_: Type) -> str:
    if is_missing_value(item):
        return f"expected {type_}, but the value is missing ({item})"
    hint = f"; {PATH_HINT}" if type_ is Type.TENSOR and isinstance(item, str) else ""
    return f"expected {type_}, but got {format_short_repr(item)} ({type(item).__name__}){hint}"


def format_short_repr(item: object) -> str:
    if isinstance(item, int) and item.bit_length() > 256:
        return f"an integer of {item.bit_length()} bits"
    text = str(item) if isinstance(item, np.number) else repr(item)
    return text if len(text) <= 80 else text[:77] + "..."


def _convert_each(convert: Callable[[Any], Any], objects: Sequence[Any] | np.ndarray) -> list[Any]:
    converted: list[Any] = []
    try:
        for item in objects:
            converted.append(convert(item))
    except ValueConversionError as error:
        raise ValueConversionError(len(converted), error.reason) from None
    except (ValueError, OverflowError, DataError) as error:
        raise ValueConversionError(len(converted), str(error)) from error
    return converted


def _convert_texts(objects: Any, classes: set[type], type_: Type) -> Sequence[str]:
    # `str(item)` would give the name of an enum member instead of its value.
    texts = objects if classes == {str} else [str.__str__(os.fsdecode(item)) for item in objects]
    if type_ is Type.CHAR and set(map(len, texts)) != {1}:
        index = next(index for index, text in enumerate(texts) if len(text) != 1)
        raise ValueConversionError(index, f"expected one character, but got {format_short_repr(texts[index])}")
    return texts


def _convert_floats(objects: Any, type_: Type) -> np.ndarray:
    try:
        doubles = np.asarray(objects, dtype=np.float64)
    except OverflowError:
        doubles = np.array(_convert_each(float, objects))
    with np.errstate(over="ignore"):
        values = doubles.astype(np.float32) if type_ is Type.F32 else doubles
    if not np.isfinite(values).all():
        if (nan_mask := np.isnan(values)).any():
            raise ValueConversionError(int(nan_mask.argmax()), _format_type_error(np.nan, type_))
        if (overflow_mask := np.isinf(values) & np.isfinite(doubles)).any():
            raise ValueConversionError(
                int(overflow_mask.argmax()), f"{doubles[overflow_mask][0]} lies outside the range of {type_}"
            )
    return values


def _convert_time(item: Any) -> int:
    """Convert a date, time or duration to a DateTime or Duration constant."""
    if isinstance(item, np.generic):
        return _convert_numpy_times(np.array([item])).item()
    if item != item:
        raise ValueError(f"the value is missing ({item})")
    # pandas' Timestamp and Timedelta also have nanoseconds.
    if isinstance(item, datetime):
        return to_epoch_nanoseconds(item) + getattr(item, "nanosecond", 0)
    if isinstance(item, date):
        return to_epoch_nanoseconds(datetime.combine(item, time()))
    months, fixed_time = (item.months, item.time) if isinstance(item, Duration) else (0, item)
    if not isinstance(months, int) or not isinstance(fixed_time, timedelta):
        raise ValueError(f"{format_short_repr(item)} needs a whole number of months and a timedelta")
    nanoseconds = to_nanoseconds(fixed_time) + getattr(fixed_time, "nanoseconds", 0)
    if not is_valid_duration(months, nanoseconds):
        raise ValueError(f"{format_short_repr(item)} is too long for a Duration")
    return months * MONTH + nanoseconds


def _convert_numpy_times(times: np.ndarray) -> np.ndarray:
    if (nat_mask := np.isnat(times)).any():
        raise ValueConversionError(int(nat_mask.argmax()), "the value is missing (NaT)")
    unit, count = np.datetime_data(times.dtype)
    if unit in ("Y", "M") and times.dtype.kind == "m":
        return times.astype("m8[M]").astype(np.int64).astype(object) * MONTH
    if unit not in _NANOSECONDS_BY_UNIT:
        unit, count = "D" if unit in ("Y", "M") else "ns", 1
        times = times.astype(f"{times.dtype.kind}8[{unit}]")
    ticks, tick_nanoseconds = times.astype(np.int64), _NANOSECONDS_BY_UNIT[unit] * count
    max_index = int(np.abs(ticks).argmax())
    max_nanoseconds = abs(ticks.item(max_index)) * tick_nanoseconds
    if not is_valid_duration(0, max_nanoseconds):
        raise ValueConversionError(max_index, f"{times[max_index]} is too large a time")
    return ticks * tick_nanoseconds if max_nanoseconds < 2**63 else ticks.astype(object) * tick_nanoseconds


def _convert_tensors(
    objects: Sequence[Any] | np.ndarray, classes: set[type], image_factory: ImageFactory | None
) -> list[Tensor]:
    """Convert `objects` to tensors. Arrays of one shape and dtype are copied and validated as one stack."""
    if classes == {np.ndarray} and objects[0].ndim and len({(a.shape, a.dtype) for a in objects}) == 1:
        # After an error, the conversion below finds the index of the invalid array.
        with suppress(ValueError):
            return Tensor.from_rows(_convert_tensor(list(objects), None).array)
    return _convert_each(lambda item: _convert_tensor(item, image_factory), objects)


def _convert_tensor(item: Any, image_factory: ImageFactory | None) -> Tensor:
    if isinstance(item, Tensor):
        return item
    if isinstance(item, get_loaded_class("torch", "Tensor")):
        item = item.detach().cpu()
        # NumPy has no bfloat16.
        item = (item.float() if item.is_floating_point() and item.element_size() < 4 else item).numpy()
    if isinstance(item, np.ndarray | list):
        # The array is copied, because the caller may modify it later.
        array = np.array(item)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"a Tensor holds numbers, but this one holds {array.dtype}")
        if np.isnan(array).any():
            raise ValueError("the Tensor holds a NaN")
        return Tensor(array)
    if image_factory is None:
        raise ValueError(_format_type_error(item, Type.TENSOR))
    return image_factory.from_path(item) if isinstance(item, os.PathLike) else image_factory.from_pil(item)
