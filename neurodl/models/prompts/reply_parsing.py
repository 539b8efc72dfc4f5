"""Parses typed values and JSON tuples from model replies. Many formats are accepted, but no ambiguous value is."""

import math
import re
import unicodedata
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

import msgspec

from neurodl.gateway import BadReply
from neurodl.models.prompts.language_task import LanguageTask, OutputField
from neurodl.values.date_parsing import parse_datetime_text
from neurodl.values.number_parsing import AmbiguousValueError, normalize_number
from neurodl.values.text import parse_constant
from neurodl.values.types import FLOATS, INTEGERS, NUMBERS, RANGES, Type

# Powers of ten. A lowercase `m` is left out, because it also means metres and minutes.
_SCALE_SUFFIXES = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9, "T": 12}
_SCALE_WORDS = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_SCALED_NUMBER = rf"(.*[0-9])({'|'.join(_SCALE_SUFFIXES)})?((?ai: (?:{'|'.join(_SCALE_WORDS)}))*)"
_BOOLEAN_LABELS = {True: ("true", "yes"), False: ("false", "no")}
UNKNOWN = "unknown"


def get_values_by_label(field: OutputField, optional: bool) -> dict[str, Any]:
    """Map each label that a reply may use for the closed `field` to its value. "Unknown" maps to None."""
    values_by_label = dict(zip(field.labels, field.values, strict=True))
    if field.type is Type.BOOL:
        values_by_label |= {label: value for value in field.values for label in _BOOLEAN_LABELS[value]}
    if optional and UNKNOWN not in map(str.lower, values_by_label):
        values_by_label[UNKNOWN] = None
    return values_by_label


def parse_field_value(cell: Any, field: OutputField, *, exact: bool = False) -> Any:
    """Convert a JSON value or generated text to a constant. Raises `ValueError` unless it fits the column.

    A fraction in an integer column is rounded half away from zero, or is an error if `exact` is set.
    """
    try:
        return _parse_choice(cell, field) if field.is_closed else _parse_open_value(cell, field.type, exact)
    except AmbiguousValueError:
        raise
    except ValueError, ArithmeticError:
        expected = f"one of the choices of `{field.name}`" if field.is_closed else f"a valid {field.type}"
        raise ValueError(f"{format_excerpt(cell)} is not {expected}") from None


def _parse_choice(cell: Any, field: OutputField) -> Any:
    if isinstance(cell, str):
        values_by_label = get_values_by_label(field, optional=False)
        if cell in values_by_label:
            return values_by_label[cell]
        matches = {value for label, value in values_by_label.items() if label.casefold() == cell.strip().casefold()}
        if len(matches) == 1:
            return matches.pop()
    elif isinstance(cell, bool) == (field.type is Type.BOOL):
        return field.values[field.values.index(_parse_open_value(cell, field.type) if field.type in FLOATS else cell)]
    raise ValueError


def _parse_open_value(cell: Any, type_: Type, exact: bool = False) -> Any:
    if type_ in NUMBERS:
        return _parse_number(cell, type_, exact)
    if not isinstance(cell, str):
        raise ValueError
    if type_ is Type.DATETIME:
        # A reply without a four-digit year is an incomplete date, and never Unix seconds.
        if not re.search(r"(?<![0-9])(?:[0-9]{4}|[0-9]{8})(?![0-9])", cell):
            raise ValueError
        return parse_datetime_text(cell)
    # A Duration without a unit would be read as seconds.
    if type_ is Type.DURATION and cell.strip().lstrip("+-").isdigit():
        raise ValueError
    return parse_constant(cell, type_)


def _parse_number(cell: Any, type_: Type, exact: bool) -> Any:
    if isinstance(cell, str):
        number = _parse_scaled_number(" ".join(cell.split()), type_)
    elif isinstance(cell, bool) or not isinstance(cell, int | float) or not math.isfinite(cell):
        raise ValueError
    else:
        number = Decimal(cell)
    if type_ in INTEGERS:
        rounded = number.to_integral_value(ROUND_HALF_UP)
        if not RANGES[type_][0] <= rounded <= RANGES[type_][1] or (exact and rounded != number):
            raise ValueError
        return int(rounded)
    if not math.isfinite(constant := parse_constant(str(number), type_)):
        raise ValueError
    return constant


def _parse_scaled_number(text: str, type_: Type) -> Decimal:
    """Parse a number as in a file, with an optional scale: `12k`, `2.5 million`. `8,848` is 8848."""
    if match := re.fullmatch(r"(-?)([0-9]*) ?([¼-¾⅐-⅞])", text):
        return Decimal(f"{match[1]}{int(match[2] or 0) + unicodedata.numeric(match[3])!r}")
    if not (match := re.fullmatch(_SCALED_NUMBER, text)):
        raise ValueError
    scale = _SCALE_SUFFIXES.get(match[2], 0) + sum(_SCALE_WORDS[word] for word in match[3].lower().split())
    # As an integer, `8.848` may have a group separator.
    ambiguous_point = type_ in INTEGERS and not scale
    normalized = normalize_number(match[1], ambiguous_point=ambiguous_point, ambiguous_comma=False)
    if not (number_match := re.fullmatch(r"(-?[0-9]+(?:\.[0-9]+)?)(?:[eE]([-+]?[0-9]{1,3}))?", normalized)):
        raise ValueError
    return Decimal(f"{number_match[1]}e{int(number_match[2] or 0) + scale}")


def parse_tuples(data: Any, task: LanguageTask) -> list[tuple[Any, ...]]:
    """Return the tuples in the JSON `data`: an object or, under `many`, also a list or an object around a list."""
    fields = task.fields
    if task.kind == "many" and isinstance(data, dict) and len(data) == 1:
        [inner] = data.values()
        data = inner if isinstance(inner, list) else data
    items = data if isinstance(data, list) and (task.kind == "many" or len(data) == 1) else [data]
    tuples = []
    for item in items:
        if item is None and task.optional:
            continue
        if not isinstance(item, dict):
            if len(fields) > 1:
                raise BadReply(f"expected a JSON object in the reply, got {format_excerpt(item)}")
            item = {fields[0].name: item}
        if missing_names := [field.name for field in fields if field.name not in item]:
            raise BadReply(f"the reply {format_excerpt(item)} has no `{missing_names[0]}`")
        if task.optional and any(_is_unknown(item[field.name], field) for field in fields):
            continue
        try:
            tuples.append(tuple(parse_field_value(item[field.name], field) for field in fields))
        except ValueError as error:
            raise BadReply(f"the reply does not fit the declaration: {error}") from None
    return tuples


def _is_unknown(cell: Any, field: OutputField) -> bool:
    return cell is None or (str(cell).strip().lower() == UNKNOWN and UNKNOWN not in map(str.lower, field.labels))


def extract_json(text: str) -> Any:
    """Decode the only JSON value in `text`, which may be inside a code fence or between sentences."""
    for pattern in (r"(.+)", r"```(?:json)?(.*?)```", r"\A[^[]*+(\[.*\])", r"\A[^{]*+(\{.*\})"):
        matches = re.findall(pattern, text, re.DOTALL | re.IGNORECASE)
        # A list that is nested in an object is not the whole reply.
        if len(matches) == 1 and not (matches[0].startswith("[") and "{" in text[: text.find(matches[0])]):
            try:
                return msgspec.json.decode(matches[0])
            except msgspec.DecodeError, RecursionError:
                pass
    raise BadReply(f"the reply {format_excerpt(text)} is not JSON")


def truncate_at_stop(text: str, stop: tuple[str, ...]) -> str:
    return text[: min((text.find(sequence) for sequence in stop if sequence in text), default=len(text))]


def format_excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
