"""The argument and the result of `Gateway.ask`, and the content hashes that serve as cache keys."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Struct

from neurodl.errors import DataError, Span
from neurodl.values.tensor import Tensor

KEY_BYTES = 20

# JSON answers by input key, grouped by `Reply.response_model`.
type AnswersByModel = dict[str, dict[bytes, bytes]]


class Questions(Struct, kw_only=True):
    """Requests that share `task` and differ only in their input.

    The task and each input are hashed as JSON, so use strings, numbers, lists, dicts (whose order matters), Structs and
    `Tensor`s. Neither may contain an API key or the predicate's name, so that equal requests have equal hashes.
    """

    # Used in statistics and error messages.
    predicate: str
    span: Span
    # Everything that the requests share and that can change an answer, including the version of the plugin's format.
    task: Any
    # May contain duplicates.
    inputs: Sequence[Any]
    # Formats the row of `inputs[i]` for an error message, such as `("K2", _)`.
    describe: Callable[[int], str]
    # The type as which msgspec decodes each answer.
    answer_type: Any = Any
    # Raises `ValueError` or `msgspec.ValidationError` for an invalid answer. It must skip None.
    check: Callable[[list[Any]], None] | None = None
    # Whether a `RowFault` goes to `GatewayResults.failures` instead of stopping the run, as under `on_error`.
    keep_going: bool = False
    # As `ModelStats.is_auxiliary`. It is ignored for a remote backend.
    is_auxiliary: bool = False
    # Set under `debug = true`. Returns the prompt of `inputs[i]`, which is printed with its answer.
    debug: Callable[[int], str] | None = None


class GatewayResults(Struct):
    """One answer and one key per input. An answer is None if it failed, or is not cached in a dry run."""

    answers: list[Any]
    # A hash that identifies each request, for `Answers.identities`.
    keys: list[bytes]
    # The row and the message of each `RowFault`, for `Answers.failures`.
    failures: list[tuple[int, str]]

    def scatter_rows(self, row_indices: Sequence[int], row_count: int) -> GatewayResults:
        """Return results for `row_count` rows, with these at `row_indices` and no answer in the other rows."""
        answers, keys = [None] * row_count, [b""] * row_count
        for row, answer, key in zip(row_indices, self.answers, self.keys, strict=True):
            answers[row], keys[row] = answer, key
        return GatewayResults(answers, keys, [(row_indices[index], reason) for index, reason in self.failures])


def count_answers(answers_by_model: AnswersByModel) -> int:
    return sum(map(len, answers_by_model.values()))


def compute_digests(values: Sequence[Any]) -> list[bytes]:
    """Return the BLAKE2b hash of each value's JSON. Caches are keyed by these hashes, so they must never change."""
    try:
        lines = msgspec.json.Encoder(enc_hook=_encode_tensor).encode_lines(values).splitlines()
    except UnicodeEncodeError as error:
        raise DataError(f"cannot send {error.object[:80]!r} to a model: it is not valid Unicode") from None
    return [blake2b(line, digest_size=KEY_BYTES).digest() for line in lines]


def _encode_tensor(value: object) -> dict[str, str]:
    if isinstance(value, Tensor):
        return {"tensor": value.digest.hex()}
    raise TypeError(f"a request to a model cannot contain a {type(value).__name__}")
