"""Answers each request to a local model by filling its output fields from left to right.

A closed field is scored, and an open field is decoded. The value of each field becomes part of the next prompt.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.gateway import Reply, RowFault
from neurodl.gateway.questions import compute_digests
from neurodl.models.inference.language import output_constraints
from neurodl.models.inference.language.choice_scoring import (
    EXACT_RANK_COUNT,
    TokenTrie,
    score_choices,
    score_masked_choices,
)
from neurodl.models.inference.language.decoding import FieldDecoder, FieldValue, sample_index
from neurodl.models.inference.language.engine.queries import Query, RowCoroutine, StepLimits
from neurodl.models.inference.language.engine.scheduler import Scheduler
from neurodl.models.inference.language.model import LanguageModel
from neurodl.models.prompts import flat_answers, local_format, prompt_format
from neurodl.models.prompts.language_task import LanguageTask, OutputField, PromptRequest
from neurodl.models.prompts.reply_parsing import UNKNOWN, get_values_by_label, parse_field_value
from neurodl.values.types import INTEGERS, Type

# An upper bound on the characters of a token. It allows a far too long text to be rejected without tokenizing it.
_MAX_TOKEN_LENGTH = 128
_MAX_CACHED_TRIES = 64


class _PartialReply(Struct):
    """A reply with one entry in each tuple for each field that is filled so far."""

    texts: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()
    distributions: tuple[flat_answers.Distribution, ...] = ()
    probability: float = 1.0

    @property
    def is_unknown(self) -> bool:
        """Whether "unknown" is the only outcome of the last field, so that no tuple can result."""
        return all(value is None for value, _ in self.distributions[-1])

    def append_value(self, candidate: FieldValue, distribution: flat_answers.Distribution = ()) -> _PartialReply:
        texts, values = (*self.texts, candidate.text), (*self.values, candidate.value)
        distributions = (*self.distributions, distribution or [(candidate.value, 1.0)])
        return _PartialReply(texts, values, distributions, self.probability * candidate.probability)


def answer_requests(
    model: LanguageModel, task: LanguageTask, requests: Sequence[PromptRequest], limits: StepLimits
) -> Iterator[dict[int, Reply | RowFault]]:
    """After each step of the model, yield the outcomes of the `requests` that have finished, by index."""
    if model.model_type == "masked" and task.kind != "fill":
        raise ModelError("a masked model only fills in fields: it supports neither free text, `cot` nor `many`")
    if task.kind == "many" and "{" not in model.vocabulary.decode_tokens(model.vocabulary.encode_text("{")):
        raise ModelError("its vocabulary cannot represent JSON, which `many` needs; use a causal model")
    rows = (_FieldFiller(model, *task.specialize_request(request)).fill_fields() for request in requests)
    yield from torch.inference_mode()(Scheduler(model, limits, rows).run_steps)()


class _FieldFiller:
    def __init__(self, model: LanguageModel, task: LanguageTask, request: PromptRequest) -> None:
        self._model, self._task, self._request = model, task, request
        self._reply = Reply(None)
        self._error: RowFault | None = None

    @cached_property
    def _generator(self) -> np.random.Generator:
        """Each row has its own random generator, so that its answer does not depend on its batch."""
        return np.random.default_rng([self._task.seed or 0, *compute_digests([self._request])[0]])

    def fill_fields(self) -> RowCoroutine[Reply | RowFault]:
        task, partials, unknown_partials = self._task, [_PartialReply()], []
        # Under `many`, the whole JSON list is decoded as the value of the first field.
        for field in task.fields[: 1 if task.kind == "many" else None]:
            extended = []
            for partial in partials:
                extended += yield from self._fill_field(field, partial)
            ranked = sorted(extended, key=lambda partial: -partial.probability)[: task.candidate_count]
            unknown_partials += [partial for partial in ranked if partial.is_unknown]
            partials = [partial for partial in ranked if not partial.is_unknown]
        if self._error and not (partials or unknown_partials):
            return self._error
        self._reply.answer = self._build_answer(partials + unknown_partials)
        return self._reply

    def _build_answer(self, partials: Sequence[_PartialReply]) -> flat_answers.FlatAnswer:
        if self._task.beam_count:
            return flat_answers.flatten_scored_tuples((partial.values, partial.probability) for partial in partials)
        [partial] = partials
        if self._task.has_probabilities:
            return flat_answers.combine_distributions(partial.distributions)
        if self._task.kind == "many":
            return flat_answers.flatten_tuples(partial.values[0])
        return [] if None in partial.values else partial.values

    def _fill_field(self, field: OutputField, partial: _PartialReply) -> RowCoroutine[list[_PartialReply]]:
        model, task = self._model, self._task
        is_closed = field.is_closed and task.kind == "fill"
        # A space before the field belongs to its first token, so `tries` is indexed by its presence.
        tries = [get_choice_trie(model, field, task.optional, has_space) for has_space in (False, True) if is_closed]
        max_length = max((trie.max_length for trie in tries), default=1)
        try:
            prompt, has_space = encode_prompt(model, task, self._request, partial.texts, max_length)
        except RowFault as error:
            self._error = error
            return []
        self._reply.input_tokens += len(prompt)
        if is_closed:
            return (yield from self._score_choices(field, partial, prompt, tries[has_space]))
        if model.model_type == "masked":
            yield [query := Query(prompt)]
            outcome = self._predict_masked_word(field, query.scores[0])
        else:
            constraint = self._build_constraint(field, len(partial.texts), has_space)
            outcome = yield from FieldDecoder(model, task, prompt, constraint, lambda: self._generator).decode_values()
        if isinstance(outcome, RowFault):
            self._error = outcome
            return []
        self._reply.output_tokens += sum(candidate.token_count for candidate in outcome)
        return list(map(partial.append_value, outcome))

    def _score_choices(
        self, field: OutputField, partial: _PartialReply, prompt: list[int], trie: TokenTrie
    ) -> RowCoroutine[list[_PartialReply]]:
        model, task, extended = self._model, self._task, []
        if model.model_type == "masked":
            probabilities = yield from score_masked_choices(prompt, trie, model.vocabulary.tokenizer.mask_token_id)
        else:
            probabilities = yield from score_choices(prompt, trie, max(EXACT_RANK_COUNT, task.candidate_count))
        if task.temperature and not task.has_probabilities:
            indices = [sample_index(np.log(probabilities), task, self._generator)]
        else:
            indices = np.argsort(-probabilities, kind="stable")[: task.candidate_count].tolist()
        pairs = list(zip(get_choice_values(field, task.optional), probabilities.tolist(), strict=True))
        distribution = pairs if task.has_probabilities and not task.beam_count else ()
        for value, probability in map(pairs.__getitem__, indices):
            text = UNKNOWN if value is None else prompt_format.format_value(value, field)
            extended.append(partial.append_value(FieldValue(text, value, probability, 0), distribution))
        return extended

    def _build_constraint(self, field: OutputField, index: int, has_space: bool) -> output_constraints.OutputConstraint:
        task, segments = self._task, self._request.segments
        if task.kind == "many":
            return output_constraints.JsonListConstraint(task)
        before, after = segments[index + 1 : index + 3] if index + 2 < len(segments) else ("", "")
        if field.type not in (Type.STRING, Type.SYMBOL):
            is_last = index + 3 >= len(segments)
            return output_constraints.PatternConstraint(field, task.optional, after, is_last, has_space)
        is_phrase = before.rstrip(" ")[-1:] not in ("", ":", "\n") or bool(re.match(r"[^\n]*\w", after))
        # A base model does not end its text, so the end of the line does.
        is_single_line = bool(after) or len(task.fields) > 1 or self._model.is_base_model
        constraint = output_constraints.TextConstraint(task, after, is_phrase, is_single_line)
        has_marker = task.kind == "fill" and not local_format.ends_with_field(self._request)
        constraint.allows_underscore = not has_marker or "_" in "".join(segments)
        return constraint

    def _predict_masked_word(self, field: OutputField, scores: Any) -> list[FieldValue] | RowFault:
        """A masked model fills an open field with one token, which must be a whole word of the field's type."""
        task, vocabulary = self._task, self._model.vocabulary
        top_scores, tokens = scores.topk(min(2000, len(scores)))
        words: dict[Any, FieldValue] = {}
        for token, probability in zip(tokens.tolist(), top_scores.exp().tolist(), strict=True):
            text = vocabulary.decode_tokens([token]).strip()
            try:
                if text[:1].isalnum():
                    value = None if task.optional and text.lower() == UNKNOWN else parse_field_value(text, field)
                    words.setdefault(value, FieldValue(text, value, 0, 1)).probability += probability
            except ValueError:
                if text.isdecimal() and field.type in INTEGERS and not words:
                    return RowFault(f"the model answers {text!r}, which does not fit {field.type}")
        ranked = sorted(words.values(), key=lambda word: -word.probability)
        if ranked and task.temperature:
            return [ranked[sample_index(np.log([word.probability for word in ranked]), task, self._generator)]]
        return ranked[: task.candidate_count] or RowFault(f"none of the most probable words is a valid {field.type}")


def encode_prompt(
    model: LanguageModel, task: LanguageTask, request: PromptRequest, field_texts: Sequence[str], reserved_tokens: int
) -> tuple[list[int], bool]:
    """Return the tokens of the prompt for the field after `field_texts`, and whether a space precedes that field.

    Raise `RowFault` unless the context has `reserved_tokens` left for the field.
    """
    vocabulary, context_length = model.vocabulary, model.context_length
    if prompt_format.count_characters(request) > _MAX_TOKEN_LENGTH * context_length:
        raise RowFault(f"the input is too long: it far exceeds the model's {context_length:,} tokens")
    if model.is_chat_model:
        *turns, (role, before) = local_format.build_local_turns(task, request, field_texts)
        turns.append((role, before.rstrip(" ")))
        encoder = model.vision_encoder
        tokens = encoder.encode_turns(turns, request) if encoder else vocabulary.encode_chat(turns)
    elif model.model_type == "causal":
        before = local_format.format_causal_prompt(task, request, field_texts)
        tokens = vocabulary.encode_text(before.rstrip(" "), add_special_tokens=True) or vocabulary.eos_tokens[:1]
    elif model.model_type == "masked":
        before, after = local_format.format_document(task, request, field_texts, lists_choices=False)
        # If no text followed the mask, the model would predict a full stop.
        segments = ["", before, vocabulary.tokenizer.mask_token, after or "."]
        tokens = vocabulary.encode_segments(segments, add_special_tokens=True)
    else:
        before, reserved_tokens, text = "", 0, local_format.format_encoder_input(task, request, field_texts)
        tokens = vocabulary.encode_text(text, add_special_tokens=True)
    tokens[:0] = model.soft_prompt_tokens
    if len(tokens) + reserved_tokens > context_length:
        raise RowFault(
            f"the input is too long: the prompt has {len(tokens):,} tokens, and the model's context for the prompt "
            f"and the reply is {context_length:,}"
        )
    return tokens, before.endswith(" ")


def get_choice_trie(model: LanguageModel, field: OutputField, optional: bool, has_space: bool) -> TokenTrie:
    """Return the cached trie of the choices of `field`, in the order of `get_choice_values`."""
    key, vocabulary = (field, optional, has_space), model.vocabulary
    if key not in model.trie_cache:
        sequences: dict[Any, list[list[int]]] = {value: [] for value in get_choice_values(field, optional)}
        for text, value in _add_case_variants(get_values_by_label(field, optional)).items():
            if model.model_type == "encoder-decoder":
                sequences[value].append(vocabulary.encode_text(text))
            else:
                sequences[value].append(vocabulary.encode_continuation(" " * has_space + text))
        values_by_tokens: dict[frozenset[tuple[int, ...]], Any] = {}
        for value, token_sequences in sequences.items():
            if (other := values_by_tokens.setdefault(frozenset(map(tuple, token_sequences)), value)) != value:
                raise ModelError(f"the choices {other!r} and {value!r} have the same tokens; change them or the model")
        if len(model.trie_cache) >= _MAX_CACHED_TRIES:
            model.trie_cache.clear()
        model.trie_cache[key] = TokenTrie(list(sequences.values()))
    return model.trie_cache[key]


def _add_case_variants(values_by_label: dict[str, Any]) -> dict[str, Any]:
    """Add "Cat" for "cat", and both for "CAT", except for a variant that two choices would share."""
    values_by_text: dict[str, set[Any]] = {}
    for label, value in values_by_label.items():
        normalized = label.lower() if label.isupper() else label
        for text in (normalized, normalized[0].upper() + normalized[1:]):
            values_by_text.setdefault(text, set()).add(value)
    return {text: values.pop() for text, values in values_by_text.items() if len(values) == 1} | values_by_label


def get_choice_values(field: OutputField, optional: bool) -> list[Any]:
    return list(dict.fromkeys(get_values_by_label(field, optional).values()))
