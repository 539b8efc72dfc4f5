"""The gateway backend for text embeddings from an OpenAI-compatible server, with detection of truncated texts."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from neurodl.gateway import BadInput, Reply, RowFault, Transient
from neurodl.models.inference.task import pack_embeddings
from neurodl.models.providers.backend import ServerBackend
from neurodl.models.providers.transport.usage import read_token_counts
from neurodl.models.providers.truncation import PADDING, check_not_truncated, estimate_max_tokens
from neurodl.runtime.execution import Execution

# The context size of small embedding models, less their special tokens.
_SMALL_CONTEXT_TOKENS = 250


class _EmbeddingEntry(Struct):
    embedding: list[float]
    # Google's server omits an index of 0.
    index: int = 0


class _EmbeddingResponse(Struct):
    data: list[_EmbeddingEntry]
    model: Any = None


class EmbeddingBackend(ServerBackend):
    def __init__(self, name: str, execution: Execution) -> None:
        super().__init__(name, execution)
        # 32 texts of the maximum length fit in one request to OpenAI. Ollama truncates silently, which can be detected
        # only from the token count of a single text. The requests of a Batch API must be the same in every run.
        self.batch_size = 1 if self.endpoint.is_ollama or self.endpoint.settings.batch_api else 32
        # The `estimate_max_tokens` up to which the server is known to read a text completely.
        self._verified_length = _SMALL_CONTEXT_TOKENS

    def get_answer_version(self, task: Any) -> int:
        return int(self.endpoint.is_ollama)

    def is_unversioned_answer_valid(self, task: Any, model_input: str, answer: Any) -> bool:
        """Release 0.2.0 cached the embeddings of texts that a small model had truncated."""
        return estimate_max_tokens(model_input) <= _SMALL_CONTEXT_TOKENS

    def estimate_tokens(self, task: Any, inputs: Sequence[str]) -> int:
        return sum(map(len, inputs)) // 4

    def request_replies(self, task: Any, inputs: Sequence[str]) -> Sequence[Reply | RowFault]:
        outcomes: dict[str, Reply | RowFault] = {"": BadInput("a server cannot embed an empty text")}
        lengths = {text: estimate_max_tokens(text) for text in inputs if text}
        # A batch's total token count would hide a truncation, so a text of unverified length is sent alone.
        for text in sorted(lengths, key=lengths.__getitem__, reverse=True):
            if lengths[text] <= self._verified_length:
                break
            try:
                [outcomes[text]] = self._embed_texts([text])
                self._verified_length = max(self._verified_length, lengths[text])
            except RowFault as error:
                outcomes[text] = error
        if texts := [text for text in lengths if text not in outcomes]:
            outcomes.update(zip(texts, self._embed_texts(texts), strict=True))
        return [outcomes[text] for text in inputs]

    def may_follow_up(self, task: Any) -> bool:
        return self.endpoint.is_ollama

    def _embed_texts(self, texts: list[str]) -> list[Reply]:
        def count_padded_tokens() -> int:
            return self._request_embeddings([texts[0] + PADDING])[1]

        replies, token_count = self._request_embeddings(texts)
        if len(texts) == 1:
            min_limit = 120 if self.endpoint.is_ollama else _SMALL_CONTEXT_TOKENS
            check_not_truncated(self.endpoint, texts[0], token_count, count_padded_tokens, min_limit)
        return replies

    def _request_embeddings(self, texts: list[str]) -> tuple[list[Reply], int]:
        """Return one reply per text, and the token count of the whole request."""
        try:
            body = self.connection.request_embeddings(texts)
        except Transient as error:
            # llama.cpp reports a too long input with status 500.
            if re.search(r"input.* (is )?too large", str(error)):
                raise RowFault(f"the input is too long: {error}") from None
            raise
        try:
            response = msgspec.json.decode(body, type=_EmbeddingResponse)
        except msgspec.DecodeError, UnicodeDecodeError:
            response = _EmbeddingResponse([])
        data = sorted(response.data, key=lambda entry: entry.index)
        lengths = {len(entry.embedding) for entry in data}
        if [entry.index for entry in data] != list(range(len(texts))) or len(lengths) != 1:
            excerpt = self.endpoint.redact_secrets(body.decode(errors="replace"))[:300]
            raise Transient(f"the server at {self.endpoint.address} did not send one embedding per text: {excerpt}")
        response_model = self.endpoint.clean_model_name(response.model)
        vectors = pack_embeddings([entry.embedding for entry in data])
        return [Reply(vector, response_model=response_model) for vector in vectors], read_token_counts(body)[0]
