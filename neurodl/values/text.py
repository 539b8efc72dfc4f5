"""Formatting constants as text, and parsing that text."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from neurodl.values.escapes import ESCAPES, escape_controls
from neurodl.values.times import format_datetime, format_duration, parse_datetime_literal, parse_duration
from neurodl.values.types import FLOATS, INTEGERS, RANGES, Type

_FLOAT_PATTERN = r"(?i)[+-]?(?:(?:[0-9]++(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"


def format_constant(constant: Any, type_: Type, quoted: bool = True) -> str:
    return get_formatter(type_, quoted)(constant)


@cache
def get_formatter(type_: Type, quoted: bool = True) -> Callable[[Any], str]:
    """Return the function that formats constants of `type_`: as literals if `quoted`, else without escapes."""
    format_unquoted = _format_integer if type_ in INTEGERS else _UNQUOTED_FORMATTERS.get(type_, str)
    if not quoted:
        return format_unquoted
    if type_ is Type.STRING or type_ is Type.CHAR:
        return partial(_quote_text, '"' if type_ is Type.STRING else "'")
    prefix = {Type.SYMBOL: "s", Type.DATETIME: "t", Type.DURATION: "d"}.get(type_)
    return (lambda constant: f'{prefix}"{escape_controls(format_unquoted(constant))}"') if prefix else format_unquoted


def unescape_string(text: str) -> str:
    """Replace the backslash escapes in the content of a String or char literal."""
    return re.sub(r"(?s)\\(.)", lambda match: ESCAPES.get(match[1], match[0]), text)


def _quote_text(quote: str, text: str) -> str:
    return quote + escape_controls(text.replace("\\", "\\\\").replace(quote, "\\" + quote)) + quote


def _format_integer(number: int) -> str:
    try:
        return str(number)
    except ValueError:  # `str` refuses more than 4,300 digits, which an intermediate result can have.
        from decimal import Decimal

        return str(Decimal(number))


def _format_f64(number: float) -> str:
    # Adding zero turns -0.0 into 0.0, as encoding does.
    text = str(number + 0.0)
    return np.format_float_positional(float(number), trim="-") if "e" in text else text.removesuffix(".0")


_UNQUOTED_FORMATTERS: dict[Type, Callable[[Any], str]] = {
    Type.F32: lambda number: np.format_float_positional(np.float32(number + 0.0), trim="-"),
    Type.F64: _format_f64,
    Type.BOOL: lambda value: "true" if value else "false",
    Type.DATETIME: format_datetime,
    Type.DURATION: format_duration,
    Type.ENTITY: "entity({:#x})".format,
}


def parse_constant(text: str, type_: Type) -> Any:
    """The inverse of `format_constant` with `quoted=False`. Raises ValueError."""
    if type_ in INTEGERS:
        digits = text[1:] if text.startswith(("+", "-")) else text
        if digits.isascii() and digits.isdigit():
            low, high = RANGES[type_]
            if len(digits) < 4000 and low <= (number := int(text)) <= high:
                return number
            raise ValueError(f"{text!r} lies outside the range of {type_}, {low} to {high}")
    elif type_ in FLOATS:
        if re.fullmatch(_FLOAT_PATTERN, text):
            return float(text) if type_ is Type.F64 else _round_to_f32(float(text))
    elif type_ is Type.STRING or type_ is Type.SYMBOL or (type_ is Type.CHAR and len(text) == 1):
        return text
    elif type_ is Type.BOOL and text.lower() in ("true", "false"):
        return text.lower() == "true"
    elif type_ is Type.DATETIME:
        return parse_datetime_literal(text)
    elif type_ is Type.DURATION:
        return parse_duration(text)
    elif type_ is Type.ENTITY and (match := re.fullmatch(r"entity\(0x([0-9a-f]{1,16})\)", text)):
        return int(match[1], 16)
    raise ValueError(f"{text!r} is not a value of type {type_}")


def _round_to_f32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))
