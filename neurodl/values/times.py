"""Formatting DateTimes and Durations, parsing Durations, and converting both from `datetime` objects.

A DateTime is an integer of nanoseconds since 1970 UTC, and a Duration is the integer `months * MONTH + nanoseconds`.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from neurodl.values.types import DAY, MEAN_MONTH, MONTH, SECOND

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# The largest fixed (non-month) component of a Duration, which is also the largest `timedelta`.
MAX_FIXED_TIME = 999_999_999 * DAY

# A unit is any prefix of a name. The first match wins, so that `m` and `mi` are minutes.
_UNITS = (
    ("nanoseconds nsecs", 1),
    ("seconds secs", SECOND),
    ("minutes mins", 60 * SECOND),
    ("microseconds usecs", 10**3),
    ("milliseconds msecs", 10**6),
    ("hours hrs", 3600 * SECOND),
    ("days", DAY),
    ("weeks", 7 * DAY),
    ("months", MONTH),
    ("years yrs", 12 * MONTH),
)
_AMOUNT = r"[\s,]*([+-]?)\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([A-Za-z]+)"
_ISO_DURATION = (
    r"(?:R(-?[0-9]+)MO )?(-?)P(?=.)(?:([0-9]+)Y)?(?:([0-9]+)M)?(?:([0-9]+)W)?(?:([0-9]+)D)?"
    r"(?:T(?=.)(?:([0-9]+)H)?(?:([0-9]+)M)?(?:([0-9]+(?:\.[0-9]+)?)S)?)?"
)


def split_duration(duration: Any) -> tuple[Any, Any]:
    """Return the months and the nanoseconds of a Duration constant, or of an object array of them."""
    months = (duration + MONTH // 2) // MONTH
    return months, duration - months * MONTH


def is_valid_duration(months: int, nanoseconds: int) -> bool:
    return abs(months) < 2**31 and abs(nanoseconds) <= MAX_FIXED_TIME


def to_nanoseconds(time: timedelta) -> int:
    return time.days * DAY + time.seconds * SECOND + time.microseconds * 1000


def to_epoch_nanoseconds(timestamp: datetime) -> int:
    """Return the nanoseconds since 1970 UTC. A naive `timestamp` is taken as UTC."""
    return to_nanoseconds((timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)) - EPOCH)


def format_datetime(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, SECOND)
    # An overflow message may print a year that `datetime` does not support. The calendar repeats every 400
    # years, so whole cycles are counted separately.
    cycles, seconds = divmod(seconds, 146_097 * 86_400)
    timestamp = EPOCH + timedelta(0, seconds)
    return f"{timestamp.year + 400 * cycles:04}{timestamp.isoformat(' ')[4:19]}{_format_fraction(fraction)} UTC"


def format_duration(duration: int) -> str:
    months, time = split_duration(duration)
    days, remainder = divmod(abs(time), DAY)
    text = "-P" if time < 0 else "P"
    if days:
        text += f"{days}D"
    if remainder or not days:
        text += f"T{remainder // SECOND}{_format_fraction(remainder % SECOND)}S"
    return f"R{months}MO {text}" if months else text


def _format_fraction(nanoseconds: int) -> str:
    """Return "", or a decimal point with three, six or nine digits."""
    return f".{nanoseconds:09}".removesuffix("000").removesuffix("000") if nanoseconds else ""


def parse_duration(text: str) -> int:
    """Parse a sum of amounts with units, a number of seconds, `h:mm:ss`, ISO 8601, or `format_duration`'s output."""
    months = time = 0
    for sign, number, unit in _parse_amounts(text.strip()):
        integer_digits, _, decimals = number.partition(".")
        if unit >= MONTH and not decimals.strip("0"):
            months += int(f"{sign}0{integer_digits}") * (unit // MONTH)
        else:
            time += _scale_decimal(sign, number, unit // MONTH * MEAN_MONTH or unit)
    if not is_valid_duration(months, time):
        raise ValueError(f"{text!r} is too long for a Duration")
    return months * MONTH + time


def _parse_amounts(text: str) -> list[tuple[str, str, int]]:
    """Return the sign, the digits and the unit (as a Duration constant) of each amount in `text`."""
    if re.fullmatch(r"[+-]?[0-9]+", text):
        text += "s"
    elif clock := re.fullmatch(r"(-?)([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)", text):
        text = clock.expand(r"\1\2h \1\3m \1\4s")
    text = text.replace(" and ", " ")
    if re.fullmatch(f"(?:{_AMOUNT})++", text):
        return [(sign, number, _parse_unit(name)) for sign, number, name in re.findall(_AMOUNT, text)]
    if match := re.fullmatch(_ISO_DURATION, text):
        months, sign, *numbers = match.groups("")
        amounts = [(sign, number, _parse_unit(name)) for number, name in zip(numbers, "yMwdhms", strict=True)]
        return [("-" * months.startswith("-"), months.lstrip("-"), MONTH), *amounts]
    raise ValueError(f"{text!r} is not a Duration, such as '3 days 4h'")


def _parse_unit(text: str) -> int:
    prefix = "months" if text == "M" else text.lower()
    for names, length in _UNITS:
        if f" {prefix}" in f" {names}":
            return length
    raise ValueError(f"{text!r} is not a unit of time")


def _scale_decimal(sign: str, number: str, unit: int) -> int:
    """Return the decimal `number` times `unit`, rounded toward zero."""
    integer_digits, _, decimals = number.partition(".")
    magnitude = int(f"0{integer_digits}{decimals}") * unit // 10 ** len(decimals)
    return -magnitude if sign == "-" else magnitude


def parse_datetime_literal(text: str) -> int:
    """Parse the text of a `t"..."` literal."""
    from neurodl.values.date_parsing import parse_datetime_text

    return parse_datetime_text(text, is_literal=True)
