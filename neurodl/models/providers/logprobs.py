"""Parses the choice in a server's reply, and computes the distribution of a closed field from the reply's logprobs.

For each generated token, the server lists the most probable alternatives. The probability of an alternative is assigned
to the choices that start with the text so far, followed by that alternative. Probability that cannot be assigned to a
single choice results in intervals.
"""

import bisect
import builtins
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from neurodl.gateway import BadReply
from neurodl.models.prompts.flat_answers import Distribution, ProbabilityInterval, get_bounds
from neurodl.models.prompts.language_task import LanguageTask, OutputField
from neurodl.models.prompts.reply_parsing import extract_json, format_excerpt, get_values_by_label, parse_tuples
from neurodl.models.providers.reasoning import CLOSING_TAG

# The characters that may precede a choice without being part of it.
_DECORATION = " \t\r\n\"'`*:“”‘’«»「」『』："
_INTRODUCTION = r"(?is)[\s*]*((the )?(\w+ )?(answer|label|{name})(:| is\b)|)"
_CHOICE_END = r"""["'`*“”‘’«»「」『』]*\s*($|[\n(}（。．，、；：！？]|[.,;:!…।۔؛،–—-](?!\w))"""
# A token that begins several choices is worth a second request if it has at least this probability.
MIN_FOLLOW_UP_PROBABILITY = 0.05
# Logprobs are single precision, so a list that appears to sum to 1 may omit this much.
_LOGPROB_ROUNDING = 1e-7
# A smaller estimate would vanish when it is subtracted from 1.
_MIN_ESTIMATE = 1e-9
_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}".encode()


class UnreadableTokensError(BadReply):
    def __init__(self, message: str = "the server's logprobs have U+FFFD in place of a choice's tokens") -> None:
        super().__init__(message)


class LogprobToken(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: list[LogprobToken] | None = None

    @property
    def token_bytes(self) -> builtins.bytes:
        """`bytes` is used if the token is only part of a character, in which case `token` is an escape sequence."""
        is_complete = self.token.isascii() and not re.search(r"\\x[0-9a-f]{2}|^$", self.token)
        return bytes(byte & 255 for byte in self.bytes) if self.bytes and not is_complete else self.token.encode()

    @property
    def probability(self) -> float:
        return 0.0 if self.logprob is None else math.exp(min(self.logprob, 0))


type Tokens = Sequence[LogprobToken]


class ChoiceMasses(Struct):
    """Probabilities before they are normalized over the choices."""

    # By value: the probability that is known to belong to it.
    known: dict[Any, float]
    # By group of values: the probability that belongs to the group, but to no particular member.
    tied: dict[tuple[Any, ...], float]
    # The total probability of the tokens that the server did not list, and the most that one of them can have.
    unlisted_total: float
    unlisted_maximum: float
    # The unlisted values that extend the reply, as 10 extends 1, if the server listed no end token.
    extensions: tuple[Any, ...]

    def split_with_extensions(self, chosen_value: Any, distribution: Distribution | None) -> None:
        """Divide the probability of `chosen_value` between it and `extensions`, or else bound it."""
        group = (chosen_value, *self.extensions)
        self.tied[group] = self.tied.get(group, 0.0) + self.known[chosen_value]
        self.known[chosen_value] = 0.0
        # The end token was generated, so it is taken to be at least as probable as each extension.
        min_fraction = 1 / len(group)
        bounds = ProbabilityInterval(estimate=1.0, lower=min_fraction, upper=1.0, unassigned=1 - min_fraction)
        self.split_tie(group, distribution or [(chosen_value, bounds)])

    def split_tie(self, group: tuple[Any, ...], distribution: Distribution) -> None:
        """Divide the probability of `group` according to a `distribution` over its members."""
        mass, unassigned = self.tied.pop(group), 0.0
        for value, probability in distribution:
            bounds = get_bounds(probability)
            self.known[value] += mass * bounds.lower
            unassigned = bounds.unassigned
        if unassigned:
            self.tied[group] = mass * unassigned

    def to_distribution(self) -> Distribution:
        """Normalize over the choices. A tie, or a choice without a listed token, results in intervals."""
        estimates, maxima = dict(self.known), dict(self.known)
        for group, mass in self.tied.items():
            for value in group:
                estimates[value] += mass / len(group)
                maxima[value] += mass
        listed_total = sum(estimates.values())
        if not any(self.known.values()):
            raise BadReply("the logprobs of the reply assign no probability to any single choice")
        unlisted_values = [value for value, mass in maxima.items() if not mass]
        unlisted_total = self.unlisted_total if unlisted_values else 0
        if not (unlisted_total or self.tied):
            return [(value, mass / listed_total) for value, mass in self.known.items()]
        # One part is reserved for the tokens that begin no choice.
        unlisted_estimate = min(
            unlisted_total / (len(unlisted_values) + 1), max(self.unlisted_maximum / 2, _MIN_ESTIMATE)
        )
        estimate_total = listed_total + unlisted_estimate * len(unlisted_values)
        max_total = listed_total + unlisted_total
        unassigned, distribution = (sum(self.tied.values()) + unlisted_total) / max_total, []
        for value, mass in self.known.items():
            estimate = (estimates[value] or unlisted_estimate) / estimate_total
            upper = maxima[value] / listed_total or unlisted_total / max_total
            distribution.append((value, ProbabilityInterval(estimate, mass / max_total, upper, unassigned)))
        return distribution


def parse_choice(text: str, task: LanguageTask) -> Any:
    """Return the value of the choice that `text` names, as plain text or JSON. None means "unknown"."""
    [field] = task.fields
    values_by_label = get_values_by_label(field, task.optional)
    stripped_text = text[_find_choice_start(text, field) :]
    for candidate, normalize in ((text, str), (stripped_text, str), (stripped_text, str.casefold)):
        # Punctuation and an explanation may follow the label, but not another word: "no idea" is not "no".
        matching_labels = [
            label
            for label in values_by_label
            if normalize(candidate[: len(label)]) == normalize(label) and re.match(_CHOICE_END, candidate[len(label) :])
        ]
        if matching_labels:
            label = max(matching_labels, key=len)
            if _mentions_other_choice(candidate[len(label) :], label, values_by_label):
                break
            return values_by_label[label]
    if "{" not in text and text != "null":
        raise BadReply(f"the reply {format_excerpt(text)} is not one of the choices")
    data = extract_json(text)
    if isinstance(data, dict) and len(data) == 1:
        data = dict.fromkeys([field.name], *data.values())
    tuples = parse_tuples(data, task)
    return tuples[0][0] if tuples else None


def _mentions_other_choice(remainder: str, chosen_label: str, values_by_label: dict[str, Any]) -> bool:
    """Whether the text after `chosen_label` makes the reply ambiguous, as in "billing, delivery"."""
    if not remainder:
        return False
    labels = sorted(values_by_label, key=len, reverse=True)
    # A single letter, such as the choice "A", may be an ordinary word in the other case.
    patterns = (re.escape(label) if len(label) == 1 else f"(?i:{re.escape(label)})" for label in labels)
    chosen_value = values_by_label[chosen_label]
    # "Yes, there is no doubt" is not ambiguous.
    terminator = f"(?={_CHOICE_END})" if isinstance(chosen_value, bool) else "(?![A-Za-z0-9])"
    mentions = re.finditer(f"(?<![A-Za-z0-9])(?:{'|'.join(patterns)}){terminator}", remainder)
    chosen_labels = {label.casefold() for label in labels if values_by_label[label] == chosen_value}
    return any(mention[0].casefold() not in chosen_labels for mention in mentions)


def _find_choice_start(text: str, field: OutputField) -> int:
    introduction = re.match(_INTRODUCTION.format(name=re.escape(field.name)), text)
    assert introduction
    start = introduction.end()
    for key in (re.escape(field.name), r"\w+"):
        if member := re.compile(rf'[{{,]\s*"{key}"\s*:').search(text, start):
            start = member.end()
            break
    return len(text) - len(text[start:].lstrip(_DECORATION))


def get_answer_tokens(text: str, tokens: Tokens) -> Tokens:
    """Return the suffix of `tokens` that starts at `text`. Some servers also list the tokens of the reasoning."""
    fragments, expected = [token.token_bytes for token in tokens], text.strip().encode()
    joined, ends = b"".join(fragments), list(itertools.accumulate(map(len, fragments)))
    for index in reversed(range(len(fragments))):
        if fragments[index].strip() and joined.startswith(expected, ends[index] - len(fragments[index].lstrip())):
            return tokens[index:]
    # The text differs from the tokens, as it does if some of them are U+FFFD.
    tags = CLOSING_TAG.finditer(joined.decode("latin-1"))
    return tokens[bisect.bisect_right(ends, max((tag.end() for tag in tags), default=0)) :] or tokens


def sum_choice_masses(tokens: Tokens, field: OutputField, optional: bool, chosen_value: Any) -> ChoiceMasses:
    """Sum the listed alternatives by choice. `chosen_value` is the value that the reply's text names."""
    labels = ({"null": None} if optional else {}) | get_values_by_label(field, optional)
    matcher = _ChoiceMatcher(labels)
    masses: dict[tuple[Any, ...], float] = defaultdict(float)
    # The alternatives that differ from the reply's own tokens only in case or leading punctuation.
    variant_masses: dict[tuple[Any, ...], float] = defaultdict(float)
    prefix, prefix_mass, unlisted_total, unlisted_maximum, unreadable_mass = b"", 1.0, 0.0, 0.0, 0.0
    non_ascii_values = {value for label, value in labels.items() if not label.isascii()}
    for token in tokens[_find_first_token(tokens, field) :]:
        if non_ascii_values and _REPLACEMENT_CHARACTER in token.token_bytes:
            raise UnreadableTokensError
        listed = [(other.token_bytes, other.probability) for other in token.top_logprobs or ()]
        # With sampling or a schema, the generated token may be missing from the list.
        token_probability = sum(mass for text, mass in listed if text == token.token_bytes) or token.probability
        others = [(token_bytes, mass) for token_bytes, mass in listed if token_bytes != token.token_bytes and mass]
        listed_texts = [prefix + token.token_bytes, *(prefix + token_bytes for token_bytes, _ in others)]
        for token_bytes, probability in others:
            text, mass = prefix + token_bytes, prefix_mass * probability
            if _REPLACEMENT_CHARACTER in token_bytes:
                unreadable_mass += mass
            elif matcher.normalize_text(text) == matcher.normalize_text(listed_texts[0]):
                variant_masses[matcher.match_prefix(text)] += mass
            else:
                masses[matcher.match_alternative(text, mass, listed_texts)] += mass
        probabilities = [token_probability, *(probability for _, probability in others)]
        # A sum that is 1 in double precision means that no other token is possible.
        if abs(remainder := 1 - math.fsum(probabilities)) > 1e-14:
            unlisted_total += prefix_mass * max(remainder, _LOGPROB_ROUNDING)
        unlisted_maximum = max(unlisted_maximum, prefix_mass * min(filter(None, probabilities), default=0))
        prefix, prefix_mass = prefix + token.token_bytes, prefix_mass * token_probability
        if len(matcher.match_prefix(prefix)) <= 1:
            break
    if chosen_value not in matcher.match_prefix(prefix):
        raise BadReply("the logprobs of the reply do not match its text")
    masses[chosen_value,] += prefix_mass

    known = {value: masses.get((value,), 0.0) for value in labels.values()}
    tied = {}
    for group, mass in masses.items():
        if len(group) > 1 and mass < MIN_FOLLOW_UP_PROBABILITY and all(known[value] for value in group):
            # An improbable fragment of choices that all have their own tokens is a variant of those tokens.
            variant_masses[group] += mass
        elif len(group) > 1 and mass:
            tied[group] = mass
    # The smallest groups come first, so that a variant is divided in the same ratio as the listed form.
    for group, mass in sorted(variant_masses.items(), key=lambda item: len(item[0])):
        inner_ties = [inner for inner in tied if set(inner) <= set(group)]
        if total := sum(known[value] for value in group) + sum(tied[inner] for inner in inner_ties):
            known.update((value, known[value] * (1 + mass / total)) for value in group)
            tied.update((inner, tied[inner] * (1 + mass / total)) for inner in inner_ties)
    is_significant = unreadable_mass >= MIN_FOLLOW_UP_PROBABILITY
    if unreadable_mass and any(is_significant or not known[value] for value in non_ascii_values):
        raise UnreadableTokensError
    # Some servers list the end token with an empty text.
    candidates = matcher.match_prefix(prefix) if tokens[-1].token_bytes else ()
    extensions = tuple(value for value in candidates if value not in (None, chosen_value) and not known[value])
    return ChoiceMasses(known, tied, unlisted_total, unlisted_maximum, extensions)


def _find_first_token(tokens: Tokens, field: OutputField) -> int:
    """Return the index of the token in which the choice for `field` starts."""
    text = b"".join(token.token_bytes for token in tokens).decode(errors="surrogateescape")
    byte_offset = len(text[: _find_choice_start(text, field)].encode(errors="surrogateescape"))
    ends = list(itertools.accumulate(len(token.token_bytes) for token in tokens))
    return min(bisect.bisect_right(ends, byte_offset), len(tokens) - 1)


class _ChoiceMatcher:
    """Finds the choices that are consistent with a prefix of the reply."""

    def __init__(self, labels: dict[str, Any]) -> None:
        folded = {(label.casefold().lstrip(_DECORATION), value) for label, value in labels.items()}
        # Case and leading punctuation are ignored, unless they are needed to distinguish the choices.
        self._ignores_case = len({label for label, _ in folded} - {""}) == len(folded)
        self._labels = [(self.normalize_text(label.encode()), value) for label, value in labels.items()]

    def normalize_text(self, text: bytes) -> bytes:
        if not self._ignores_case:
            return text.lstrip(b' \n":')
        folded_text = text.decode(errors="surrogateescape").casefold().lstrip(_DECORATION)
        return folded_text.encode(errors="surrogateescape")

    def match_prefix(self, generated_text: bytes) -> tuple[Any, ...]:
        """Return the values of the choices that a reply starting with `generated_text` can name."""
        text = self.normalize_text(generated_text)
        prefix_matches = [value for label, value in self._labels if text and label.startswith(text)]
        full_matches = [
            (len(label), value)
            for label, value in self._labels
            if text.startswith(label) and re.match(r"\s*($|[^\w\s\ufffd])", text[len(label) :].decode(errors="replace"))
        ]
        if not prefix_matches and full_matches:
            return (max(full_matches, key=lambda pair: pair[0])[1],)
        return tuple(dict.fromkeys(prefix_matches))

    def match_alternative(self, text: bytes, mass: float, listed_texts: Sequence[bytes]) -> tuple[Any, ...]:
        """As `match_prefix`, but without the choices that begin with a longer one of `listed_texts`.

        A model that has the token "10" does not write 10 as "1" and "0", so the alternative "1" is the choice 1.
        """
        values, normalized = self.match_prefix(text), self.normalize_text(text)
        if len(values) <= 1:
            return values
        # An improbable fragment may well be an unusual tokenization.
        if mass < MIN_FOLLOW_UP_PROBABILITY and all(label != normalized for label, _ in self._labels):
            return values
        longer_texts = {other for other in map(self.normalize_text, listed_texts) if other.startswith(normalized)}
        claimed_values = {
            value for label, value in self._labels for other in longer_texts - {normalized} if label.startswith(other)
        }
        return tuple(value for value in values if value not in claimed_values) or values
