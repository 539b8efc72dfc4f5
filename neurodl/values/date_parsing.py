"""Parsing DateTimes in cells, model responses and literals, independently of the local time zone.

The time of day and its zone are extracted first. The remaining text must be exactly one complete date.
"""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime

from neurodl.values.number_parsing import AmbiguousValueError
from neurodl.values.types import DAY, RANGES, SECOND, Type

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    abbreviation: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for abbreviation in (name, name[:3])
} | {"sept": 9}
# Hours east of UTC: the zones of RFC 2822, and abbreviations that have only one meaning (unlike IST or BST).
_ZONE_OFFSETS = {
    **{"Z": 0, "UT": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "HST": -10},
    **{"MSK": 3, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13},
}

_ZONE_NAME = "|".join(_ZONE_OFFSETS)
_OFFSET = r"(?P<sign>[-+−]) ?(?P<offset_hours>[0-9]{1,2})(?::?(?P<offset_minutes>[0-5][0-9]))?(?![0-9])"
# A zone name after an offset is only a remark, as in `+0100 CET`, `+0100 (CET)` and `+01:00[Europe/Paris]`.
_ZONE_REMARK = r" ?(?:\([a-z ]+\)|\[[\w/+-]+\]|(?-i:[A-Z]{3,5})$)"
_ZONE = (
    rf"(?: ?(?P<parenthesis>\()?(?:(?P<zone>{_ZONE_NAME})(?![a-z]))?(?: ?{_OFFSET}(?:{_ZONE_REMARK})?)?"
    r"(?(parenthesis)\)))?"
)
_MERIDIEM = r" ?(?P<meridiem>[ap])\.? ?m(?![a-z])\.?"
_SECONDS = r"(?P<second>[0-5]?[0-9])(?:[.,](?P<fraction>[0-9]+))?(?![0-9])"
_TIME_PATTERNS = (
    # The colon of an offset, as in `2031-05-06+09:00`, starts no time. That of `06/May/2031:14:00` does.
    r"(?:(?<=[0-9])[T_]|(?<=/[0-9]{4}):|(?<![0-9:+])(?<! -)(?<![0-9]-))"
    rf"(?P<hour>[0-9]{{1,2}})[:h](?P<minute>[0-5]?[0-9])(?::{_SECONDS})?(?![0-9:])(?:{_MERIDIEM})?",
    rf"(?<![0-9.])(?P<hour>[0-9]{{1,2}})(?:\.(?P<minute>[0-5][0-9]))?{_MERIDIEM}",
    # ISO 8601 without colons, or with only an hour.
    r"(?:(?<=[0-9])T|(?<=^[0-9]{8}) |(?<=^[0-9]{4}-[0-9]{2}-[0-9]{2}) )"
    rf"(?P<hour>[0-9]{{2}})(?:(?P<minute>[0-5][0-9])(?:(?=[0-9]{{2}}){_SECONDS})?)?(?![0-9])",
)
_FILLER = (
    r"(?i)\b(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b\.?|at\b|on\b|of\b|the\b)"
    r"|(?<=[0-9])(?:st|nd|rd|th)\b|,"
)
_CENTURY_YEAR = "(?:19|20)[0-9]{2}"
_YEAR_LAST = r"([0-9]{1,2})( ?[-/.] ?| )([0-9]{1,2})\2([0-9]{4}|[0-9]{2})"


def parse_datetime_text(text: str, date_order: str | None = None, *, is_literal: bool = False) -> int:
    """Return the nanoseconds since 1970 UTC. Raises ValueError, or `AmbiguousValueError` instead of guessing.

    `date_order` is "dmy" or "mdy". If `is_literal`, the language's conventions apply: `5/6/31` has its month
    first and a two-digit year, a small number counts Unix seconds, and the date defaults to today in UTC.
    """
    normalized = _normalize_text(text)
    try:
        if re.fullmatch(r"[-+]?[0-9]+(?:\.[0-9]+)?", normalized):
            nanoseconds = _parse_digits(normalized, date_order, is_literal)
        else:
            date_text, time_of_day = _extract_time(normalized)
            if normalized and not date_text:
                if not is_literal:
                    raise AmbiguousValueError(normalized, "it is a time of day without a date")
                date_text = datetime.now(UTC).date().isoformat()
            nanoseconds = _count_nanoseconds(_parse_date(date_text, date_order, is_literal)) + time_of_day
    except AmbiguousValueError:
        raise
    except ValueError as error:
        reason = f": {error}" if error.args else ", such as '2030-12-24 18:00'"
        raise ValueError(f"{text!r} is not a DateTime{reason}") from None
    earliest, latest = RANGES[Type.DATETIME]
    if not earliest <= nanoseconds <= latest:
        raise ValueError(f"{text!r} lies outside the years 1 to 9999")
    return nanoseconds


def find_date_orders(texts: Iterable[str]) -> set[str]:
    """Return the order of each text that is a date in only one order, such as `25/12/2030`."""
    pattern = re.compile(rf"(?<![0-9:/.-]){_YEAR_LAST}(?![0-9])(?<! [0-9]{{2}})")
    matches = filter(None, map(pattern.search, texts))
    return {order for match in matches if (order := _get_date_order(int(match[1]), int(match[3])))}


def _get_date_order(first: int, second: int) -> str | None:
    return "dmy" if first > 12 >= second else "mdy" if second > 12 >= first else None


def _normalize_text(text: str) -> str:
    if not text.isascii():
        text = re.sub(r"([0-9]+) ?[年년] ?([0-9]+) ?[月월] ?([0-9]+) ?[日일]", r"\1-\2-\3 ", text)
        text = re.sub(r"([0-9]+)[时時]([0-9]+)分(?:([0-9]+)秒)?", r"\1:\2:\3", text).removesuffix(":")
    return " ".join(text.split())


def _count_nanoseconds(day: date) -> int:
    return (day.toordinal() - _EPOCH_ORDINAL) * DAY


def _parse_fraction(digits: str) -> int:
    return int(digits[:9].ljust(9, "0"))


def _parse_digits(text: str, date_order: str | None, is_literal: bool) -> int:
    """Parse a date without separators, or Unix seconds."""
    digits, _, fraction = text.partition(".")
    if re.fullmatch(f"{_CENTURY_YEAR}(?:0[1-9]|1[0-2])[0-3][0-9](?:[0-9]{{6}})?", text):
        return parse_datetime_text(f"{text[:4]}-{text[4:6]}-{text[6:8]}T{text[8:] or '00'}")
    if date_order and re.fullmatch(f"[0-9]{{4}}{_CENTURY_YEAR}", text):
        return _count_nanoseconds(_parse_date(f"{text[:2]}/{text[2:4]}/{text[4:]}", date_order, is_literal))
    if len(digits.lstrip("+-")) > 11 and not is_literal:
        raise AmbiguousValueError(
            text, "it is too large for Unix seconds; if it counts milliseconds, read it as an i64"
        )
    if re.fullmatch(f"{_CENTURY_YEAR}|[0-9]{{6}}|[0-9]{{8}}" if is_literal else "(?!0$)[0-9]{1,8}", digits):
        raise AmbiguousValueError(
            text,
            "it may be a year, a date without separators, a spreadsheet's serial number or Unix seconds; "
            f"write a date as 2030-12-24, or Unix seconds as +{text}",
        )
    magnitude = int(digits.lstrip("+-")[:100]) * SECOND + _parse_fraction(fraction)
    return -magnitude if text.startswith("-") else magnitude


def _extract_time(text: str) -> tuple[str, int]:
    """Return `text` without its time and zone, and the nanoseconds from that date's midnight in UTC."""
    for pattern in _TIME_PATTERNS:
        if match := re.search(pattern + _ZONE, text, re.IGNORECASE):
            break
    else:
        # A zone after a bare date. `-08` alone would be a field of the date.
        match = re.search(rf"(?<=[0-9])(?= ?[A-Z+(]| -|-[0-9]{{2}}:){_ZONE}$", text)
    if not match:
        return text, 0
    fields = match.groupdict()
    hour, minute, second = (int(fields.get(name) or 0) for name in ("hour", "minute", "second"))
    if meridiem := (fields.get("meridiem") or "").lower():
        if hour > 12 and meridiem == "a":
            raise ValueError(f"the hour {hour} contradicts AM")
        hour = hour if hour > 12 else hour % 12 + 12 * (meridiem == "p")
    time_of_day = (hour * 3600 + minute * 60 + second) * SECOND + _parse_fraction(fields.get("fraction") or "")
    if time_of_day > DAY:
        raise ValueError("the time of day is after 24:00")
    date_text = f"{text[: match.start()]} {text[match.end() :]}".strip()
    return date_text, time_of_day - _get_offset_seconds(match) * SECOND


def _get_offset_seconds(match: re.Match[str]) -> int:
    zone_offset = _ZONE_OFFSETS[(match["zone"] or "Z").upper()] * 3600
    if not match["sign"]:
        return zone_offset
    offset = int(match["offset_hours"]) * 3600 + int(match["offset_minutes"] or 0) * 60
    if offset >= 24 * 3600:
        raise ValueError("the UTC offset is 24 hours or more")
    offset = offset if match["sign"] == "+" else -offset
    if zone_offset not in (0, offset):
        raise AmbiguousValueError(match.string, f"its offset is not that of {match['zone']}")
    return offset


def _parse_date(text: str, date_order: str | None, is_literal: bool) -> date:
    if re.fullmatch(r"[0-9]{4}(?:-[0-9]{2}-[0-9]{2}|[0-9]{4}|-?W[0-9]{2}-?[1-7])", text):
        return date.fromisoformat(text)
    text = " ".join(re.sub(_FILLER, " ", text).split()).strip(" .-")
    if match := re.fullmatch(r"([0-9]{4})( ?[-/.] ?| )([0-9]{1,2})\2([0-9]{1,2})", text):
        return date(int(match[1]), int(match[3]), int(match[4]))
    if match := re.fullmatch(_YEAR_LAST, text):
        first, separator, second, year = int(match[1]), match[2], int(match[3]), match[4]
        if len(year) == 2 and not is_literal:
            raise AmbiguousValueError(text, "write its year with four digits")
        if "." in separator or first == second:
            # No locale that separates the fields by dots puts the month first.
            date_order = date_order or _get_date_order(first, second) or "dmy"
        date_order = date_order or ("mdy" if is_literal else _get_date_order(first, second))
        if date_order is None and max(first, second) <= 12:
            raise AmbiguousValueError(text, "the day or the month may be first", "date_order")
        day, month = (first, second) if date_order == "dmy" else (second, first)
        if month > 12:
            raise ValueError(f"with the {'day' if date_order == 'dmy' else 'month'} first, its month is {month}")
        return date(_expand_year(year), month, day)
    return _parse_named_month(text)


def _parse_named_month(text: str) -> date:
    tokens = re.findall(r"[0-9]+|[^\s0-9./-]+", text.lower())
    numbers = [token for token in tokens if re.fullmatch("[0-9]{1,2}|[0-9]{4}", token)]
    months = [_MONTHS[token] for token in tokens if token in _MONTHS]
    if (len(tokens), len(numbers), len(months)) != (3, 2, 1):
        if zone := re.search(r"(?<=[0-9] )[A-Z]{2,5}$", text):
            raise ValueError(f"the time zone {zone[0]} is not recognized; write its offset, such as +01:00")
        raise ValueError
    day, year = reversed(numbers) if len(numbers[0]) == 4 else numbers
    if len(year) == 1:
        raise ValueError
    return date(_expand_year(year), months[0], int(day))


def _expand_year(year: str) -> int:
    """Return `year` with its century. A two-digit year is one of 1969 to 2068, as in POSIX."""
    return int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
