"""Detects from the token count that a server reports whether the server silently truncated the input."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

from neurodl.gateway import RowFault, count_follow_up
from neurodl.models.providers.transport.endpoints import Endpoint

# Appending this raises the token count of any text that the server reads completely.
PADDING = " ." * 4
# How far a truncated input's token count may be from the context size, or from half of it.
_COUNT_TOLERANCE = 4
# The smallest default context size of any Ollama release.
OLLAMA_MIN_CONTEXT_TOKENS = 2048


def estimate_max_tokens(text: str) -> int:
    """Estimate the token count under an inefficient tokenizer, which splits digits and long words."""
    return len(re.findall(r"[A-Za-z]{1,6}|[^ ]", text))


def check_not_truncated(
    endpoint: Endpoint,
    text: str,
    token_count: int,
    count_padded_tokens: Callable[[], int],
    min_limit: int,
    longest_turn_bytes: int = 0,
) -> None:
    """Raise `RowFault` if the server, which reported `token_count`, read only a part of `text`.

    If the count is merely suspicious, `count_padded_tokens` sends the text again with `PADDING` in its first
    turn. The count stays the same only if the server truncates the text or drops that turn.
    `min_limit` is the smallest count that is worth that request.
    `longest_turn_bytes` is the size of the longest turn that the server could have dropped.
    """
    is_ollama = endpoint.is_ollama
    if is_ollama and not token_count and estimate_max_tokens(text) > OLLAMA_MIN_CONTEXT_TOKENS:
        raise RowFault(
            f"the input may be too long: the server may have cut a prompt of {len(text):,} characters, and its "
            "reply has no `usage`; if it never truncates, use it as an `openai:` model"
        )
    if not 100 < token_count < len(text.encode()):
        return
    # No tokenizer needs fewer tokens than this.
    min_tokens = max(len(text.split()) * 0.9, sum(map(len, re.findall(r"\w{1,40}", text))) / 10)
    is_truncated = token_count < min_tokens and (is_ollama or token_count >= 250)
    may_be_truncated = not is_truncated and token_count >= min_limit
    if may_be_truncated and _is_suspicious(text, token_count, longest_turn_bytes, is_ollama):
        count_follow_up()
        # A server that rejects the padded text checks its limits, and so did not truncate the original.
        with suppress(RowFault):
            is_truncated = count_padded_tokens() == token_count
    if is_truncated:
        raise RowFault(
            f"the input is too long: the server cut a prompt of {len(text):,} characters to {token_count:,} "
            "tokens; give the model a larger context (for Ollama, OLLAMA_CONTEXT_LENGTH)"
        )


def _is_suspicious(text: str, token_count: int, longest_turn_bytes: int, is_ollama: bool) -> bool:
    def is_near_multiple(unit: int) -> bool:
        return min(token_count % unit, -token_count % unit) <= _COUNT_TOLERANCE

    # Ollama truncates to the context size or to half of it, also when it is configured as `openai:`.
    is_halved = estimate_max_tokens(text) > 1.7 * token_count
    is_round = any(map(is_near_multiple, (128 if token_count < 600 else 512, 500)))
    if not is_ollama:
        # Other servers may charge for the second request.
        return (is_round and is_halved) or is_near_multiple(2 ** round(math.log2(token_count)))
    # Ollama first drops whole turns, which leaves the count up to one turn below the context size.
    free_tokens = min(max(-token_count % unit, 2 * unit - token_count) for unit in (1000, 1024))
    return is_halved or is_round or free_tokens < longest_turn_bytes / 3
