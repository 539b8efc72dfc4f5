"""The text of values and tags, and the `LineFragment`s that write whole columns of them."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from neurodl.io.write.lines import (
    LineFragment,
    build_float_fragment,
    build_integer_fragment,
    build_text_fragment,
    mask_fragments,
    replace_lines,
)
from neurodl.io.write.output import OutputRelation, has_interval
from neurodl.values.tensor import Tensor
from neurodl.values.text import format_constant
from neurodl.values.types import FLOATS, INTEGERS, SIGNED, TEXTS, Type


def format_for_display(constant: Any, type_: Type) -> str:
    """Return unquoted text, with a DateTime in ISO 8601 and an image as its path."""
    if type_ in TEXTS:
        return constant
    if type_ is Type.DATETIME:
        return format_constant(constant, type_, quoted=False).replace(" UTC", "+00:00").replace(" ", "T")
    if type_ is Type.TENSOR and (name := getattr(constant, "name", None)):
        return name
    return format_constant(constant, type_, quoted=False)


def format_for_storage(constant: Any, type_: Type) -> str:
    """Like `format_for_display`, but a numeric tensor is a JSON list, so that it can be read back."""
    if type_ is not Type.TENSOR or not is_numeric_tensor(constant):
        return format_for_display(constant, type_)
    numbers = constant.array
    if numbers.dtype.kind == "f" and (infinite_mask := np.isinf(numbers)).any():
        numbers = np.where(infinite_mask, numbers.astype(str).astype(object), numbers)
    return msgspec.json.encode(numbers.tolist()).decode()


def is_numeric_tensor(tensor: Tensor) -> bool:
    """Return False for an image, which is written as its path."""
    from neurodl.images import Image

    return not isinstance(tensor, Image)


def format_float(value: float) -> str:
    return "" if value != value else format_constant(value, Type.F64)


def build_column_fragment(
    output: OutputRelation,
    index: int,
    format_value: Callable[[Any, Type], str],
    enum_names: bool = False,
    build_floats: Callable[[np.ndarray], LineFragment] = lambda values: build_float_fragment(values, format_float),
    null_text: str = "null",
) -> LineFragment:
    """Return the fragment that writes column `index`. `format_value` is called once per distinct non-number."""
    column, encoded = output.schema[index], output.table.columns[index]
    null_mask = output.get_null_mask(index)
    if column.type in FLOATS:
        return replace_lines(build_floats(output.dictionary.decode_values(encoded, column.type)), null_mask, null_text)
    if column.type in INTEGERS and not (enum_names and column.members):
        is_int32 = encoded.dtype == np.int32 and column.type in SIGNED
        values = encoded if is_int32 else output.dictionary.decode_values(encoded, column.type)
        if values.dtype != object:
            return replace_lines(build_integer_fragment(values), null_mask, null_text)
    constants, type_, codes = output.factorize_column(index, enum_names)
    return build_text_fragment([*(format_value(constant, type_) for constant in constants), null_text], codes)


def format_tag(tag: Any) -> str:
    """Format a tag that is not a float: a bool, an integer cost or a set of proofs."""
    return str(tag).lower() if isinstance(tag, bool) else str(tag)


def build_tag_fragment(tags: np.ndarray, format_value: Callable[[Any], str] = format_tag) -> LineFragment:
    return build_text_fragment(list(map(format_value, tags.tolist())), np.arange(len(tags)))


def build_rounded_tag_fragments(
    tags: Sequence[np.ndarray], is_probability: bool, format_fallback: Callable[[float], str] = format_float
) -> list[LineFragment]:
    """Write the tag columns `tags` as `0.25`, as bounds `[0.2, 0.3]`, or as an estimate `0.25 [0.2, 0.3]`."""
    value, *bounds = tags
    if value.dtype.kind != "f":
        return [build_tag_fragment(value)]
    estimate = build_float_fragment(_round_to_six_digits(value) if is_probability else value, format_fallback)
    if not bounds:
        return [estimate]
    interval_mask = has_interval(value, *bounds)
    lower = build_float_fragment(round_outward(bounds[0], -1), format_fallback)
    upper = build_float_fragment(round_outward(bounds[1], 1), format_fallback)
    return [
        estimate,
        *mask_fragments(interval_mask & ~np.isnan(value), " "),
        *mask_fragments(interval_mask, "[", lower, ", ", upper, "]"),
    ]


def _round_to_six_digits(values: np.ndarray) -> np.ndarray:
    return np.fromiter(map(float, map("%.6g".__mod__, values.tolist())), dtype=float, count=len(values))


def round_outward(bound: np.ndarray, sign: int) -> np.ndarray:
    """Round to six significant digits, down if `sign` is -1 and up if it is 1, so that `bound` remains valid."""
    rounded = _round_to_six_digits(bound)
    inside_mask = (rounded - bound) * sign < 0
    last_digit = 10 ** (np.floor(np.log10(bound[inside_mask])) - 5)
    rounded[inside_mask] = _round_to_six_digits(rounded[inside_mask] + sign * last_digit)
    return rounded
