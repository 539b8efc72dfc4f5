"""`$format`: patterns with `{}` and `{:spec}` placeholders. Any other brace is text."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from neurodl.values.text import get_formatter
from neurodl.values.types import FLOATS, INTEGERS, Type

# A subset of Python's format specification. Widths have at most three digits, which bounds the result's size.
_PLACEHOLDER = re.compile(
    r"\{(?::((?:[^{}]?[<^>])?[+-]?#?0?[0-9]{0,3}[,_]?(?:\.[0-9]{1,3})?[bdoxXeEf%s]?))?\}", re.DOTALL
)

type ValueFormatter = Callable[[Any], str]


def _create_formatter(spec: str, type_: Type) -> ValueFormatter:
    to_text = get_formatter(type_, quoted=False)
    if not spec:
        return to_text
    if type_ not in INTEGERS and type_ not in FLOATS:
        format("", spec)
        return lambda value: format(to_text(value), spec)
    if type_ in FLOATS and spec[-1] not in "bdoxXeEf%s":
        if not re.search(r"\.[0-9]+$", spec):
            return lambda value: _pad_float(to_text(value), spec)
        # As in Rust, a bare precision counts decimals.
        spec += "f"
    format(0.0 if type_ in FLOATS else 0, spec)
    return lambda value: format(value, spec)


def _pad_float(text: str, spec: str) -> str:
    """Apply `spec` to a float's printed form. `float.__format__` would add `.0` or an exponent."""
    from decimal import Decimal

    return format(float(text) if "inf" in text else Decimal(text), f"{spec.replace('#', '')}f")


@lru_cache(maxsize=256)
def compile_pattern(pattern: str, types: tuple[Type, ...]) -> tuple[str, list[ValueFormatter]]:
    """Return a `%` template and a formatter for each value. Raise ValueError if `types` do not fit `pattern`."""
    fragments = _PLACEHOLDER.split(pattern)
    specs = [spec or "" for spec in fragments[1::2]]
    if len(specs) != len(types):
        raise ValueError(f"it has {len(specs)} placeholder(s) for {len(types)} value(s)")
    formatters = []
    for spec, type_ in zip(specs, types, strict=True):
        try:
            formatters.append(_create_formatter(spec, type_))
        except ValueError:
            raise ValueError(f"`{{:{spec}}}` does not apply to a value of type {type_}") from None
    return "%s".join(text.replace("%", "%%") for text in fragments[::2]), formatters


def get_pattern_error(pattern: str, types: Sequence[Type]) -> str | None:
    try:
        compile_pattern(pattern, tuple(types))
    except ValueError as error:
        return str(error)
    return None
