"""The interface between the rows of a batch, the scheduler and the model runners."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from msgspec import Struct, structs

from neurodl.runtime import memory


class Query(Struct, eq=False):
    """A request for the distribution of the token after `prompt` and `continuation`, or at a prompt's first mask."""

    prompt: list[int]
    continuation: tuple[int, ...] = ()
    # The only tokens whose log-probabilities are needed. If it is empty, those of the whole vocabulary are.
    candidates: Sequence[int] = ()
    # Returns at most the given number of tokens that are likely to come next, for speculative decoding.
    propose_draft: Callable[[int], list[int]] | None = None
    # The proposed tokens that the runner used.
    draft: Sequence[int] = ()
    # The result, which is empty until the query has run. With `candidates`, it has a float for each. Otherwise it has a
    # tensor of log-probabilities for the next token, and one more for the token after each token of `draft`.
    scores: Sequence[Any] = ()
    # The index of the maximum of each tensor in `scores`.
    best_tokens: Sequence[int] = ()

    @property
    def token_count(self) -> int:
        return len(self.prompt) + len(self.continuation)


# The computation of one row. It yields a non-empty list of queries, and is resumed when all of them have results.
type RowCoroutine[Result] = Generator[list[Query], None, Result]


class ModelRunner(Protocol):
    def run_step(self, queries: Sequence[Query]) -> tuple[list[Query], Any]:
        """Make progress on `queries`. Return those that are complete, and `1 + len(draft)` rows of logits for each."""


class StepLimits(Struct, frozen=True):
    # The rows in progress.
    row_count: int
    # The tokens of a forward pass over packed sequences, and the queries of any forward pass.
    token_count: int
    query_count: int
    # Drafts fill a step up to this number of tokens. In a larger step, a token costs as much as it does in any other.
    speculation_token_count: int
    # The sequences and the tokens with which a padded batch starts.
    padded_sequence_count: int
    padded_token_count: int
    # The keys of one attention call. On a CPU, they should fit in its cache.
    attention_key_count: int
    # The cost of reading a key, relative to that of multiplying it by one query.
    key_read_cost: int
    cache_bytes: int

    def divide_by(self, divisor: int) -> StepLimits:
        return StepLimits(*(max(limit // divisor, 1) for limit in structs.astuple(self)))


def get_step_limits(device: str, max_memory: int | None = None, has_documents: bool = False) -> StepLimits:
    """Return the limits for `device`. `max_memory` is the limit of the process's memory, in bytes.

    With `has_documents`, the KV cache is larger, because another predicate is likely to read the same long texts.
    """
    host_cache_bytes = memory.get_cache_budget(1 / 5 if has_documents else 1 / 16, max_memory)
    if device == "cpu":
        return StepLimits(128, 512, 512, 32, 32, 6_000, 2_048, 16, host_cache_bytes)
    if not device.startswith("cuda"):
        return StepLimits(256, 2_048, 512, 128, 128, 24_000, 2**15, 64, host_cache_bytes)
    import torch

    total_bytes = torch.cuda.get_device_properties(device).total_memory
    cache_bytes = (total_bytes - torch.cuda.memory_allocated(device)) // 3
    limits = StepLimits(2_048, 16_384, 2_048, 512, 512, 96_000, 2**18, 128, cache_bytes)
    # These sizes suit 64 GiB or more.
    return structs.replace(limits.divide_by(min(max(2**36 // total_bytes, 1), 8)), cache_bytes=cache_bytes)
