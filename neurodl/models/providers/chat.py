"""The gateway backend for chat completions from an OpenAI-compatible server, with one request per input.

A follow-up request is sent if the logprobs of the first reply do not determine the probabilities of the choices.
"""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from neurodl.errors import ModelError
from neurodl.gateway import BadReply, Reply, RowFault, Transient, count_follow_up
from neurodl.models.prompts import flat_answers, prompt_format
from neurodl.models.prompts.flat_answers import Distribution, FlatAnswer, get_estimate
from neurodl.models.prompts.language_task import LanguageTask, PromptRequest, ScoreMode
from neurodl.models.prompts.reply_parsing import extract_json, format_excerpt, parse_tuples, truncate_at_stop
from neurodl.models.providers import logprobs, truncation
from neurodl.models.providers.backend import ServerBackend
from neurodl.models.providers.reasoning import CLOSING_TAG, remove_reasoning
from neurodl.runtime.execution import Execution
from neurodl.values.types import TEXTS, Type

_TOP_LOGPROBS = 20
# OpenAI's limit. Further stop sequences are applied to the reply after it arrives.
_MAX_STOP_SEQUENCES = 4
_TOKENS_PER_CHOICE, _TOKENS_PER_OPEN_REPLY = 4, 100


class ChatBackend(ServerBackend):
    def __init__(self, name: str, execution: Execution) -> None:
        super().__init__(name, execution)
        # The error of the last reply to each failed request. A retry includes it in the prompt.
        self._previous_errors: dict[tuple[LanguageTask, PromptRequest], str] = {}

    def retries(self, task: LanguageTask) -> int:
        return task.retries

    def may_follow_up(self, task: LanguageTask) -> bool:
        """Only choices with a common prefix can tie, and only non-ASCII choices can have unreadable tokens."""
        labels = task.fields[0].labels if task.is_single_choice and task.has_probabilities else ()
        return len({label[:1].casefold() for label in labels}) < len(labels) or not "".join(labels).isascii()

    def get_answer_version(self, task: LanguageTask) -> int:
        return int(task.kind == "chat" or task.has_probabilities or self.endpoint.is_ollama)

    def is_unversioned_answer_valid(self, task: LanguageTask, model_input: PromptRequest, answer: Any) -> bool:
        """Release 0.2.0 cached reasoning, answers to truncated prompts, and guessed probabilities."""
        is_ollama = self.endpoint.is_ollama
        if is_ollama or task.kind == "chat":
            prompt = _join_turns(prompt_format.build_server_turns(task, model_input))
            if is_ollama and truncation.estimate_max_tokens(prompt) > truncation.OLLAMA_MIN_CONTEXT_TOKENS:
                return False
            if task.kind == "chat":
                return all(tag in prompt for tag in CLOSING_TAG.findall(str(answer)))
        for field in task.fields if task.has_probabilities else ():
            if task.score_mode is ScoreMode.REQUIRED and len(field.labels) > _TOP_LOGPROBS:
                return False
            if is_ollama and not "".join(field.labels).isascii():
                return False
        if not (task.is_single_choice and task.has_probabilities and isinstance(answer, list)):
            return True
        # The probability of the choice 1 was assigned to the choice 10, which made 1 the least probable.
        [field], pairs = task.fields, zip(answer[::2], answer[1::2], strict=False)
        least_probable = [value for value, probability in pairs if probability == answer[-1]]
        prefixes = [label for label, value in zip(field.labels, field.values, strict=True) if value in least_probable]
        return not any(label != prefix and label.startswith(prefix) for prefix in prefixes for label in field.labels)

    def estimate_tokens(self, task: LanguageTask, inputs: Sequence[PromptRequest]) -> int:
        return prompt_format.estimate_tokens(task, inputs)

    def estimate_output_tokens(self, task: LanguageTask) -> int:
        token_count = _TOKENS_PER_CHOICE if task.is_single_choice else _TOKENS_PER_OPEN_REPLY
        return min(token_count, task.max_tokens or token_count)

    def request_replies(self, task: LanguageTask, inputs: Sequence[PromptRequest]) -> Sequence[Reply | RowFault]:
        [request] = inputs
        task, request = task.specialize_request(request)
        exchange = _ChatExchange(self, request)
        try:
            exchange.reply.answer = exchange.request_answer(task, self._previous_errors.get((task, request)))
        except RowFault as error:
            message = self._previous_errors[task, request] = self.endpoint.redact_secrets(str(error))
            return [type(error)(message)]
        self._previous_errors.pop((task, request), None)
        return [exchange.reply]


class _ChatExchange:
    """The requests that answer one input. `reply` holds their response model."""

    def __init__(self, backend: ServerBackend, request: PromptRequest) -> None:
        self._backend, self._request, self.reply = backend, request, Reply(None)

    def request_answer(self, task: LanguageTask, previous_error: str | None) -> FlatAnswer:
        if task.has_probabilities:
            return flat_answers.combine_distributions(self._request_distributions(task, previous_error))
        text, _ = self._request_text(task, previous_error)
        if task.kind == "chat":
            return [text]
        return flat_answers.flatten_tuples(values for values in _parse_reply(text, task) if None not in values)

    def _request_distributions(self, task: LanguageTask, previous_error: str | None = None) -> list[Distribution]:
        """Return the distribution of each field. An open field has the generated value, with probability 1."""
        text, tokens = self._request_text(task, previous_error)
        if not (tuples := _parse_reply(text, task)):
            return [[]]
        distributions: list[Distribution] = [[(value, 1.0)] for value in tuples[0]]
        if not tokens and task.score_mode is ScoreMode.REQUIRED:
            raise ModelError(
                "the server returns no probabilities (logprobs), which a closed column needs; use "
                "`decide = true` for the model's single choice, or `samples = n` for the frequencies of n samples"
            )
        tokens = logprobs.get_answer_tokens(text, tokens)
        for index, field in enumerate(task.fields):
            if not (tokens and field.is_closed):
                continue
            try:
                masses = logprobs.sum_choice_masses(tokens, field, task.optional, tuples[0][index])
                distributions[index] = self._resolve_ties(task, masses, tuples[0][index])
            except BadReply as error:
                # Under `decide`, the choice in the text is sufficient.
                if task.score_mode is ScoreMode.OPTIONAL:
                    continue
                if not isinstance(error, logprobs.UnreadableTokensError):
                    raise
                count_follow_up()
                return self._request_distributions(prompt_format.replace_labels_with_letters(task, index))
        return distributions

    def _resolve_ties(self, task: LanguageTask, masses: logprobs.ChoiceMasses, chosen_value: Any) -> Distribution:
        for group, mass in list(masses.tied.items()):
            if mass >= logprobs.MIN_FOLLOW_UP_PROBABILITY and (split := self._request_tie_break(task, group)):
                masses.split_tie(group, split)
        if task.score_mode is ScoreMode.OPTIONAL:
            return [(value, get_estimate(probability)) for value, probability in masses.to_distribution()]
        if masses.extensions:
            split = self._request_tie_break(task, (chosen_value, *masses.extensions), uses_letters=True)
            masses.split_with_extensions(chosen_value, split)
        return masses.to_distribution()

    def _request_tie_break(self, task: LanguageTask, group: tuple, uses_letters: bool = False) -> Distribution | None:
        """Offer only the choices in `group`, so that the reply must continue past their common prefix."""
        field = task.fields[0]
        if not task.is_single_choice or None in group or (len(group) == len(field.values) and not uses_letters):
            return None
        labels = tuple(prompt_format.format_value(value, field) for value in group)
        examples = tuple(example for example in task.examples if example.tuples[0][0] in group)
        field = structs.replace(field, labels=labels, values=group)
        task = structs.replace(task, fields=(field,), examples=examples, optional=False)
        if uses_letters:
            task = prompt_format.replace_labels_with_letters(task, 0)
        try:
            count_follow_up()
            return self._request_distributions(task)[0]
        except BadReply:
            return None

    def _request_text(self, task: LanguageTask, previous_error: str | None) -> tuple[str, logprobs.Tokens]:
        """Return the reply without its reasoning, and the logprobs of all generated tokens."""
        request, connection = self._request, self._backend.connection
        # After an invalid reply, a single choice is also constrained by a schema.
        as_json = prompt_format.needs_json(task) or (task.is_single_choice and previous_error is not None)
        turns = prompt_format.build_server_turns(task, request, force_json=as_json)
        parameters = _build_parameters(task, request, as_json)
        if previous_error:
            # A stop sequence may have ended the JSON or the reasoning early.
            parameters.pop("stop", None)
        if previous_error and as_json:
            reminder = task.retry_message or f"An earlier answer was refused, because {previous_error}."
            turns[-1] = ("user", prompt_format.join_paragraphs(turns[-1][1], reminder))
        images = list(map(_build_image_part, request.load_images())) if request.images else []
        completion = connection.request_completion(turns, images, parameters, task.score_mode is ScoreMode.REQUIRED)
        self._record_response_model(completion.response_model)
        _check_finish_reason(completion.finish_reason, completion.refusal)

        def count_padded_tokens() -> int:
            padded_turns, first_user_index = list(turns), turns[0][0] == "system"
            padded_turns[first_user_index] = "user", turns[first_user_index][1] + truncation.PADDING
            return connection.request_completion(padded_turns, images, parameters | {"max_tokens": 1}).input_tokens

        prompt, endpoint = _join_turns(turns), self._backend.endpoint
        longest_turn_bytes = max((len(text.encode()) for role, text in turns[:-1] if role != "system"), default=0)
        min_limit = 250 if endpoint.is_ollama else 1000
        truncation.check_not_truncated(
            endpoint, prompt, completion.input_tokens, count_padded_tokens, min_limit, longest_turn_bytes
        )
        text = remove_reasoning(completion.text, prompt, is_free_text=task.kind == "chat")
        text = truncate_at_stop(text.lstrip(), () if previous_error and as_json else task.stop).strip()
        if not text:
            raise BadReply("the reply is empty")
        return text, completion.tokens

    def _record_response_model(self, response_model: str) -> None:
        reply, previous_model = self.reply, self.reply.response_model
        reply.response_model = response_model or previous_model
        if previous_model not in ("", reply.response_model) and not self._backend.execution.options.allow_mixed_models:
            raise Transient(f"the server's model changed from {previous_model} to {response_model} within one answer")


def _join_turns(turns: Sequence[prompt_format.Turn]) -> str:
    return "\n".join(text for _, text in turns)


def _parse_reply(text: str, task: LanguageTask) -> list[tuple[Any, ...]]:
    if task.is_single_choice:
        return [(logprobs.parse_choice(text, task),)]
    # A server that ignores the schema may return a single number or date without JSON, which is unambiguous.
    is_scalar = task.kind == "fill" and len(task.fields) == 1 and task.fields[0].type not in TEXTS
    data = text.removesuffix(".") if is_scalar and not re.search(r"[{\[`\"]|^null$", text) else extract_json(text)
    # The server matches stop sequences against the JSON text, in which a line break is escaped.
    is_text = [field.type in (Type.STRING, Type.SYMBOL) and not field.is_closed for field in task.fields]
    return [
        tuple(truncate_at_stop(value, task.stop) if is_text[index] else value for index, value in enumerate(values))
        for values in parse_tuples(data, task)
    ]


def _build_parameters(task: LanguageTask, request: PromptRequest, as_json: bool) -> dict[str, Any]:
    parameters: dict[str, Any] = {
        "temperature": task.temperature,
        "top_p": task.top_p,
        "seed": None if task.seed is None else task.seed + request.sample_index,
        "max_tokens": task.max_tokens,
        "stop": list(task.stop[:_MAX_STOP_SEQUENCES]) or None,
        "frequency_penalty": task.frequency_penalty,
    }
    if task.has_probabilities:
        parameters |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
    if as_json:
        schema = {"name": "answer", "strict": True, "schema": prompt_format.build_json_schema(task)}
        parameters["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {name: value for name, value in parameters.items() if value is not None}


def _check_finish_reason(finish_reason: str | None, refusal: str | None) -> None:
    if refusal:
        raise RowFault(f"the model refused: {format_excerpt(refusal)}")
    # Proxies pass on the finish reasons of other providers unchanged.
    reason = (finish_reason or "").lower()
    if re.search("filter|safety|recitation|refusal", reason):
        raise RowFault("the server's content filter blocked the reply")
    if re.search("length|max_tokens", reason):
        raise RowFault("the reply was cut off at the token limit; increase `max_tokens`")
    if re.search("error|abort|insufficient", reason):
        raise Transient(f"the server aborted its reply: {format_excerpt(reason)}")


def _build_image_part(image: Any) -> dict[str, Any]:
    import base64
    import io

    image_format = "png" if image.width * image.height <= 1 << 20 else "jpeg"
    image.save(file := io.BytesIO(), image_format, quality=90)
    data = base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/{image_format};base64,{data}"}}
