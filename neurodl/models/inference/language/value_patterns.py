"""Regular expressions for the numbers, dates and durations that a model writes. They parse nothing.

A *start* constrains decoding, and is in the syntax that `regex` and llguidance share. Any text may follow it,
so the model is never forced to add a digit. An *extent* covers all the text that may belong to the value,
including forms that `parse_field_value` rejects, so that a value is never read from only a prefix.
"""

from functools import cache

from neurodl.values.types import NUMBERS, Type

_SIGN = "[-+−]"
_SPACE = "[ \u00a0\u2009\u202f]"
_UNSIGNED = r"\.?[0-9]+(?:[.,][0-9]+)*"
_WORD_END = r"(?![\p{L}\p{N}])"
_MONTHS = "January February March April May June July August September October November December"

_SCALE_WORD = (
    r"(?i:(?:hundred|thousand|(?:m|b|tr|quadr|quint)illi(?:on|ard)|lakh|lac|crore|dozen|grand)(?:s|ths?|en?)?"
    r"|k|bn|bln|mn|mln|mil|mill|mio|mrd|tn|trn)|MM|[MBT]"
)
_FRACTION = r"and (?:an?|one|two|three|[0-9]+)[- /](?:half|thirds?|quarters?|[0-9])"
_NUMBER_CONTINUATIONS = (
    r"\p{N}",
    # Group separators, decimal marks, exponents, ratios and ranges.
    rf"(?:[.,'’_:]|{_SPACE}|[eE]{_SIGN}?|{_SPACE}?[-–/^]{_SPACE}?{_SIGN}?| to )\p{{N}}",
    rf"{_SPACE}?[x×*]{_SPACE}?10",
    rf"(?:{_SPACE}|-)?(?:{_SCALE_WORD}){_WORD_END}",
    # After a space, these are units.
    rf"[mb]{_WORD_END}",
    rf"{_SPACE}?[百千万萬亿億兆만억]",
    rf" {_FRACTION}",
    "⁻",
)
_MERIDIEM = rf"(?i:[ap]\.? ?m){_WORD_END}"
_TIME = (
    rf"[0-9]{{1,2}}(?:[:.h][0-9]+)+|[0-9]{{1,2}}(?={_SPACE}?(?:{_MERIDIEM}|o['’]clock|Uhr))"
    r"|(?:12 )?(?:noon|midnight)"
)
_OFFSET = rf"{_SPACE}?{_SIGN}{_SPACE}?[0-9]+(?::[0-9]+)*"
_ZONE = r"[A-Z]{2,5}|Z|(?:[A-Z][a-z]+ ){1,3}[Tt]ime|[A-Z][a-z]+/[\w/]+|Eastern|Central|Pacific|(?i:utc|gmt)"
_TIME_CONTINUATIONS = (
    r"[.,:]?[0-9]+",
    rf"\.?{_SPACE}?(?:{_MERIDIEM}|o['’]clock|Uhr|noon|midnight)",
    r" (?:in the (?:morning|afternoon|evening)|at night)",
    rf"\.?{_OFFSET}",
    rf"\.?{_SPACE}?(?:{_ZONE}){_WORD_END}",
    rf"\.?{_SPACE}?[(\[](?:{_ZONE})(?:{_OFFSET})?[)\]]",
)
_DURATION_UNIT = (
    r"(?i:(?:nano|micro|milli)?sec(?:ond)?s?|min(?:ute)?s?|hours?|hrs?|days?|weeks?|wks?|months?|mos?|years?|yrs?"
    r"|decades?|centur(?:y|ies)|[nuµm]s|[smhdwy])(?!\p{L})"
)


def _join_alternatives(patterns: tuple[str, ...]) -> str:
    return f"(?:{'|'.join(patterns)})"


@cache
def build_start_pattern(type_: Type) -> str:
    if type_ in NUMBERS:
        # The range of the type is not enforced, because that would turn a too large number into a different one.
        return rf"{_SIGN}?\.?[0-9]"
    if type_ is Type.DATETIME:
        return _build_date_pattern()
    if type_ is Type.DURATION:
        return rf"-?{_UNSIGNED}( ?[smhdwynSMHDWY]|:[0-9])"
    return r"[^\s\ufffd]"


@cache
def build_extent_pattern(type_: Type) -> str:
    start = f"(?:{build_start_pattern(type_)})"
    if type_ in NUMBERS:
        return f"{start}{_join_alternatives(_NUMBER_CONTINUATIONS)}*"
    if type_ is Type.DATETIME:
        time = rf"(?:,? (?:[-–@] )?(?:(?:at )?(?:{_TIME})|at [0-9]+)|[T_](?:{_TIME}|[0-9]+))"
        date_suffix = rf"[-+−][0-9]{{2}}:[0-9]{{2}}| (?:BCE?|B\.C\.|UTC|GMT)(?:{_OFFSET})?"
        return rf"{start}[0-9]*(?:{time}{_join_alternatives(_TIME_CONTINUATIONS)}*|{date_suffix})?"
    if type_ is Type.DURATION:
        further_amount = rf",? (?:and )?{_UNSIGNED} ?{_DURATION_UNIT}"
        return rf"{start}(?:[\p{{L}}\p{{N}}]|[:.][0-9]|{further_amount}| [0-9]+| {_FRACTION})*"
    return start


def _build_date_pattern() -> str:
    """Match exactly the valid dates, in digits or with the name of the month before or after the day."""
    year = "([1-9][0-9]{3})"
    leap_year = "([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
    # `parse_field_value` decides whether the day or the month is first.
    forms = [f"[0-9]{{1,2}}[./][0-9]{{1,2}}[./]{year}"]
    for number, name in enumerate(_MONTHS.split(), 1):
        month = rf"({name}|{name[:3]}{'t?' * (number == 9)}\.?)"
        late_days = "2[0-8]" if number == 2 else "2[0-9]|30" if number in (4, 6, 9, 11) else "2[0-9]|3[01]"
        days = [(f"(0?[1-9]|1[0-9]|{late_days})", f"(0[1-9]|1[0-9]|{late_days})", year)]
        for day, padded_day, years in days + [("29", "29", leap_year)] * (number == 2):
            ordinal = f"{day}(st|nd|rd|th)?"
            forms += [
                f"{years}[-/.]{number:02}[-/.]{padded_day}",
                f"{month} {ordinal},? {years}",
                f"{ordinal} (of )?{month},? {years}",
            ]
    return f"({'|'.join(forms)})"
