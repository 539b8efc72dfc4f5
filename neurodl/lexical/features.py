"""Splits text into features: words and character trigrams, or unigrams and bigrams in scripts without spaces."""

import re
import unicodedata

import regex

# The accents of Latin, Greek and Cyrillic letters, the optional vowel marks of Hebrew and Arabic, variation selectors,
# and the soft hyphen. The marks of other scripts distinguish words.
_IGNORED_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u064b-\u065f\u0670\ufe00-\ufe0f\xad]")
# Letters with a stroke and ligatures, which Unicode does not decompose.
_BASE_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe"})
# Hangul has spaces, but attaches particles to its words. Each emoji is a word.
_UNSEGMENTED = (
    r"[[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Line_Break=SA}\p{Tibetan}\p{Emoji_Presentation}]--\p{P}]"
)
_UNSEGMENTED_RUN = regex.compile(f"({_UNSEGMENTED}+)", regex.V1)
_WORD = regex.compile(r"[\p{L}\p{M}]+|\p{N}+(?:\.\p{N}+)*")


def split_tokens(text: str) -> list[str]:
    """Split `text` at white space, after folding case, accents and character width."""
    if text.isascii():
        return text.lower().split()
    folded = _IGNORED_MARKS.sub("", unicodedata.normalize("NFKD", text.replace("™", " ")).casefold())
    return unicodedata.normalize("NFC", folded.translate(_BASE_LETTERS)).split()


def extract_features(token: str) -> list[str]:
    """Return the features of a token from `split_tokens`, with repetitions."""
    if token.isascii():
        return _extract_word_features(token)
    segments = _UNSEGMENTED_RUN.split(token)
    features = [feature for segment in segments[::2] for feature in _extract_word_features(segment)]
    for run in segments[1::2]:
        features += [*run, *map(str.__add__, run, run[1:])]
    return features


def _extract_word_features(token: str) -> list[str]:
    """Return the runs of letters or digits, their concatenation, and its trigrams, with a space at each word boundary.

    The product codes `wh-1000xm4`, `wh1000xm4` and `wh 1000 xm 4` therefore have features in common.
    """
    words = [token] if token.isalpha() else _WORD.findall(token)
    padded = f" {''.join(words)} "
    features = [padded[start : start + 3] for start in range(len(padded) - 2)]
    if len(padded) > 3:
        features.append(padded)
    if len(words) > 1:
        features += [f" {word} " for word in words]
    return features
