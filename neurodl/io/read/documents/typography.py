"""Plain-text forms of the formatting that affects meaning: superscripts, subscripts, strikethrough and checkboxes."""

import re
from typing import Literal

type Script = Literal["superscript", "subscript"]

CHECKBOXES = {True: "☒", False: "☐"}

_SCRIPT_CHARACTERS = "0123456789+-−–=()"
_TRANSLATIONS = {
    "superscript": str.maketrans(_SCRIPT_CHARACTERS, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾"),
    "subscript": str.maketrans(_SCRIPT_CHARACTERS, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎"),
}
# These read the same on the baseline: ordinal suffixes, symbols, and citations such as `[12]`.
_UNAMBIGUOUS = r"st|nd|rd|th|er|re|ème|TM|SM|\W*|\[.*\]"


def format_script(text: str, script: Script) -> str:
    """Return `text` in Unicode superscripts or subscripts, else in the form `^n` or `_(max)`."""
    core = text.strip()
    if set(core) <= set(_SCRIPT_CHARACTERS + ", "):
        return text.translate(_TRANSLATIONS[script])
    if re.fullmatch(_UNAMBIGUOUS, core):
        return text
    operator = "^" if script == "superscript" else "_"
    return text.replace(core, operator + (core if len(core) == 1 else f"({core})"))


def format_strikethrough(text: str) -> str:
    return text.replace(core, f"~~{core}~~") if (core := text.strip()) else text
