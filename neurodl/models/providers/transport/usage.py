"""Reads the token counts of a chat or embeddings response."""

import msgspec
from msgspec import Struct


class _TokenCounts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _UsageEnvelope(Struct):
    usage: _TokenCounts | None = None


def read_token_counts(body: bytes) -> tuple[int, int]:
    """Return the input and output tokens that a response reports, or 0 for each count that it lacks."""
    try:
        usage = msgspec.json.decode(body, type=_UsageEnvelope).usage or _TokenCounts()
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return 0, 0
    input_tokens = max(usage.prompt_tokens or 0, 0)
    # Some servers charge for reasoning tokens that only `total_tokens` includes.
    other_tokens = (usage.total_tokens or 0) - input_tokens if input_tokens else 0
    return input_tokens, max(usage.completion_tokens or 0, other_tokens, 0)
