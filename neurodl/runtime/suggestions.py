""" "Did you mean" hints for error messages, by fuzzy string matching."""

from collections.abc import Iterable


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return a hint for the unknown `name`: its likely correction, or else a list of `known_names`."""
    if not (names := sorted(known_names)):
        return "there is none to choose from"
    choices = ", ".join(f"`{name}`" for name in names[:30]) + ", ..." * (len(names) > 30)
    return suggest_correction(name, names) or f"choose from {choices}"


def suggest_correction(name: str, known_names: Iterable[str]) -> str | None:
    """Return "did you mean `x`?" for the known name closest to `name`, or None if none is close."""
    from difflib import get_close_matches
    from heapq import nsmallest

    # `difflib` is slow, so preselect the names with the most similar character sets.
    letters = set(name.lower())
    candidates = nsmallest(30, set(known_names) - {name}, key=lambda other: (len(letters ^ set(other.lower())), other))
    by_lowercase = {other.lower(): other for other in candidates}
    matches = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    # A transposition in a short name scores below the cutoff, so accept anagrams too.
    matches = matches or [other for other in by_lowercase if sorted(other) == sorted(name.lower())]
    return f"did you mean `{by_lowercase[matches[0]]}`?" if matches else None
