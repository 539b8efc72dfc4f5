"""The protocol with one OpenAI-compatible server.

If the server rejects a request, the connection retries it with fallback parameters, and then determines whether the
cause is the input, which fails one row, or the account or the server, which stops the run.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from neurodl.gateway import Transient, count_follow_up, record_usage
from neurodl.models.prompts.prompt_format import Turn, merge_system_turn
from neurodl.models.providers.fallbacks import SAMPLING_PARAMETERS, SYSTEM_ROLE, ParameterFallbacks, Parameters
from neurodl.models.providers.logprobs import LogprobToken
from neurodl.models.providers.transport.endpoints import Endpoint
from neurodl.models.providers.transport.server_errors import AMBIGUOUS_STATUSES, ServerError
from neurodl.models.providers.transport.usage import read_token_counts
from neurodl.runtime.reporting.progress import Progress

# The input of a control request, which tests whether a rejection depends on the input.
CONTROL_TEXT = "Reply with OK."


class _ChatMessage(Struct):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None


class _Logprobs(Struct):
    content: list[LogprobToken] | None = None


class _ChatChoice(Struct):
    message: _ChatMessage | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _ChatResponse(Struct):
    choices: list[_ChatChoice]
    model: Any = None


class Completion(Struct):
    text: str
    refusal: str | None
    finish_reason: str | None
    # Empty if the server gives no probabilities.
    tokens: list[LogprobToken]
    input_tokens: int
    response_model: str


class _RequestHistory(Struct):
    """The outcomes of the requests that have the same parameters. Times are from `time.monotonic`."""

    in_flight_count: int = 0
    accepted_time: float = -math.inf
    control_rejected_time: float = -math.inf


class ServerConnection:
    """Requests may be made on many threads at once. `post_request` maps a path and a body to a response's body."""

    def __init__(
        self, endpoint: Endpoint, post_request: Callable[[str, Parameters], bytes], progress: Progress
    ) -> None:
        self._endpoint, self._post_request, self._progress = endpoint, post_request, progress
        # Keyed by `_get_parameters_key` of the original parameters, and of those that were sent.
        self._overrides: defaultdict[str, Parameters] = defaultdict(dict)
        self._histories: defaultdict[str, _RequestHistory] = defaultdict(_RequestHistory)
        self._history_changed, self._control_lock = threading.Condition(), threading.Lock()

    def request_completion(
        self, turns: Sequence[Turn], image_parts: Sequence[Any], parameters: Parameters, needs_logprobs: bool = False
    ) -> Completion:
        """Request a chat completion. `image_parts` are attached to the last turn."""

        def build_input(has_system_role: bool) -> Parameters:
            sent_turns = turns if has_system_role else merge_system_turn(turns)
            messages: list[dict[str, Any]] = [{"role": role, "content": text} for role, text in sent_turns]
            if image_parts:
                messages[-1]["content"] = [{"type": "text", "text": sent_turns[-1][1]}, *image_parts]
            return {"messages": messages}

        if turns[0][0] == "system":
            parameters = parameters | {SYSTEM_ROLE: True}
        control_input = {"messages": [{"role": "user", "content": CONTROL_TEXT}]}
        key = _get_parameters_key(parameters) + str(needs_logprobs)
        fallbacks = ParameterFallbacks(parameters, self._overrides[key], needs_logprobs)
        while True:
            body = self._post_with_fallbacks("/chat/completions", build_input, control_input, key, fallbacks)
            completion = self._parse_completion(body)
            if completion.tokens or not completion.text or not fallbacks.disable_reasoning():
                return completion
            count_follow_up()

    def request_embeddings(self, texts: Sequence[str]) -> bytes:
        """Return the body of the response to an embeddings request."""
        path = "/embeddings"
        fallbacks = ParameterFallbacks({"encoding_format": "float"}, self._overrides[path], needs_logprobs=False)
        return self._post_with_fallbacks(path, lambda _: {"input": texts}, {"input": [CONTROL_TEXT]}, path, fallbacks)

    def _post_with_fallbacks(
        self,
        path: str,
        build_input: Callable[[bool], Parameters],
        control_input: Parameters,
        key: str,
        fallbacks: ParameterFallbacks,
    ) -> bytes:
        """Try the `fallbacks` until the server accepts one, and store its overrides under `key`."""
        while True:
            parameters, sent_time = fallbacks.parameters, time.monotonic()
            with self._history_changed:
                history = self._histories[_get_parameters_key(parameters)]
            has_system_role = parameters.pop(SYSTEM_ROLE, False)
            try:
                body = self._send_tracked(path, build_input(has_system_role) | parameters, history)
                break
            except ServerError as error:
                if error.status not in AMBIGUOUS_STATUSES and not error.is_about_input:
                    raise error.to_model_error(self._endpoint) from None
                if not error.is_about_input:
                    self._wait_for_concurrent_requests(history, sent_time)
                # Parameters that the server has accepted with another input are not the cause.
                if history.accepted_time == -math.inf and fallbacks.adjust_parameters(error):
                    continue
                control_request = control_input | parameters
                if error.is_about_input or self._accepts_other_input(path, control_request, history, sent_time):
                    raise error.to_row_error(self._endpoint) from None
                raise error.to_model_error(self._endpoint) from None
        overrides = fallbacks.necessary_overrides
        self._overrides[key] = self._overrides[key] | overrides
        for name in fallbacks.omitted_names.intersection(overrides, SAMPLING_PARAMETERS):
            self._progress.warn_once(f"warning: {self._endpoint.model} rejects `{name}`, so it is not sent")
        return body

    def _wait_for_concurrent_requests(self, history: _RequestHistory, sent_time: float) -> None:
        with self._history_changed:
            self._history_changed.wait_for(lambda: history.accepted_time > sent_time or not history.in_flight_count)

    def _accepts_other_input(
        self, path: str, control_request: Parameters, history: _RequestHistory, sent_time: float
    ) -> bool:
        """Whether the server has accepted another input since `sent_time`. Sends a control request if unknown.

        An earlier success does not count, because a key can expire or a balance run out during a run.
        """
        with self._control_lock:
            if max(history.accepted_time, history.control_rejected_time) < sent_time:
                try:
                    self._send_tracked(path, control_request, history)
                except ServerError as error:
                    if isinstance(server_error := error.to_model_error(self._endpoint), Transient):
                        raise server_error from None
                    history.control_rejected_time = time.monotonic()
        return history.accepted_time >= sent_time and history.control_rejected_time < sent_time

    def _send_tracked(self, path: str, request: Parameters, history: _RequestHistory) -> bytes:
        with self._history_changed:
            history.in_flight_count += 1
        try:
            body = self._post_request(
                path, {"model": self._endpoint.model} | request | self._endpoint.settings.extra_body
            )
            history.accepted_time = time.monotonic()
            record_usage(*read_token_counts(body))
            return body
        finally:
            with self._history_changed:
                history.in_flight_count -= 1
                self._history_changed.notify_all()

    def _parse_completion(self, body: bytes) -> Completion:
        try:
            response = msgspec.json.decode(body, type=_ChatResponse)
            choice = response.choices[0]
        except msgspec.DecodeError, UnicodeDecodeError, IndexError:
            text = self._endpoint.redact_secrets(body.decode(errors="replace"))[:300]
            raise Transient(f"the server at {self._endpoint.address} sent no chat completion: {text}") from None
        message = choice.message or _ChatMessage()
        content = message.content or ""
        if not isinstance(content, str):
            # Parts of other types contain the model's reasoning.
            parts = [part for part in content if part.get("type", "text") in ("text", "output_text")]
            content = "".join(str(part.get("text", "")) for part in parts)
        tokens = (choice.logprobs and choice.logprobs.content) or []
        return Completion(
            content,
            message.refusal,
            choice.finish_reason,
            tokens if any(token.top_logprobs for token in tokens) else [],
            read_token_counts(body)[0],
            self._endpoint.clean_model_name(response.model),
        )


def _get_parameters_key(parameters: Parameters) -> str:
    """Identify `parameters`, ignoring the seed's value, which varies by sample and never causes a rejection."""
    return repr(sorted((parameters | {"seed": "seed" in parameters}).items()))
