"""Parsing numbers in cells and model responses, with either decimal mark and with grouped digits."""

import re
from collections.abc import Iterable
from functools import cache

_SPACE_SEPARATORS = "'’ \u00a0\u2009\u202f"


class AmbiguousValueError(ValueError):
    """The text has several interpretations. `parameter` names the argument that would select one."""

    def __init__(self, text: str, reason: str, parameter: str | None = None) -> None:
        super().__init__(f"{text!r} is ambiguous: {reason}")
        self.parameter = parameter


def normalize_number(
    text: str, decimal_mark: str | None = None, *, ambiguous_point: bool = False, ambiguous_comma: bool = True
) -> str:
    """Return `text` with a decimal point and no group separators, or unchanged if it is not a number.

    Without `decimal_mark`, `1.200` raises `AmbiguousValueError` if `ambiguous_point` is set, and so does
    `1,200` if `ambiguous_comma` is. Otherwise the point is taken as the decimal mark.
    """
    candidates = _get_interpretations(text)
    if decimal_mark:
        if candidates and decimal_mark not in candidates:
            raise ValueError(f"{text!r} is not a number with the decimal mark {decimal_mark!r}")
        return candidates.get(decimal_mark, text)
    if len(set(candidates.values())) > 1 and (ambiguous_point if "." in text else ambiguous_comma):
        reason = f"it is {candidates['.']} with a decimal point, and {candidates[',']} with a decimal comma"
        raise AmbiguousValueError(text, reason, "decimal_mark")
    return next(iter(candidates.values()), text)


def find_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return the decimal mark of each text that is a number under only one mark, such as `2,5`."""
    interpretations = (_get_interpretations(text.strip()) for text in texts if "." in text or "," in text)
    return {next(iter(candidates)) for candidates in interpretations if len(candidates) == 1}


def _get_interpretations(text: str) -> dict[str, str]:
    """Map each decimal mark under which `text` is a number, the point first, to the normalized number."""
    interpretations = {}
    for decimal_mark in ".,":
        if match := _compile_number_pattern(decimal_mark).fullmatch(text):
            sign = "-" if match["sign"] in ("-", "−") else ""
            digits = re.sub(r"[^0-9]", "", match["digits"]) or "0"
            fraction = (match["fraction"] or "").rstrip("0")
            interpretations[decimal_mark] = f"{sign}{digits}{fraction and '.'}{fraction}{match['exponent']}"
    return interpretations


@cache
def _compile_number_pattern(decimal_mark: str) -> re.Pattern[str]:
    separators = ".,".replace(decimal_mark, "") + _SPACE_SEPARATORS
    groupings = [rf"[1-9][0-9]{{0,2}}(?P<separator>[{separators}])[0-9]{{3}}(?:(?P=separator)[0-9]{{3}})*"]
    if decimal_mark == ".":
        # Indian grouping: 12,34,567.
        groupings.append(r"[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}")
    mark = re.escape(decimal_mark)
    return re.compile(
        rf"(?P<sign>[-+−]?)(?={mark}?[0-9])(?P<digits>{'|'.join(groupings)}|[0-9]*)"
        rf"(?:{mark}(?P<fraction>[0-9]*))?(?P<exponent>(?:[eE][-+]?[0-9]+)?)"
    )
